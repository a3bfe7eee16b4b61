//! The config file, and who can read the secrets that it holds or names.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Patient;
use crate::api::{Finding, Subject::Config as CONFIG};
use crate::config::{Config, read_text};

pub fn examine(patient: &Patient) -> Vec<Finding> {
    let config = &patient.config;
    let mut findings = Vec::new();
    match config.file() {
        None => findings.push(CONFIG.ok("No config file is in use.")),
        // It is read again, since it may have been edited under a running daemon.
        Some(file) => match Config::load(Some(file), &[]) {
            Ok(written) => {
                findings.push(judge_valid(patient, file, &written));
                if holds_secret(&written) {
                    findings.extend(exposure(file, "a password or a key"));
                }
            }
            Err(error) => findings.push(CONFIG.problem(format!(
                "{error} The daemon goes on with its old settings, but could not start with these."
            ))),
        },
    }
    let named = [
        (&config.mqtt.password_file, "the broker's password"),
        (&config.mqtt.key_file, "the private key for the broker"),
        (&config.http.api_key_file, "the HTTP key"),
    ];
    for (file, secret) in named {
        findings.extend(file.as_deref().and_then(|file| exposure(file, secret)));
    }
    let template = config.template.as_deref().map(read_text);
    findings.extend(template.and_then(Result::err).map(|it| CONFIG.problem(it)));
    findings
}

fn judge_valid(patient: &Patient, file: &Path, written: &Config) -> Finding {
    let file = file.display();
    if written.has_same_file_contents(&patient.config) {
        return CONFIG.ok(format!("{file} is valid."));
    }
    let edited = format!("{file} has been edited since the daemon read it.");
    match patient.troubles("config refused").as_deref() {
        // The next start would take it, wrong as it is.
        Some([refusal, ..]) => {
            CONFIG.problem(format!("{edited} {refusal} Then run `pilotlight reload`."))
        }
        _ => CONFIG.note(format!("{edited} `pilotlight reload` applies the change.")),
    }
}

fn holds_secret(Config { mqtt, http, .. }: &Config) -> bool {
    let in_url = mqtt.url.as_ref().is_some_and(|url| url.password.is_some());
    in_url || mqtt.password.is_some() || http.api_key.is_some()
}

fn exposure(file: &Path, secret: &str) -> Option<Finding> {
    let real = file.canonicalize().ok()?;
    let modes = real.ancestors().map(|it| Some(it.metadata().ok()?.mode()));
    let file = file.display();
    is_public(&modes.collect::<Option<Vec<_>>>()?).then(|| {
        CONFIG.problem(format!(
            "{file} holds {secret}, and every user can read it. Run `chmod o-rwx {file}`, and see that the daemon's user or group owns it."
        ))
    })
}

/// `modes` are the file's, and then those of the folders above it.
fn is_public(modes: &[u32]) -> bool {
    matches!(modes, [file, folders @ ..]
        if file & 0o004 != 0 && folders.iter().all(|folder| folder & 0o001 != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_folder_keeps_an_open_file_private() {
        assert!(is_public(&[0o644, 0o711, 0o755]));
        assert!(!is_public(&[0o644, 0o750, 0o755]));
        assert!(!is_public(&[0o640, 0o755, 0o755]));
    }
}
