//! A model computes the same, to rounding, however it is placed.

use serde_json::json;

use super::kinds;
use super::rig::{
    F32_ROUNDING, QUANTIZED_ROUNDING, Rig, assert_close, assert_says, greedy, stages,
};
use crate::harness::Daemon;
use crate::reference::model;
use crate::tiny::{Tiny, words};

/// The cards, and the devices that the layers are shared among.
const PLACEMENTS: [(&str, &str, &[&str]); 4] = [
    ("sm_86:64", "auto", &["cuda:0"]),
    ("sm_70:64,sm_70:64", "cuda:0,cuda:1", &["cuda:0", "cuda:1"]),
    (
        "sm_61:64,sm_75:48,sm_90:80",
        "0,1,2",
        &["cuda:0", "cuda:1", "cuda:2"],
    ),
    ("sm_75:64", "cuda:0=2,cpu", &["cuda:0", "cpu"]),
];

fn check(name: &str, model: &Tiny, rounding: f64) {
    let score = json!({"op": "score", "raw": words(0, 70)});
    let on_cpu = Daemon::serving(model.bytes(), &[]).ask(score.clone());
    assert_eq!(on_cpu["devices"], json!(["cpu"]));
    for (gpus, list, devices) in PLACEMENTS {
        let daemon = Rig::new(gpus, model).serve(&["--devices", list]);
        let scores = daemon.ask(score.clone());
        let stages = stages(&daemon.status()["models"][0]);
        assert_close(&format!("{name} as {stages}"), &scores, &on_cpu, rounding);
        assert_eq!(scores["devices"], json!(devices));
    }
}

#[test]
fn an_f32_model_scores_the_same_on_one_two_or_three_cards_and_beside_the_cpu() {
    check("F32", &kinds::plain(), F32_ROUNDING);
}

#[test]
fn so_does_a_quantized_one() {
    check("Q5_K_M", &kinds::solar(), QUANTIZED_ROUNDING);
}

/// Scores come from the kernels for prompts; answers come from those for single tokens.
#[test]
fn answers_are_those_of_the_cpu_too() {
    let (model, request) = (kinds::plain(), greedy(&words(1, 28), 10));
    let on_cpu = Daemon::serving(model.bytes(), &[]).ask(request.clone());
    for (gpus, list, devices) in PLACEMENTS {
        let done = Rig::new(gpus, &model)
            .serve(&["--devices", list])
            .ask(request.clone());
        assert_eq!(
            (&done["text"], &done["devices"]),
            (&on_cpu["text"], &json!(devices)),
            "{done}"
        );
        assert!(done["degraded"] == false && done["notes"].is_null());
    }
}

#[test]
#[ignore = "needs the test models"]
fn smol_gives_a_real_answer_across_two_cards() {
    let path = model("smol-Q8_0");
    let rig = Rig::new("sm_75:130,sm_70:130", &kinds::plain());
    let daemon = rig.serve(&["--model", path.to_str().unwrap(), "--context", "512"]);
    assert_knows_paris(&daemon, ["cuda:0", "cuda:1"]);
}

#[track_caller]
pub fn assert_knows_paris(daemon: &Daemon, devices: [&str; 2]) {
    let question =
        "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n";
    let done = daemon.ask(json!({"raw": question, "max_tokens": 8, "temperature": 0}));
    println!(
        "{}: {}",
        stages(&daemon.status()["models"][0]),
        done["text"]
    );
    assert_says(&done["text"], "Paris");
    assert_eq!(done["devices"], json!(devices));
}
