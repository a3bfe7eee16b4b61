//! What the log says of requests and workers, and what it keeps to itself.

use serde_json::json;

use crate::harness::{Daemon, assert_error, wait_for};
use crate::tiny::Tiny;

/// The log after a request that is answered, and one whose error quotes it.
fn log_with(arguments: &[&str]) -> String {
    let daemon = Daemon::serving(Tiny::reciting("Fudge.").bytes(), arguments);
    let done = daemon.ask(json!({"id": "a\nerror: b", "prompt": "Rhubarb?"}));
    assert_eq!(done["text"], "Fudge.");
    let wrong = daemon.ask(json!({"id": 7, "prompt": "hi", "max_tokens": "Quince"}));
    assert_error(&wrong, "bad_request", "Quince");

    let (log, usage) = (daemon.log(), &done["usage"]);
    let (prompt, completion) = (&usage["prompt"], &usage["completion"]);
    let ending = format!(
        r#"Request "a\nerror: b" to tiny is done (stop): {prompt} tokens in (0 cached), {completion} out"#
    );
    for line in [
        &ending,
        "tokens/s, on cpu.",
        "Request 7 failed (bad_request)",
    ] {
        assert!(log.contains(line), "{line}");
    }
    log
}

#[test]
fn each_request_has_a_line_and_its_text_is_logged_only_when_asked_for() {
    let discreet = log_with(&["--set", "log.level=debug"]);
    let open = log_with(&["--set", "log.prompts=yes"]);
    for text in ["Rhubarb", "Fudge", "Quince"] {
        assert!(!discreet.contains(text) && open.contains(text), "{text}");
    }
}

#[test]
fn a_flood_of_bad_requests_does_not_fill_the_log() {
    let daemon = Daemon::babbling(&[]);
    let mut client = daemon.connect();
    client.write("{\n".repeat(200));
    (0..200).for_each(|_| assert_eq!(client.event()["code"], "bad_request"));
    assert_eq!(daemon.log().matches("failed (bad_request)").count(), 60);
}

#[test]
fn what_a_worker_prints_is_logged_with_its_device() {
    let wrapper = r#"worker.wrapper=["sh", "-c", "echo Ouch >&2; exec \"$@\"", "sh"]"#;
    let daemon = Daemon::babbling(&["--set", wrapper]);
    let line = "warning: The worker for cpu says: Ouch\n";
    wait_for(line, || daemon.log().contains(line).then_some(()));
}
