//! What takes a second user, or a mount.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use serde_json::json;

use crate::commands::finish;
use crate::harness::{BINARY, Daemon, Home, assert_error};
use crate::tiny::Tiny;

const NOBODY: u32 = 65_534;

#[test]
#[ignore = "needs root"]
fn a_user_who_may_not_use_the_socket_is_told_the_group() {
    let daemon = Daemon::babbling(&[]);
    let binary = daemon.home.path("program");
    // By another process, so that no child of this one can still have it open for writing.
    assert_eq!(
        finish(daemon.home.command("cp").arg(BINARY).arg(&binary)).0,
        0
    );
    fs::set_permissions(daemon.home.path(""), Permissions::from_mode(0o755)).unwrap();
    for words in [&["ask", "hi"][..], &["list"], &["rm", "Acme/Chat"]] {
        let (status, _, error) = finish(
            daemon
                .home
                .command(&binary)
                .args(words)
                .uid(NOBODY)
                .gid(NOBODY),
        );
        assert!(
            status == 1 && error.contains("the group root") && !error.contains("usermod"),
            "{error}"
        );
    }
}

/// A daemon that sees this much available memory, in a mount namespace of its own.
fn with_memory(available_kib: u64) -> Daemon {
    let home = Home::new();
    home.write("tiny.gguf", Tiny::babbling().bytes());
    home.write(
        "meminfo",
        format!("MemTotal: 33554432 kB\nMemFree: 4 kB\nMemAvailable: {available_kib} kB\n"),
    );
    let mut command = home.command("unshare");
    let script =
        "mount --bind meminfo /proc/meminfo && exec \"$0\" serve --threads 1 --model tiny.gguf";
    command.args(["--mount", "sh", "-c", script, BINARY]);
    Daemon::spawn(home, command)
}

#[test]
#[ignore = "needs root"]
fn memory_full_of_page_cache_is_no_shortage_and_a_real_one_gives_both_figures() {
    let request = json!({"prompt": "hi", "max_tokens": 1});
    assert_eq!(
        with_memory(30 << 20).ask(request.clone())["finish"],
        "length"
    );
    assert_error(
        &with_memory(512).ask(request),
        "out_of_memory",
        " of memory, and 512.0 KiB is available",
    );
}
