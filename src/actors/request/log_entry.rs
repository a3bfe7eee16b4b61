//! What the log is told of a request. Its text stays out unless `log.prompts` is on.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use log::Level;
use serde_json::json;

use crate::actors::engine::lock;
use crate::api::{Code, DeviceId, Done, Error, Event, RequestId, word_for};
use crate::host;

/// A client in a loop must not use up the journal's allowance, or an SD card.
const LINES_A_MINUTE: u32 = 60;
/// Apart, so that a flood of one kind does not hide the other.
static ENDINGS: Mutex<Allowance> = Mutex::new(Allowance::new());
static FAILURES: Mutex<Allowance> = Mutex::new(Allowance::new());

pub struct LogEntry {
    /// The client's id, or else `#` and a number.
    field: String,
    /// The same, quoted and escaped if it is the client's text.
    name: String,
    model: OnceLock<String>,
}

impl LogEntry {
    /// A request that was not admitted has no number.
    pub fn new(id: Option<&RequestId>, number: Option<u64>) -> Self {
        let (field, name) = match (id, number) {
            (Some(id), _) => (id.text(), json!(id).to_string()),
            (None, Some(number)) => (format!("#{number}"), format!("#{number}")),
            (None, None) => (String::new(), "without an id".into()),
        };
        let model = OnceLock::new();
        Self { field, name, model }
    }

    pub fn uses(&self, model: &str) {
        self.model.get_or_init(|| model.to_owned());
    }

    pub fn prompt(&self, text: &str) {
        if host::log::shows_prompts() {
            self.write(Level::Info, &[], "", &format!("has the prompt {text:?}"));
        }
    }

    pub fn ended(&self, last: &Event) {
        match last {
            Event::Done(done) => self.answered(done),
            Event::Error(error) => self.failed(error),
            Event::Scores(scores) => {
                let news = format!("is done: {} tokens scored", scores.best.len());
                self.write_ending(&scores.devices, &news);
            }
            _ => self.write_ending(&[], "is done"),
        }
    }

    pub fn abandoned(&self) {
        self.write_ending(&[], "is dropped, since its client has left");
    }

    pub fn failed(&self, error: &Error) {
        let Some(left_out) = lock(&FAILURES).spend(Instant::now()) else {
            return;
        };
        // The other messages may quote the request, if only through a template's complaint.
        let (level, is_textless) = match error.code {
            Code::Busy | Code::Timeout | Code::DeviceFailed | Code::Interrupted => {
                (Level::Warn, true)
            }
            Code::OutOfMemory | Code::BadModel => (Level::Warn, false),
            Code::ContextOverflow => (Level::Info, true),
            _ => (Level::Info, false),
        };
        let code = error.code.to_string();
        let why = match is_textless || host::log::shows_prompts() {
            true => error.message.replace(char::is_control, " "),
            false => "Its client was told why; log.prompts = true logs that too.".into(),
        };
        self.write(
            level,
            &[],
            &code,
            &format!("failed ({code}). {why}{left_out}"),
        );
    }

    fn answered(&self, done: &Done) {
        let Done { usage, timing, .. } = done;
        if host::log::shows_prompts() {
            let answer = json!({"thinking": done.thinking, "text": done.text, "tool_calls": done.tool_calls});
            self.write(
                Level::Info,
                &done.devices,
                "",
                &format!("has the answer {answer}"),
            );
        }
        let news = format!(
            "is done ({}): {} tokens in ({} cached), {} out, the first after {:.0} ms, {:.1} tokens/s",
            word_for(&done.finish),
            usage.prompt,
            usage.cached,
            usage.completion,
            timing.first_token_ms,
            timing.tokens_per_second
        );
        self.write_ending(&done.devices, &news);
    }

    fn write_ending(&self, devices: &[DeviceId], news: &str) {
        let Some(left_out) = lock(&ENDINGS).spend(Instant::now()) else {
            return;
        };
        let on = match devices {
            [] => String::new(),
            _ => format!(", on {}", list(devices)),
        };
        self.write(Level::Info, devices, "", &format!("{news}{on}.{left_out}"));
    }

    fn write(&self, level: Level, devices: &[DeviceId], code: &str, news: &str) {
        let (model, devices) = (self.model.get().map_or("", String::as_str), list(devices));
        let to = if model.is_empty() { "" } else { " to " };
        log::log!(
            level, request = self.field.as_str(), model = model, device = devices.as_str(), error_code = code;
            "Request {}{to}{model} {news}", self.name
        );
    }
}

fn list(devices: &[DeviceId]) -> String {
    Vec::from_iter(devices.iter().map(DeviceId::to_string)).join(",")
}

struct Allowance {
    since: Option<Instant>,
    lines: u32,
}

impl Allowance {
    const fn new() -> Self {
        Self {
            since: None,
            lines: 0,
        }
    }

    /// Nothing if the line is to be left out. Otherwise what to add to it about those that are.
    fn spend(&mut self, now: Instant) -> Option<String> {
        let mut missed = 0;
        if (self.since).is_none_or(|since| now - since >= Duration::from_secs(60)) {
            missed = self.lines.saturating_sub(LINES_A_MINUTE);
            (self.since, self.lines) = (Some(now), 0);
        }
        if !host::log::shows_prompts() && !log::log_enabled!(Level::Debug) {
            self.lines += 1;
        }
        match (self.lines, missed) {
            (_, 1..) => Some(format!(
                " {missed} lines like this were left out before it."
            )),
            (..LINES_A_MINUTE, _) => Some(String::new()),
            (LINES_A_MINUTE, _) => {
                Some(" More lines like this are left out for up to a minute.".into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_and_counted() {
        let (mut allowance, start) = (Allowance::new(), Instant::now());
        let lines = Vec::from_iter((0..100).filter_map(|_| allowance.spend(start)));
        assert!(lines.len() == 60 && lines[58].is_empty() && lines[59].contains("left out"));
        let later = allowance.spend(start + Duration::from_secs(60)).unwrap();
        assert!(later.starts_with(" 40 lines"), "{later}");
    }
}
