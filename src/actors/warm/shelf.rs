//! An open folder, kept in step with its ledger.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::{DRAFT, Folder, PIECE, RECORD, WEAR, size_on_disk};
use super::names::{self, Names};
use super::{Subject, Trouble};
use crate::api::{Bytes, Count};
use crate::policy::Transfer;
use crate::policy::ledger::{Ledger, Maker, Name, Record};
use crate::state::{Piece, Prefix};

/// Above the record of the longest context.
const LARGEST_RECORD: u64 = 32 << 20;
/// A use is put on disk at most once in so many seconds.
const NOTING_EVERY: u64 = 3600;

pub struct Shelf {
    folder: Folder,
    ledger: Ledger,
    /// The contents that go with the stamps of files that have been read.
    hashed: Vec<(u128, u128)>,
}

fn now() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_secs()
}

fn load<T: DeserializeOwned>(folder: &Folder, name: Name, ending: &str) -> io::Result<T> {
    let mut bytes = Vec::new();
    folder.read(name, ending, LARGEST_RECORD, &mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

impl Shelf {
    pub fn open(path: &Path) -> Result<Self, Trouble> {
        let (folder, mut ledger) = (Folder::open(path)?, Ledger::default());
        for (name, last_use) in folder.list(RECORD)? {
            match load(&folder, name, RECORD) {
                Ok(record) => drop(ledger.records.insert(name, Record { last_use, ..record })),
                Err(error) => log::warn!(
                    "A saved prompt in {} was dropped: {error}. It is saved again when it is reused.",
                    path.display()
                ),
            }
        }
        ledger.wear = load(&folder, 0, WEAR).unwrap_or_default();
        let hashed = Vec::new();
        Ok(Self {
            folder,
            ledger,
            hashed,
        })
    }

    pub fn is_in_place(&self) -> bool {
        self.folder.is_in_place()
    }

    pub fn sweep(&mut self, cap: u64) -> io::Result<()> {
        let before = self.ledger.records.len();
        let is_gone = |record: &Record| !Path::new(OsStr::from_bytes(&record.path)).exists();
        self.ledger.expire(now(), cap, is_gone);
        if let count @ 1.. = before - self.ledger.records.len() {
            log::info!(
                "Saved prompts were removed ({count}): they were long unused, their model is gone, or they exceed cache.disk."
            );
        }
        self.remove_strays()
    }

    /// Records go before their pieces, so that none is ever without them.
    fn remove_strays(&self) -> io::Result<()> {
        let needed = self.ledger.files();
        for ending in [RECORD, PIECE, DRAFT] {
            for (name, _) in self.folder.list(ending)? {
                if ending == DRAFT || !needed.contains_key(&name) {
                    self.folder.remove(name, ending)?;
                }
            }
        }
        Ok(())
    }

    /// A record whose files someone has deleted must not pass for a saved prompt.
    fn forget_deleted(&mut self) {
        self.ledger.records.retain(|own, record| {
            let ending = |name| if name == own { RECORD } else { PIECE };
            let mut names = record.files.keys();
            names.all(|name| self.folder.has(*name, ending(name)))
        });
    }

    /// Reads the whole model, unless it has been read since its files last changed.
    fn maker(&mut self, subject: &Subject) -> io::Result<Maker> {
        let (weights, stamp) = (&subject.weights, subject.weights.stamp);
        let recorded = self
            .ledger
            .records
            .values()
            .map(|it| (it.stamp, it.maker.contents));
        let known = recorded
            .chain(self.hashed.iter().copied())
            .find(|it| it.0 == stamp);
        let contents = known.map_or_else(|| names::contents(&weights.files), |it| Ok(it.1))?;
        if known.is_none() && subject.is_unchanged() {
            self.hashed.push((stamp, contents));
        }
        let recipe = names::recipe(&weights.program, weights.sizes.state)?;
        Ok(Maker { recipe, contents })
    }

    /// A model's prefixes, the last used first. Those of what was in its place before are dropped.
    pub fn find(&mut self, subject: &Subject) -> io::Result<Vec<Arc<Prefix>>> {
        let (weights, path) = (&subject.weights, subject.path());
        let recipe = names::recipe(&weights.program, weights.sizes.state)?;
        let may_fit = self
            .ledger
            .records
            .values()
            .any(|it| it.maker.recipe == recipe);
        let maker = may_fit.then(|| self.maker(subject)).transpose()?;
        let fits = |it: &Record| Some(it.maker) == maker && it.prefix.suits(weights.sizes.state);
        let records = &mut self.ledger.records;
        if records
            .extract_if(.., |_, it| it.path == path && !fits(it))
            .count()
            > 0
        {
            log::info!(
                model = weights.name.as_str();
                "{}: its saved prompts were dropped, since they were made with other weights, another context setting or another version of Pilotlight.",
                weights.name
            );
        }
        let mut found = Vec::new();
        for (name, record) in records.iter_mut().filter(|(_, it)| fits(it)) {
            found.push((record.last_use, Arc::clone(&record.prefix)));
            if (record.stamp, &record.path) != (weights.stamp, &path) {
                (record.stamp, record.path) = (weights.stamp, path.clone());
                // If this fails, the next start reads the model again.
                let _ = self.folder.write(*name, RECORD, &encode(record)?);
                let _ = self.folder.set_time(*name, RECORD, record.last_use);
            }
        }
        // A disk that cannot be written can still be read from, and the sweep reports it.
        let _ = self.remove_strays();
        found.sort_by_key(|(last_use, _)| Reverse(*last_use));
        Ok(found.into_iter().map(|(_, prefix)| prefix).collect())
    }

    /// False if the prefix has been dropped, now or since it was found.
    pub fn restore(&mut self, subject: &Subject, transfer: &Transfer) -> io::Result<bool> {
        let names = Names::new(self.maker(subject)?, &transfer.prefix);
        if !self.ledger.records.contains_key(&names.record()) {
            return Ok(false);
        }
        let (model, tokens) = (
            subject.weights.name.as_str(),
            Count(transfer.prefix.tokens.len()),
        );
        let mut buffer = Vec::new();
        for piece in &transfer.pieces {
            let (name, length) = (names.piece(piece), piece.bytes.end - piece.bytes.start);
            if let Err(error) = self.folder.read(name, PIECE, length, &mut buffer) {
                log::warn!(
                    model;
                    "{model}: a saved prompt of {tokens} tokens was dropped: {error}. It is saved again when it is reused."
                );
                let records = &mut self.ledger.records;
                records.retain(|_, record| !record.files.contains_key(&name));
                return self.remove_strays().map(|()| false);
            }
            subject.pages.write_all_at(&buffer, piece.bytes.start)?;
        }
        log::info!(model; "{model}: a prompt of {tokens} tokens was restored from disk.");
        Ok(true)
    }

    pub fn save(
        &mut self,
        subject: &Subject,
        transfer: &Transfer,
        cap: u64,
    ) -> Result<(), Trouble> {
        let maker = self.maker(subject)?;
        // The state may be from the file as it was, or as it is.
        if !subject.is_unchanged() {
            return Ok(());
        }
        self.forget_deleted();
        if let Some(name) = self.ledger.cover(maker, &transfer.prefix) {
            return Ok(self.note_use(name)?);
        }
        let names = Names::new(maker, &transfer.prefix);
        let size = |piece: &Piece| size_on_disk(piece.bytes.end - piece.bytes.start);
        let mut record = Record {
            maker,
            path: subject.path(),
            stamp: subject.weights.stamp,
            prefix: Arc::clone(&transfer.prefix),
            files: (transfer.pieces.iter().map(|it| (names.piece(it), size(it)))).collect(),
            last_use: now(),
        };
        // Its own entry makes it a few bytes longer.
        let own = size_on_disk(encode(&record)?.len() as u64 + 32);
        record.files.insert(names.record(), own);
        let encoded = encode(&record)?;

        let present = self.ledger.files();
        let next = self
            .ledger
            .with(names.record(), record, cap, self.folder.spare()?);
        self.ledger = next.map_err(Trouble::Refused)?;
        let write = || {
            self.remove_strays()?;
            self.folder.write(0, WEAR, &encode(&self.ledger.wear)?)?;
            let (mut buffer, mut written) = (Vec::new(), 0);
            for piece in &transfer.pieces {
                if !present.contains_key(&names.piece(piece)) {
                    buffer.resize((piece.bytes.end - piece.bytes.start) as usize, 0);
                    subject
                        .pages
                        .read_exact_at(&mut buffer, piece.bytes.start)?;
                    piece.blank_rest(&mut buffer, &subject.weights.program.slots);
                    self.folder.write(names.piece(piece), PIECE, &buffer)?;
                    written += buffer.len() as u64;
                }
            }
            self.folder.write(names.record(), RECORD, &encoded)?;
            io::Result::Ok(Bytes(written))
        };
        let written = write().inspect_err(|_| {
            self.ledger.records.remove(&names.record());
            let _ = self.remove_strays();
        })?;
        let (model, tokens) = (
            subject.weights.name.as_str(),
            Count(transfer.prefix.tokens.len()),
        );
        log::info!(model; "{model}: a prompt of {tokens} tokens was saved for the next start ({written}).");
        Ok(())
    }

    fn note_use(&mut self, name: Name) -> io::Result<()> {
        let now = now();
        let record = self.ledger.records.get_mut(&name);
        let before = record.map_or(now, |record| std::mem::replace(&mut record.last_use, now));
        if before / NOTING_EVERY != now / NOTING_EVERY {
            self.folder.set_time(name, RECORD, now)?;
        }
        Ok(())
    }
}
