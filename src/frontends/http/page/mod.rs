//! The page at `/`: its files, which are part of the binary, and the feed that keeps it live.

use std::time::Duration;

use axum::extract::State;
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, VARY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, Method, Request};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::reply::streamed;
use super::{Service, health};

/// The least time between two lines of the feed.
const PAUSE: Duration = Duration::from_millis(250);
/// The longest. The page takes a much longer silence for a daemon that has gone.
const REFRESH: Duration = Duration::from_secs(5);

/// Trusted types make the browser refuse any string as markup, whatever a script may try.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// These hold nothing but the page's own code, so they need no key: the page is what asks for it.
pub(super) fn file<B>(request: &Request<B>) -> Option<Response> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";

    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return None;
    }
    let (kind, text) = match request.uri().path() {
        "/" if wants_html(request.headers()) => {
            ("text/html; charset=utf-8", include_str!("index.html"))
        }
        "/page/style.css" => ("text/css; charset=utf-8", include_str!("style.css")),
        "/page/icon.svg" => ("image/svg+xml", include_str!("icon.svg")),
        "/page/chat.js" => (SCRIPT, include_str!("chat.js")),
        "/page/daemon.js" => (SCRIPT, include_str!("daemon.js")),
        "/page/dom.js" => (SCRIPT, include_str!("dom.js")),
        "/page/layers.js" => (SCRIPT, include_str!("layers.js")),
        "/page/machine.js" => (SCRIPT, include_str!("machine.js")),
        "/page/main.js" => (SCRIPT, include_str!("main.js")),
        "/page/wording.js" => (SCRIPT, include_str!("wording.js")),
        _ => return None,
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
        (VARY, "accept"),
    ];
    Some((headers, text).into_response())
}

/// What a program gets at `/`, which Ollama's clients probe.
pub(super) async fn greeting() -> impl IntoResponse {
    ([(VARY, "accept")], "Pilotlight is running.\n")
}

/// A line for each change. It has the daemon's time, since the browser's clock may differ.
pub(super) async fn live(State(service): State<Service>) -> Response {
    let (engine, mut rules) = (service.engine, service.rules);
    rules.mark_unchanged();
    let start = (engine.watch_status(), engine.clone(), false);
    let lines = stream::unfold(start, |(mut watch, engine, has_begun)| async move {
        if has_begun {
            sleep(PAUSE).await;
            let _ = timeout(REFRESH, watch.stale()).await;
        }
        let line = match health::unless_stopping(&engine, watch.read_measured()).await {
            Ok(status) => json!({
                "time": jiff::Timestamp::now().to_string(),
                "status": status,
                "speeds": engine.tally().speeds(),
            }),
            Err(why) => json!({"error": why}),
        };
        Some((format!("{line}\n"), (watch, engine, true)))
    });
    // After a reload the page must pass the guard again, or it would outlast a withdrawn key.
    let end = async move {
        tokio::select! {
            () = engine.stopping() => {}
            _ = rules.changed() => {}
        }
    };
    streamed("application/x-ndjson", lines.take_until(end))
}

/// Only by name: programs send `*/*`, or nothing.
fn wants_html(headers: &HeaderMap) -> bool {
    let values = headers.get_all(ACCEPT).into_iter();
    let mut ranges = values.flat_map(|value| value.to_str().unwrap_or_default().split(','));
    ranges.any(|range| {
        let mut parts = range.split(';').map(str::trim);
        let is_html = (parts.next()).is_some_and(|kind| kind.eq_ignore_ascii_case("text/html"));
        let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok());
        is_html && weight != Some(0.0)
    })
}
