//! What systemd does, and does not do, when something fails.

use serde_json::json;

use super::machine::{CONFIG, Machine, SETTINGS, wait_until};
use crate::run::{ANSWER, assert_says};

#[test]
#[ignore = "needs systemd in a container"]
fn a_killed_worker_leaves_the_unit_running_and_fields_in_the_journal() {
    let machine = Machine::serving("log.level = 'debug'");
    let daemon = machine.property("MainPID");
    let (reply, worker) = machine.stalled_answer();
    machine.run(&format!("kill -KILL {worker}"));
    assert_eq!(reply.recoveries(), 1);
    assert_eq!(machine.property("MainPID"), daemon);
    assert_eq!(machine.property("NRestarts"), "0");

    let entry = machine.journal_entry("DEVICE=cpu PRIORITY=4");
    assert_says(entry["MESSAGE"].as_str().unwrap(), "SIGKILL");
    machine.journal_entry("MODEL=tiny");
    let private = json!({"prompt": "The key is under the gnome", "temperature": 0});
    machine.begin(private).recoveries();
    machine
        .begin(json!({"id": "r7", "model": "absent", "prompt": "Hello"}))
        .end();
    machine.journal_entry("REQUEST=r7 ERROR_CODE=model_not_found");
    let journal = machine.run("journalctl --all -o export -u pilotlight");
    assert!(
        !journal.contains("gnome") && !journal.contains(ANSWER),
        "{journal}"
    );
}

#[test]
#[ignore = "needs systemd in a container"]
fn the_watchdog_restarts_a_frozen_daemon() {
    let machine = Machine::bare();
    machine.drop_in("watchdog", "WatchdogSec=8s");
    machine.install_with("");
    let (daemon, fed) = (machine.property("MainPID"), || {
        machine.property("WatchdogTimestampMonotonic")
    });
    let first = fed();
    wait_until("the watchdog to be fed", || fed() != first);
    assert_eq!(machine.property("MainPID"), daemon);

    machine.run(&format!("kill -STOP {daemon}"));
    // The socket is systemd's, so this waits for the next daemon.
    machine.assert_answers();
    assert_eq!(machine.property("NRestarts"), "1");
    assert_says(&machine.run("journalctl -u pilotlight"), "Watchdog timeout");
}

#[test]
#[ignore = "needs systemd in a container"]
fn a_service_that_cannot_start_is_installed_and_tried_until_it_can() {
    let machine = Machine::bare();
    machine.drop_in("hurry", "RestartSec=100ms");
    machine.install_with("cpu.threds = 2");
    // By default systemd gives up after five.
    wait_until("many tries", || {
        machine.property("NRestarts").parse::<u32>().unwrap() > 8
    });
    assert_says(
        &machine.run("journalctl -u pilotlight"),
        "Did you mean \"cpu.threads\"",
    );
    machine.write(CONFIG, SETTINGS);
    machine.wait_for_property("ActiveState", "active");
    machine.assert_answers();
}

#[test]
#[ignore = "needs systemd in a container"]
fn while_another_program_has_ollamas_port_the_socket_answers() {
    let machine = Machine::bare();
    machine.run("systemd-run --unit other --socket-property ListenStream=127.0.0.1:11434 true");
    machine.install_with("http.listen = '127.0.0.1:11434'");
    machine.assert_answers();
    let status = machine.run_as("member", "pilotlight status");
    assert_says(&status, "systemctl disable --now ollama");

    machine.run("systemctl stop other.socket");
    machine
        .run("curl -fs --retry 150 --retry-delay 1 --retry-connrefused 127.0.0.1:11434/api/tags");
    assert_eq!(machine.property("NRestarts"), "0");
}
