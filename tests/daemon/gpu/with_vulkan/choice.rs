//! Which Vulkan devices are used, and what is said of the others.

use serde_json::json;

use super::{TWO_RADEONS, on};
use crate::doctor::{DOCTOR, Report};
use crate::gpu::kinds;
use crate::gpu::rig::{Rig, assert_says, device, greedy, set_fault, stages, wait_for_stages};
use crate::harness::{BINARY, wait_for};
use crate::tiny::words;

/// In the slot of the simulator's first card.
const TWIN: [&str; 2] = ["--cards", "discrete:200:1:10de"];

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_software_renderer_is_left_out_and_no_reply_speaks_of_it() {
    let daemon = on("software", &kinds::plain()).serve(&[]);
    let done = daemon.ask(greedy(&words(0, 4), 2));
    assert!(
        done["devices"] == json!(["cpu"]) && done["notes"].is_null(),
        "{done}"
    );
    let status = daemon.status();
    assert_eq!(
        (
            &status["state"],
            status["devices"].as_array().unwrap().len()
        ),
        (&json!("ok"), 1)
    );
    assert_says(&status["left_out"], "software renderer");
    Report::at(&daemon.home, &[]).has("gpu note service", "name vulkan:0 in devices.use");
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn an_integrated_gpu_that_is_slower_than_the_cpu_is_left_out_unless_it_is_named() {
    let rig = on("integrated:2000:33:8086", &kinds::plain());
    let plan = rig.plan(&[]);
    assert_eq!(stages(&plan), "cpu=3");
    assert_says(&plan["reasons"], "% of the CPU's speed");
    // The timing is kept, so the card is not opened again.
    rig.home.write("vulkan-0", "lost");
    assert_eq!(rig.plan(&[])["reasons"], plan["reasons"]);

    rig.home.write("vulkan-0", "");
    let named = rig.plan(&["--devices", "vulkan:0"]);
    assert_eq!(stages(&named), "vulkan:0=3");
    assert_says(&named["reasons"], "vulkan:0 has the host's memory");
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn cards_are_filled_by_their_budgets_with_or_without_the_extension() {
    // With this context the model takes over 30 MiB.
    let cards = "discrete:26:33:1002,discrete:26:34:1002";
    for options in [&[][..], &["--plain"]] {
        let rig = on(cards, &kinds::plain()).with_vulkan(options);
        let daemon = rig.serve(&["--context", "40000"]);
        let done = daemon.ask(greedy(&words(0, 20), 3));
        assert_eq!(done["devices"], json!(["vulkan:0", "vulkan:1"]), "{done}");
        wait_for("the memory to be taken", || {
            let memory = device(&daemon, "vulkan:0", "ready")["memory"].take();
            (memory["free"].as_f64()? < 0.8 * memory["total"].as_f64()?).then_some(())
        });
    }
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn a_card_that_both_apis_see_goes_to_cuda_unless_it_is_too_old() {
    for (card, expected) in [("sm_70:200", "cuda:0=3"), ("sm_52:200", "vulkan:0=3")] {
        let daemon = Rig::new(card, &kinds::plain())
            .with_vulkan(&TWIN)
            .serve(&[]);
        wait_for_stages(&daemon, expected);
        let devices = daemon.status()["devices"].take();
        let workers = devices
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["pid"].is_u64());
        assert_eq!(workers.count(), 2, "{devices}");
    }
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn vulkan_stands_in_while_cuda_cannot_start_on_a_card_and_then_gives_it_back() {
    let rig = Rig::new("sm_70:200", &kinds::plain()).with_vulkan(&TWIN);
    set_fault(&rig.home, 0, "init:999");
    let daemon = rig.serve(&[]);
    let runs_on = |id: &str| {
        wait_for(id, || {
            (daemon.ask(greedy(&words(0, 4), 2))["devices"] == json!([id])).then_some(())
        });
    };
    runs_on("vulkan:0");
    let stand_in = device(&daemon, "vulkan:0", "ready")["pid"]
        .as_u64()
        .unwrap();

    set_fault(&daemon.home, 0, "");
    daemon.ask(json!({"op": "restart", "device": "cuda:0"}));
    runs_on("cuda:0");
    wait_for_stages(&daemon, "cuda:0=3");
    wait_for("its worker to end", || {
        crate::harness::has_ended(stand_in as u32).then_some(())
    });
    assert_says(&daemon.status()["left_out"], "the same card as cuda:0");
}

#[test]
#[ignore = "needs lavapipe; tests/run provides it"]
fn doctor_lists_the_cards_and_knows_a_loader_with_no_driver() {
    let rig = on(TWO_RADEONS, &kinds::plain());
    Report::of(rig.command(&[BINARY]).args(DOCTOR))
        .has("gpu ok command", "at 0000:21:00.0")
        .has("gpu ok command", "vulkan:1");
    let mut without = rig.command(&["env", "VK_ICD_FILENAMES=/nowhere.json", BINARY]);
    Report::of(without.args(DOCTOR).args(["--set", "devices.use=vulkan"]))
        .has("gpu problem command", "apt install mesa-vulkan-drivers");
}
