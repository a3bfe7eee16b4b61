//! Older CPUs. qemu hides their missing features, and raises SIGILL on them as they would.

#![cfg(target_arch = "x86_64")]

use serde_json::json;

use crate::harness::Daemon;
use crate::tiny::words;

#[test]
#[ignore = "needs qemu-user"]
fn each_cpu_gets_a_kernel_set_that_it_has_and_the_same_scores() {
    let score = json!({"op": "score", "raw": words(0, 40)});
    let native = Daemon::babbling(&[]).ask(score.clone());
    for (cpu, kernels) in [
        ("qemu64", "portable"),
        ("IvyBridge", "avx"),
        ("Haswell", "avx2"),
    ] {
        let daemon =
            Daemon::babbling(&["--set", &format!("worker.wrapper=qemu-x86_64 -cpu {cpu}")]);
        let scores = daemon.ask(score.clone());
        let device = &daemon.status()["devices"][0];
        assert_eq!(
            (&device["kernels"], &device["restarts"]),
            (&json!(kernels), &json!(0)),
            "{cpu}"
        );
        for index in 0..39 {
            let (ours, native) = (
                scores["logprobs"][index].as_f64().unwrap(),
                native["logprobs"][index].as_f64().unwrap(),
            );
            assert!(
                (ours - native).abs() < 0.05,
                "{cpu}: {ours} against {native}"
            );
        }
    }
}
