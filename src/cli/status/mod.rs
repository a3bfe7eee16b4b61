//! `pilotlight status`: what runs where, and what is wrong.

mod text;
mod watch;

use std::io::{self, Write};
use std::time::Duration;

use super::Outcome;
use super::client::Target;
use crate::api::{Event, Reply};

/// A status takes milliseconds, but a daemon that this command has woken must start first.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Print the `status` event
    #[arg(long)]
    json: bool,
    /// Keep it up to date until Ctrl-C; with --json, print a line for each change
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    if args.watch {
        return watch::run(&args);
    }
    let mut daemon = args.target.connect()?;
    daemon.socket().set_read_timeout(Some(PATIENCE))?;
    let status = daemon.status()?;
    let text = match args.json {
        true => json(Event::Status(status)),
        false => text::describe(&status),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn json(event: Event) -> String {
    Reply { id: None, event }.to_json() + "\n"
}
