//! `pilotlight doctor`: what is wrong, and how to mend it.

mod report;
mod visit;

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use super::client::Target;
use super::{Outcome, serve};
use crate::api::{Checkup, Finding, Level, Subject};
use crate::config::{Config, ConfigError};
use crate::doctor::{self, Patient, Standpoint};
use crate::host;
use visit::Visit;

const SERVICE_CONFIG: &str = "/etc/pilotlight/pilotlight.toml";
const SERVICE_USER: &str = "pilotlight";

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object instead of the report
    #[arg(long)]
    json: bool,
    /// How long the daemon may take to answer; a check may take twice as long
    #[arg(long, value_name = "SECONDS", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome<ExitCode> {
    let limit = Duration::from_secs(args.timeout.into());
    let mut findings = Vec::new();
    let own = match args.target.config() {
        Err(error) if error.is_wrong_usage() => return Err(error.into()),
        own => own,
    };
    // Someone with no settings of their own can only mean the packaged service.
    let packaged = !args.target.is_given()
        && own.as_ref().is_ok_and(|config| config.file().is_none())
        && Path::new(SERVICE_CONFIG).exists();
    let sockets = match &own {
        Ok(config) => config.socket_paths(),
        Err(_) => args.target.usual_sockets(),
    };
    let visit = Visit::pay(sockets, limit);
    findings.extend(visit.judge(packaged));
    let own = own.map_err(|error| findings.push(broken(&error)));

    let service = visit.into_checkup();
    match (&service, own) {
        (Some(checkup), _) => findings.extend(checkup.findings.clone()),
        (None, _) if packaged => findings.extend(examine_package(limit)?),
        (None, Ok(config)) => findings.extend(examine(config, Standpoint::Owner, limit)?),
        (None, Err(())) => findings.extend(examine_machine(limit)?),
    }
    findings.sort_by_key(|finding| finding.subject);

    let text = match args.json {
        true => report::json(&findings, service.as_ref()),
        false => report::text(&findings, service.as_ref()),
    };
    // The exit status holds even where the reader has seen enough.
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    let is_ill = findings.iter().any(|it| it.level == Level::Problem);
    Ok(ExitCode::from(u8::from(is_ill)))
}

fn broken(error: &ConfigError) -> Finding {
    Subject::Config.problem(format!("{error} Mend the file, and run this again."))
}

/// The service's config and library, as far as this user can see them.
fn examine_package(limit: Duration) -> Outcome<Vec<Finding>> {
    let is_owner = host::own_user() == SERVICE_USER;
    let standpoint = match is_owner {
        true => Standpoint::Owner,
        false => Standpoint::Visitor,
    };
    let mut findings = match Config::load(Some(Path::new(SERVICE_CONFIG)), &[]) {
        Ok(config) => examine(config.of_service(), standpoint, limit)?,
        Err(error) => [vec![broken(&error)], examine_machine(limit)?].concat(),
    };
    let denied = io::Error::from(rustix::io::Errno::ACCESS).to_string();
    for finding in findings.iter_mut().filter(|_| !is_owner) {
        if finding.level == Level::Problem && finding.message.contains(&denied) {
            *finding = finding.subject.note(format!(
                "This needs files that you may not read. Run `sudo -u {SERVICE_USER} pilotlight doctor` to check it."
            ));
        }
    }
    findings.dedup();
    Ok(findings)
}

/// What can be said without a config.
fn examine_machine(limit: Duration) -> Outcome<Vec<Finding>> {
    use Subject::{Cpu, Driver, Gpu, Memory};

    let mut findings = examine(Config::default(), Standpoint::Visitor, limit)?;
    findings.retain(|finding| matches!(finding.subject, Cpu | Memory | Gpu | Driver));
    findings.push(Subject::Config.note(
        "Without the config, the models, the state folder, the port and the broker are not checked.",
    ));
    Ok(findings)
}

fn examine(config: Config, standpoint: Standpoint, limit: Duration) -> Outcome<Vec<Finding>> {
    let runtime = serve::runtime()?;
    let Checkup { findings, .. } = runtime.block_on(doctor::examine(Patient {
        config,
        standpoint,
        limit: limit * 2,
    }));
    // A check that has run out of time may never end.
    runtime.shutdown_background();
    Ok(findings)
}
