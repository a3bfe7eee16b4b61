//! From installing to purging.

use super::machine::{ASK, CONFIG, Machine, wait_until};
use crate::run::{ANSWER, assert_says};

const MODELS: &str = "find /var/lib/pilotlight -name '*.gguf'";

#[test]
#[ignore = "needs systemd in a container"]
fn a_new_installation_downloads_nothing_until_a_member_pulls() {
    let machine = Machine::bare();
    assert_says(&machine.install(1), "pilotlight pull qwen3.5:4b");
    let units = "pilotlight.service pilotlight.socket";
    assert_eq!(
        machine.run(&format!("systemctl is-enabled {units}")),
        "enabled\nenabled"
    );
    assert_eq!(
        machine.run(&format!("systemctl is-active {units}")),
        "active\nactive"
    );
    let verify = format!(
        "systemd-analyze verify --recursive-errors=no --man=no {units} pilotlight-nvidia.service 2>&1"
    );
    assert_eq!(machine.run(&verify), "");
    machine.run("systemd-analyze security --threshold=20 pilotlight.service");
    wait_until("the advice", || {
        machine
            .property("StatusText")
            .contains("pilotlight pull qwen3.5:4b")
    });
    assert_eq!(machine.hub.state().requests.len(), 0);

    for command in ["ask Hello", "status", "pull qwen3.5:4b"] {
        let refusal = machine.fail_as("outsider", &format!("pilotlight {command}"));
        assert_says(&refusal, "usermod -aG pilotlight");
    }

    // A member's commands need nothing from the config, which may hold secrets.
    machine.run("usermod -aG pilotlight member && chown pilotlight /etc/pilotlight && chmod 700 /etc/pilotlight");
    machine.run_as("member", "pilotlight pull qwen3.5:4b");
    let is_loaded = || {
        let status = machine.status();
        status["state"] == "ok" && status["models"][0].is_object()
    };
    wait_until("the model to be loaded unasked", is_loaded);
    machine.assert_answers();
    assert_eq!(machine.run(&format!("{MODELS} -printf %u")), "pilotlight");
    assert_says(&machine.run_as("member", "pilotlight list"), "Qwen3.5-4B");
    machine.run("systemctl restart pilotlight");
    wait_until("the model to be loaded at start", is_loaded);
    assert_eq!(machine.hub.downloads().len(), 1);

    machine.run_as("member", "pilotlight rm qwen3.5:4b");
    assert_eq!(machine.run(MODELS), "");
    machine.assert_answers();
    assert_eq!(machine.hub.downloads().len(), 2, "a request pulls it too");
}

#[test]
#[ignore = "needs systemd in a container"]
fn a_stop_lets_an_answer_finish_and_a_client_starts_the_service_again() {
    let machine = Machine::serving("");
    let (reply, worker) = machine.stalled_answer();
    machine.run("systemctl stop --no-block pilotlight.service");
    wait_until("the daemon to begin its stop", || {
        machine
            .property("StatusText")
            .to_lowercase()
            .starts_with("stopping")
    });
    machine.run(&format!("kill -CONT {worker}"));
    assert_eq!(reply.recoveries(), 0);
    machine.wait_for_property("ActiveState", "inactive");
    assert_eq!(machine.property("Result"), "success");

    machine.assert_answers();
    assert_eq!(machine.property("ActiveState"), "active");
}

#[test]
#[ignore = "needs systemd in a container"]
fn upgrades_and_removal_keep_what_is_the_owners() {
    let machine = Machine::serving("");
    machine.run_as("member", "pilotlight pull qwen3.5:4b");
    let owners = format!("cat {CONFIG} && {MODELS} -exec md5sum {{}} +");
    let (before, old_daemon) = (machine.run(&owners), machine.property("MainPID"));
    assert_says(&before, "/var/lib/pilotlight/");

    machine.install(2);
    let daemon = machine.property("MainPID");
    assert_ne!(daemon, old_daemon);
    assert_eq!(
        machine.run(&format!("readlink /proc/{daemon}/exe")),
        "/usr/bin/pilotlight"
    );
    machine.assert_answers();
    assert_eq!(machine.run(&owners), before);

    assert_says(&machine.run("dpkg --remove pilotlight"), "The models stay");
    machine.fail_as("root", "pgrep -u pilotlight");
    assert!(!machine.path("/run/pilotlight/pilotlight.sock").exists());
    assert_eq!(machine.run(&owners), before);
    machine.install(1);
    assert_eq!(machine.property("ActiveState"), "active");
    assert_eq!(
        machine.run_as("member", &format!("{ASK} -m qwen3.5:4b Hello")),
        ANSWER
    );

    machine.run("systemctl disable --now pilotlight.service pilotlight.socket");
    machine.install(2);
    let states =
        "systemctl show --value -p UnitFileState,ActiveState pilotlight.service pilotlight.socket";
    assert_eq!(
        machine.run(states),
        "inactive\ndisabled\n\ninactive\ndisabled"
    );

    assert_says(
        &machine.run("dpkg --purge pilotlight"),
        "Deleting /var/lib/pilotlight",
    );
    let left = "find /etc /usr /var -name '*pilotlight*' ! -name pilotlight.service.d";
    assert_eq!(machine.run(left), "");
}
