//! `pilotlight rm`: deletes a model, or an unfinished download.

use std::io::{self, Write};

use super::Outcome;
use super::settings::Settings;
use crate::api::Bytes;
use crate::library::{Footprint, Library, ModelName};

#[derive(clap::Args)]
pub struct Args {
    /// The model, as `list` shows it or as it was pulled
    name: ModelName,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args) -> Outcome {
    let library = Library::new(&args.settings.load()?.state_dir());
    let Footprint { name, bytes } = library.remove(&args.name)?;
    Ok(writeln!(
        io::stdout(),
        "Removed {name} ({}).",
        Bytes(bytes)
    )?)
}
