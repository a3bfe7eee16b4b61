//! What a running daemon says of itself.

use crate::api::{Finding, Level, Status, Subject, Subject::Service as SERVICE};

/// `others` are the findings on all other subjects, which are not repeated.
pub fn examine(status: &Status, others: &[Finding]) -> Vec<Finding> {
    let program = std::fs::read_link("/proc/self/exe").unwrap_or_default();
    let replaced = program.to_string_lossy().ends_with(" (deleted)");
    judge(status, others, replaced)
}

fn judge(status: &Status, others: &[Finding], replaced: bool) -> Vec<Finding> {
    let is_news = |text: &&String| {
        // The cause follows the name of the device or the model, which each subject words its own way.
        let cause = text.split_once(": ").map_or(&***text, |(_, cause)| cause);
        let tells = |it: &Finding| it.level != Level::Ok && it.message.contains(cause);
        !others.iter().any(tells)
    };
    let port_is_told = others
        .iter()
        .any(|it| it.subject == Subject::Ports && it.level == Level::Problem);
    let reasons = status.reasons.iter().filter(is_news);
    let mut findings =
        Vec::from_iter(reasons.map(|it| SERVICE.problem(format!("It is degraded. {it}"))));
    let notes = status.notes.iter().filter(is_news);
    let notes = notes.filter(|note| !(port_is_told && note.contains("http.listen")));
    findings.extend(notes.map(|note| SERVICE.note(note)));
    if replaced {
        findings.push(SERVICE.note(
            "Its program has been replaced since it started. Restart it to run the new one.",
        ));
    }
    findings
}
