//! `pilotlight tokenize`: standard input to a JSON list of token ids.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use super::Outcome;
use super::settings::Settings;
use crate::api::Count;
use crate::library::{Library, names_a_file};
use crate::model::gguf;
use crate::text::Tokenizer;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, or a model in the library; only its vocabulary is read
    #[arg(short, long, value_name = "NAME_OR_FILE")]
    model: String,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args) -> Outcome {
    let path = match names_a_file(&args.model) {
        true => PathBuf::from(args.model),
        false => {
            Library::new(&args.settings.load()?.state_dir())
                .find(&args.model)?
                .path
        }
    };
    let metadata = gguf::read_metadata(&path)?;
    let tokenizer = Tokenizer::new(&metadata).map_err(|problem| problem.in_file(&path))?;
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input).map_err(|error| {
        format!("Standard input cannot be read: {error}. Pipe in the text, or redirect a file.")
    })?;
    let text = str::from_utf8(&input).map_err(|error| {
        let byte = Count(error.valid_up_to() + 1);
        format!("The input is not UTF-8 text: byte {byte} is wrong. Convert it to UTF-8.")
    })?;
    let ids = serde_json::to_string(&tokenizer.encode(text))?;
    Ok(writeln!(io::stdout(), "{ids}")?)
}
