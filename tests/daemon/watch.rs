//! `status` on a terminal, and `--watch`.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::Value;

use crate::chat::restart;
use crate::harness::{BINARY, Daemon, Process, signal, wait_for};
use crate::pty::Terminal;

#[test]
fn colour_is_for_a_terminal_without_no_color() {
    let daemon = Daemon::babbling(&[]);
    Terminal::pilotlight(&daemon.home, &["status"]).expect("\x1b[32m");
    let mut command = daemon.home.command(BINARY);
    command.arg("status").env("NO_COLOR", "1");
    let mut plain = Terminal::run(command);
    assert!(!plain.expect("Models").output().contains('\x1b'));
}

#[test]
fn a_watch_redraws_through_a_restart_and_restores_the_screen() {
    let mut daemon = Daemon::babbling(&[]);
    let mut watch = Terminal::pilotlight(&daemon.home, &["status", "--watch"]);
    watch.expect("\x1b[?1049h").expect("3 layers on cpu");
    daemon.stop(Signal::TERM);
    watch.expect("\x1b[H").expect("not running");
    restart(&mut daemon, &[]);
    watch.expect("\x1b[H").expect("3 layers on cpu");
    watch.press("\x03").expect("\x1b[?1049l");
    assert_eq!(watch.exit_status(), Some(0));
}

#[test]
fn a_watch_shows_a_frozen_daemon_on_its_own_screen() {
    let daemon = Daemon::babbling(&[]);
    signal(daemon.process.0.id(), Signal::STOP);
    let mut watch = Terminal::pilotlight(&daemon.home, &["status", "--watch"]);
    watch.expect("\x1b[H").expect("it is frozen");
    signal(daemon.process.0.id(), Signal::CONT);
    watch.expect("3 layers on cpu");
    assert!(!watch.output().contains("note:"));
}

#[test]
fn a_json_watch_prints_a_line_for_each_change() {
    let mut daemon = Daemon::babbling(&[]);
    let file = daemon.home.path("lines");
    let mut command = daemon.home.command(BINARY);
    command.args(["status", "--watch", "--json"]);
    let _watch = Process(
        command
            .stdout(File::create(&file).unwrap())
            .spawn()
            .unwrap(),
    );
    let wait_until = |kind: &str| {
        wait_for(kind, || {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.strip_suffix('\n')?.lines();
            let events = Vec::from_iter(lines.map(|it| serde_json::from_str::<Value>(it).unwrap()));
            (events.last()?["event"] == kind).then_some(events)
        })
    };
    wait_until("status");
    daemon.stop(Signal::KILL);
    wait_until("error");
    restart(&mut daemon, &[]);
    let events = wait_until("status");
    assert!(events.windows(2).all(|pair| pair[0] != pair[1]));
    assert!(events.iter().all(|event| event["uptime"].is_null()));
}
