//! Calling on the daemon, and what its answer or its silence means.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use crate::api::Subject::{Permissions, Service};
use crate::api::{Checkup, Event, Finding, Reply};
use crate::cli::barred;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RESTART: &str = "Restart it (sudo systemctl restart pilotlight)";

pub struct Visit {
    /// The one that led somewhere, or else all that were tried.
    sockets: String,
    reception: Reception,
}

enum Reception {
    Absent,
    /// The socket is there, and nothing listens on it.
    Dead,
    Forbidden(String),
    Silent(Duration),
    Broken(String),
    /// It has a status, and gave this in place of a checkup.
    Declined(String),
    Answered(Checkup),
}

impl Visit {
    pub fn pay(sockets: Vec<PathBuf>, limit: Duration) -> Self {
        let all = Vec::from_iter(sockets.iter().map(|path| path.display().to_string()));
        let mut visit = Self {
            sockets: all.join(" or "),
            reception: Reception::Absent,
        };
        for path in sockets {
            let (sockets, reception) = (path.display().to_string(), call(path, limit));
            match reception {
                Reception::Absent => {}
                Reception::Dead => visit = Self { sockets, reception },
                _ => return Self { sockets, reception },
            }
        }
        visit
    }

    pub fn into_checkup(self) -> Option<Checkup> {
        match self.reception {
            Reception::Answered(checkup) => Some(checkup),
            _ => None,
        }
    }

    /// With `packaged`, a service is installed, and so is meant to run.
    pub fn judge(&self, packaged: bool) -> Vec<Finding> {
        let socket = &self.sockets;
        let finding = match &self.reception {
            Reception::Absent | Reception::Dead if packaged => Service.problem(
                "The service is installed, and is not running. Start it with `sudo systemctl start pilotlight`; `journalctl -u pilotlight` says why it ended.",
            ),
            Reception::Absent => Service.note(format!(
                "No daemon is running on {socket}. `pilotlight serve` starts one; `ask` and `chat` do without."
            )),
            Reception::Dead => Service.problem(format!(
                "Nothing listens on {socket}, as when a daemon has been killed. See its log, and start it again."
            )),
            Reception::Forbidden(why) => Permissions.problem(why),
            Reception::Silent(limit) => Service.problem(format!(
                "The daemon on {socket} did not answer within {} s: it is frozen, starting or very busy. Try a longer --timeout, and see its log; if it fails at each start, `systemctl status pilotlight` says why. {RESTART} if it stays silent.",
                limit.as_secs()
            )),
            Reception::Broken(cause) => Service.problem(format!(
                "The daemon on {socket} cannot be asked: {cause}. Check --socket, and see its log."
            )),
            Reception::Declined(answer) => Service.problem(format!(
                "The daemon on {socket} runs, but did not examine itself. It says: {answer} {RESTART} if it is older than this command."
            )),
            Reception::Answered(Checkup { version, user, .. }) => {
                let running = format!("Pilotlight {version} is running, as the user {user}.");
                let running = match version == VERSION {
                    true => Service.ok(running),
                    false => Service.problem(format!(
                        "{running} This command is {VERSION}. {RESTART}, or use its own command."
                    )),
                };
                let access = Permissions.ok(format!("You may use the socket {socket}."));
                return vec![running, access];
            }
        };
        vec![finding]
    }
}

fn call(path: PathBuf, limit: Duration) -> Reception {
    // Even connecting waits, once a frozen daemon's backlog is full.
    let ((sender, events), socket) = (mpsc::channel(), path.clone());
    std::thread::spawn(move || {
        let converse = || {
            let mut stream = BufReader::new(UnixStream::connect(socket)?);
            for op in ["status", "doctor"] {
                let _ = sender.send(Ok(ask(&mut stream, op)?));
            }
            io::Result::Ok(())
        };
        if let Err(error) = converse() {
            let _ = sender.send(Err(error));
        }
    });
    // A status comes at once, so a frozen daemon is known without the wait that a checkup is allowed.
    let next = |limit| match events.recv_timeout(limit) {
        Ok(event) => event.map_err(|error| refusal(&path, &error)),
        Err(_) => Err(Reception::Silent(limit)),
    };
    match next(limit).and_then(|_| next(limit * 5)) {
        Ok(Event::Checkup(checkup)) => Reception::Answered(checkup),
        Ok(Event::Error(error)) => Reception::Declined(error.message),
        Ok(_) => Reception::Broken("it answered another question".into()),
        Err(reception) => reception,
    }
}

fn ask(stream: &mut BufReader<UnixStream>, op: &str) -> io::Result<Event> {
    let request = format!("{{\"op\": \"{op}\"}}\n");
    stream.get_mut().write_all(request.as_bytes())?;
    let mut line = String::new();
    if stream.read_line(&mut line)? == 0 {
        return Err(io::Error::other("it hung up"));
    }
    Ok(serde_json::from_str::<Reply>(&line)?.event)
}

fn refusal(socket: &Path, error: &io::Error) -> Reception {
    match error.kind() {
        ErrorKind::NotFound => Reception::Absent,
        ErrorKind::ConnectionRefused => Reception::Dead,
        ErrorKind::PermissionDenied => Reception::Forbidden(barred::explain(socket)),
        _ => Reception::Broken(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Level::{Note, Ok, Problem};
    use crate::doctor::assert_findings;

    fn judge(reception: Reception, packaged: bool) -> Vec<Finding> {
        let sockets = "s.sock".into();
        Visit { sockets, reception }.judge(packaged)
    }

    #[test]
    fn only_an_installed_service_must_run_and_in_this_version() {
        assert_findings(&judge(Reception::Absent, false), &[(Note, "serve")]);
        assert_findings(&judge(Reception::Absent, true), &[(Problem, "systemctl")]);
        let old = Reception::Answered(Checkup {
            version: "0.0.1".into(),
            user: "llm".into(),
            findings: Vec::new(),
        });
        assert_findings(&judge(old, true), &[(Problem, "0.0.1"), (Ok, "socket")]);
    }
}
