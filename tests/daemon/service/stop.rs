//! A stop lets answers finish. `faults` has the end of the grace.

use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal};
use serde_json::json;

use super::serve;
use crate::harness::{Daemon, Home, ROOMY, assert_error, endless, signal, wait_for};

const UNHURRIED: [&str; 4] = [
    "--set",
    "limits.stop_grace=1h",
    "--set",
    "worker.patience=170",
];

fn wait_for_drain(daemon: &Daemon) {
    wait_for("the stop", || {
        daemon.log().contains("Stopping.").then_some(())
    });
}

#[test]
fn ctrl_c_lets_a_running_answer_finish_and_refuses_new_requests() {
    let home = Home::new();
    let mut command = serve(&home);
    command.args(UNHURRIED).process_group(0);
    let mut daemon = Daemon::spawn(home, command);
    let request = json!({"prompt": "hi", "max_tokens": 40, "ignore_eos": true, "temperature": 0});
    let whole = daemon.ask(request.clone());

    // Holds the answer back until the stop has begun.
    let worker = daemon.worker();
    signal(worker, Signal::STOP);
    let mut client = daemon.begin(&request);
    daemon.wait_for_load(1, 0);
    let group = Pid::from_child(&daemon.process.0);
    rustix::process::kill_process_group(group, Signal::INT).unwrap();
    wait_for_drain(&daemon);
    assert_error(&daemon.ask(request), "interrupted", "takes no new requests");

    signal(worker, Signal::CONT);
    let done = client.last();
    assert_eq!(
        (&done["text"], &done["recoveries"]),
        (&whole["text"], &json!(0))
    );
    assert!(wait_for("the exit", || daemon.process.0.try_wait().unwrap()).success());
}

#[test]
fn a_second_signal_ends_the_grace() {
    let mut daemon = Daemon::babbling(&[&ROOMY[..], &UNHURRIED].concat());
    let mut client = daemon.begin(&endless("a"));
    client.event();
    signal(daemon.process.0.id(), Signal::TERM);
    wait_for_drain(&daemon);
    assert!(daemon.stop(Signal::TERM).success());
    assert_error(&client.last(), "interrupted", "Send it again");
}
