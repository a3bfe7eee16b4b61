//! Saved state belongs to no device.

use rustix::process::Signal;
use serde_json::json;

use super::rig::{Rig, assert_follows, greedy};
use crate::families;
use crate::harness::Daemon;
use crate::tiny::{Tiny, words};
use crate::warm_start::{Machine, cached};

#[test]
fn what_a_card_made_serves_the_cpu_and_a_card_after_a_restart() {
    for model in [Tiny::babbling(), families::sliding(), families::recurrent()] {
        let (machine, prompt) = (Machine::new(&model), words(0, 270));
        let (request, state) = (greedy(&prompt, 4), machine.0.path("state"));
        let on_card = || {
            Rig::new("sm_70:128", &model).serve(&[
                "--context",
                "512",
                "--state-dir",
                state.to_str().unwrap(),
            ])
        };

        let mut first = on_card();
        for _ in 0..2 {
            assert_eq!(first.ask(request.clone())["devices"], json!(["cuda:0"]));
        }
        first.stop(Signal::TERM);

        let (by_cpu, _) = machine.live(&[], &[&request]);
        let by_card = on_card().ask(request);
        for (done, device) in [(by_cpu, "cpu"), (by_card, "cuda:0")] {
            assert_eq!((cached(&done), &done["devices"]), (269, &json!([device])));
            assert_follows(&Daemon::serving(model.bytes(), &[]), &prompt, &done);
        }
    }
}
