//! `pilotlight restart`: starts a device afresh, without waiting for its next try.

use std::io::{self, Write};

use serde_json::json;

use super::Outcome;
use super::client::{Target, unexpected};
use crate::api::Event;

#[derive(clap::Args)]
pub struct Args {
    /// As `status` shows it, such as cuda:0, vulkan:0 or cpu; or a card's UUID or PCI address
    device: String,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Outcome {
    let request = json!({"op": "restart", "device": args.device});
    match args.target.connect()?.exchange(request, |_| Ok(()))? {
        Event::Restarting { message, .. } => Ok(writeln!(io::stdout(), "{message}")?),
        other => Err(unexpected(other)),
    }
}
