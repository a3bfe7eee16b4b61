//! The live picture, and how the page looks.

use rustix::process::Signal;
use serde_json::Value;

use super::browser::Browser;
use super::{converse, open, url_of};
use crate::gpu::rig::{Rig, assert_says, device, set_fault};
use crate::harness::{Daemon, Home, signal};
use crate::http::web::{ANY_PORT, Web, talker};
use crate::tiny::Tiny;

/// Waits until each layer is drawn in the lane of its device.
#[track_caller]
pub fn wait_for_lanes(browser: &Browser, wanted: &[&str]) {
    let lane = "[...document.querySelectorAll('.lane')].find(lane => {
        const [outer, inner] = [lane, it].map(element => element.getBoundingClientRect());
        return outer.top <= inner.top && inner.bottom <= outer.bottom;
    })?.firstChild.textContent";
    browser.wait(&format!("layers on {wanted:?}"), || {
        browser.each(".cells i", lane) == wanted
    });
}

/// The card stays lost until its fault is cleared.
pub fn break_card(daemon: &Daemon, card: usize) {
    let pid = device(daemon, &format!("cuda:{card}"), "ready")["pid"].as_u64();
    set_fault(&daemon.home, card, "719");
    signal(pid.unwrap() as u32, Signal::KILL);
}

#[test]
#[ignore = "needs Chromium"]
fn a_cards_fault_and_its_return_are_shown_as_they_happen() {
    let rig = Rig::new("sm_70:64", &Tiny::babbling());
    let web = Web::of(rig.serve(&[&ANY_PORT[..], &["--context", "256"]].concat()));
    let browser = open(&web);
    wait_for_lanes(&browser, &["cuda:0"; 3]);
    browser.wait_for_text("#memory", "cuda:0");

    break_card(&web.daemon, 0);
    browser.wait_for_text("#state", "Degraded");
    browser.wait_for_text("#reasons", "719");
    browser.wait_for_text("#devices [data-device='cuda:0']", "Unavailable");
    browser.wait_for_text("#history", "cuda:0 failed");
    wait_for_lanes(&browser, &["cpu"; 3]);
    browser.photograph("page-degraded");

    set_fault(&web.daemon.home, 0, "");
    browser.wait_for_text("#history", "cuda:0 recovered");
    browser.wait_for_text("#state", "All is well");
    wait_for_lanes(&browser, &["cuda:0"; 3]);
    assert_eq!(browser.text("#reasons"), "");
    browser.assert_clean(&url_of(&web), &[]);
}

/// As WCAG 2 defines it, of a colour such as `rgb(1, 2, 3)`.
fn luminance(colour: &Value) -> f64 {
    let channels = colour.as_str().unwrap().strip_prefix("rgb(").unwrap();
    let linear = channels.trim_end_matches(')').split(", ").map(|channel| {
        match channel.parse::<f64>().unwrap() / 255.0 {
            dim @ ..=0.04045 => dim / 12.92,
            bright => ((bright + 0.055) / 1.055).powf(2.4),
        }
    });
    linear
        .zip([0.2126, 0.7152, 0.0722])
        .map(|(a, b)| a * b)
        .sum()
}

#[test]
#[ignore = "needs Chromium"]
fn it_fits_a_phone_and_can_be_read_in_light_and_dark() {
    let home = Home::new();
    let path = home.write(&format!("{}.gguf", "long".repeat(30)), talker().bytes());
    let web = Web::of(Daemon::start(home, &path, &ANY_PORT));
    let browser = open(&web);
    browser.resize(320, 640);
    converse(&browser, &format!("{}.", "unbroken".repeat(10)));
    for (view, words) in [("machine", "Attention state"), ("chat", "Good morning")] {
        browser.click(&format!("nav [value={view}]"));
        browser.wait_for_text(&format!("#{view}"), words);
        let widths = browser.each("html, #machine, #log", "it.scrollWidth - it.clientWidth");
        assert_eq!(widths, [0; 3], "{view}");
        assert_eq!(browser.evaluate("innerWidth"), 320);
        browser.photograph(&format!("page-phone-{view}"));
    }
    assert_says(browser.text("main"), "Send");
    assert!(!browser.text("main").contains("Attention state"));

    for (scheme, is_light) in [("light", true), ("dark", false)] {
        browser.prefer(scheme);
        for ground in browser.each("html, #chat", "getComputedStyle(it).backgroundColor") {
            let ground = luminance(&ground);
            assert_eq!(ground > 0.5, is_light);
            let texts = "h1, #state, dt, .text, .figures";
            for ink in browser.each(texts, "getComputedStyle(it).color") {
                let ratio = (luminance(&ink) + 0.05) / (ground + 0.05);
                assert!(ratio.max(1.0 / ratio) >= 4.5, "{ink} in {scheme}");
            }
        }
    }
    browser.assert_clean(&url_of(&web), &[]);
}
