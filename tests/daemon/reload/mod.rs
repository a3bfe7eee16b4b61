//! A new config for a daemon that is running.

mod engine;
mod http;
mod refusals;

use serde_json::{Value, json};

use crate::harness::{BINARY, Daemon, Home};
use crate::tiny::Tiny;

/// What a test's config has, unless it sets the key itself.
const USUAL: [&str; 4] = [
    "model = 'tiny.gguf'",
    "cpu.threads = 1",
    "context = 1000000",
    // Tests stop a worker to keep an answer running.
    "worker.patience = 170",
];

fn write_config(home: &Home, settings: &str) {
    let key = |line: &str| line.split(' ').next().map(str::to_owned);
    let usual = USUAL.into_iter();
    let usual = usual.filter(|usual| settings.lines().all(|line| key(line) != key(usual)));
    let lines = Vec::from_iter(usual.chain([settings]));
    home.write("config.toml", lines.join("\n"));
}

impl Daemon {
    pub fn configured(model: &Tiny, settings: &str, flags: &[&str]) -> Self {
        let home = Home::new();
        home.write("tiny.gguf", model.bytes());
        write_config(&home, settings);
        let mut command = home.command(BINARY);
        command.args(["serve", "--config"]);
        command.arg(home.path("config.toml")).args(flags);
        Self::spawn(home, command)
    }

    pub fn try_reload(&self, settings: &str) -> Value {
        write_config(&self.home, settings);
        self.ask(json!({"op": "reload"}))
    }

    /// Gives the keys that changed.
    #[track_caller]
    pub fn reload(&self, settings: &str) -> Value {
        let reply = self.try_reload(settings);
        assert_eq!(reply["event"], "reloaded", "{reply}");
        reply["changed"].clone()
    }
}
