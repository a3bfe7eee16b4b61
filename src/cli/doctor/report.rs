//! The findings, for people and for programs.

use console::style;
use serde_json::json;

use crate::api::{Checkup, Finding, Level, Subject, View};
use crate::cli::terminal::{hanging, harmless};
use crate::host;

/// The width of the three columns before a message.
const MARGIN: usize = 31;

pub fn json(findings: &[Finding], service: Option<&Checkup>) -> String {
    let report = json!({
        "problems": count(findings, Level::Problem),
        "command": {"version": env!("CARGO_PKG_VERSION"), "user": host::own_user()},
        "service": service.map(|it| json!({"version": it.version, "user": it.user})),
        "findings": findings,
    });
    report.to_string()
}

pub fn text(findings: &[Finding], service: Option<&Checkup>) -> String {
    let you = format!(
        "\"you\" is this command's, as the user {}",
        host::own_user()
    );
    let mut text = match service {
        Some(Checkup { user, .. }) => format!(
            "Views: \"service\" is the daemon's, as the user {};\n       {you}.\n\n",
            harmless(user)
        ),
        None => format!("Views: {you}. No daemon gave its own.\n\n"),
    };
    let mut last = None;
    for finding in findings {
        let is_first = last.replace(finding.subject) != Some(finding.subject);
        let subject = style(if is_first { title(finding.subject) } else { "" }).bold();
        let level = match finding.level {
            Level::Ok => style("ok").green(),
            Level::Note => style("note").yellow(),
            Level::Problem => style("PROBLEM").red().bold(),
        };
        let view = style(match finding.view {
            View::Command => "you",
            View::Service => "service",
        });
        let message = hanging(&harmless(&finding.message), MARGIN);
        text += &format!("{subject:13}{level:9}{:9}{message}\n", view.dim());
    }
    let [problems, notes] =
        [(Level::Problem, "problem"), (Level::Note, "note")].map(|(level, noun)| {
            match count(findings, level) {
                0 => format!("no {noun}s"),
                1 => format!("1 {noun}"),
                many => format!("{many} {noun}s"),
            }
        });
    format!("{text}\nFound {problems} and {notes}.")
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings.iter().filter(|it| it.level == level).count()
}

fn title(subject: Subject) -> &'static str {
    match subject {
        Subject::Service => "Service",
        Subject::Config => "Config",
        Subject::Cpu => "CPU",
        Subject::Memory => "Memory",
        Subject::Gpu => "GPU",
        Subject::Driver => "Driver",
        Subject::Permissions => "Permissions",
        Subject::Models => "Models",
        Subject::Ports => "Ports",
        Subject::Broker => "Broker",
    }
}
