//! Signals, for commands that otherwise block.

use std::io;

use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

/// From now on, each of these signals calls `handler`, on a thread of its own.
pub fn on_signals(kinds: &[SignalKind], handler: impl Fn() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let mut signals = {
        let _context = runtime.enter();
        let each = kinds.iter().map(|kind| signal(*kind));
        each.collect::<io::Result<Vec<_>>>()?
    };
    std::thread::Builder::new().spawn(move || {
        loop {
            runtime.block_on(select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))));
            handler();
        }
    })?;
    Ok(())
}
