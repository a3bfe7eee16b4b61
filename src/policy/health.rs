//! A device's record of faults, and when to start it again.

use std::time::Duration;

use pilotlight_kernels::cpu::KernelSet;
use pilotlight_kernels::gpu;

use crate::api::DeviceId;

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Whatever lived this long was not part of a crash loop.
const STEADY: Duration = Duration::from_secs(60);
/// A card that fails now and then costs a reload each time, so it takes this long to be trusted.
const HEALTHY: Duration = Duration::from_secs(600);
/// After this many of the CPU's workers in a row that never got ready, requests stop waiting.
const STRIKES: u32 = 3;
/// How long a card's next worker waits for the last to be reaped, which is when the driver has its
/// memory back. One that started sooner would find the card full, and its models would lose layers.
pub const RELEASE: Duration = Duration::from_secs(5);
/// A process that is stuck in a driver cannot be killed, and the next would only join it.
pub const MOST_UNREAPED: usize = 2;

/// The waits between restarts: none, then a second, doubling to five minutes.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// How long to wait after the end of something that had lived for `life`.
    pub fn after(&mut self, life: Duration) -> Duration {
        if life >= STEADY {
            self.failures = 0;
        }
        self.next_wait()
    }

    /// How long to wait after one more failure.
    pub fn next_wait(&mut self) -> Duration {
        let doublings = self.failures.checked_sub(1);
        self.failures = self.failures.saturating_add(1);
        doublings.map_or(Duration::ZERO, |doublings| {
            (FIRST_WAIT * 2_u32.saturating_pow(doublings)).min(LONGEST_WAIT)
        })
    }
}

/// What a card's earlier workers mean for its next one.
#[derive(Debug, PartialEq)]
pub enum Remains {
    None,
    /// The last is still letting go of the card.
    Leaving,
    /// One is stuck. The next may start.
    Stuck,
    /// Too many are stuck for another to start.
    Blocking,
}

impl Remains {
    pub fn of(unreaped: usize, since_last_ended: Duration) -> Self {
        match unreaped {
            0 => Self::None,
            _ if since_last_ended < RELEASE => Self::Leaving,
            MOST_UNREAPED.. => Self::Blocking,
            _ => Self::Stuck,
        }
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
    #[error("{}", .0.to_string().trim_end_matches('.'))]
    Driver(gpu::Error),
    #[error("it computed a value that is not a finite number")]
    NotFinite,
    /// With the test that showed it.
    #[error(
        "it computes wrong numbers ({0}); its memory may be failing, or it may be overclocked or too hot"
    )]
    Wrong(String),
    /// The driver's error came in the self-test of the tensor cores, after all else had passed.
    #[error("its tensor cores failed: {0}")]
    TensorCores(gpu::Error),
    #[error("{0}")]
    Other(String),
}

/// What a loss says of the pages that a card made since it last passed a known-answer test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    None,
    /// They may be wrong, or the model may be.
    NotFinite,
    Wrong,
}

impl Cause {
    pub fn doubt(&self) -> Doubt {
        match self {
            Self::NotFinite => Doubt::NotFinite,
            Self::Wrong(_) => Doubt::Wrong,
            _ => Doubt::None,
        }
    }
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
    device: DeviceId,
    backoff: Backoff,
    /// The failures in the backoff that were NaN, which may yet prove to be a model's doing.
    suspect: u32,
    restarts: u32,
    /// Workers in a row that were lost, with none ready between.
    losses: u32,
    /// Those of them that never got ready.
    strikes: u32,
    unavailable: bool,
    /// The present worker is ready, and any ever was.
    is_ready: bool,
    was_ready: bool,
    /// The best kernel set that the next worker may use.
    cap: Option<KernelSet>,
    /// The set that the present worker chose, once it is ready.
    kernels: Option<KernelSet>,
    /// The last set that raised SIGILL.
    illegal: Option<KernelSet>,
    /// What the tensor cores failed with, while they are not to be used.
    tensor_fault: Option<gpu::Error>,
}

impl Health {
    pub fn new(device: DeviceId, cap: Option<KernelSet>) -> Self {
        Self {
            device,
            backoff: Backoff::default(),
            suspect: 0,
            restarts: 0,
            losses: 0,
            strikes: 0,
            unavailable: false,
            is_ready: false,
            was_ready: false,
            cap,
            kernels: None,
            illegal: None,
            tensor_fault: None,
        }
    }

    /// With the CPU's kernel set, which a card's worker needs for experts on the host.
    pub fn ready(&mut self, kernels: Option<KernelSet>) {
        (self.kernels, self.is_ready, self.was_ready) = (kernels, true, true);
        (self.losses, self.strikes, self.unavailable) = (0, 0, false);
    }

    /// Gives the wait before the next worker. `healthy` is the time since the device was first
    /// ready after its last fault, sleep included.
    pub fn lost(&mut self, loss: &Loss, healthy: Duration) -> Duration {
        let was_ready = self.is_ready;
        let kernels = self.kernels;
        self.replaced();
        let lower = kernels
            .and_then(KernelSet::lower)
            .filter(|_| loss.cause == Cause::IllegalInstruction);
        if lower.is_some() {
            (self.cap, self.illegal) = (lower, kernels);
        }
        if self.device.is_gpu() {
            // The signal may as well have come from the driver, so it counts against the card too.
            return self.card_lost(&loss.cause, healthy);
        }
        self.strikes = self.strikes.saturating_add((!was_ready).into());
        self.unavailable = self.strikes >= STRIKES;
        if loss.worked || lower.is_some() {
            self.backoff = Backoff::default();
        }
        self.backoff.after(healthy)
    }

    fn card_lost(&mut self, cause: &Cause, healthy: Duration) -> Duration {
        if healthy >= HEALTHY {
            (self.backoff, self.suspect) = (Backoff::default(), 0);
        }
        if let Cause::TensorCores(error) = cause
            && self.tensor_fault.is_none()
        {
            self.tensor_fault = Some(error.clone());
            return Duration::ZERO;
        }
        self.suspect += u32::from(*cause == Cause::NotFinite);
        let wait = self.backoff.next_wait();
        self.unavailable = !wait.is_zero() || self.losses > 1 || !self.was_ready;
        wait
    }

    /// The worker has gone and another is to follow. That alone is not held against the device.
    pub fn replaced(&mut self) {
        self.restarts = self.restarts.saturating_add(1);
        self.losses = self.losses.saturating_add(1);
        (self.kernels, self.is_ready) = (None, false);
    }

    /// Takes back the backoff of the recent NaN losses. Tells whether there were any.
    pub fn acquit(&mut self) -> bool {
        let suspect = std::mem::take(&mut self.suspect);
        self.backoff.failures -= suspect;
        suspect > 0
    }

    /// Lets the next worker try the tensor cores again.
    pub fn pardon(&mut self) {
        self.tensor_fault = None;
    }

    /// A set that this CPU lacks is found out again, as it was the first time.
    pub fn set_cap(&mut self, cap: Option<KernelSet>) {
        (self.cap, self.illegal) = (cap, None);
    }

    pub fn cap(&self) -> Option<KernelSet> {
        self.cap
    }

    pub fn tensor_cores(&self) -> bool {
        self.tensor_fault.is_none()
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Whether waiting for this device, which was just lost, is likely to be in vain.
    pub fn unavailable(&self) -> bool {
        self.unavailable
    }

    /// Why the next worker will not be at its best.
    pub fn caveat(&self) -> Option<String> {
        let illegal = self.illegal.map(|set| {
            format!("the {set} kernels met an illegal instruction, so slower ones run; in a virtual machine, pass the host's CPU type through")
        });
        illegal.or_else(|| {
            let (symptom, device) = (self.tensor_fault.as_ref()?.symptom(), self.device);
            Some(format!("its tensor cores failed their self-test, where {symptom}, so the slower dp4a kernels run; `pilotlight restart {device}` tries them again"))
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
        let mut health = Health::new(DeviceId::Cpu, None);
        let waits: Vec<_> = (0..12).map(|_| lose(&mut health, crash(), false)).collect();
        assert_eq!(waits, [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert!(health.unavailable());
        health.ready(Some(KernelSet::Avx2));
        assert_eq!(lose(&mut health, crash(), true), 0);
        assert!(!health.unavailable());
    }

    /// The wait in seconds, and whether the card is unavailable, when a ready worker is lost.
    fn lose_card(health: &mut Health, cause: Cause, healthy: u64) -> (u64, bool) {
        health.ready(None);
        let loss = Loss {
            cause,
            worked: true,
        };
        let wait = health.lost(&loss, Duration::from_secs(healthy));
        (wait.as_secs(), health.unavailable())
    }

    fn card() -> Health {
        Health::new(DeviceId::Cuda(0), None)
    }

    #[test]
    fn a_card_that_never_starts_is_not_waited_for_and_is_tried_for_ever() {
        let mut health = card();
        assert_eq!(lose(&mut health, crash(), false), 0);
        assert!(health.unavailable());
        let waits: Vec<_> = (0..99).map(|_| lose(&mut health, crash(), false)).collect();
        assert_eq!((&waits[..3], waits[98]), (&[1, 2, 4][..], 300));
    }

    #[test]
    fn only_ten_healthy_minutes_reset_a_cards_backoff() {
        let mut health = card();
        let verdicts = [5, 5, 599, 600, 5].map(|healthy| lose_card(&mut health, crash(), healthy));
        assert_eq!(
            verdicts,
            [(0, false), (1, true), (2, true), (0, false), (1, true)]
        );
    }

    #[test]
    fn a_restart_on_request_is_no_strike_unless_it_fails() {
        let mut health = card();
        health.ready(None);
        health.replaced();
        assert_eq!(lose_card(&mut health, crash(), 1), (0, false));

        let mut health = card();
        health.ready(None);
        health.replaced();
        assert_eq!(lose(&mut health, crash(), false), 0);
        assert!(health.unavailable());
    }

    #[test]
    fn an_acquittal_takes_back_only_the_losses_to_nan() {
        let mut health = card();
        for cause in [Cause::NotFinite, crash(), Cause::NotFinite] {
            lose_card(&mut health, cause, 1);
        }
        assert!(health.acquit() && !health.acquit());
        assert_eq!(lose_card(&mut health, crash(), 1).0, 1);
    }

    #[test]
    fn tensor_cores_that_fail_are_left_out_at_once_until_a_pardon() {
        let mut health = card();
        let cause = Cause::TensorCores(pilotlight_kernels::cuda::Error::NoDriver.into());
        assert_eq!(lose(&mut health, cause, false), 0);
        assert!(!health.unavailable() && !health.tensor_cores());
        assert!(health.caveat().is_some_and(|it| it.contains("dp4a")));
        assert_eq!(lose_card(&mut health, crash(), 1), (0, false));
        health.pardon();
        assert!(health.tensor_cores() && health.caveat().is_none());
    }

    #[test]
    fn a_card_gets_no_third_worker_while_two_are_stuck() {
        let remains = [(0, 0), (1, 4), (1, 5), (2, 4), (2, 5)]
            .map(|(unreaped, seconds)| Remains::of(unreaped, Duration::from_secs(seconds)));
        use Remains::*;
        assert_eq!(remains, [None, Leaving, Stuck, Leaving, Blocking]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn an_illegal_instruction_in_a_cards_worker_lowers_the_set_and_counts_against_the_card() {
        let (mut health, mut set) = (card(), KernelSet::Avx);
        let mut fail = || {
            health.ready(Some(set));
            let wait = lose(&mut health, Cause::IllegalInstruction, false);
            set = health.cap().unwrap();
            (set, wait)
        };
        use KernelSet::{Portable, Sse};
        let expected = [(Sse, 0), (Portable, 1), (Portable, 2), (Portable, 4)];
        assert_eq!([(); 4].map(|()| fail()), expected);
    }

    #[test]
    fn an_illegal_instruction_lowers_the_kernel_set_at_once() {
        let mut health = Health::new(DeviceId::Cpu, None);
        for &[next, used] in KernelSet::ALL.array_windows().rev() {
            health.ready(Some(used));
            assert_eq!(lose(&mut health, Cause::IllegalInstruction, false), 0);
            assert_eq!(health.cap(), Some(next));
        }
        health.ready(Some(KernelSet::Portable));
        assert_eq!(lose(&mut health, Cause::IllegalInstruction, false), 1);
    }
}
