//! Talking to a model, and reaching the daemon at all.

use rustix::process::Signal;
use serde_json::json;

use super::browser::{Browser, ENTER};
use super::proxy::Proxy;
use super::{converse, open, url_of};
use crate::gpu::rig::assert_says;
use crate::harness::{Daemon, Home, ROOMY};
use crate::http::web::{ANY_PORT, TEMPLATE, Web, talker};
use crate::tiny::{FIRST_WORD, Key, Tiny, WIDTH};

/// Spells its pieces after a message that ends in a full stop.
fn saying(pieces: &[&str]) -> Tiny {
    let template = Key::Text(TEMPLATE.into());
    Tiny::spelling(&[(b'.', pieces)], &[]).with("tokenizer.chat_template", template)
}

#[test]
#[ignore = "needs Chromium"]
fn a_conversation_has_figures_folded_thinking_and_errors_in_words() {
    let web = Web::talking(&["--context", "256"]);
    let browser = open(&web);
    browser.wait_for_text("#model", "tiny");
    assert_eq!(converse(&browser, "Hi."), "Good morning ☀");
    for figure in ["tokens/s", "4 tokens", "on cpu"] {
        assert_says(browser.text(".figures"), figure);
    }

    browser.click("#think");
    assert_eq!(converse(&browser, "Well?"), "Yes");
    let last = ".answer:last-child";
    assert!(!browser.text(last).contains("Hmm"));
    browser.click(&format!("{last} summary"));
    assert_says(browser.text(last), "Hmm");

    // Each of these fits the context, and the two together do not.
    let long = format!("{}.", "8".repeat(140));
    browser.click("#new");
    assert_eq!(browser.text("#log"), "");
    assert_eq!(converse(&browser, &long), "Good morning ☀");
    assert_eq!(converse(&browser, &long), "Good morning ☀");
    assert_says(browser.text(last), "no longer sees the oldest 1 turn");
    converse(&browser, &format!("{long}{long}"));
    assert_says(browser.text(".answer .error"), "context");
    assert_eq!(browser.each("#message", "it.value"), [long.repeat(2)]);

    // The daemon remembers the speeds, for a page that is opened later.
    browser.visit(&url_of(&web));
    browser.wait_for_text("#speed", "4 answers");
    browser.assert_clean(&url_of(&web), &["status of 400"]);
}

#[test]
#[ignore = "needs Chromium"]
fn an_answer_streams_until_it_is_stopped() {
    let mut endless = saying(&[" la"]);
    endless.tensor("output").values[FIRST_WORD as usize * WIDTH + 1] = 20.0;
    let web = Web::serving(&endless, &ROOMY);
    let browser = open(&web);
    browser.type_in("#message", "Sing.");
    browser.click("#send");
    browser.wait_for_text(".text", "la la");
    let heard = browser.text(".text").len();
    browser.wait("more", || browser.text(".text").len() > heard);
    web.daemon.wait_for_load(1, 0);

    browser.click("#stop");
    browser.wait_for_text(".figures", "Stopped");
    web.daemon.wait_for_load(0, 0);
    assert_says(browser.text(".text"), "la la");
    assert_eq!(browser.text("#send"), "Send");
    browser.assert_clean(&url_of(&web), &[]);
}

#[test]
#[ignore = "needs Chromium"]
fn markup_in_an_answer_a_name_or_a_reason_stays_text() {
    let pieces = [
        "<img src=x onerror=alert(1)>",
        "<script>alert(2)</script>",
        "<b>bold</b> &amp; [link](x)",
    ];
    let name = "<b onclick=x>\"&lt;";
    let serve = |model: Vec<u8>| {
        let home = Home::new();
        let path = home.write(&format!("{name}.gguf"), model);
        Web::of(Daemon::start(home, &path, &ANY_PORT))
    };
    let intruders = "body :is(img, script, b):not(#welcome > img)";

    let web = serve(saying(&pieces).bytes());
    let browser = open(&web);
    browser.wait_for_text("#model", name);
    assert_eq!(converse(&browser, "<b>Hi</b>."), pieces.concat());
    assert_eq!(browser.text(".question"), "<b>Hi</b>.");
    browser.wait_for_text("#layers", name);
    assert!(browser.each(intruders, "1").is_empty());
    browser.assert_clean(&url_of(&web), &[]);

    let broken = serve(b"no model".into());
    browser.visit(&url_of(&broken));
    browser.wait_for_text("#reasons", name);
    assert!(browser.each(intruders, "1").is_empty());
}

#[test]
#[ignore = "needs Chromium"]
fn under_a_proxys_path_it_asks_for_the_key_and_outlasts_a_restart() {
    let serve = || Web::talking(&["--set", "http.api_key=sesame"]);
    let mut web = serve();
    let proxy = Proxy::before(web.address);
    let browser = Browser::visiting(&proxy.url);
    browser.wait_for_text("#unlock", "API key");
    assert_eq!(browser.text("main, #key-error").trim(), "");
    browser.type_in("#key", &format!("barley{ENTER}"));
    browser.wait_for_text("#key-error", "wrong");
    browser.type_in("#key", &format!(" sesame {ENTER}"));
    browser.wait_for_text("#state", "All is well");
    assert_eq!(browser.evaluate("localStorage.length"), json!(0));

    browser.visit(&proxy.url);
    browser.wait_for_text("#state", "All is well");
    assert_eq!(converse(&browser, "Hi."), "Good morning ☀");
    browser.assert_clean(&proxy.url, &["status of 401"]);

    *proxy.upstream.lock().unwrap() = None;
    assert!(web.daemon.stop(Signal::TERM).success());
    browser.wait_for_text("#state", "Not answering");
    browser.wait_for_text("#reasons", "502");
    let web = serve();
    *proxy.upstream.lock().unwrap() = Some(web.address);
    browser.wait_for_text("#state", "All is well");
    assert_eq!(converse(&browser, "Again."), "Good morning ☀");
    browser.assert_clean(&proxy.url, &["status of 502"]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_key_that_a_reload_brings_locks_a_page_that_is_open() {
    let home = Home::new();
    let (model, config) = (
        home.write("tiny.gguf", talker().bytes()),
        home.write("config.toml", ""),
    );
    let arguments = [ANY_PORT, ["--config", config.to_str().unwrap()]];
    let web = Web::of(Daemon::start(home, &model, arguments.as_flattened()));
    let browser = open(&web);
    web.daemon
        .home
        .write("config.toml", "http.api_key = 'sesame'");
    assert_eq!(web.daemon.ask(json!({"op": "reload"}))["event"], "reloaded");
    browser.wait_for_text("#unlock", "API key");

    browser.click("#remember");
    browser.type_in("#key", &format!("sesame{ENTER}"));
    browser.wait_for_text("#state", "All is well");
    assert_eq!(
        browser.evaluate("Object.values(localStorage)"),
        json!(["sesame"])
    );
    browser.assert_clean(&url_of(&web), &["status of 401"]);
}
