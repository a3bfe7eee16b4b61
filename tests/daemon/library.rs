//! Changes to the library under a daemon that uses it.

use std::fs;

use serde_json::json;

use crate::commands::finish;
use crate::harness::{BINARY, Daemon, Home, assert_error, endless, wait_for};
use crate::hub::{Hub, REPO};
use crate::tiny::Tiny;

/// Whether a process has a model's file mapped or open.
fn holds_a_model(pid: u32) -> bool {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let mut targets = files.filter_map(|file| fs::read_link(file.path()).ok());
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.contains(".gguf") || targets.any(|path| path.to_string_lossy().contains(".gguf"))
}

#[test]
fn the_default_model_is_loaded_when_pulled_and_leaves_after_its_last_answer_when_removed() {
    let hub = Hub::serving([("Chat-Q8_0.gguf", Tiny::babbling().bytes())]);
    let home = Home::new();
    let mut command = home.command(BINARY);
    command.args(["serve", "--threads", "1", "--context", "1000000"]);
    command.args(["--model", REPO, "--set", "pull_at_start=false"]);
    command.env("HF_ENDPOINT", &hub.url);
    let daemon = Daemon::spawn(home, command);
    let run = |words: &[&str]| {
        let mut command = daemon.home.command(BINARY);
        let (status, said, notes) = finish(command.args(words).env_remove("HF_ENDPOINT"));
        assert_eq!(status, 0, "{notes}");
        said
    };
    let wait_until = |state: &str, models: usize| {
        wait_for(state, || {
            let status = daemon.status();
            let loaded = status["models"].as_array().unwrap().len();
            (status["state"] == state && loaded == models).then_some(status)
        })
    };
    wait_until("degraded", 0);
    run(&["pull"]);
    wait_until("ok", 1);

    let mut running = daemon.begin(&endless("long"));
    running.event();
    assert!(run(&["rm", REPO]).contains("default model"));
    wait_until("degraded", 1);
    assert!(holds_a_model(daemon.worker()));
    running.send(&json!({"op": "cancel", "id": "long"}));
    assert_eq!(running.last()["finish"], "cancelled");
    let status = wait_until("degraded", 0);
    assert!(status["reasons"].to_string().contains("pilotlight pull"));
    for pid in [daemon.worker(), daemon.process.0.id()] {
        wait_for("the file to be let go", || {
            (!holds_a_model(pid)).then_some(())
        });
    }
}

#[test]
fn a_name_cannot_reach_outside_the_library() {
    let daemon = Daemon::babbling(&[]);
    let file = daemon.home.path("tiny.gguf");
    for name in ["../..", "a/b/../../../tiny.gguf", file.to_str().unwrap()] {
        let reply = daemon.ask(json!({"op": "rm", "model": name}));
        assert_error(&reply, "model_not_found", "not a model name");
    }
    assert!(file.exists());
    let odd = daemon.ask(json!({"op": "pull", "token": ["hf_secret"]}));
    assert_error(&odd, "bad_request", "token");
    assert!(!odd.to_string().contains("hf_secret"));
}
