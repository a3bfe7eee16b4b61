//! What the library holds of one repo, and which of it a name means.
//!
//! These types are the `index.json` of `docs/models.md`. Later releases must read what this one
//! writes, so a field may be added with a default, but never renamed.

use serde::{Deserialize, Serialize};

use super::checksum::Checksum;
use super::choice::model_key;
use super::name::{ModelName, Variant, is_plain_path};
use super::quant::Quant;

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    pub models: Vec<Record>,
    pub unfinished: Vec<Record>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// Stands for the upstream files that the model is made of, and names its folder.
    pub id: String,
    pub quant: Option<Quant>,
    /// The path in the repo of the GGUF file or its first shard. None for a converted model.
    pub source: Option<String>,
    /// Whether a pull of the bare `owner/repo` chose it.
    pub default: bool,
    /// In shard order. Empty while unfinished.
    pub files: Vec<StoredFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    pub name: String,
    pub bytes: u64,
    pub checksum: Checksum,
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.models.is_empty() && self.unfinished.is_empty()
    }

    /// Whether every path that the records lead to lies within the repo's folder.
    pub fn is_sound(&self) -> bool {
        let mut records = self.models.iter().chain(&self.unfinished);
        records.all(|record| {
            is_id(&record.id) && record.files.iter().all(|file| is_plain_path(&file.name))
        })
    }

    /// The download that `name` means: the one of that very name, or a new version of the model
    /// that it means, or else whichever it selects.
    pub fn download(&self, name: &ModelName) -> Option<&Record> {
        let typed = name.to_string();
        let downloads = || self.unfinished.iter();
        let named = downloads().find(|record| record.name.eq_ignore_ascii_case(&typed));
        named.or_else(|| match select(&self.models, &name.variant) {
            Some(model) => downloads().find(|record| record.is_version_of(model)),
            None => select(&self.unfinished, &name.variant),
        })
    }

    /// Whether a model from another source has the name of `record`.
    pub fn has_namesake_of(&self, record: &Record) -> bool {
        let mut others = self.models.iter().filter(|old| old.source != record.source);
        others.any(|old| old.name.eq_ignore_ascii_case(&record.name))
    }

    /// The models whose files go when `record` is installed.
    pub fn replaced_by(&self, record: &Record) -> Vec<Record> {
        let goes = |old: &&Record| old.id != record.id && old.is_version_of(record);
        self.models.iter().filter(goes).cloned().collect()
    }

    /// Adds a download, in place of any for an older version of the same model.
    pub fn begin(&mut self, record: Record) {
        self.unfinished.retain(|old| !old.is_version_of(&record));
        self.unfinished.push(record);
    }

    /// Adds a model, in place of any older version, whose role as the default it takes over.
    pub fn install(&mut self, mut record: Record) {
        let was_default = |old: &Record| old.default && old.is_version_of(&record);
        record.default |= self.models.iter().any(was_default);
        self.forget(&record);
        for other in &mut self.models {
            other.default &= !record.default;
        }
        self.models.push(record);
    }

    pub fn forget(&mut self, record: &Record) {
        self.models.retain(|old| !old.is_version_of(record));
        self.unfinished.retain(|old| !old.is_version_of(record));
    }
}

impl Record {
    pub fn is_version_of(&self, other: &Self) -> bool {
        self.id == other.id
            || self.name.eq_ignore_ascii_case(&other.name)
            || (self.source.is_some() && self.source == other.source)
    }
}

pub fn is_id(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The record that `variant` means, if that is beyond doubt.
pub fn select<'a>(records: &'a [Record], variant: &Variant) -> Option<&'a Record> {
    let only = |test: &dyn Fn(&Record) -> bool| {
        let mut found = records.iter().filter(|record| test(record));
        found.next().filter(|_| found.next().is_none())
    };
    match variant {
        Variant::Default => only(&|record| record.default).or_else(|| only(&|_| true)),
        Variant::Quant(quant) => {
            let tag = format!(":{quant}");
            let plain =
                |record: &Record| record.quant.as_ref().map(Quant::plain) == Some(quant.as_str());
            only(&|record| record.name.ends_with(&tag))
                .or_else(|| only(&|record| record.quant.as_ref() == Some(quant)))
                .or_else(|| only(&plain))
        }
        Variant::File(path) => {
            let key = Some(model_key(path));
            only(&|record| record.source.as_ref() == Some(path))
                .or_else(|| only(&|record| record.source.as_deref().map(model_key) == key))
        }
    }
}
