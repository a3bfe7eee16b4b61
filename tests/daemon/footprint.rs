//! What a daemon holds when its work is done.

use serde_json::json;

use crate::harness::{Daemon, wait_for};

/// In KiB.
fn heap(daemon: &Daemon) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.0.id()));
    let status = status.unwrap();
    let (_, rest) = status.split_once("RssAnon:").unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn the_memory_that_large_prompts_took_is_given_back() {
    let daemon = Daemon::babbling(&[]);
    let render = |text: String| daemon.ask(json!({"op": "render", "prompt": text}));
    render("Hi".into());
    let before = heap(&daemon);
    for _ in 0..3 {
        assert_eq!(render("lamp;".repeat(60_000))["event"], "rendered");
    }
    wait_for("the heap to shrink", || {
        (heap(&daemon) < before + 2048).then_some(())
    });
}
