//! The command line: one file a command.

mod list;
mod pull;
mod rm;
mod settings;
mod tokenize;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// What a command returns. The error is printed as it is, so it must read as a sentence.
type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// A language-model service for home servers
#[derive(Parser)]
#[command(name = "pilotlight", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Download a model from Hugging Face into the library
    Pull(pull::Args),
    /// Show the models in the library
    List(list::Args),
    /// Delete a model, or an unfinished download, from the library
    Rm(rm::Args),
    /// Turn standard input into a JSON list of token ids
    Tokenize(tokenize::Args),
}

pub fn run() -> ExitCode {
    let outcome: Outcome = match Cli::parse().command {
        Command::Pull(args) => pull::run(args),
        Command::List(args) => list::run(args),
        Command::Rm(args) => rm::run(args),
        Command::Tokenize(args) => tokenize::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
