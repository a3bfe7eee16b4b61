//! A model computes the same on Vulkan, to rounding, however it is placed.

use serde_json::json;

use super::{BOTH, TWO, on};
use crate::gpu::kinds;
use crate::gpu::rig::{F32_ROUNDING, Rig, assert_close, greedy, stages};
use crate::harness::Daemon;
use crate::tiny::words;

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_plan_has_cards_of_both_apis_and_the_cpu() {
    let (model, score) = (kinds::plain(), json!({"op": "score", "raw": words(0, 70)}));
    let on_cpu = Daemon::serving(model.bytes(), &[]).ask(score.clone());
    let rig = Rig::new("sm_70:64", &model).with_vulkan(&[]);
    let daemon = rig.serve(&["--devices", "cpu=1,vulkan:0,cuda:0"]);
    let scores = daemon.ask(score);
    assert_eq!(
        stages(&daemon.status()["models"][0]),
        "cpu=1,vulkan:0=1,cuda:0=1"
    );
    assert_close("on all three", &scores, &on_cpu, F32_ROUNDING);
}

mod with_models {
    use super::*;
    use crate::architectures::{CONTEXT, Expected, for_each_form, on_cpu};
    use crate::gpu::scores::assert_knows_paris;
    use crate::reference::model;

    fn serve(rig: Rig, name: &str, arguments: &[&str]) -> Daemon {
        let path = model(name);
        rig.serve(&[&["--model", path.to_str().unwrap()], &CONTEXT, arguments].concat())
    }

    mod one_device_two_and_one_beside_a_cuda_card_score_as_llama_cpp_and_the_cpu_do {
        use super::*;

        fn check(form: &str) {
            for expected in Expected::of(form) {
                let cpu = on_cpu(&expected.name);
                let on_cpu = expected.check("on the CPU", &cpu);
                for devices in [
                    &["vulkan:0"][..],
                    &["vulkan:0", "vulkan:1"],
                    &["cuda:0", "vulkan:0"],
                ] {
                    let rig = Rig::new("sm_75:500", &kinds::plain()).with_vulkan(&["--cards", TWO]);
                    let list = devices.join(",");
                    let daemon = serve(rig, &expected.name, &["--devices", &list]);
                    let scores = expected.check(&format!("on {list}"), &daemon);
                    assert_eq!(scores["devices"], json!(devices));
                    if expected.name != form {
                        continue;
                    }
                    assert_close(&format!("{form} on {list}"), &scores, &on_cpu, F32_ROUNDING);
                    // Scores come from the kernels for prompts, and answers from those for single tokens.
                    let request = greedy(&expected.tokens[..3], 5);
                    let [ours, cpus] = [&daemon, &cpu].map(|it| it.ask(request.clone()));
                    assert_eq!(
                        (&ours["text"], &ours["devices"]),
                        (&cpus["text"], &json!(devices))
                    );
                }
            }
        }

        for_each_form!(check);
    }

    mod so_does_a_device_that_leaves_experts_to_the_cpu {
        use super::*;

        fn check(form: &str) {
            for expected in Expected::of(form) {
                let arguments = ["--devices", "vulkan:0", "--set", "devices.cpu_experts=all"];
                let daemon = serve(on("software", &kinds::plain()), &expected.name, &arguments);
                let scores = expected.check("with experts on the CPU", &daemon);
                assert_eq!(scores["devices"][0], "vulkan:0");
            }
        }

        for_each_form!(check, with experts);
    }

    #[test]
    #[ignore = "needs lavapipe and the test models"]
    fn smol_gives_a_real_answer_across_two_devices() {
        let daemon = serve(on(TWO, &kinds::plain()), "smol-Q8_0", &BOTH);
        assert_knows_paris(&daemon, ["vulkan:0", "vulkan:1"]);
    }
}
