//! Work that blocks, kept off the actors' tasks.

use tokio::task::JoinSet;

use crate::api::Error;
use crate::host::heap;

/// Runs blocking work where it holds up no actor. A panic in it is an error for the caller alone. If
/// the caller leaves before the work has started, it never does.
pub async fn off_task<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let mut task = JoinSet::new();
    task.spawn_blocking(|| {
        let outcome = work();
        heap::trim_soon();
        outcome
    });
    task.join_next()
        .await
        .and_then(Result::ok)
        .ok_or_else(Error::interrupted)
}
