//! What `serve` does beside serving: it keeps systemd informed, and stops with care.

mod line;
mod stop;

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::time::sleep;

use crate::actors::{Engine, Pulse};
use crate::host::systemd;
pub use stop::{StopSignals, drain};

/// Between two readings of the status, which changes at every step of an answer.
const PAUSE: Duration = Duration::from_millis(250);

/// Runs `life`, and meanwhile keeps the status line fresh and feeds the watchdog. A message to systemd
/// can block, so this belongs on the main thread, which runs no actor.
pub async fn attend<T>(engine: Engine, pulse: Pulse, life: impl Future<Output = T>) -> T {
    if !systemd::is_listening() {
        return life.await;
    }
    systemd::ready();
    tokio::select! {
        outcome = life => outcome,
        never = show_status(&engine) => match never {},
        never = feed_watchdog(&pulse) => match never {},
    }
}

async fn show_status(engine: &Engine) -> Infallible {
    let (mut watch, mut shown) = (engine.watch_status(), String::new());
    loop {
        let line = match (watch.read().await, engine.models_held().await) {
            (Ok(status), _) if engine.is_draining() => line::while_stopping(&status),
            (Ok(status), Ok(held)) => line::of(&status, &held, engine.troubles().into_values()),
            _ => "degraded: the engine is restarting".into(),
        };
        if line != shown {
            systemd::status(&line);
            shown = line;
        }
        sleep(PAUSE).await;
        watch.stale().await;
    }
}

/// No handler waits for a load, a download or a step, so only an actor that is stuck or gone fails this.
async fn feed_watchdog(pulse: &Pulse) -> Infallible {
    let Some(limit) = systemd::watchdog() else {
        return pending().await;
    };
    loop {
        // As a task, the round stays on one thread. From here, each question would wake two.
        let pulse = pulse.clone();
        let round = tokio::spawn(async move { pulse.is_felt().await });
        if round.await.unwrap_or(false) {
            systemd::feed_watchdog();
        }
        // So two rounds in a row may meet an actor that is being restarted.
        sleep(limit / 4).await;
    }
}
