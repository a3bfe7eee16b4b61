//! The daemon's side of being a service, with the test in systemd's place.

mod confinement;
mod log;
mod notify;
mod secrets;
mod sockets;
mod stop;

use std::process::Command;

use crate::harness::{BINARY, Home};
use crate::tiny::Tiny;

const SERVE: [&str; 5] = ["serve", "--threads", "1", "--model", "tiny.gguf"];

pub fn serve(home: &Home) -> Command {
    home.write("tiny.gguf", Tiny::babbling().bytes());
    let mut command = home.command(BINARY);
    command.args(SERVE);
    command
}
