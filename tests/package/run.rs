//! Running programs, and building the package.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

pub const BINARY: &str = env!("CARGO_BIN_EXE_pilotlight");
pub const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
/// What the tests' model says. No byte comes twice.
pub const ANSWER: &str = "Quick!";

/// Whether a command succeeds, its standard output, and its standard error.
pub fn outcome(command: &mut Command) -> (bool, String, String) {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    let (said, notes) = (text(&output.stdout), text(&output.stderr));
    (output.status.success(), said, notes)
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let (succeeded, said, notes) = outcome(command);
    assert!(succeeded, "{command:?} failed:\n{said}\n{notes}");
    said
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in:\n{text}");
}

pub fn build_deb() -> Command {
    let mut command = Command::new(Path::new(CHECKOUT).join("systemd/build-deb"));
    command
        .env("CARGO", env!("CARGO"))
        .env("DPKG_DEB_COMPRESSOR_TYPE", "none")
        .arg(format!("--output={SCRATCH}/debian"));
    command
}

/// Revision 1 or 2 of the package, around the binary that the other tests use.
pub fn package(revision: usize) -> &'static Path {
    static PACKAGES: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    PACKAGES[revision - 1].get_or_init(|| {
        output(build_deb().args(["--binary", BINARY, "--revision", &revision.to_string()])).into()
    })
}
