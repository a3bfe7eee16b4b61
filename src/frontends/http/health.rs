//! Whether the service is whole, for monitors.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::Service;
use super::body::json_response;
use crate::actors::Engine;
use crate::api::{self, Status};

/// No actor blocks, so this is long. It is short of the 10 s that Prometheus waits.
const PATIENCE: Duration = Duration::from_secs(5);
/// The state of a service that is stopping, or whose engine does not answer.
pub(super) const DOWN: &str = "down";

/// A degraded service still answers, so a probe that restarts it on a bad status must not.
pub(super) async fn lenient(State(service): State<Service>) -> Response {
    respond(examine(&service).await, StatusCode::OK)
}

pub(super) async fn strict(State(service): State<Service>) -> Response {
    respond(examine(&service).await, StatusCode::SERVICE_UNAVAILABLE)
}

/// The status, or why there is none.
pub(super) async fn examine(service: &Service) -> Result<Status, String> {
    unless_stopping(&service.engine, service.status()).await
}

pub(super) async fn unless_stopping(
    engine: &Engine,
    asking: impl Future<Output = Result<Status, api::Error>>,
) -> Result<Status, String> {
    // Asked first, since a watch takes the asking for having seen every change so far.
    let status = within_patience(asking).await;
    match engine.is_draining() {
        true => Err("Pilotlight is stopping, and takes no new requests.".into()),
        false => status,
    }
}

async fn within_patience(
    asking: impl Future<Output = Result<Status, api::Error>>,
) -> Result<Status, String> {
    let what = match tokio::time::timeout(PATIENCE, asking).await {
        Ok(Ok(status)) => return Ok(status),
        Ok(Err(_)) => "is restarting".into(),
        Err(_) => format!("did not answer within {} s", PATIENCE.as_secs()),
    };
    Err(format!(
        "Pilotlight's engine {what}. If that lasts, read the log and restart the service."
    ))
}

fn respond(status: Result<Status, String>, if_degraded: StatusCode) -> Response {
    let (code, state, reasons) = match status {
        Ok(Status { state, reasons, .. }) => match state {
            api::State::Ok => (StatusCode::OK, json!(state), reasons),
            api::State::Degraded => (if_degraded, json!(state), reasons),
        },
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, json!(DOWN), vec![why]),
    };
    let body = json_response(&json!({"status": state, "reasons": reasons}));
    (code, [(CACHE_CONTROL, "no-store")], body).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_engine_that_is_silent_or_gone_is_down_even_for_a_lenient_probe() {
        let silent = within_patience(std::future::pending()).await;
        let gone = within_patience(async { Err(api::Error::interrupted()) }).await;
        for (outcome, cause) in [(silent, "did not answer"), (gone, "restarting")] {
            let response = respond(outcome, StatusCode::OK);
            assert_eq!(response.status(), 503);
            let body = axum::body::to_bytes(response.into_body(), 1000).await;
            let body: serde_json::Value = serde_json::from_slice(&body.unwrap()).unwrap();
            assert_eq!(body["status"], "down");
            assert!(body["reasons"][0].as_str().unwrap().contains(cause));
        }
    }
}
