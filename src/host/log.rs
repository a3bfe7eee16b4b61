//! Where log lines go: the journal under systemd, and otherwise standard error.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};
use systemd_journal_logger::{JournalLog, connected_to_journal};

struct Logger {
    journal: Option<JournalLog>,
}

/// Does nothing the second time.
pub fn start(level: LevelFilter) {
    let journal = connected_to_journal()
        .then(JournalLog::new)
        .and_then(Result::ok);
    if log::set_boxed_logger(Box::new(Logger { journal })).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for Logger {
    /// Libraries log what they were sent, which may be a prompt, and what we already report.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("pilotlight")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata())
            || self
                .journal
                .as_ref()
                .is_some_and(|journal| journal.journal_send(record).is_ok())
        {
            return;
        }
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info => "",
            Level::Debug | Level::Trace => "debug: ",
        };
        // A closed standard error is no reason to stop serving.
        let _ = std::io::stderr().write_all(format!("{prefix}{}\n", record.args()).as_bytes());
    }

    fn flush(&self) {}
}
