//! Headless Chromium, driven over WebDriver.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::harness::{Home, PATIENCE, Process, wait_for};

pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    driver: Process,
    agent: ureq::Agent,
    /// The address of the driver, and then of its session.
    base: String,
    home: Home,
}

impl Browser {
    pub fn visiting(url: &str) -> Self {
        let home = Home::new();
        let mut command = home.command("chromedriver");
        command.arg("--port=0").env("TMPDIR", home.path(""));
        command.stdout(File::create(home.path("log")).unwrap());
        let driver = Process(command.process_group(0).spawn().unwrap());
        let port: u16 = wait_for("chromedriver", || {
            let log = fs::read_to_string(home.path("log")).unwrap();
            let (_, rest) = log.split_once("successfully on port ")?;
            rest.split_once('.')?.0.parse().ok()
        });
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE));
        let mut browser = Self {
            driver,
            agent: config.build().into(),
            base: format!("http://127.0.0.1:{port}/session"),
            home,
        };

        let profile = format!("--user-data-dir={}", browser.home.path("profile").display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            &profile,
        ];
        // Chromium has no sandbox for root, and will not start unless told so.
        flags.extend(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let wanted = json!({
            "goog:chromeOptions": {"args": flags},
            "goog:loggingPrefs": {"browser": "WARNING", "performance": "ALL"},
        });
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.base += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.resize(1280, 800);
        browser.visit("about:blank");
        // What the browser's own first page asked for.
        browser.requests();
        browser.visit(url);
        browser
    }

    pub fn visit(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    pub fn resize(&self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    /// `scheme` is `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// An expression of `it`, for each element that a selector finds.
    #[track_caller]
    pub fn each(&self, selector: &str, expression: &str) -> Vec<Value> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(self.evaluate(&format!("{all}.map(it => {expression})"))).unwrap()
    }

    /// What a user can read in the elements that a selector finds.
    pub fn text(&self, selector: &str) -> String {
        let texts = self.each(selector, "it.checkVisibility() ? it.innerText : ''");
        Vec::from_iter(texts.iter().flat_map(Value::as_str)).join("\n")
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, words: &str) {
        self.wait(&format!("{words:?} in {selector}"), || {
            self.text(selector).contains(words)
        });
    }

    #[track_caller]
    pub fn wait(&self, what: &str, condition: impl Fn() -> bool) {
        wait_for(what, || {
            let holds = condition();
            // Asking without a pause would keep the browser from doing much else.
            std::thread::sleep(Duration::from_millis(if holds { 0 } else { 50 }));
            holds.then_some(())
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector)), json!({}));
    }

    #[track_caller]
    pub fn type_in(&self, selector: &str, text: &str) {
        let path = format!("{}/value", self.element(selector));
        self.post(&path, json!({"text": text}));
    }

    /// Typing takes a frame for each key, which on a busy machine is minutes for a long text.
    #[track_caller]
    pub fn paste_in(&self, selector: &str, text: &str) {
        self.click(selector);
        self.devtools("Input.insertText", json!({"text": text}));
    }

    /// Leaves `NAME.png` in `target/tmp`.
    pub fn photograph(&self, name: &str) {
        let moving = "document.getAnimations().some(it => it instanceof CSSTransition)";
        self.wait("the page to settle", || self.evaluate(moving) == false);
        let shot = self.devtools("Page.captureScreenshot", json!({}));
        let encoded = self.home.write("shot", shot["data"].as_str().unwrap());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png"));
        let mut decode = self.home.command("base64");
        decode.arg("-d").arg(encoded);
        let decoded = decode.stdout(File::create(path).unwrap()).status();
        assert!(decoded.unwrap().success());
    }

    /// Checks that since the last call the page asked only for what lies under `base`, and that
    /// the console has no errors or warnings but those that say `expected`.
    #[track_caller]
    pub fn assert_clean(&self, base: &str, expected: &[&str]) {
        let requests = self.requests();
        assert!(!requests.is_empty());
        for url in requests {
            assert!(url.starts_with(base), "the page asked for {url}");
        }
        for line in self.log("browser") {
            assert!(expected.iter().any(|it| line.contains(it)), "{line}");
        }
    }

    fn requests(&self) -> Vec<String> {
        let events = self.log("performance").into_iter();
        let events = events.map(|it| serde_json::from_str::<Value>(&it).unwrap()["message"].take());
        let sent = events.filter(|it| it["method"] == "Network.requestWillBeSent");
        sent.map(|it| it["params"]["request"]["url"].as_str().unwrap().into())
            .collect()
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let entries = self.post("/se/log", json!({"type": kind}));
        let entries = entries.as_array().unwrap().iter();
        Vec::from_iter(entries.map(|it| it["message"].as_str().unwrap().into()))
    }

    #[track_caller]
    fn element(&self, selector: &str) -> String {
        let query = json!({"using": "css selector", "value": selector});
        let found = self.post("/element", query);
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("/element/{}", id.as_str().unwrap())
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        let call = json!({"cmd": command, "params": parameters});
        self.post("/goog/cdp/execute", call)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let request = self.agent.post(format!("{}{path}", self.base));
        let request = request.content_type("application/json");
        let mut response = request.send(body.to_string()).unwrap();
        let text = response.body_mut().with_config().read_to_string().unwrap();
        assert!(response.status().is_success(), "{path} {body}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.agent.delete(&self.base).call();
        let _ = kill_process_group(Pid::from_child(&self.driver.0), Signal::KILL);
    }
}
