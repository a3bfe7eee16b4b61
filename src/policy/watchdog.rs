//! Tells a worker that is slow from one that has stopped.
//!
//! Time is counted in ticks that the daemon has lived through, so a suspended machine is no hang.

use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(500);
/// Progress is counted in pieces of work that take milliseconds, so this is far more than ten
/// times what is expected even of a slow CPU.
const PATIENCE: u32 = 10;
/// An idle worker is asked for a sign of life this often, so that a request finds a sound one.
const PING_EVERY: u32 = 4;

#[derive(Default)]
pub struct Watchdog {
    progress: u64,
    unanswered: u32,
    quiet_ticks: u32,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Fine,
    Ping,
    Hung(Duration),
}

impl Watchdog {
    pub fn asked(&mut self) {
        if self.unanswered == 0 {
            self.quiet_ticks = 0;
        }
        self.unanswered += 1;
    }

    pub fn answered(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.quiet_ticks = 0;
    }

    /// `progress` is any number that changes only when the worker gets something done.
    pub fn tick(&mut self, progress: u64) -> Verdict {
        let moved = std::mem::replace(&mut self.progress, progress) != progress;
        self.quiet_ticks = if moved { 0 } else { self.quiet_ticks + 1 };
        match self.unanswered {
            0 if self.quiet_ticks >= PING_EVERY => Verdict::Ping,
            1.. if self.quiet_ticks >= PATIENCE => Verdict::Hung(TICK * PATIENCE),
            _ => Verdict::Fine,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_work_is_no_hang_but_standing_still_is() {
        let mut watchdog = Watchdog::default();
        watchdog.asked();
        assert!((8..800).all(|tick| watchdog.tick(tick / 8) == Verdict::Fine));
        let ticks = (1..).find(|_| watchdog.tick(100) != Verdict::Fine);
        assert_eq!(ticks, Some(PATIENCE + 1));
    }

    #[test]
    fn an_idle_worker_is_pinged() {
        let mut watchdog = Watchdog::default();
        let verdicts: Vec<_> = (0..PING_EVERY).map(|_| watchdog.tick(0)).collect();
        assert_eq!(
            verdicts,
            [Verdict::Fine, Verdict::Fine, Verdict::Fine, Verdict::Ping]
        );
    }
}
