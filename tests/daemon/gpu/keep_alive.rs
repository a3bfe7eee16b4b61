//! Ollama's `keep_alive`, against cards that would fall asleep.

use serde_json::{Value, json};

use super::kinds;
use super::rig::{Rig, device};
use crate::http::monitors::expires_in;
use crate::http::web::{ANY_PORT, Web};

fn drowsy(arguments: &[&str]) -> Web {
    let drowsy = ["--set", "devices.idle_after=0.5s"];
    let rig = Rig::new("sm_70:64,sm_61:64", &kinds::plain());
    Web::of(rig.serve(&[&ANY_PORT, &drowsy, arguments].concat()))
}

fn ask(web: &Web, keep_alive: Value) -> Value {
    let options = json!({"num_predict": 1});
    let request =
        json!({"prompt": "a", "stream": false, "options": options, "keep_alive": keep_alive});
    web.post("/api/generate", &request).json()
}

#[test]
fn a_model_kept_alive_keeps_its_card_awake_until_it_is_let_go() {
    let web = drowsy(&[]);
    let answer = ask(&web, json!(-1.0));
    let card = answer["devices"][0].as_str().unwrap();
    let other = if card == "cuda:0" { "cuda:1" } else { "cuda:0" };
    // The other card is the clock: each time, it wakes and is then idle for long enough.
    for _ in 0..3 {
        device(&web.daemon, other, "asleep");
        web.daemon.ask(json!({"op": "restart", "device": other}));
        device(&web.daemon, other, "ready");
    }
    device(&web.daemon, card, "ready");

    let released = web.post("/api/generate", &json!({"keep_alive": 0})).json();
    assert_eq!(released["done_reason"], "unload");
    device(&web.daemon, card, "asleep");
}

#[test]
fn an_empty_request_wakes_the_card_of_its_model() {
    let web = drowsy(&[]);
    let answer = ask(&web, Value::Null);
    let card = answer["devices"][0].as_str().unwrap();
    device(&web.daemon, card, "asleep");
    let loaded = web.post("/api/generate", &json!({"keep_alive": -1})).json();
    assert_eq!(loaded["done_reason"], "load");
    let running = web.get("/api/ps").json();
    assert!(
        running["models"][0]["size_vram"].as_u64() > Some(0),
        "{running}"
    );
}

#[test]
fn a_model_expires_when_its_card_is_due_to_sleep() {
    let web = drowsy(&["--set", "devices.idle_after=1h"]);
    for (keep_alive, hours) in [("5m", 1), ("3h", 3)] {
        ask(&web, json!(keep_alive));
        let minutes = expires_in(&web).as_secs() / 60;
        assert!(
            (hours * 60 - 4..=hours * 60).contains(&minutes),
            "{minutes}"
        );
    }
}

#[test]
fn the_config_can_let_sleep_win() {
    let web = drowsy(&["--set", "http.keep_awake=false"]);
    let answer = ask(&web, json!("-1m"));
    assert!(answer["notes"].to_string().contains("http.keep_awake"));
    device(
        &web.daemon,
        answer["devices"][0].as_str().unwrap(),
        "asleep",
    );
}
