//! Ctrl-C during a turn. It hangs up, which cancels the answer and works even on a frozen daemon.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::signal::unix::SignalKind;

use crate::cli::signals::on_signals;

/// What a shell reports for a command that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

#[derive(Clone, Default)]
pub struct Interrupt(Arc<Mutex<Option<Turn>>>);

#[derive(Default)]
struct Turn {
    socket: Option<UnixStream>,
    pressed: bool,
}

impl Interrupt {
    /// At the prompt Ctrl-C is a key. Elsewhere outside a turn, as in a download, it ends the chat.
    pub fn listen(&self) -> io::Result<()> {
        let shared = self.clone();
        on_signals(&[SignalKind::interrupt()], move || {
            match &mut *shared.turn() {
                Some(turn) => {
                    turn.pressed = true;
                    turn.hang_up_if_pressed();
                }
                None => std::process::exit(INTERRUPTED),
            }
        })
    }

    pub fn begin(&self) {
        *self.turn() = Some(Turn::default());
    }

    pub fn guard(&self, socket: UnixStream) {
        if let Some(turn) = &mut *self.turn() {
            turn.socket = Some(socket);
            turn.hang_up_if_pressed();
        }
    }

    pub fn is_pressed(&self) -> bool {
        self.turn().as_ref().is_some_and(|turn| turn.pressed)
    }

    /// Whether it was pressed during the turn.
    pub fn end(&self) -> bool {
        self.turn().take().is_some_and(|turn| turn.pressed)
    }

    fn turn(&self) -> MutexGuard<'_, Option<Turn>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Turn {
    fn hang_up_if_pressed(&self) {
        if let Some(socket) = self.socket.as_ref().filter(|_| self.pressed) {
            // It fails only if the daemon has hung up first.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
