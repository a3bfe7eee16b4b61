//! What monitors and the page are told.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::web::{ANY_PORT, Web, chat};
use crate::harness::{Daemon, ROOMY, endless, signal, wait_for};

const BROWSER: &str = "Accept: text/html,application/xhtml+xml,*/*;q=0.8";

/// The time until the first model of `/api/ps` expires.
pub fn expires_in(web: &Web) -> Duration {
    let time = web.get("/api/ps").json()["models"][0]["expires_at"].take();
    let time: jiff::Timestamp = time.as_str().unwrap().parse().unwrap();
    let left = time.duration_since(jiff::Timestamp::now());
    left.try_into().unwrap()
}

#[test]
fn a_strict_probe_fails_while_the_service_is_degraded() {
    assert_eq!(Web::talking(&[]).get("/health/strict").status, 200);
    let broken = Web::of(Daemon::serving(b"no model".into(), &ANY_PORT));
    broken.post("/api/chat", &chat("Hi.", json!({}))).text();
    let strict = broken.get("/health/strict");
    assert_eq!(strict.status, 503);
    let body: Value = serde_json::from_str(&strict.text()).unwrap();
    assert_eq!(body, broken.get("/health").json());
    assert_eq!(body["status"], "degraded");
}

#[test]
fn a_daemon_that_finishes_its_last_answers_is_down() {
    let web = Web::talking(&[ROOMY, ["--set", "limits.stop_grace=170s"]].concat());
    let mut last = web.daemon.begin(&endless("a."));
    last.event();
    signal(web.daemon.process.0.id(), Signal::TERM);
    let reply = wait_for("the probe to fail", || {
        Some(web.get("/health")).filter(|reply| reply.status == 503)
    });
    let body: Value = serde_json::from_str(&reply.text()).unwrap();
    assert_eq!(body["status"], "down");
    let line: Value = serde_json::from_str(&web.get("/page/live").chunk().unwrap()).unwrap();
    assert_eq!(line["error"], body["reasons"][0]);
}

#[test]
fn only_browsers_get_the_page_and_only_its_files_need_no_key() {
    let open = Web::talking(&[]);
    for accept in ["*/*", "application/json", "text/html;q=0, */*"] {
        let reply = open.call("GET /", &[&format!("Accept: {accept}")], "");
        assert_eq!(reply.text(), "Pilotlight is running.\n");
    }

    let web = Web::talking(&["--set", "http.api_key=sesame"]);
    let page = web.call("GET /", &[BROWSER], "");
    let policy = page.header("content-security-policy").unwrap();
    assert!(policy.contains("default-src 'none'") && !policy.contains("unsafe"));
    assert!(page.text().starts_with("<!doctype html>"));
    assert_eq!(web.get("/page/main.js").status, 200);
    for path in ["/", "/page/live", "/page/mod.rs", "/metrics", "/health"] {
        web.get(path).assert_refused(401, "API key");
    }
    web.call("GET /", &[BROWSER, "Host: other.test"], "")
        .assert_refused(403, "http.hosts");

    // Behind a proxy that changes `Host`, the page must load in order to say what is wrong.
    let foreign = ["Origin: https://other.test", "Authorization: Bearer sesame"];
    let script = web.call("GET /page/main.js", &foreign, "");
    assert_eq!(script.status, 200);
    assert_eq!(script.header("access-control-allow-origin"), None);
    web.call("GET /page/live", &foreign, "")
        .assert_refused(403, "http.origins");
}

#[test]
fn the_status_has_memory_and_the_feed_keeps_the_latest_speeds() {
    let web = Web::talking(&["--set", "cache.memory=64MiB"]);
    let answers = (0..70).map(|_| web.daemon.ask(json!({"prompt": "Hi."})));
    let speeds = Vec::from_iter(answers.map(|mut it| it["timing"]["tokens_per_second"].take()));
    let line: Value = serde_json::from_str(&web.get("/page/live").chunk().unwrap()).unwrap();
    let kept = line["speeds"].as_array().unwrap().iter();
    let kept = Vec::from_iter(kept.map(|it| it["tokens_per_second"].clone()));
    assert_eq!(kept, speeds[10..]);

    let status = web.daemon.status();
    let bytes = |pointer| status.pointer(pointer).unwrap().as_u64().unwrap();
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(bytes("/attention_state/cap"), 64 << 20);
    assert!((1..1 << 20).contains(&bytes("/attention_state/used")));
    assert!((1..=bytes("/memory/total")).contains(&bytes("/memory/available")));
    let file = web.daemon.home.path("tiny.gguf").metadata().unwrap().len();
    assert!((file / 3..file).contains(&bytes("/models/0/weights")));
    wait_for("a second of uptime", || {
        web.daemon.status()["uptime"].as_u64().filter(|up| *up > 0)
    });
    // `ollama ps` says "Forever" past twenty years.
    assert!(expires_in(&web) > Duration::from_hours(21 * 366 * 24));
}
