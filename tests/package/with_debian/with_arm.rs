//! The package for arm64.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::arm;
use crate::run::{assert_says, build_deb, output, package};

fn dpkg_deb(action: &str, package: &Path) -> Command {
    let mut command = Command::new("dpkg-deb");
    command.arg(action).arg(package);
    command
}

/// The mode and the path of each file.
fn files(package: &Path) -> Vec<String> {
    let listing = output(&mut dpkg_deb("--contents", package));
    let entry = |line: &str| format!("{} {}", &line[..10], line.split_once(" ./").unwrap().1);
    listing.lines().map(entry).collect()
}

#[test]
#[ignore = "needs dpkg, qemu-user and a Rust for aarch64"]
fn the_arm64_package_has_the_same_files_and_a_binary_that_a_raspberry_pi_4_runs() {
    let mut build = build_deb();
    let deb = PathBuf::from(output(
        build.arg("--binary").arg(arm::program("pilotlight")),
    ));
    let version = env!("CARGO_PKG_VERSION");
    assert!(deb.ends_with(format!("pilotlight_{version}-1_arm64.deb")));
    let field = |name| output(dpkg_deb("--field", &deb).arg(name));
    assert_eq!(field("Architecture"), "arm64");
    for need in ["libc6 (>= 2.", "libgcc-s1", "ca-certificates"] {
        assert_says(&field("Depends"), need);
    }
    assert_eq!(files(&deb), files(package(1)));

    let tree = tempfile::tempdir().unwrap();
    output(dpkg_deb("--extract", &deb).arg(tree.path()));
    let mut sums = Command::new("sh");
    sums.args(["-c", r#"dpkg-deb --info "$0" md5sums | md5sum --check"#]);
    let checked = output(sums.arg(&deb).current_dir(tree.path()));
    assert_says(&checked, "usr/bin/pilotlight: OK");

    let mut qemu = Command::new("qemu-aarch64");
    qemu.args(["-L", arm::LIBRARIES, "-cpu", "cortex-a72"]);
    qemu.arg(tree.path().join("usr/bin/pilotlight"));
    assert_eq!(
        output(qemu.arg("--version")),
        format!("pilotlight {version}")
    );
}
