//! Whether the engine can run a model file, as far as that can be told without reading its weights.

use std::path::Path;

use crate::model::gguf::Gguf;
use crate::model::{ModelError, Network, Problem};
use crate::text::Tokenizer;

/// What would keep the daemon from loading the model, if anything. A file that cannot be read, or
/// does not even open as GGUF, is an error.
pub fn obstacle(path: &Path) -> Result<Option<Problem>, ModelError> {
    match load(&Gguf::open(path)?) {
        Err(problem @ Problem::Io(_)) => Err(problem.in_file(path)),
        outcome => Ok(outcome.err()),
    }
}

fn load(file: &Gguf) -> Result<(), Problem> {
    let rows = Network::build(file)?.program.vocabulary;
    Tokenizer::for_weights(&file.metadata, rows).map(drop)
}
