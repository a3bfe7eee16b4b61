//! The suite on other CPUs. qemu hides the features that each lacks, and raises SIGILL on them as it
//! would. Each test runs this program again, on the one kernel set that its CPU should pick.

use std::process::Command;

use crate::backends::KERNELS;

/// If this is set, each CPU runs the whole suite instead of [`SHARE`].
const WHOLE: &str = "PILOTLIGHT_TEST_WHOLE";

/// Filters for the tests that an emulator runs in seconds. Between them they reach every kernel.
const SHARE: &[&str] = &[
    "brief::",
    "suite::tables_of_every_format",
    "suite::a_nan_in_any_tensor_is",
    "suite::layers::a_nan_in_any_tensor_of",
    "suite::layers::every_form_of_combine",
    "suite::layers::a_window_moves_on",
    "experts::suite::tokens_are_generated",
    "experts::suite::experts_follow",
    "recurrent::suite::cells_of_awkward_shapes",
    "recurrent::suite::state_that_is_not_finite",
];

/// `suite` starts this program on some CPU.
#[track_caller]
fn conforms(suite: &mut Command, kernels: &str) {
    suite.env(KERNELS, kernels).arg("--test-threads=1");
    let expected = if std::env::var_os(WHOLE).is_some() {
        // These start simulated cards.
        suite.args(["--skip=simulated::", "--skip=experts::counts::"]);
        &["suite::", "same_bytes::"]
    } else {
        suite.args(SHARE);
        SHARE
    };
    let output = suite.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}:\n{printed}", output.status);
    for filter in expected {
        let ran = printed.contains(&format!("\ntest {filter}"));
        assert!(ran, "no test's name starts with {filter}:\n{printed}");
    }
}

#[cfg(target_arch = "x86_64")]
mod with_qemu {
    use super::*;

    fn on(cpu: &str) -> Command {
        let mut qemu = Command::new("qemu-x86_64");
        qemu.args(["-cpu", cpu])
            .arg(std::env::current_exe().unwrap());
        qemu
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn qemu64_conforms() {
        conforms(&mut on("qemu64"), "portable");
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn nehalem_conforms() {
        conforms(&mut on("Nehalem"), "sse");
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn sandy_bridge_conforms_without_f16c() {
        conforms(&mut on("SandyBridge"), "avx");
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn ivy_bridge_conforms() {
        conforms(&mut on("IvyBridge"), "avx");
    }

    #[test]
    #[ignore = "needs qemu-user"]
    fn haswell_conforms() {
        conforms(&mut on("Haswell"), "avx2");
    }
}

mod with_arm {
    use super::*;
    use crate::arm;

    fn on(cpu: &str) -> Command {
        let mut qemu = Command::new("qemu-aarch64");
        qemu.args(["-L", arm::LIBRARIES, "-cpu", cpu])
            .arg(arm::program("conformance"));
        qemu
    }

    #[test]
    #[ignore = "needs qemu-user and a Rust for aarch64"]
    fn cortex_a72_conforms() {
        conforms(&mut on("cortex-a72"), "neon");
    }

    #[test]
    #[ignore = "needs qemu-user and a Rust for aarch64"]
    fn cortex_a76_conforms() {
        conforms(&mut on("cortex-a76"), "neon-dot");
    }
}
