//! Following the status without asking for it while nothing happens.

use tokio::sync::watch;

use super::Engine;
use crate::api::{Error, Status};

/// Marked by whatever may be about to change the status. An actor may mark it before it acts, since
/// a question waits in its mailbox until it has.
#[derive(Clone, Default)]
pub struct Changes(watch::Sender<()>);

pub struct StatusWatch {
    engine: Engine,
    marks: watch::Receiver<()>,
}

impl Changes {
    pub fn mark(&self) {
        self.0.send_replace(());
    }

    pub fn watch(&self, engine: Engine) -> StatusWatch {
        let marks = self.0.subscribe();
        StatusWatch { engine, marks }
    }
}

impl StatusWatch {
    pub async fn read(&mut self) -> Result<Status, Error> {
        self.marks.mark_unchanged();
        self.engine.status().await
    }

    /// With the figures that change unmarked, for a reader that also reads at intervals.
    pub async fn read_measured(&mut self) -> Result<Status, Error> {
        self.marks.mark_unchanged();
        self.engine.measured_status().await
    }

    /// Completes once the status may differ from the last that was read. That is at every step of an
    /// answer, so a caller should pause between readings.
    pub async fn stale(&mut self) {
        // The sender lives as long as the engine.
        let _ = self.marks.changed().await;
    }
}
