//! Vulkan cards that fail under running answers, and come back.

use rustix::process::Signal;
use serde_json::json;

use super::{BOTH, TWO_RADEONS, on};
use crate::gpu::failover::Stream;
use crate::gpu::kinds;
use crate::gpu::rig::{assert_follows, assert_says, device, greedy, wait_for_stages};
use crate::harness::{Daemon, Home, signal, wait_for};
use crate::tiny::words;

const CONTEXT: [&str; 2] = ["--context", "40000"];
const RADEON: &str = "discrete:200:33:1002";
const SPLIT: &str = "vulkan:0=2,vulkan:1=1";

fn set_fault(home: &Home, card: usize, fault: &str) {
    home.write(&format!("vulkan-{card}"), fault);
}

/// Fills lavapipe's cache. It compiles as it first runs a kernel, and dressed as a card gets no
/// allowance for that.
fn warm_up() {
    let daemon = on(RADEON, &kinds::plain()).serve(&[]);
    assert_eq!(
        daemon.ask(greedy(&words(0, 70), 5))["devices"],
        json!(["vulkan:0"])
    );
}

/// `strike` is given each card in turn, with its worker. `sign` is what the history must say.
fn survive(sign: &str, patience: u32, strike: impl Fn(&Daemon, usize, u32)) {
    warm_up();
    let cpu = Daemon::serving(kinds::plain().bytes(), &CONTEXT);
    let patience = ["--set", &format!("worker.patience={patience}")];
    let daemon = on(TWO_RADEONS, &kinds::plain()).serve(&[CONTEXT, BOTH, patience].concat());
    wait_for_stages(&daemon, SPLIT);

    for card in [1, 0] {
        let (id, old) = (format!("vulkan:{card}"), worker(&daemon, card));
        let mut endless = Stream::begin(&daemon, words(card as u64, 70), 30_000);
        (0..5).for_each(|_| endless.hear_one());
        strike(&daemon, card, old);
        wait_for(sign, || {
            let history = daemon.status()["history"].take();
            let mut incidents = history.as_array().unwrap().iter();
            let found =
                incidents.any(|it| it["device"] == id && it["reason"].to_string().contains(sign));
            found.then_some(())
        });
        (0..5).for_each(|_| endless.hear_one());
        set_fault(&daemon.home, card, "");
        wait_for("a new worker", || {
            (worker(&daemon, card) != old).then_some(())
        });
        wait_for_stages(&daemon, SPLIT);

        endless.client.send(&json!({"op": "cancel", "id": "a"}));
        let done = endless.finish_replaying(&cpu, 0);
        assert!(done["recoveries"].as_u64() >= Some(1), "{done}");
        let prompt = words(7 + card as u64, 20);
        let after = daemon.ask(greedy(&prompt, 10));
        assert_eq!(after["devices"], json!(["vulkan:0", "vulkan:1"]));
        assert_follows(&cpu, &prompt, &after);
    }
}

fn worker(daemon: &Daemon, card: usize) -> u32 {
    let status = device(daemon, &format!("vulkan:{card}"), "ready");
    status["pid"].as_u64().unwrap() as u32
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_answer_outlasts_the_killing_of_either_worker() {
    survive("SIGKILL", 170, |_, _, pid| signal(pid, Signal::KILL));
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_answer_outlasts_the_stopping_of_either_worker() {
    survive("no progress", 4, |_, _, pid| signal(pid, Signal::STOP));
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_answer_outlasts_the_loss_of_either_device() {
    survive("Vulkan error -4 (device lost)", 170, |daemon, card, _| {
        set_fault(&daemon.home, card, "lost");
        device(daemon, &format!("vulkan:{card}"), "unavailable");
    });
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_answer_outlasts_a_reset_that_the_driver_does_not_report() {
    survive("as done that was not", 170, |daemon, card, _| {
        set_fault(&daemon.home, card, "dropped")
    });
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_answer_outlasts_a_hang_of_either_device() {
    survive("no progress", 4, |daemon, card, _| {
        set_fault(&daemon.home, card, "hang")
    });
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_slow_upload_is_no_hang() {
    warm_up();
    let rig = on(RADEON, &kinds::plain());
    set_fault(&rig.home, 0, "slow");
    let daemon = rig.serve(&["--set", "worker.patience=3"]);
    let is_uploading = || daemon.status()["devices"][0]["upload"].is_object();
    wait_for("the upload", || is_uploading().then_some(()));
    let start = std::time::Instant::now();
    wait_for("its end", || (!is_uploading()).then_some(()));
    println!("The upload took {:.1?}.", start.elapsed());
    assert!(start.elapsed().as_secs() > 3, "the upload was not slow");

    let done = daemon.ask(greedy(&words(0, 4), 1));
    assert_eq!(done["devices"], json!(["vulkan:0"]), "{done}");
    assert_eq!(daemon.status()["history"], json!([]));
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_card_whose_dot_products_are_wrong_multiplies_floats_and_says_so() {
    let model = kinds::solar();
    let rig = on(RADEON, &model);
    set_fault(&rig.home, 0, "wrong-dot");
    let daemon = rig.serve(&[]);
    let status = device(&daemon, "vulkan:0", "ready");
    assert_eq!(status["kernels"], "vulkan-plain");
    assert_says(
        &status["reason"],
        "integer dot products compute wrong numbers",
    );
    assert_eq!(
        daemon.ask(greedy(&words(0, 20), 3))["devices"],
        json!(["vulkan:0"])
    );
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_idle_card_sleeps_and_its_next_worker_finds_the_pipeline_cache() {
    let rig = on(RADEON, &kinds::plain()).with_vulkan(&["--trace"]);
    let daemon = rig.serve(&["--set", "devices.idle_after=0.3"]);
    device(&daemon, "vulkan:0", "asleep");
    assert!(!daemon.log().contains("restored cache"));
    assert_eq!(
        daemon.ask(greedy(&words(0, 20), 3))["devices"],
        json!(["vulkan:0"])
    );
    assert_says(daemon.log(), "restored cache");
}
