//! Pilotlight: a language-model service for home servers. `docs/architecture.md` is the map.

mod actors;
mod api;
mod cli;
mod config;
mod doctor;
mod frontends;
mod host;
mod library;
mod model;
mod policy;
mod state;
mod text;
mod worker;

fn main() -> std::process::ExitCode {
    cli::run()
}
