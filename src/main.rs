//! Pilotlight: a language-model service for home servers. `docs/architecture.md` is the map.

mod api;
mod cli;
mod config;
mod host;
mod library;
mod model;
mod text;

fn main() -> std::process::ExitCode {
    cli::run()
}
