//! Notes for the log, since the clients of these APIs show no fields but their own.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::api::UNPREVENTED;
use crate::host;

/// Bounds both the memory and the lines that a client can cause in a period.
const MAX_NOTES: usize = 256;
const PERIOD: Duration = Duration::from_secs(24 * 3600);

pub(super) struct NoteLog(Mutex<(Instant, HashSet<String>)>);

impl Default for NoteLog {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), HashSet::new())))
    }
}

impl NoteLog {
    /// Logs it once a day. Notes that differ only in their figures count as one.
    pub fn tell(&self, note: &str) {
        let note = match note.contains(UNPREVENTED) && !host::log::shows_prompts() {
            true => "An answer broke its schema. (log.prompts = true logs how.)",
            false => note,
        };
        self.log("An HTTP client", note);
    }

    /// Each address gets a line of its own: clients hide why they were refused, so the log is where
    /// an owner finds the address to allow.
    pub fn tell_at(&self, peer: IpAddr, note: &str) {
        self.log(&format!("The HTTP client at {peer}"), note);
    }

    fn log(&self, whom: &str, note: &str) {
        let (since, told) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if since.elapsed() > PERIOD {
            *since = Instant::now();
            told.clear();
        }
        let words = note.chars().filter(|letter| letter.is_alphabetic());
        if told.len() < MAX_NOTES && told.insert(whom.chars().chain(words.take(256)).collect()) {
            let note = note.replace(char::is_control, " ");
            log::info!("{whom} was told: {note}");
        }
    }
}
