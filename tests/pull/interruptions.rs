//! Downloads that are stopped, dropped, stalled or spoilt.

use std::fs;

use crate::home::Home;
use crate::hub::{Fault, Hub, REPO, gguf};

const FILE: &str = "chat-Q4_K_M.gguf";
const SIZE: usize = 400_000;
const HALF: usize = SIZE / 2;

fn model() -> Vec<u8> {
    gguf(1, SIZE)
}

fn failing(faults: impl IntoIterator<Item = Fault>) -> (Hub, Home) {
    let hub = Hub::serving([(FILE, model())]);
    hub.fail(faults);
    let home = Home::new(&hub);
    (hub, home)
}

/// A user whose pull was killed half way.
fn stopped_half_way() -> (Hub, Home) {
    let (hub, home) = failing([Fault::Hold(HALF)]);
    let pull = home.start(&["pull", REPO]);
    home.wait_for_bytes(HALF);
    drop(pull);
    (hub, home)
}

#[test]
fn a_pull_stopped_half_way_is_not_installed_and_resumes() {
    let (hub, home) = stopped_half_way();
    let list = home
        .run(&["list"])
        .succeeds()
        .says("Acme/Chat:Q4_K_M is unfinished");
    assert_eq!(list.stdout, "");
    home.pull(REPO).succeeds();
    assert_eq!(hub.downloads(), [0, HALF]);
    home.holds(&model());
}

#[test]
fn a_server_that_ignores_range_restarts_the_file() {
    let (hub, home) = stopped_half_way();
    hub.fail([Fault::IgnoreRange]);
    home.pull(REPO).succeeds().says("cannot resume");
    assert_eq!(hub.downloads(), [0, HALF]);
    home.holds(&model());
}

#[test]
fn a_notice_in_place_of_the_file_costs_nothing_that_was_fetched() {
    for (kind, sized, cause) in [
        ("text/html; charset=utf-8", true, "a web page"),
        ("text/html", false, "a web page"),
        ("text/plain", true, "the answer has 21 bytes"),
        ("text/plain", false, "closed early"),
    ] {
        let (hub, home) = stopped_half_way();
        hub.fail([Fault::Notice { kind, sized }]);
        let pulled = home.pull(REPO).succeeds().says(cause);
        assert!(!pulled.stderr.contains("checksum"), "{}", pulled.stderr);
        assert_eq!(hub.downloads(), [0, HALF, HALF]);
        home.holds(&model());
    }
}

#[test]
fn a_file_that_changed_since_the_stop_starts_again() {
    let (hub, home) = stopped_half_way();
    hub.state().files.insert(FILE.into(), gguf(2, SIZE));
    home.pull(REPO).succeeds();
    assert_eq!(hub.downloads(), [0, 0]);
    home.holds(&gguf(2, SIZE));
}

#[test]
fn a_file_that_changes_during_the_pull_starts_again() {
    for newer in [gguf(2, SIZE), gguf(2, SIZE + 4096)] {
        let (hub, home) = failing([Fault::Drop(HALF), Fault::Replace(newer.clone())]);
        home.pull(REPO).succeeds();
        assert_eq!(hub.downloads(), [0, HALF, 0]);
        home.holds(&newer);
    }
}

#[test]
fn a_kept_part_that_was_spoilt_is_fetched_again() {
    let (_hub, home) = stopped_half_way();
    fs::write(&home.files("gguf")[0], vec![0; HALF]).unwrap();
    home.pull(REPO).succeeds().says("once more");
    home.holds(&model());
}

#[test]
fn one_wrong_byte_is_never_installed() {
    let (_hub, home) = failing([Fault::WrongByte, Fault::WrongByte]);
    home.pull(REPO)
        .fails()
        .says("chat-Q4_K_M.gguf does not match its published checksum");
    assert!(home.listed("name").is_empty());
    assert!(home.files("gguf").is_empty());
}

#[test]
fn dropped_connections_are_resumed_for_as_long_as_they_make_progress() {
    let (hub, home) = failing((0..10).map(|_| Fault::Drop(1000)));
    home.pull(REPO).succeeds().says("Trying again");
    assert_eq!(hub.downloads(), Vec::from_iter((0..=10_000).step_by(1000)));
    home.holds(&model());
}

#[test]
fn a_stalled_connection_is_replaced() {
    let (hub, home) = failing([Fault::Hold(HALF)]);
    let home = home.with("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    home.pull(REPO).succeeds().says("timeout");
    assert_eq!(hub.downloads().last(), Some(&HALF));
    home.holds(&model());
}

#[test]
fn a_server_that_keeps_failing_ends_the_pull_and_the_part_is_kept() {
    let (hub, home) = failing([Fault::Drop(HALF)]);
    hub.fail((0..8).map(|_| Fault::Status(503)));
    home.pull(REPO)
        .fails()
        .says("503")
        .says("Pulling again goes on");
    hub.fail([Fault::Status(429)]);
    home.pull(REPO).succeeds();
    assert_eq!(hub.downloads().last(), Some(&HALF));
    home.holds(&model());
}

#[test]
fn a_second_pull_waits_for_the_first_and_rm_is_refused() {
    let (hub, home) = failing([Fault::Hold(HALF)]);
    let first = home.start(&["pull", REPO]);
    home.wait_for_bytes(HALF);
    let mut second = home.start(&["pull", REPO]);
    assert!(second.first_note().starts_with("Waiting for another pull"));
    home.run(&["rm", REPO]).fails().says("is being pulled");
    hub.release();
    first.wait().succeeds();
    second.wait().succeeds().says("up to date");
    assert_eq!(hub.downloads(), [0]);
    home.holds(&model());
}

#[test]
fn rm_clears_an_unfinished_download() {
    let (_hub, home) = stopped_half_way();
    let removed = home.run(&["rm", REPO]).succeeds();
    assert_eq!(
        removed.stdout,
        "Cleared the unfinished download of Acme/Chat:Q4_K_M (195.3 KiB).\n"
    );
    assert!(home.files("gguf").is_empty());
}

#[test]
fn rm_clears_an_unfinished_update_before_the_model() {
    for name in [REPO, "Acme/Chat:Q4_K_M"] {
        let (hub, home) = failing([]);
        home.pull(REPO).succeeds();
        hub.state().files.insert(FILE.into(), gguf(2, SIZE));
        hub.fail([Fault::Hold(HALF)]);
        let pull = home.start(&["pull", REPO]);
        home.wait_for_bytes(HALF);
        drop(pull);

        let said = home.run(&["rm", name]).succeeds().stdout;
        assert!(said.contains("stays installed; a second `rm`"), "{said}");
        home.holds(&model());
        home.run(&["rm", name]).succeeds();
        assert!(home.files("gguf").is_empty());
    }
}

#[test]
fn the_installed_version_stays_until_the_new_one_is_sound() {
    let (hub, home) = failing([]);
    home.pull(REPO).succeeds();
    hub.state().files.insert(FILE.into(), gguf(2, SIZE));
    hub.fail([Fault::WrongByte, Fault::WrongByte]);
    home.pull(REPO).fails();
    home.holds(&model());
    home.pull(REPO).succeeds();
    home.holds(&gguf(2, SIZE));
}
