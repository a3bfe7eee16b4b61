//! A device's record of faults, and when to start it again.

use std::time::Duration;

use pilotlight_kernels::cpu::KernelSet;

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Whatever lived this long was not part of a crash loop.
const STEADY: Duration = Duration::from_secs(60);
/// After this many workers in a row that never became ready, requests stop waiting for one.
const FAILED_STARTS: u32 = 3;

/// The waits between restarts: none, then a second, doubling to five minutes.
#[derive(Default)]
pub struct Backoff {
    next: Duration,
}

impl Backoff {
    /// How long to wait after the end of something that had lived for `life`.
    pub fn after(&mut self, life: Duration) -> Duration {
        let wait = if life >= STEADY {
            Duration::ZERO
        } else {
            self.next
        };
        self.next = (wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
        wait
    }
}

/// Why a worker was lost.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("its worker could not be started: {0}")]
    NotStarted(String),
    #[error("its worker met an instruction that this CPU lacks")]
    IllegalInstruction,
    #[error("its worker {0}")]
    Ended(String),
    #[error("its worker made no progress for {} seconds", .0.as_secs())]
    Hung(Duration),
    #[error("{0}")]
    Other(String),
}

/// The end of a device actor.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Loss {
    pub cause: Cause,
    /// The worker had finished at least one step.
    pub worked: bool,
}

pub struct Health {
    backoff: Backoff,
    restarts: u32,
    failed_starts: u32,
    /// The best kernel set that the next worker may use.
    cap: Option<KernelSet>,
    /// The set that the present worker chose, once it is ready.
    kernels: Option<KernelSet>,
    /// The last set that raised SIGILL.
    illegal: Option<KernelSet>,
}

impl Health {
    pub fn new(cap: Option<KernelSet>) -> Self {
        Self {
            backoff: Backoff::default(),
            restarts: 0,
            failed_starts: 0,
            cap,
            kernels: None,
            illegal: None,
        }
    }

    pub fn ready(&mut self, kernels: KernelSet) {
        self.kernels = Some(kernels);
        self.failed_starts = 0;
    }

    /// Gives the wait before the next worker.
    pub fn lost(&mut self, loss: &Loss, life: Duration) -> Duration {
        self.restarts += 1;
        let kernels = self.kernels.take();
        self.failed_starts += u32::from(kernels.is_none());
        let lower = kernels
            .and_then(KernelSet::lower)
            .filter(|_| loss.cause == Cause::IllegalInstruction);
        if lower.is_some() {
            (self.cap, self.illegal) = (lower, kernels);
        }
        if loss.worked || lower.is_some() {
            self.backoff = Backoff::default();
        }
        self.backoff.after(life)
    }

    pub fn cap(&self) -> Option<KernelSet> {
        self.cap
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Whether waiting for this device is likely to be in vain.
    pub fn unavailable(&self) -> bool {
        self.failed_starts >= FAILED_STARTS
    }

    /// Why a ready worker is not at its best.
    pub fn caveat(&self) -> Option<String> {
        self.illegal.map(|set| {
            format!("the {set} kernels met an illegal instruction, so slower ones run; in a virtual machine, pass the host's CPU type through")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lose(health: &mut Health, cause: Cause, worked: bool) -> u64 {
        health
            .lost(&Loss { cause, worked }, Duration::from_secs(1))
            .as_secs()
    }

    fn crash() -> Cause {
        Cause::Ended("crashed".into())
    }

    #[test]
    fn waits_double_to_five_minutes_and_a_step_resets_them() {
        let mut health = Health::new(None);
        let waits: Vec<_> = (0..12).map(|_| lose(&mut health, crash(), false)).collect();
        assert_eq!(waits, [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert!(health.unavailable());
        health.ready(KernelSet::Avx2);
        assert!(!health.unavailable());
        assert_eq!(lose(&mut health, crash(), true), 0);
    }

    #[test]
    fn an_illegal_instruction_lowers_the_kernel_set_at_once() {
        let mut health = Health::new(None);
        for (used, next) in [
            (KernelSet::Avx512, KernelSet::Avx2),
            (KernelSet::Avx2, KernelSet::Portable),
        ] {
            health.ready(used);
            assert_eq!(lose(&mut health, Cause::IllegalInstruction, false), 0);
            assert_eq!(health.cap(), Some(next));
        }
        health.ready(KernelSet::Portable);
        assert_eq!(lose(&mut health, Cause::IllegalInstruction, false), 1);
    }
}
