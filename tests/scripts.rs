//! `tests/run` and `tests/setup`, with stand-ins for every program that would change the machine.

// Helpers are no less part of a test than the functions that are marked as one.
#![allow(clippy::unwrap_used)]

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

const TESTS: &str = "shared_data::a shared_data::with_python::b with_python::c with_hub::d \
                     with_hub::with_models::e with_qemu::f with_mosquitto::g as_root::h other::i \
                     with_home_assistant::j with_debian::k with_systemd::l \
                     with_arm::m with_debian::with_arm::n with_vulkan::o with_radv::p \
                     with_vulkan::with_old_lavapipe::q";

const HARMLESS: &str = "bash dirname env flock grep mkdir rm sed sha256sum sort tr";

/// A checkout whose scripts find no programs but a few harmless ones, and the stand-ins.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let root = machine.0.path();
        for folder in ["bin", "checkout/tests", "shared/data"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        let path = env::var_os("PATH").unwrap();
        for name in HARMLESS.split(' ') {
            let mut places = env::split_paths(&path).map(|folder| folder.join(name));
            let program = places.find(|place| place.exists()).unwrap();
            symlink(program, root.join("bin").join(name)).unwrap();
        }
        machine.install("checkout/tests/run", include_str!("run"));
        machine.install("checkout/tests/setup", include_str!("setup"));
        machine.stand_in("bin/sudo", r#"[[ $1 == -n ]] || "$@""#);
        machine
    }

    fn stand_in(&self, path: &str, body: &str) {
        self.install(path, &format!("#!/usr/bin/env bash\n{body}\n"));
    }

    /// Another process writes the file. If this one did, a fork on another thread could hold it
    /// open, and it could not be run.
    fn install(&self, path: &str, script: &str) {
        let mut write = Command::new("sh");
        write.args(["-c", r#"printf %s "$1" >"$0" && chmod +x "$0""#]);
        write
            .arg(self.0.path().join(path))
            .arg(script.replace(":/usr/sbin", ""));
        assert!(write.status().unwrap().success());
    }

    /// Whether the command succeeds, and all that it prints.
    fn run(&self, command: &str) -> (bool, String) {
        let root = self.0.path();
        let output = Command::new(root.join("bin/bash"))
            .args(["-c", &format!("{command} 2>&1")])
            .current_dir(root.join("checkout"))
            .env_clear()
            .env("PATH", root.join("bin"))
            .env("HOME", root)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
        )
    }
}

/// A machine that cannot mount, and on which `tests/setup` cannot provide `thing`.
fn lacking(thing: &str) -> Machine {
    let machine = Machine::new();
    machine.stand_in(
        "checkout/tests/setup",
        &format!("echo answer; [[ $1 != {thing} ]]"),
    );
    machine.stand_in("bin/unshare", "exit 1");
    let cargo = format!(r#"[[ $* != *--list* ]] || printf '%s: test\n' {TESTS}"#);
    machine.stand_in("bin/cargo", &cargo);
    machine
}

#[test]
fn a_test_is_left_out_if_any_of_its_needs_is_unmet() {
    for (thing, expected) in [
        ("nothing", "hl"),
        ("hub", "dehl"),
        ("models", "ehil"),
        ("python", "bcehil"),
        ("qemu", "fhl"),
        ("mosquitto", "ghjl"),
        ("home-assistant", "hjl"),
        ("debian", "hkln"),
        ("arm", "hlmn"),
        ("vulkan", "hloq"),
        ("radv", "hlp"),
        ("old-lavapipe", "hlq"),
    ] {
        let (succeeded, said) = lacking(thing).run("tests/run");
        let is_left_out = |test: &char| said.contains(&format!("::{test}: "));
        let left_out: String = ('a'..='q').filter(is_left_out).collect();
        assert_eq!((succeeded, left_out.as_str()), (true, expected), "{said}");
    }
}

#[test]
fn in_ci_a_hub_that_does_not_answer_is_a_failure() {
    let (succeeded, said) = lacking("hub").run("CI=true tests/run");
    assert!(!succeeded && said.contains("with_hub is unmet"), "{said}");
}

#[test]
fn only_a_listing_counts_as_the_hubs_answer() {
    for (curl, answers) in [
        ("echo []", true),
        ("echo '<html>'", false),
        ("exit 6", false),
    ] {
        let machine = Machine::new();
        machine.stand_in("bin/curl", curl);
        let (succeeded, said) = machine.run("tests/setup hub");
        assert_eq!(succeeded, answers, "{said}");
    }
}

#[test]
fn the_brokers_service_is_ended_only_if_setup_installed_it() {
    let machine = Machine::new();
    machine.stand_in("bin/apt-get", "");
    machine.stand_in("bin/systemctl", r#"echo "systemctl $*""#);
    let (succeeded, said) = machine.run("tests/setup mosquitto");
    for words in [
        "systemctl disable mosquitto",
        "systemctl stop mosquitto",
        "Disabled and stopped",
    ] {
        assert!(succeeded && said.contains(words), "{said}");
    }

    machine.stand_in("bin/mosquitto", "");
    let (succeeded, said) = machine.run("tests/setup mosquitto");
    assert!(succeeded && !said.contains("systemctl"), "{said}");
}

/// A machine with qemu and a gcc for aarch64, whose Rust has no library for it until `~/arm` exists.
fn without_rust_for_arm() -> Machine {
    let machine = Machine::new();
    machine.stand_in("bin/qemu-aarch64", "");
    machine.stand_in("bin/aarch64-linux-gnu-gcc", "echo /lib/libc.so");
    machine.stand_in(
        "bin/rustc",
        "[[ $2 == sysroot ]] && echo /own || echo ~/arm",
    );
    machine.stand_in("bin/rustup", "exit 1");
    machine
}

#[test]
fn rust_for_arm_comes_from_rustup_if_it_can() {
    let machine = without_rust_for_arm();
    machine.stand_in("bin/rustup", "mkdir ~/arm");
    machine.stand_in("bin/micromamba", "exit 1");
    assert_eq!(machine.run("tests/setup arm"), (true, "/own/bin\n".into()));
}

#[test]
fn failing_that_the_oldest_rust_comes_from_micromamba_or_the_reason_is_given() {
    let machine = without_rust_for_arm();
    let (succeeded, said) = machine.run("tests/setup arm");
    assert!(!succeeded && said.contains("no micromamba"), "{said}");

    machine.install("checkout/Cargo.toml", "rust-version = \"1.23\"\n");
    machine.stand_in("bin/micromamba", r#"echo "micromamba $*""#);
    let (succeeded, said) = machine.run("tests/setup arm");
    for words in [
        "rust=1.23.0 rust-std-aarch64-unknown-linux-gnu=1.23.0",
        "/.cache/pilotlight-tests/arm-rust/bin\n",
    ] {
        assert!(succeeded && said.contains(words), "{said}");
    }
}
