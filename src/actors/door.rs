//! Holding new requests back while the engine is started afresh.

use tokio::sync::watch;

/// Requests pass in the order of their admission, so none that has passed waits for one that is held.
#[derive(Default)]
pub(super) struct Door {
    /// The number of the first request that is held.
    first_held: watch::Sender<Option<u64>>,
}

/// Dropping it opens the door.
pub(super) struct Hold<'a>(&'a Door);

impl Door {
    pub fn hold_from(&self, number: u64) -> Hold<'_> {
        self.first_held.send_replace(Some(number));
        Hold(self)
    }

    pub async fn pass(&self, number: u64) {
        let is_open = |first: &Option<u64>| first.is_none_or(|first| number < first);
        // The sender lives as long as `self`.
        let _ = self.first_held.subscribe().wait_for(is_open).await;
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.first_held.send_replace(None);
    }
}
