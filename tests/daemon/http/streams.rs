//! Requests that wait, lose their worker, or lose their client.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::web::{CHATS, Reply, Web, chat, error_of, said};
use crate::harness::{ROOMY, merged, signal, wait_for};
use crate::tiny::Tiny;

fn endless(stream: bool) -> Value {
    chat("a", json!({"stream": stream, "ignore_eos": true}))
}

#[test]
fn a_client_that_leaves_stops_its_work_streamed_or_not() {
    let one = ["--set", "limits.running=1", "--set", "limits.queued=1"];
    let web = Web::serving(&Tiny::babbling(), &[&ROOMY[..], &one].concat());
    for path in CHATS {
        for stream in [false, true] {
            let running = web.begin(path, &endless(stream));
            web.daemon.wait_for_load(1, 0);
            let queued = web.begin(path, &endless(stream));
            web.daemon.wait_for_load(1, 1);
            let busy = web.post(path, &endless(stream));
            assert_eq!(busy.header("retry-after"), Some("1"));
            busy.assert_refused(503, "busy");
            drop(queued);
            web.daemon.wait_for_load(1, 0);
            drop(running);
            web.daemon.wait_for_load(0, 0);
        }
    }
}

#[test]
fn a_worker_killed_in_mid_stream_leaves_no_trace_in_the_text() {
    let web = Web::serving(&Tiny::babbling(), &["--context", "4096"]);
    let settings = json!({"temperature": 0, "max_tokens": 800});
    let expected = web
        .daemon
        .ask(merged(json!({"prompt": "a"}), settings.clone()));
    let options = json!({"stream": true, "options": {"temperature": 0, "num_predict": 800}});
    let request = chat("a", merged(settings, options));
    for path in CHATS {
        // Tried again if the answer was over before the kill, as it can be on a loaded machine.
        wait_for("a kill in mid-stream", || {
            let (worker, reply) = (web.daemon.worker(), web.post(path, &request));
            signal(worker, Signal::KILL);
            let parts = reply.parts();
            assert_eq!(said(&parts), expected["text"]);
            web.daemon.worker_other_than(worker);
            parts.into_iter().find(|part| part["recoveries"] == 1)
        });
    }
}

#[test]
fn a_stream_has_heartbeats_while_it_waits_for_a_recovery() {
    let web = Web::talking(&["--set", "worker.patience=170"]);
    let request = chat("Hi.", json!({"stream": true}));
    web.post(CHATS[0], &request).parts();
    let worker = web.daemon.worker();
    signal(worker, Signal::STOP);
    let [mut ollama, mut openai] = CHATS.map(|path| web.begin(path, &request)).map(Reply::read);
    let beats = [ollama.chunk().unwrap(), openai.chunk().unwrap()];
    signal(worker, Signal::KILL);

    let beat: Value = serde_json::from_str(&beats[0]).unwrap();
    assert_eq!(beat["message"]["content"], "");
    assert_eq!(beat["done"], false);
    assert!(beats[1].starts_with(':'));
    for reply in [ollama, openai] {
        assert_eq!(said(&reply.parts()), "Good morning ☀");
    }
}

#[test]
fn a_stream_that_is_cut_short_ends_in_an_error_and_not_as_complete() {
    let mut web = Web::serving(&Tiny::babbling(), &ROOMY);
    let replies = CHATS.map(|path| web.post(path, &endless(true)));
    let whole = web.begin(CHATS[0], &endless(false));
    web.daemon.wait_for_load(3, 0);
    let readers = replies.map(|reply| std::thread::spawn(|| reply.parts()));
    assert!(web.daemon.stop_at_once().success());
    Reply::read(whole).assert_refused(503, "Send it again");
    for reader in readers {
        let parts = reader.join().unwrap();
        assert!(error_of(parts.last().unwrap()).contains("Send it again"));
        let is_open =
            |it: &Value| it["done"] != true && it["choices"][0]["finish_reason"].is_null();
        assert!(parts.iter().all(is_open));
    }
}
