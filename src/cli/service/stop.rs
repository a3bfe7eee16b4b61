//! From the signal to stop until the last answer.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::actors::Engine;
use crate::host::systemd;

/// For what follows the grace: last replies, and last writes to a slow disk.
const WINDING_UP: Duration = Duration::from_secs(15);

pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Refuses new requests, and waits for the others until `grace` is over or another signal comes.
pub async fn drain(engine: &Engine, grace: Duration, signals: &mut StopSignals) {
    let open = engine.refuse_requests();
    systemd::stopping(grace + WINDING_UP);
    if open == 0 {
        return log::info!("Stopping.");
    }
    let seconds = grace.as_secs_f32();
    log::info!(
        "Stopping. Requests under way ({open}) have {seconds} s to finish; a second signal ends them at once."
    );
    tokio::select! {
        () = engine.drained() => {}
        () = signals.next() => log::info!("Stopping at once."),
        () = tokio::time::sleep(grace) => log::warn!(
            "Requests that did not finish in {seconds} s are ended. Raise limits.stop_grace to allow them longer."
        ),
    }
}
