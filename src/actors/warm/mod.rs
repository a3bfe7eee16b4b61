//! The warm start's I/O: reused prefixes, in the state folder. All of it blocks, so the scheduler calls
//! it off its task.

mod folder;
mod names;
mod shelf;

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::loader::Weights;
use crate::config::Config;
use crate::policy::Transfer;
use crate::policy::ledger::Refusal;
use crate::state::Prefix;
pub use names::stamp;
use shelf::Shelf;

/// It outlasts a restart of the engine, as work that it has under way does.
pub struct WarmStart {
    path: PathBuf,
    /// It is opened when there is something to read or to write.
    shelf: Mutex<Option<Shelf>>,
    note: Mutex<Option<String>>,
}

/// A loaded model, and its file of state.
pub struct Subject {
    pub weights: Arc<Weights>,
    pub pages: Arc<File>,
}

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error("{0}. Make it writable, or set cache.disk = 0")]
    Io(#[from] io::Error),
    #[error("{}", match .0 {
        Refusal::TooLarge => "the state of one is larger than cache.disk. Raise that",
        Refusal::DiskFull => "its disk is nearly full. Free some room there",
        Refusal::EnoughForToday => "a day's allowance has been written. It goes on tomorrow",
    })]
    Refused(Refusal),
}

impl Subject {
    fn path(&self) -> Vec<u8> {
        let path = &self.weights.path;
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.clone());
        whole.into_os_string().into_vec()
    }

    fn is_unchanged(&self) -> bool {
        stamp(&self.weights.files).is_ok_and(|now| now == self.weights.stamp)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl WarmStart {
    pub fn new(config: &Config) -> Self {
        Self {
            path: config.state_dir().join("warm"),
            shelf: Mutex::default(),
            note: Mutex::default(),
        }
    }

    /// For the status: why the last prefix could not be saved. This does not block.
    pub fn note(&self) -> Option<String> {
        lock(&self.note).clone()
    }

    /// Removes what is too old, or more than `cap` bytes.
    pub fn sweep(&self, cap: u64) {
        if self.path.is_dir() {
            self.with_shelf(|shelf| Ok(shelf.sweep(cap)?));
        }
    }

    pub fn find(&self, subject: &Subject) -> Vec<Arc<Prefix>> {
        let find = || self.with_shelf(|shelf| Ok(shelf.find(subject)?));
        self.path.is_dir().then(find).flatten().unwrap_or_default()
    }

    /// Whether all of it was read.
    pub fn restore(&self, subject: &Subject, transfer: &Transfer) -> bool {
        self.with_shelf(|shelf| Ok(shelf.restore(subject, transfer)?)) == Some(true)
    }

    pub fn save(&self, subject: &Subject, transfer: &Transfer, cap: u64) {
        if self
            .with_shelf(|shelf| shelf.save(subject, transfer, cap))
            .is_some()
        {
            *lock(&self.note) = None;
        }
    }

    /// A failure becomes the note, and is logged once.
    fn with_shelf<T>(&self, work: impl FnOnce(&mut Shelf) -> Result<T, Trouble>) -> Option<T> {
        let mut open = lock(&self.shelf);
        // Someone may have deleted the folder, to be rid of what was in it.
        let shelf = open.take().filter(|_| self.path.is_dir());
        let shelf = shelf.map_or_else(|| Shelf::open(&self.path), Ok);
        let outcome = shelf
            .map_err(Trouble::from)
            .and_then(|it| work(open.insert(it)));
        let note = |trouble| {
            let path = self.path.display();
            let note = format!("Prompts cannot be saved in {path} for a warm start: {trouble}.");
            if lock(&self.note).replace(note.clone()).as_ref() != Some(&note) {
                log::warn!("{note}");
            }
        };
        outcome.map_err(note).ok()
    }
}
