//! What `doctor` says of cards.

use super::rig::{Rig, device};
use crate::doctor::{DOCTOR, Report};
use crate::harness::BINARY;
use crate::tiny::Tiny;

#[test]
fn each_card_has_its_reason_with_and_without_a_daemon() {
    let rig = Rig::new("sm_70:64,sm_70:64", &Tiny::babbling());
    let examine = |flags: &[&str]| Report::of(rig.command(&[BINARY]).args(DOCTOR).args(flags));
    examine(&["--set", "devices.exclude=cuda:1"])
        .problems(0)
        .has("gpu ok command", "cuda:0")
        .has("gpu note command", "devices.exclude names it");
    examine(&["--set", "devices.use=cuda:5"]).has("gpu problem command", "no such card");

    rig.home.write("1", "init:999");
    let daemon = rig.serve(&[]);
    device(&daemon, "cuda:0", "ready");
    device(&daemon, "cuda:1", "unavailable");
    // This command sees no card, so all that it says of them is the daemon's.
    Report::at(&daemon.home, &[])
        .has("gpu ok service", "cuda:0")
        .has("gpu problem service", "cuda:1");
}
