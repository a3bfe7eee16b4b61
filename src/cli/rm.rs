//! `pilotlight rm`: deletes a model, or an unfinished download.

use std::io::{self, Write};

use super::Outcome;
use super::settings::Settings;
use crate::api::Bytes;
use crate::library::{Footprint, Library, ModelName, Removed};

#[derive(clap::Args)]
pub struct Args {
    /// The model, as `list` shows it or as it was pulled
    name: ModelName,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args) -> Outcome {
    let library = Library::new(&args.settings.load()?.state_dir());
    let sized = |Footprint { name, bytes }| format!("{name} ({})", Bytes(bytes));
    let done = match library.remove(&args.name)? {
        Removed::Model(model) => format!("Removed {}.", sized(model)),
        Removed::Repo(repo) => format!("Removed all of {}: its index was damaged.", sized(repo)),
        Removed::Download(download, model) => {
            let rest =
                model.map(|name| format!(" {name} stays installed; a second `rm` removes it."));
            let (download, rest) = (sized(download), rest.unwrap_or_default());
            format!("Cleared the unfinished download of {download}.{rest}")
        }
    };
    Ok(writeln!(io::stdout(), "{done}")?)
}
