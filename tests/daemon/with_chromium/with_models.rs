//! A real model. The picture in the README is this test's `target/tmp/page.png`.

use std::path::Path;

use serde_json::json;

use super::machine::{break_card, wait_for_lanes};
use super::{converse, open};
use crate::gpu::rig::{Rig, assert_says, set_fault};
use crate::http::web::{ANY_PORT, Web};
use crate::tiny::Tiny;

const LAYERS: usize = 30;
const ON_CARD: usize = 21;

/// Every answer comes while the card is away, so no speed on the page is the simulator's.
#[test]
#[ignore = "needs Chromium and the test models"]
fn smollm2_answers_while_its_card_is_away() {
    let models = std::env::var_os("PILOTLIGHT_TEST_MODELS").expect("tests/run sets it");
    let rig = Rig::new("sm_70:1024", &Tiny::babbling());
    let model = rig.home.path("SmolLM2-135M-Instruct.gguf");
    std::fs::copy(Path::new(&models).join("smol-Q8_0.gguf"), &model).unwrap();
    let split = format!("devices.use=cuda:0={ON_CARD},cpu={}", LAYERS - ON_CARD);
    let whole = [&["cpu"; LAYERS - ON_CARD][..], &["cuda:0"; ON_CARD]].concat();
    let arguments = [
        ANY_PORT,
        ["--model", model.to_str().unwrap()],
        ["--context", "1024"],
        ["--set", &split],
    ];
    let web = Web::of(rig.serve(arguments.as_flattened()));
    let browser = open(&web);
    browser.prefer("dark");
    wait_for_lanes(&browser, &whole);

    break_card(&web.daemon, 0);
    wait_for_lanes(&browser, &["cpu"; LAYERS]);
    for number in 0..12 {
        let request = json!({"prompt": format!("Count from {number}."), "max_tokens": 6});
        assert_eq!(web.daemon.ask(request)["devices"], json!(["cpu"]));
    }
    let questions = [
        "In one sentence, what is a home server good for?",
        "In one sentence, why should I make backups?",
        "What is the capital of Portugal?",
    ];
    for question in questions {
        assert!(!converse(&browser, question).is_empty());
        assert_says(browser.text(".answer:last-child .figures"), "on cpu");
        let notes = browser.each(".answer:last-child .note", "it.textContent");
        assert_says(json!(notes), "cuda:0");
    }

    set_fault(&web.daemon.home, 0, "");
    // By now its next try may be minutes away.
    web.daemon.ask(json!({"op": "restart", "device": "cuda:0"}));
    wait_for_lanes(&browser, &whole);
    browser.wait_for_text("#state", "All is well");
    browser.resize(1280, 850);
    browser.photograph("page");
}
