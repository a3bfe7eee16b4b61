//! Reloading, secrets, and `doctor`.

use super::machine::{CONFIG, Machine, SETTINGS, wait_until};
use crate::run::assert_says;

const HTTP: &str = "http.listen = '127.0.0.1:11434'";
/// Prints the status of the reply, once there is one.
const CURL: &str = "curl -s -o /dev/null -w '%{http_code}' --retry 150 --retry-delay 1 --retry-connrefused 127.0.0.1:11434/api/tags";

#[test]
#[ignore = "needs systemd in a container"]
fn a_reload_applies_a_good_config_refuses_a_wrong_one_and_drops_no_answer() {
    let machine = Machine::serving("");
    let daemon = machine.property("MainPID");
    let (reply, worker) = machine.stalled_answer();

    machine.write(CONFIG, format!("{SETTINGS}{HTTP}"));
    machine.run("systemctl reload pilotlight");
    assert_eq!(machine.run(CURL), "200");

    machine.write(CONFIG, format!("{SETTINGS}cpu.threds = 2"));
    machine.fail_as("root", "systemctl reload pilotlight");
    wait_until("the reason", || {
        machine
            .run("journalctl -u pilotlight")
            .contains("Did you mean \"cpu.threads\"")
    });
    assert_eq!(machine.run(CURL), "200");

    machine.run(&format!("kill -CONT {worker}"));
    assert_eq!(reply.recoveries(), 0);
    assert_eq!(machine.property("MainPID"), daemon);
}

#[test]
#[ignore = "needs systemd in a container"]
fn secrets_come_from_files_that_only_root_can_read() {
    let machine = Machine::bare();
    machine.hub.state().gate = Some("hf_sesame");
    machine.write("/etc/credstore/pilotlight.http-api-key", "open-sesame\n");
    machine.write("/etc/credstore/pilotlight.hf-token", "hf_sesame\n");
    machine.run("chmod -R go= /etc/credstore");
    machine.install_with(HTTP);

    assert_eq!(machine.run(CURL), "401");
    assert_eq!(
        machine.run(&format!("{CURL} -H 'Authorization: Bearer open-sesame'")),
        "200"
    );
    machine.run_as("member", "pilotlight pull qwen3.5:4b");
    machine.run("systemctl reload pilotlight");
    assert_eq!(machine.run(CURL), "401");
    let shown = machine.run("journalctl --all -o export -u pilotlight; pilotlight status --json");
    assert!(!shown.contains("sesame"), "{shown}");
}

#[test]
#[ignore = "needs systemd in a container"]
fn a_privileged_port_is_served_through_the_socket_unit_as_the_status_advises() {
    let machine = Machine::serving("http.listen = '127.0.0.1:80'");
    wait_until("the status line", || {
        machine.property("StatusText").contains("below 1024")
    });
    assert_says(&machine.run("pilotlight status"), "ListenStream=");
    machine.write(
        "/etc/systemd/system/pilotlight.socket.d/port.conf",
        "[Socket]\nListenStream=127.0.0.1:80",
    );
    machine.run("systemctl daemon-reload && systemctl restart pilotlight.socket");
    assert_eq!(machine.run(&CURL.replace("11434", "80")), "200");
}

#[test]
#[ignore = "needs systemd in a container"]
fn doctor_passes_for_root_and_members_and_tells_others_to_join() {
    let machine = Machine::serving(HTTP);
    machine.assert_answers();
    machine.run("pilotlight doctor");
    machine.run_as("member", "pilotlight doctor");
    assert_says(
        &machine.fail_as("outsider", "pilotlight doctor"),
        "usermod -aG pilotlight",
    );
}
