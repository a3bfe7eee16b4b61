//! `/metrics`, as the parser of Prometheus's own Python client reads it.

use std::fs::File;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::gpu::rig::{Rig, device, set_fault, wait_for_stages};
use crate::harness::{Daemon, Home, ROOMY, endless, signal, wait_for};
use crate::http::web::{ANY_PORT, Web, chat, talker};
use crate::tiny::Tiny;

const PARSE: &str = "import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
json.dump([[f.type, s.name, s.labels, s.value] for f in parse(sys.stdin.read()) for s in f.samples], sys.stdout)";

/// Each has its family's type, a name, labels and a value.
struct Samples(Vec<(String, String, Value, f64)>);

impl Samples {
    fn of(web: &Web) -> Self {
        let reply = web.get("/metrics");
        assert!(reply.header("content-type").unwrap().contains("0.0.4"));
        let text = web.daemon.home.write("metrics", reply.text());
        // Debian's package is for Debian's Python, which may not be the first on the path.
        let mut python = web.daemon.home.command("/usr/bin/python3");
        python.args(["-c", PARSE]).stdin(File::open(text).unwrap());
        let parsed = python.output().unwrap();
        assert!(parsed.status.success(), "{parsed:?}");
        let samples = Self(serde_json::from_slice(&parsed.stdout).unwrap());
        let manual = include_str!("../../docs/http.md");
        for (kind, name, ..) in &samples.0 {
            let mut name = name.strip_prefix("pilotlight_").unwrap();
            assert_eq!(kind == "counter", name.ends_with("_total"), "{name}");
            match &**kind {
                "histogram" => name = name.rsplit_once('_').unwrap().0,
                kind => assert!(["counter", "gauge"].contains(&kind), "{name}"),
            }
            assert!(
                manual.contains(&format!("`{name}`")),
                "{name} is not documented"
            );
        }
        samples
    }

    #[track_caller]
    fn get(&self, name: &str, labels: Value) -> f64 {
        let name = format!("pilotlight_{name}");
        let found = self.0.iter().filter(|it| it.1 == name && it.2 == labels);
        match Vec::from_iter(found)[..] {
            [sample] => sample.3,
            _ => panic!("not one {name} {labels} in {:?}", self.0),
        }
    }
}

#[test]
#[ignore = "needs Prometheus's Python client"]
fn the_requests_of_every_front_end_are_counted() {
    let (home, name) = (Home::new(), "a\"b\\n},ü");
    let path = home.write(&format!("{name}.gguf"), talker().bytes());
    let web = Web::of(Daemon::start(home, &path, &[ANY_PORT, ROOMY].concat()));
    let before = Samples::of(&web);
    assert_eq!(
        before.get("request_errors_total", json!({"code": "busy"})),
        0.0
    );

    let native = web.daemon.ask(json!({"prompt": "Hi."}));
    let request = chat("Hi.", json!({"model": null, "stream": false}));
    let ollama = web.post("/api/chat", &request).json();
    web.daemon.ask(json!({"prompt": "a", "model": "other"}));
    web.daemon.ask(json!({"prompt": "a", "max_tokens": "many"}));
    let samples = Samples::of(&web);
    for (metric, ours, theirs) in [
        ("prompt_tokens_total", "prompt", "prompt_eval_count"),
        ("cached_tokens_total", "cached", "prompt_eval_cached_count"),
        ("generated_tokens_total", "completion", "eval_count"),
    ] {
        let sum = native["usage"][ours].as_f64().unwrap() + ollama[theirs].as_f64().unwrap();
        assert!(
            sum > 0.0 && samples.get(metric, json!({})) == sum,
            "{metric}"
        );
    }
    for (metric, labels, value) in [
        ("requests_total", json!({"outcome": "completed"}), 2.0),
        ("requests_total", json!({"outcome": "failed"}), 2.0),
        (
            "request_errors_total",
            json!({"code": "model_not_found"}),
            1.0,
        ),
        ("request_errors_total", json!({"code": "bad_request"}), 1.0),
        ("first_token_seconds_bucket", json!({"le": "+Inf"}), 2.0),
        ("answer_tokens_per_second_count", json!({}), 2.0),
        ("model_layers", json!({"model": name, "device": "cpu"}), 1.0),
        ("state", json!({"state": "ok"}), 1.0),
        (
            "build_info",
            json!({"version": env!("CARGO_PKG_VERSION")}),
            1.0,
        ),
    ] {
        assert_eq!(samples.get(metric, labels), value, "{metric}");
    }

    let mut leaving = web.daemon.begin(&endless("a."));
    leaving.event();
    assert_eq!(Samples::of(&web).get("requests_running", json!({})), 1.0);
    drop(leaving);
    web.daemon.wait_for_load(0, 0);
    let cancelled = Samples::of(&web).get("requests_total", json!({"outcome": "cancelled"}));
    assert_eq!(cancelled, 1.0);
}

#[test]
#[ignore = "needs Prometheus's Python client"]
fn a_cards_fault_shows_and_a_restart_on_request_is_none() {
    let rig = Rig::new("sm_70:64", &Tiny::babbling());
    let web = Web::of(rig.serve(&[ANY_PORT, ["--context", "256"]].concat()));
    let (daemon, card) = (&web.daemon, || json!({"device": "cuda:0"}));
    let layers_on = |device| json!({"model": "tiny", "device": device});
    wait_for_stages(daemon, "cuda:0=3");
    daemon.ask(json!({"op": "restart", "device": "cuda:0"}));
    let pid = wait_for("the next worker", || {
        let card = device(daemon, "cuda:0", "ready");
        card["pid"].as_u64().filter(|_| card["restarts"] == 1)
    });
    wait_for_stages(daemon, "cuda:0=3");
    let well = Samples::of(&web);
    assert_eq!(well.get("device_restarts_total", card()), 1.0);
    assert_eq!(well.get("device_faults_total", card()), 0.0);
    assert_eq!(well.get("model_layers", layers_on("cuda:0")), 3.0);
    let free = well.get("device_memory_free_bytes", card());
    assert!(0.0 < free && free < f64::from(64 << 20));

    set_fault(&daemon.home, 0, "719");
    signal(pid as u32, Signal::KILL);
    device(daemon, "cuda:0", "unavailable");
    daemon.ask(json!({"prompt": "a", "max_tokens": 2}));
    let ill = Samples::of(&web);
    let state = |state| ill.get("device_state", json!({"device": "cuda:0", "state": state}));
    assert_eq!([state("ready"), state("unavailable")], [0.0, 1.0]);
    assert!(ill.get("device_faults_total", card()) >= 2.0);
    assert_eq!(ill.get("state", json!({"state": "degraded"})), 1.0);
    assert_eq!(ill.get("degraded_answers_total", json!({})), 1.0);
    assert_eq!(ill.get("model_layers", layers_on("cpu")), 3.0);
}
