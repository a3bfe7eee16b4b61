//! Workers that die, stop or cannot start, and a daemon that does.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::families;
use crate::harness::{Daemon, ROOMY, assert_error, endless, has_ended, merged, signal, wait_for};
use crate::tiny::{Tiny, words};

fn request(seed: u64) -> Value {
    json!({"raw": words(seed, 50 + seed as usize % 4 * 500), "max_tokens": 300, "ignore_eos": true, "stream": true, "seed": seed})
}

#[test]
fn twenty_kills_change_no_answer() {
    kill_twenty_times(&Tiny::babbling());
}

#[test]
fn twenty_kills_change_no_answer_with_a_window_recurrent_layers_or_experts() {
    families::all().iter().for_each(kill_twenty_times);
}

fn kill_twenty_times(model: &Tiny) {
    let [calm, daemon] = [(); 2].map(|()| Daemon::serving(model.bytes(), &[]));
    let mut random = fastrand::Rng::with_seed(0);
    let (mut felt, mut worker) = (0, daemon.worker());
    for wave in 0.. {
        assert!(wave < 200, "the kills keep missing the steps");
        let requests: Vec<_> = (4 * wave..4 * wave + 4).map(request).collect();
        let mut clients: Vec<_> = requests
            .iter()
            .map(|request| daemon.begin(request))
            .collect();
        // The first has the shortest prompt and the last the longest, so one kill falls in the
        // prompts and one in the answers. The pause only varies the moment within a step.
        let mut begun = vec![String::new(); 4];
        for index in [0, 3] {
            begun[index] = clients[index].event()["text"].as_str().unwrap().to_owned();
            std::thread::sleep(Duration::from_micros(random.u64(..3000)));
            signal(worker, Signal::KILL);
            worker = daemon.worker_other_than(worker);
        }

        let mut recoveries = 0;
        for ((request, mut client), begun) in requests.into_iter().zip(clients).zip(begun) {
            let ((deltas, done), expected) = (client.stream(), calm.ask(request));
            assert_eq!(
                (&json!(begun + &deltas.concat()), &done["text"]),
                (&expected["text"], &expected["text"]),
                "{done}"
            );
            assert!(done["recomputed"].is_null(), "{done}");
            recoveries = recoveries.max(done["recoveries"].as_u64().unwrap());
        }
        felt += recoveries;
        if felt >= 20 {
            break;
        }
    }
    assert_eq!(daemon.status()["state"], "ok");
}

pub fn trace(request: libc::c_uint, pid: u32) {
    // SAFETY: the requests used here take no pointers.
    let outcome = unsafe { libc::ptrace(request, pid, 0_usize, 0_usize) };
    assert_eq!(outcome, 0);
}

#[test]
fn a_stopped_worker_that_cannot_be_reaped_is_replaced_and_the_daemon_still_stops() {
    let mut daemon = Daemon::babbling(&[]);
    let worker = daemon.worker();
    // A traced process cannot be reaped by its parent, like one that is stuck in a driver.
    trace(libc::PTRACE_SEIZE, worker);
    let request = merged(request(1), json!({"max_tokens": 3000}));
    let mut client = daemon.begin(&request);
    client.event();
    signal(worker, Signal::STOP);

    let done = client.last();
    assert_eq!(done["recoveries"], 1);
    assert_eq!(done["text"], daemon.ask(request)["text"]);
    assert!(daemon.log().contains("made no progress for 5 seconds"));
    assert!(has_ended(worker) && std::path::Path::new(&format!("/proc/{worker}")).exists());
    assert!(daemon.stop(Signal::TERM).success());
}

#[test]
fn a_worker_that_is_stopped_while_idle_is_replaced_too() {
    let daemon = Daemon::babbling(&[]);
    let worker = daemon.worker();
    signal(worker, Signal::STOP);
    daemon.worker_other_than(worker);
    assert_eq!(daemon.status()["devices"][0]["restarts"], 1);
}

#[test]
fn no_worker_outlives_the_daemon() {
    let forking = r#"worker.wrapper=["sh", "-c", "\"$@\"; exit $?", "sh"]"#;
    for arguments in [&[][..], &["--set", forking]] {
        let mut daemon = Daemon::babbling(arguments);
        let child = daemon.worker();
        let grandchild = child_of(child);
        assert_eq!(grandchild.is_some(), !arguments.is_empty());
        let worker = grandchild.unwrap_or(child);
        // Frozen, it cannot notice that its socket has closed. SIGSTOP would not do: the kernel
        // hangs up on a stopped process group that loses its parent.
        trace(libc::PTRACE_SEIZE, worker);
        trace(libc::PTRACE_INTERRUPT, worker);
        daemon.stop(Signal::KILL);
        wait_for("the worker to end", || has_ended(worker).then_some(()));
    }
}

fn child_of(parent: u32) -> Option<u32> {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{parent}\n")))
    })
}

#[test]
fn stopping_ends_each_request_with_an_error_and_removes_the_socket() {
    let mut daemon = Daemon::babbling(&[ROOMY, ["--set", "limits.stop_grace=0.2s"]].concat());
    let (worker, mut client) = (daemon.worker(), daemon.begin(&endless("a")));
    client.event();
    signal(daemon.process.0.id(), Signal::TERM);
    assert_error(&client.last(), "interrupted", "Send it again");
    assert!(wait_for("the exit", || daemon.process.0.try_wait().unwrap()).success());
    assert!(!daemon.home.socket().exists());
    wait_for("the worker to end", || has_ended(worker).then_some(()));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn an_illegal_instruction_brings_a_lower_kernel_set_and_a_reason() {
    let daemon = Daemon::babbling(&["--set", "cpu.kernels=sse"]);
    let worker = daemon.worker();
    let had_a_lower_set = daemon.status()["devices"][0]["kernels"] == "sse";
    signal(worker, Signal::ILL);
    daemon.worker_other_than(worker);
    let device = &daemon.status()["devices"][0];
    assert_eq!(device["kernels"], "portable");
    assert_eq!(
        device["reason"]
            .as_str()
            .is_some_and(|reason| reason.contains("illegal instruction")),
        had_a_lower_set
    );
}

#[test]
fn a_worker_that_cannot_start_is_an_error_with_its_cause() {
    let daemon = Daemon::babbling(&["--set", "worker.wrapper=no-such-program"]);
    assert_error(
        &daemon.ask(json!({"prompt": "hi"})),
        "device_failed",
        "no-such-program",
    );
    let status = daemon.status();
    assert_eq!(
        (&status["state"], &status["devices"][0]["state"]),
        (&json!("degraded"), &json!("unavailable"))
    );
    assert!(
        status["reasons"][0]
            .as_str()
            .unwrap()
            .contains("no-such-program")
    );
}

#[test]
fn a_file_that_shrinks_under_an_answer_ends_it_with_the_cause_and_can_be_put_back() {
    let daemon = Daemon::babbling(&ROOMY);
    let mut client = daemon.begin(&endless("a"));
    client.event();
    let path = daemon.home.path("tiny.gguf");
    let whole = std::fs::read(&path).unwrap();
    std::fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(whole.len() as u64 / 2)
        .unwrap();
    assert_error(&client.last(), "bad_model", "shrunk");
    assert_error(
        &daemon.ask(json!({"prompt": "hi"})),
        "bad_model",
        "cut short",
    );

    std::fs::write(&path, whole).unwrap();
    assert_eq!(
        daemon.ask(json!({"prompt": "hi", "max_tokens": 2}))["finish"],
        "length"
    );
    assert_eq!(daemon.status()["state"], "ok");
}
