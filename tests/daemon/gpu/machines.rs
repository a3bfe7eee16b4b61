//! Three real machines with no flag, each with a tiny model of its kind. A card has the same share
//! of what that model needs as the real card has of the real one's needs.

use serde_json::{Value, json};

use super::kinds;
use super::rig::{
    QUANTIZED_ROUNDING, Rig, assert_close, assert_says, device, greedy, needs, stages,
};
use crate::harness::Daemon;
use crate::reference::logprobs;
use crate::tiny::{Tiny, words};

/// Scores a prompt and answers it, as the CPU does and with no fault. Gives the `done` event.
fn check(daemon: &Daemon, model: &Tiny, prompt: usize, devices: &[&str]) -> Value {
    let prompt = words(0, prompt);
    let done = daemon.ask(greedy(&prompt, 4));
    assert_eq!(
        (
            &done["usage"]["completion"],
            &done["devices"],
            &done["recoveries"]
        ),
        (&json!(4), &json!(devices), &json!(0)),
        "{done}"
    );
    let cpu = Daemon::serving(model.bytes(), &[]);
    assert_likeliest(&cpu, prompt, done["text"].as_str().unwrap());

    let score = json!({"op": "score", "raw": words(1, 40)});
    let (ours, on_cpu) = (daemon.ask(score.clone()), cpu.ask(score));
    let status = daemon.status();
    assert_close(
        &stages(&status["models"][0]),
        &ours,
        &on_cpu,
        QUANTIZED_ROUNDING,
    );
    assert_eq!(status["state"], "ok");
    done
}

/// Each word of an answer is the CPU's choice, or so near it that rounding decides.
fn assert_likeliest(cpu: &Daemon, mut tokens: Vec<u32>, answer: &str) {
    let last_score = |tokens: &[u32], last: u32| {
        let scores = cpu.ask(json!({"op": "score", "raw": ([tokens, &[last]].concat())}));
        let best = scores["best"][tokens.len() - 1].as_u64().unwrap();
        (logprobs(&scores)[tokens.len() - 1], best as u32)
    };
    let chosen = answer.split(" w").skip(1).map(|id| id.parse().unwrap());
    assert_eq!(chosen.clone().count(), 4, "{answer}");
    for token in chosen {
        let (ours, best) = last_score(&tokens, token);
        assert!(token == best || last_score(&tokens, best).0 - ours < 3.0 * QUANTIZED_ROUNDING);
        tokens.push(token);
    }
}

#[cfg(target_arch = "x86_64")]
mod with_qemu {
    use super::*;
    use crate::harness::BINARY;

    #[test]
    #[ignore = "needs qemu-user"]
    fn a_1080_ti_beside_an_ivy_bridge_takes_most_of_llama_2() {
        let model = kinds::llama2();
        let [weights, state, scratch] = needs(&model);
        // The scratch of a 128-token step, which is nothing to a real card, is much to this one.
        let gpus = format!("sm_61:{}", 0.9 * (weights + state) + scratch / 4.0);
        let rig = Rig::new(&gpus, &model);
        // Under qemu the daemon's entry in /proc is qemu's, so the wrapper names the binary itself.
        let worker = format!("exec qemu-x86_64 -cpu IvyBridge '{BINARY}' worker");
        let wrapper = format!("worker.wrapper={}", json!(["sh", "-c", worker]));
        let command = rig.command(&[
            "qemu-x86_64",
            "-cpu",
            "IvyBridge",
            BINARY,
            "serve",
            "--set",
            &wrapper,
        ]);
        let daemon = Daemon::spawn(rig.home, command);

        let done = check(&daemon, &model, 10, &["cuda:0", "cpu"]);
        assert_says(&done["notes"], "on the CPU, which is slower");
        assert_says(daemon.log(), "on cuda:0");
        assert_eq!(device(&daemon, "cuda:0", "ready")["kernels"], "sm_61-dp4a");
        assert_eq!(device(&daemon, "cpu", "ready")["kernels"], "avx");
        let stages = &daemon.status()["models"][0]["stages"];
        assert!(stages[0]["device"] == "cpu" && stages[1]["layers"].as_u64() > Some(4));
    }
}

#[test]
fn two_2070s_share_solar() {
    let model = kinds::solar();
    let free = 0.93 * needs(&model).iter().sum::<f64>();
    let daemon = Rig::new(&format!("sm_75:{free},sm_75:{free}"), &model).serve(&[]);
    let done = check(&daemon, &model, 40, &["cuda:0", "cuda:1"]);
    assert!(done["notes"].is_null());
    assert_eq!(stages(&daemon.status()["models"][0]), "cuda:0=2,cuda:1=2");
    assert_eq!(device(&daemon, "cuda:1", "ready")["kernels"], "sm_75-mma");
}

#[test]
fn one_of_two_busy_v100s_takes_llama_3_1_and_a_long_prompt() {
    let model = kinds::llama31();
    let free = 1.9 * needs(&model).iter().sum::<f64>();
    let daemon = Rig::new(&format!("sm_70:{free},sm_70:{free}"), &model).serve(&[]);
    // Two whole steps, and a part of one.
    check(&daemon, &model, 1100, &["cuda:0"]);
    assert_eq!(daemon.ask(json!({"op": "plan"}))["step"], 512);
    assert_eq!(device(&daemon, "cuda:0", "ready")["kernels"], "sm_70-dp4a");
}
