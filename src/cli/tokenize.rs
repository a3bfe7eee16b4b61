//! `pilotlight tokenize`: standard input to a JSON list of token ids.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use super::Outcome;
use crate::api::Count;
use crate::model::gguf;
use crate::text::Tokenizer;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file; only its vocabulary is read
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
}

pub fn run(args: Args) -> Outcome {
    let metadata = gguf::read_metadata(&args.model)?;
    let tokenizer = Tokenizer::new(&metadata).map_err(|problem| problem.in_file(&args.model))?;
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input).map_err(|error| {
        format!("Standard input cannot be read: {error}. Pipe in the text, or redirect a file.")
    })?;
    let text = str::from_utf8(&input).map_err(|error| {
        let byte = Count(error.valid_up_to() + 1);
        format!("The input is not UTF-8 text: byte {byte} is wrong. Convert it to UTF-8.")
    })?;
    let ids = serde_json::to_string(&tokenizer.encode(text))?;
    match writeln!(io::stdout(), "{ids}") {
        // A reader such as `head` may leave once it has seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(format!(
            "The ids cannot be written: {error}. Check where standard output goes."
        ))?,
        _ => Ok(()),
    }
}
