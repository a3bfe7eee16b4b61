//! What a client may learn of the models on this machine.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A model that a request may name. Making this reads none of its file.
#[derive(Clone, Debug)]
pub struct Listed {
    /// As the config has it, or else its alias, or else its name in the library.
    pub name: String,
    /// As the status has it.
    pub full_name: String,
    /// Zero until the configured model has been pulled.
    pub bytes: u64,
    pub modified: SystemTime,
    /// 64 hexadecimal digits that change when the file does.
    pub version: String,
    pub quant: Option<String>,
}

/// What the header of a model's file says.
#[derive(Clone, Debug)]
pub struct Description {
    pub listed: Listed,
    pub architecture: String,
    pub parameters: u64,
    pub trained_context: Option<u64>,
    pub template: Option<String>,
    pub can_think: bool,
}

/// How far a pull has come with one file, in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PullProgress {
    pub activity: String,
    pub done: u64,
    pub total: u64,
}

/// An installed model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// `owner/repo:QUANT`, or `owner/repo/file.gguf` where the quant does not single it out.
    pub name: String,
    /// The GGUF file, or its first shard. A new version of the model gets a new path.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether it was made here from safetensors.
    pub converted: bool,
}

/// All that a library holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    #[serde(serialize_with = "lossy")]
    pub folder: PathBuf,
    pub models: Vec<Entry>,
    /// Of unreadable repos and unfinished downloads.
    pub notes: Vec<String>,
}

/// What a pull does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Checking,
    Downloading,
    Converting,
}

/// JSON cannot carry a path that is not UTF-8, and an event must not fail to be written.
fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
