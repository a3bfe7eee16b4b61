//! `pilotlight reload`: has the daemon read its config again, and says what came of it.

use std::io::{self, Write};

use serde_json::json;

use super::Outcome;
use super::client::{Target, unexpected};
use crate::api::Event;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    let mut daemon = args.target.connect_despite_config()?;
    match daemon.exchange(json!({"op": "reload"}), |_| Ok(()))? {
        Event::Reloaded(reloaded) => Ok(writeln!(io::stdout(), "{}", reloaded.message)?),
        other => Err(unexpected(other)),
    }
}
