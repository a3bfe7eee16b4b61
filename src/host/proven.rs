//! The file of cards that have worked here. `docs/gpu-faults.md` gives its format.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use pilotlight_kernels::gpu::Api;
use serde::{Deserialize, Serialize};

const FORMAT: u64 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// A card that has passed its self-test. A field may be added with a default, but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProvenCard {
    pub uuid: String,
    pub name: String,
    pub pci: String,
    #[serde(default = "cuda")]
    pub api: Api,
    pub ordinal: u32,
    /// `CUDA_VISIBLE_DEVICES`, as it was then.
    #[serde(default)]
    pub mask: Option<String>,
}

fn cuda() -> Api {
    Api::Cuda
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u64,
    cards: Vec<ProvenCard>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProvenError {
    #[error("{} cannot be used ({cause}), so a card that goes missing may not be noticed. Check its folder's permissions and free space, or set state_dir.", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged, so the cards that have worked here are forgotten. Delete it, or the next card that works will replace it.", .0.display())]
    Damaged(PathBuf),
    #[error("{} has format {format}, from a later Pilotlight, and is left alone. A card that goes missing may not be noticed until you upgrade or delete it.", path.display())]
    Later { path: PathBuf, format: u64 },
}

#[derive(Clone)]
pub struct ProvenCards {
    folder: PathBuf,
}

impl ProvenCards {
    pub fn new(state_dir: PathBuf) -> Self {
        Self { folder: state_dir }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join("cards.json")
    }

    pub fn read(&self) -> Result<Vec<ProvenCard>, ProvenError> {
        let (path, mut bytes) = (self.path(), Vec::new());
        match File::open(&path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Ok(_) => {}
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            Err(cause) => return Err(ProvenError::Io { path, cause }),
        }
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        match (json["format"].as_u64(), Contents::deserialize(&json)) {
            (Some(format), _) if format > FORMAT => Err(ProvenError::Later { path, format }),
            (Some(FORMAT), Ok(contents)) => Ok(contents.cards),
            _ => Err(ProvenError::Damaged(path)),
        }
    }

    /// A card that is new here replaces the one that had its slot, or under Vulkan one of its name that
    /// is not among the UUIDs that are `listed`. The file is written only if that changes it.
    pub fn remember(&self, card: ProvenCard, listed: &[String]) -> Result<(), ProvenError> {
        let failed = |cause| ProvenError::Io {
            path: self.path(),
            cause,
        };
        // Two cards get ready at once, and a command may be running a daemon of its own.
        let folder = lock(&self.folder).map_err(failed)?;
        let mut cards = match self.read() {
            Err(ProvenError::Damaged(_)) => Vec::new(),
            cards => cards?,
        };
        match cards.iter_mut().find(|known| known.uuid == card.uuid) {
            Some(known) if *known == card => return Ok(()),
            Some(known) => *known = card,
            None => {
                cards.retain(|it| it.api != card.api || it.pci != card.pci || it.pci.is_empty());
                let has_moved = |it: &ProvenCard| {
                    (it.api, &it.name) == (Api::Vulkan, &card.name) && !listed.contains(&it.uuid)
                };
                if let (Some(old), Api::Vulkan) = (cards.iter().position(has_moved), card.api) {
                    cards.remove(old);
                }
                cards.push(card);
            }
        }
        self.write(cards)
            .and_then(|()| folder.sync_all())
            .map_err(failed)
    }

    fn write(&self, cards: Vec<ProvenCard>) -> io::Result<()> {
        let text = serde_json::to_string_pretty(&Contents {
            format: FORMAT,
            cards,
        })? + "\n";
        let draft = self.path().with_extension("json.new");
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, self.path())
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let folder = File::open(folder)?;
    folder.lock()?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(uuid: &str, pci: &str) -> ProvenCard {
        ProvenCard {
            uuid: uuid.into(),
            name: "card".into(),
            pci: pci.into(),
            api: Api::Cuda,
            ordinal: 0,
            mask: None,
        }
    }

    #[test]
    fn a_new_card_replaces_the_one_in_its_slot_and_one_that_moved_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let file = ProvenCards::new(folder.path().join("state"));
        assert_eq!(file.read().unwrap(), []);
        for (uuid, pci) in [("a", "1"), ("b", "2"), ("c", "3"), ("b", "1"), ("d", "3")] {
            file.remember(card(uuid, pci), &[]).unwrap();
        }
        assert_eq!(
            file.read().unwrap(),
            [card("a", "1"), card("b", "1"), card("d", "3")]
        );
    }

    #[test]
    fn a_card_with_no_api_is_cudas_and_stays_beside_its_vulkan_twin() {
        let folder = tempfile::tempdir().unwrap();
        let file = ProvenCards::new(folder.path().into());
        let text = r#"{"format":1,"cards":[{"uuid":"a","name":"card","pci":"1","ordinal":0}]}"#;
        fs::write(file.path(), text).unwrap();
        let twin = ProvenCard {
            api: Api::Vulkan,
            ..card("b", "1")
        };
        file.remember(twin.clone(), &[]).unwrap();
        assert_eq!(file.read().unwrap(), [card("a", "1"), twin.clone()]);

        let moved = ProvenCard {
            uuid: "c".into(),
            pci: "2".into(),
            ..twin
        };
        file.remember(moved.clone(), &["c".into()]).unwrap();
        assert_eq!(file.read().unwrap(), [card("a", "1"), moved]);
    }

    #[test]
    fn a_damaged_file_is_replaced_and_a_later_one_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let file = ProvenCards::new(folder.path().into());
        for damaged in ["", "[1]", "{\"format\": 1, \"cards\": [{"] {
            fs::write(file.path(), damaged).unwrap();
            assert!(matches!(file.read(), Err(ProvenError::Damaged(_))));
            file.remember(card("a", "1"), &[]).unwrap();
            assert_eq!(file.read().unwrap().len(), 1);
        }
        let later = "{\"format\": 2, \"cards\": {}}";
        fs::write(file.path(), later).unwrap();
        let refusal = file.remember(card("a", "1"), &[]);
        assert!(matches!(refusal, Err(ProvenError::Later { format: 2, .. })));
        assert_eq!(fs::read_to_string(file.path()).unwrap(), later);
    }
}
