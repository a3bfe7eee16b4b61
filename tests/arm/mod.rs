//! The one build for aarch64, which the tests of the kernels, the daemon and the package share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// Where Debian's cross compiler keeps the C library, for qemu's `-L`.
pub const LIBRARIES: &str = "/usr/aarch64-linux-gnu";

/// `pilotlight` or `conformance`, brought up to date.
pub fn program(name: &str) -> PathBuf {
    static BUILT: OnceLock<String> = OnceLock::new();
    let paths = BUILT.get_or_init(|| {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let mut scripts = folders.map(|folder| folder.join("tests/arm/build"));
        let script = scripts.find(|script| script.exists()).unwrap();
        let output = Command::new(script).output().unwrap();
        let notes = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{notes}");
        String::from_utf8(output.stdout).unwrap()
    });
    let is_it = |path: &&str| path.rsplit('/').next().unwrap().starts_with(name);
    paths.lines().find(is_it).unwrap().into()
}
