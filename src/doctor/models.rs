//! The default model and the library: what is there, and whether it can run.

use std::path::Path;
use std::time::Instant;

use super::Patient;
use crate::actors::Catalog;
use crate::api::{Bytes, Error, Finding, Subject::Models as MODELS};
use crate::library::{Footprint, Library, names_a_file, obstacle};

pub fn examine(patient: &Patient) -> Vec<Finding> {
    let config = &patient.config;
    let default = Catalog::new(config, None).find(None);
    let mut findings = Vec::new();
    match (&default, config.model.as_deref()) {
        (Ok(listed), Some(file)) if names_a_file(file) => {
            let verdict = verdict(patient, &listed.full_name, Path::new(file));
            findings.push(judge(&listed.name, listed.bytes, Role::File, verdict));
        }
        (Ok(listed), Some(name)) if listed.bytes == 0 => findings.push(MODELS.note(format!(
            "The default model, {name}, is not in the library yet. Get it with `pilotlight pull {name}`, or the first request waits for the download."
        ))),
        (Ok(_), _) => {}
        (Err(error), Some(_)) => findings.push(MODELS.problem(format!(
            "The default model cannot be used, so check the setting `model`. {error}"
        ))),
        (Err(_), None) => findings.push(MODELS.note(
            "There is no default model, so each request must name one. Set `model` in the config; `pilotlight aliases` has suggestions.",
        )),
    }
    let default = default.ok().map(|listed| listed.full_name);
    let listed = list(patient, default.as_deref());
    findings.extend(listed.unwrap_or_else(|error| vec![MODELS.problem(error)]));
    findings
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The config names it by its path.
    File,
    Default,
    Other,
}

fn list(patient: &Patient, default: Option<&str>) -> Result<Vec<Finding>, Error> {
    let library = Library::new(&patient.config.state_dir());
    let mut entries = library.list()?;
    entries.sort_by_key(|entry| Some(&*entry.name) != default);
    let (mut findings, start) = (Vec::new(), Instant::now());
    for entry in entries {
        let (name, bytes) = (&entry.name, entry.bytes);
        let role = match default == Some(name) {
            true => Role::Default,
            false => Role::Other,
        };
        // A large vocabulary takes a good part of a second to check.
        findings.push(match start.elapsed() < patient.limit / 2 {
            true => judge(name, bytes, role, verdict(patient, name, &entry.path)),
            false => MODELS.note(format!(
                "{name} was not checked, for lack of time. `pilotlight plan -m {name}` checks it."
            )),
        });
    }
    for (repo, error) in library.unreadable()? {
        findings.push(MODELS.problem(format!("{repo} cannot be used. {error}")));
    }
    for Footprint { name, bytes } in library.unfinished()? {
        findings.push(MODELS.note(format!(
            "The download of {name} is unfinished, at {}. `pilotlight pull` goes on with it, and `pilotlight rm` clears it.",
            Bytes(bytes)
        )));
    }
    Ok(findings)
}

fn verdict(patient: &Patient, name: &str, file: &Path) -> Result<(), String> {
    // The daemon has made the same checks, and a second tokenizer would cost it time and memory.
    let mut loaded = patient.status().into_iter().flat_map(|it| &it.models);
    if loaded.any(|model| model.name == name) {
        return Ok(());
    }
    match obstacle(file) {
        Ok(None) => Ok(()),
        Ok(Some(problem)) => Err(problem.in_file(file).to_string()),
        Err(error) => Err(error.to_string()),
    }
}

fn judge(name: &str, bytes: u64, role: Role, verdict: Result<(), String>) -> Finding {
    let model = match role {
        Role::Other => format!("{name} ({})", Bytes(bytes)),
        _ => format!("{name} ({}, the default)", Bytes(bytes)),
    };
    match verdict {
        Ok(()) => MODELS.ok(format!("{model} can run.")),
        Err(why) if role == Role::File => MODELS.problem(format!("{model} cannot run. {why}")),
        Err(why) => MODELS.problem(format!(
            "{model} cannot run. {why} `pilotlight rm {name}` removes it."
        )),
    }
}
