//! `pilotlight list`: the models in the library.

use std::io::{self, Write};

use serde_json::json;

use super::Outcome;
use super::client::{Target, unexpected};
use super::place::Place;
use crate::api::{Bytes, Entry, Event, Inventory};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON list instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    let Inventory {
        models: entries,
        notes,
        ..
    } = match Place::find(&args.target)? {
        Place::Local(library, _) => library.inventory()?,
        Place::Daemon(mut daemon) => match daemon.exchange(json!({"op": "list"}), |_| Ok(()))? {
            Event::Library { inventory, .. } => inventory,
            other => return Err(unexpected(other)),
        },
    };
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&entries)?)?;
    } else if !entries.is_empty() {
        write!(io::stdout(), "{}", table(&entries))?;
    } else if notes.is_empty() {
        eprintln!(
            "The library is empty. Add a model with `pilotlight pull OWNER/REPO`, or with one of the names that `pilotlight aliases` shows."
        );
    }
    for note in notes {
        eprintln!("{note}");
    }
    Ok(())
}

fn table(entries: &[Entry]) -> String {
    let names = entries.iter().map(|entry| entry.name.chars().count());
    let width = names.max().unwrap_or(0);
    let mut table = format!("{:width$}  {:>10}  SOURCE\n", "NAME", "SIZE");
    for entry in entries {
        let source = if entry.converted {
            "safetensors"
        } else {
            "GGUF"
        };
        table += &format!(
            "{:width$}  {:>10}  {source}\n",
            entry.name,
            Bytes(entry.bytes)
        );
    }
    table
}
