//! `pilotlight completions`: a script that teaches a shell the commands and their flags.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that is to read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args) -> Outcome {
    // The generator would offer the hidden commands too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    let mut command = clap::Command::new("pilotlight")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned());
    // It also panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "pilotlight", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
