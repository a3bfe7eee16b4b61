//! `cargo install`, from a clone and from the packaged crates.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use crate::run::{ANSWER, CHECKOUT, SCRATCH, output};
use crate::tiny::Tiny;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// It reuses the dependencies that were built for the tests, and puts its binary where that cannot
/// replace theirs.
fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.env(
        "CARGO_BUILD_BUILD_DIR",
        Path::new(SCRATCH).parent().unwrap(),
    );
    cargo.env("CARGO_TARGET_DIR", format!("{SCRATCH}/target"));
    cargo.env("CARGO_INCREMENTAL", "0").args(arguments);
    cargo
}

/// Cargo locks the folder only while it compiles, and copies the binary out afterwards.
static BUILDING: Mutex<()> = Mutex::new(());

fn install(home: &Path) -> Command {
    let mut cargo = cargo(&["install", "--debug"]);
    // A tiny model can do without, and optimising the kernels would take most of the time.
    cargo.args([
        "--config",
        "profile.dev.package.pilotlight-kernels.opt-level=0",
    ]);
    cargo.args(["--config", "profile.dev.package.pilotlight.debug=false"]);
    cargo.arg("--root").arg(home).current_dir(home);
    cargo
}

fn assert_answers(home: &Path) {
    fs::write(home.join("tiny.gguf"), Tiny::reciting(ANSWER).bytes()).unwrap();
    let mut ask = Command::new(home.join("bin/pilotlight"));
    ask.env_clear().env("HOME", home).current_dir(home);
    ask.args([
        "ask",
        "-m",
        "tiny.gguf",
        "--devices",
        "cpu",
        "--temperature",
        "0",
    ]);
    assert_eq!(
        output(ask.args(["--set", "worker.patience=170", "Hello"])),
        ANSWER
    );
}

#[test]
#[ignore = "needs git, and builds Pilotlight again"]
fn the_last_commit_installs_from_a_clone() {
    let _alone = BUILDING.lock();
    let home = tempfile::tempdir().unwrap();
    // Cargo keeps a copy of each address for ever, so this one does not change.
    let clone = format!("{SCRATCH}/clone");
    let _ = fs::remove_dir_all(&clone);
    output(Command::new("git").args(["clone", "--quiet", CHECKOUT, &clone]));
    let address = format!("file://{clone}");
    output(install(home.path()).args(["--locked", "--git", &address, "pilotlight"]));
    fs::remove_dir_all(clone).unwrap();
    assert_answers(home.path());
}

#[test]
#[ignore = "builds Pilotlight again"]
fn the_packaged_crates_hold_all_that_a_build_needs() {
    let _alone = BUILDING.lock();
    let home = tempfile::tempdir().unwrap();
    // Always the same, so that a build replaces the last. Cargo seeks no workspace above a `target/package`.
    let sources = format!("{SCRATCH}/target/package");
    let _ = fs::remove_dir_all(&sources);
    // No registry has the kernels, so a patch says where they are.
    let patch = |folder: &str| format!("patch.crates-io.pilotlight-kernels.path='{folder}'");
    let mut package = cargo(&["package", "--locked", "--no-verify", "--allow-dirty"]);
    package.args(["-p", "pilotlight-kernels", "-p", "pilotlight"]);
    package.args(["--config", &patch(&format!("{CHECKOUT}/kernels"))]);
    output(package.current_dir(CHECKOUT));

    let [kernels, main] = ["pilotlight-kernels", "pilotlight"].map(|name| {
        let folder = format!("{sources}/{name}-{VERSION}");
        output(Command::new("tar").args(["-xmf", &format!("{folder}.crate"), "-C", &sources]));
        folder
    });
    output(install(home.path()).args(["--locked", "--path", &main, "--config", &patch(&kernels)]));
    fs::remove_dir_all(sources).unwrap();
    assert_answers(home.path());
}
