//! Workers confine themselves. `src/host/confine.rs` tests what that forbids.

use std::fs;

use serde_json::json;

use crate::gpu::rig::{Rig, device, set_fault};
use crate::harness::Daemon;
use crate::tiny::Tiny;

/// For each thread. The tests may themselves run under a filter.
fn filters(pid: u64) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let statuses =
        threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("status")).ok());
    Vec::from_iter(statuses.map(|status| {
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("Seccomp_filters:"));
        count.unwrap().trim().parse().unwrap()
    }))
}

fn inherited() -> u32 {
    filters(std::process::id().into())[0]
}

#[test]
fn every_thread_of_every_worker_is_confined() {
    let daemon = Rig::new("sm_70:1000", &Tiny::babbling()).serve(&["--threads", "2"]);
    let done = daemon.ask(json!({"prompt": "hi", "max_tokens": 1}));
    assert_eq!(done["devices"], json!(["cuda:0"]));
    for id in ["cpu", "cuda:0"] {
        let pid = device(&daemon, id, "ready")["pid"].as_u64().unwrap();
        let filters = filters(pid);
        assert!(id != "cpu" || filters.len() > 1);
        assert!(filters.iter().all(|count| *count == inherited() + 1));
        let score = fs::read_to_string(format!("/proc/{pid}/oom_score_adj"));
        assert_eq!(score.unwrap(), "500\n");
    }
    assert!(!daemon.log().contains("cannot wholly give up"));
}

#[test]
fn a_driver_writes_outside_its_cache_only_where_the_config_lets_it() {
    for setting in [
        "worker.confine=true",
        "worker.writable=~/",
        "worker.confine=false",
    ] {
        // The simulator writes its counts, which are then no longer in the cache.
        let rig = Rig::new("sm_70:1000", &Tiny::babbling());
        let elsewhere = "worker.wrapper=env CUDA_CACHE_PATH=cache";
        let daemon = rig.serve(&["--set", elsewhere, "--set", setting]);
        let done = daemon.ask(json!({"prompt": "hi", "max_tokens": 1}));
        let may_write = setting != "worker.confine=true";
        assert_eq!(
            done["devices"],
            json!([if may_write { "cuda:0" } else { "cpu" }])
        );
        assert_eq!(daemon.home.path("counts").exists(), may_write);
    }
}

#[test]
fn a_driver_that_is_refused_something_names_the_confinement_if_there_is_one() {
    for confined in [true, false] {
        let rig = Rig::new("sm_70:1000", &Tiny::babbling());
        set_fault(&rig.home, 0, "init:304");
        let daemon = rig.serve(&["--set", &format!("worker.confine={confined}")]);
        let reason = device(&daemon, "cuda:0", "unavailable")["reason"].to_string();
        assert!(reason.contains("304"), "{reason}");
        assert_eq!(reason.contains("worker.confine"), confined, "{reason}");
    }
}

#[test]
fn confinement_can_be_turned_off() {
    let daemon = Daemon::babbling(&["--set", "worker.confine=off"]);
    assert_eq!(filters(daemon.worker().into())[0], inherited());
}
