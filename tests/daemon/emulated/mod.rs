//! Other CPUs. qemu hides the features that each lacks, and raises SIGILL on them as it would.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Daemon, Home};
use crate::quantize::Q8_0;
use crate::tiny::{Tiny, words};

/// An emulator is slow, and the more so beside other tests.
const PATIENT: [&str; 2] = ["--set", "worker.patience=170"];

/// One quantized matrix brings in the integer kernels. More would let rounding add up.
fn model() -> Vec<u8> {
    let mut model = Tiny::babbling();
    model.tensor("output").kind = Q8_0;
    model.bytes()
}

/// Builds a C file of this folder, and gives the setting that preloads it.
fn preload(home: &Home, architecture: &str, name: &str) -> String {
    let source = format!(
        "{}/tests/daemon/emulated/{name}.c",
        env!("CARGO_MANIFEST_DIR")
    );
    let library = home.path(&format!("{name}.so"));
    let mut gcc = Command::new(format!("{architecture}-linux-gnu-gcc"));
    gcc.args(["-shared", "-fPIC", "-Wall", "-Werror", &source]);
    gcc.arg(format!("-DQEMU=\"qemu-{architecture}\""));
    assert!(gcc.arg("-o").arg(&library).status().unwrap().success());
    format!("LD_PRELOAD={}", library.display())
}

/// A daemon that runs on `cpu`, as do all the processes that it starts.
fn serve(architecture: &str, binary: &Path, cpu: &str, arguments: &[&str]) -> Daemon {
    let home = Home::new();
    let mut qemu = home.command(format!("qemu-{architecture}"));
    qemu.env("QEMU_CPU", cpu);
    if architecture == "aarch64" {
        qemu.env("QEMU_LD_PREFIX", crate::arm::LIBRARIES);
    }
    qemu.args(["-E", &preload(&home, architecture, "follow_exec")]);
    qemu.arg(binary)
        .args(["serve", "--threads", "2", "--model"]);
    qemu.arg(home.write("tiny.gguf", model()));
    qemu.args(PATIENT).args(arguments);
    Daemon::spawn(home, qemu)
}

/// The model must answer and score as it does on this machine. Gives the CPU's status after that.
#[track_caller]
fn answers(daemon: &Daemon) -> Value {
    let native = Daemon::serving(model(), &[]);
    let chat = json!({"prompt": "Hello", "temperature": 0, "max_tokens": 8});
    let [ours, theirs] = [daemon, &native].map(|daemon| daemon.ask(chat.clone()));
    assert!(
        ours["text"]
            .as_str()
            .is_some_and(|text| text.contains(" w")),
        "{ours}"
    );
    for field in ["text", "notes"] {
        assert_eq!(ours[field], theirs[field], "{ours}");
    }

    let score = json!({"op": "score", "raw": words(0, 40)});
    let [ours, theirs] = [daemon, &native].map(|daemon| daemon.ask(score.clone()));
    for index in 0..39 {
        let [ours, theirs] = [&ours, &theirs].map(|it| it["logprobs"][index].as_f64().unwrap());
        assert!((ours - theirs).abs() < 0.05, "{ours} against {theirs}");
    }

    let worker = fs::read_link(format!("/proc/{}/exe", daemon.worker())).unwrap();
    assert!(worker.to_string_lossy().contains("/qemu-"), "{worker:?}");
    daemon.status()["devices"][0].take()
}

#[track_caller]
fn assert_picks(daemon: &Daemon, kernels: &str) {
    let cpu = answers(daemon);
    assert!(cpu["kernels"] == kernels && cpu["restarts"] == 0, "{cpu}");
}

/// The first worker dies of an instruction in the `claimed` kernels, and the request does not notice.
#[track_caller]
fn assert_recovers(daemon: &Daemon, claimed: &str, lower: &str) {
    let cpu = answers(daemon);
    assert!(cpu["kernels"] == lower && cpu["restarts"] == 1, "{cpu}");
    let words = format!("the {claimed} kernels met an illegal instruction");
    assert!(
        cpu["reason"].as_str().is_some_and(|it| it.contains(&words)),
        "{cpu}"
    );
}

#[cfg(target_arch = "x86_64")]
mod with_qemu {
    use super::*;
    use crate::harness::BINARY;

    fn on(cpu: &str) -> Daemon {
        serve("x86_64", BINARY.as_ref(), cpu, &[])
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn each_cpu_answers_with_its_own_kernel_set() {
        for (cpu, kernels) in [
            ("qemu64", "portable"),
            ("Nehalem", "sse"),
            ("SandyBridge", "avx"),
            ("IvyBridge", "avx"),
            ("Haswell", "avx2"),
        ] {
            println!("On {cpu}");
            assert_picks(&on(cpu), kernels);
        }
    }

    /// Every real CPU with AVX has SSE4.1, so detection takes that for granted. This one refuses it.
    #[test]
    #[ignore = "needs qemu-user"]
    fn a_worker_whose_cpu_claims_avx_and_has_only_part_of_it_recovers_one_set_lower() {
        let wrapper = json!(["qemu-x86_64", "-cpu", "IvyBridge,-sse4.1"]);
        let wrapper = format!("worker.wrapper={wrapper}");
        let daemon = Daemon::serving(model(), &[PATIENT, ["--set", &wrapper]].concat());
        assert_recovers(&daemon, "avx", "sse");
    }
}

mod with_arm {
    use super::*;
    use crate::arm;

    #[test]
    #[ignore = "needs qemu-user and a Rust for aarch64"]
    fn each_cpu_answers_with_its_own_kernel_set() {
        for (cpu, kernels) in [("cortex-a72", "neon"), ("cortex-a76", "neon-dot")] {
            println!("On {cpu}");
            assert_picks(
                &serve("aarch64", &arm::program("pilotlight"), cpu, &[]),
                kernels,
            );
        }
    }

    #[test]
    #[ignore = "needs qemu-user and a Rust for aarch64"]
    fn a_worker_on_a_pi_4_that_is_told_it_is_on_a_pi_5_recovers_one_set_lower() {
        let (binary, folder) = (arm::program("pilotlight"), Home::new());
        let claim = preload(&folder, "aarch64", "claim_dot");
        // Under qemu the daemon's entry in /proc is qemu's, so the wrapper names the binary itself.
        let worker = r#"exec qemu-aarch64 -cpu cortex-a72 -E "$0" "$1" worker"#;
        let wrapper = format!(
            "worker.wrapper={}",
            json!(["sh", "-c", worker, claim, binary])
        );
        let daemon = serve("aarch64", &binary, "cortex-a76", &["--set", &wrapper]);
        assert_recovers(&daemon, "neon-dot", "neon");
    }
}
