//! Where log lines go: the journal under systemd, and otherwise standard error.
//!
//! A line's key-values become the journal's fields: `device` (a list with commas), `model`, `request`
//! and `error_code`. An empty one is left out.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use log::kv::{self, Key, Source, Value, VisitSource};
use log::{Level, LevelFilter, Log, Metadata, Record};
use systemd_journal_logger::{JournalLog, connected_to_journal};

static PROMPTS: AtomicBool = AtomicBool::new(false);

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
        keep_text_out_of_panics();
    }
}

/// Whether what users and models write may be logged.
pub fn shows_prompts() -> bool {
    PROMPTS.load(Ordering::Relaxed)
}

pub fn show_prompts(shown: bool) {
    PROMPTS.store(shown, Ordering::Relaxed);
}

/// A formatted panic, such as that of a slice within a character, may quote a prompt.
fn keep_text_out_of_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.location() {
        Some(place) if !shows_prompts() && !panic.payload().is::<&str>() => log::error!(
            "Pilotlight panicked at {place}, which is a bug. log.prompts = true logs the message, which may quote a prompt."
        ),
        _ => usual(panic),
    }));
}

#[derive(Default)]
struct Fields(Vec<(String, String)>);

impl Fields {
    fn of(source: &dyn Source) -> Self {
        let mut fields = Self::default();
        // The visitor has no errors.
        let _ = source.visit(&mut fields);
        fields
    }
}

impl VisitSource<'_> for Fields {
    fn visit_pair(&mut self, key: Key, value: Value) -> Result<(), kv::Error> {
        // A field may repeat, and `journalctl DEVICE=cpu` then matches any of its values.
        let value = value.to_string();
        let values = value.split(|c| c == ',' && key.as_str() == "device");
        let values = values.filter(|value| !value.is_empty());
        self.0
            .extend(values.map(|value| (key.to_string(), value.to_owned())));
        Ok(())
    }
}

fn send(journal: &JournalLog, record: &Record) -> std::io::Result<()> {
    let Fields(fields) = Fields::of(record.key_values());
    let fields = Vec::from_iter(fields.iter().map(|(key, value)| (&**key, &**value)));
    journal.journal_send(&record.to_builder().key_values(&&fields[..]).build())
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
                .is_some_and(|journal| send(journal, record).is_ok())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devices_are_split_and_empty_fields_are_left_out() {
        let given = [
            ("device", "cuda:0,cpu"),
            ("model", ""),
            ("request", "a,b\nC=d"),
        ];
        let expected = [("device", "cuda:0"), ("device", "cpu"), given[2]];
        assert_eq!(
            Fields::of(&given).0,
            expected.map(|(key, value)| (key.into(), value.into()))
        );
    }
}
