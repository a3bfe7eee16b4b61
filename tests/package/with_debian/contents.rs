//! The package, unpacked.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::run::{BINARY, CHECKOUT, assert_says, build_deb, outcome, output, package};

fn unpacked() -> TempDir {
    let tree = tempfile::tempdir().unwrap();
    output(
        Command::new("dpkg-deb")
            .arg("-x")
            .args([package(1), tree.path()]),
    );
    tree
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_sandbox_scores_two_or_better() {
    let mut score = Command::new("systemd-analyze");
    score.args(["security", "--offline=true", "--threshold=20"]);
    let table = output(score.arg(format!("{CHECKOUT}/systemd/pilotlight.service")));
    assert_says(&table, "Overall exposure level for pilotlight.service");
}

#[test]
#[ignore = "needs dpkg and man"]
fn every_command_and_every_setting_has_its_man_page() {
    let tree = unpacked();
    let man = |page: &str| {
        let mut man = Command::new("man");
        man.env("MANWIDTH", "200").env("LC_ALL", "C.UTF-8");
        man.args(["--warnings", "--no-justification", "--no-hyphenation"])
            .arg("-M")
            .arg(tree.path().join("usr/share/man"));
        let (succeeded, text, warnings) = outcome(man.arg(page));
        assert!(succeeded && warnings.is_empty(), "{page}: {warnings}");
        text
    };

    let help = output(Command::new(BINARY).arg("--help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name));
    let commands = Vec::from_iter(commands);
    assert!(commands.contains(&"serve"), "{help}");
    for command in commands {
        let page = man(&format!("pilotlight-{command}"));
        assert_says(&page, &format!("pilotlight {command}"));
    }
    assert_says(&man("pilotlight"), "/etc/pilotlight/pilotlight.toml");

    let page = man("pilotlight.toml");
    let config = fs::read_to_string(tree.path().join("etc/pilotlight/pilotlight.toml")).unwrap();
    for line in config.lines().filter(|line| !line.starts_with("# ")) {
        assert_says(
            &page,
            line.trim_start_matches('#').split('=').next().unwrap(),
        );
    }
}

#[test]
#[ignore = "needs dpkg"]
fn the_package_has_completions_and_documents_and_names_its_needs() {
    let tree = unpacked();
    for file in [
        "bash-completion/completions/pilotlight",
        "zsh/vendor-completions/_pilotlight",
        "fish/vendor_completions.d/pilotlight.fish",
        "doc/pilotlight/docs/install.md",
        "doc/pilotlight/changelog.Debian.gz",
    ] {
        let found = tree.path().join("usr/share").join(file).metadata();
        assert!(found.is_ok_and(|file| file.len() > 0), "{file}");
    }
    let copyright = tree.path().join("usr/share/doc/pilotlight/copyright");
    assert_says(&fs::read_to_string(copyright).unwrap(), "  tokio v1.");

    let depends = output(
        Command::new("dpkg-deb")
            .arg("-f")
            .arg(package(1))
            .arg("Depends"),
    );
    assert_says(&depends, "libc6 (>= 2.");
    assert_says(&depends, "ca-certificates");
}

#[test]
#[ignore = "needs dpkg"]
fn a_file_that_is_no_program_is_not_packaged() {
    let readme = format!("{CHECKOUT}/README.md");
    let (succeeded, _, notes) = outcome(build_deb().args(["--binary", &readme]));
    assert!(!succeeded);
    assert_says(&notes, "is no Linux program for amd64 or arm64");
}
