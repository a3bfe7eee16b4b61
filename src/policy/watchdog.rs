//! Tells a worker that is slow from one that has stopped.
//!
//! Time is counted in ticks that the daemon has lived through, so a suspended machine is no hang.

use std::collections::VecDeque;
use std::time::Duration;

use pilotlight_kernels::Batch;

use super::MOST_GUESSES;

pub const TICK: Duration = Duration::from_millis(500);
/// A driver that wakes its cards can take this many seconds, and shows no progress meanwhile.
const DRIVER_START: u32 = 60;
/// An idle worker is asked for a sign of life, so that a request finds a sound one. The rests between
/// double, since each ping wakes a machine that has nothing else to do.
const FIRST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A step may be silent for this many times as long as the last of its kind was.
const SLACK: u32 = 10;

pub struct Watchdog {
    /// In seconds.
    patience: u32,
    progress: u64,
    /// The oldest first.
    unanswered: VecDeque<Task>,
    quiet_ticks: u32,
    rest: Duration,
    longest_rest: Duration,
    /// The longest silence of the task in hand, and of the last finished step of each kind. A
    /// silence may start just before a tick, so its first does not count.
    longest: u32,
    in_generation: u32,
    in_prompt: u32,
}

/// What a worker is asked to do, as far as that bears on how long it may be silent.
#[derive(Clone, Copy)]
pub enum Task {
    Ordinary,
    StartDriver,
    /// A step with one token of each request.
    Generate,
    /// The same, with guesses.
    Verify,
    /// Any other step.
    Prompt,
}

impl Task {
    pub fn of(batch: &Batch) -> Self {
        let longest = batch.runs.iter().map(|run| run.tokens.len()).max();
        match longest.unwrap_or(0).saturating_sub(1) {
            0 => Self::Generate,
            1..=MOST_GUESSES if batch.outputs() == batch.tokens() => Self::Verify,
            _ => Self::Prompt,
        }
    }

    /// In seconds, given those that an ordinary task has.
    pub fn patience(self, ordinary: u32) -> u32 {
        match self {
            Self::Ordinary | Self::Generate | Self::Verify | Self::Prompt => ordinary,
            Self::StartDriver => ordinary.max(DRIVER_START),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Fine,
    Ping,
    Hung(Duration),
}

impl Watchdog {
    pub fn new(patience: u32) -> Self {
        Self {
            patience,
            progress: 0,
            unanswered: VecDeque::new(),
            quiet_ticks: 0,
            rest: FIRST_REST,
            longest_rest: LONGEST_REST,
            longest: 0,
            in_generation: 0,
            in_prompt: 0,
        }
    }

    /// amdgpu powers down a card with no display after five idle seconds, and first copies all its
    /// memory to the host. Pings that never rest for that long prevent it.
    pub fn keep_card_awake(&mut self) {
        self.longest_rest = FIRST_REST;
    }

    pub fn asked(&mut self, task: Task) {
        if self.unanswered.is_empty() {
            (self.quiet_ticks, self.longest) = (0, 0);
        }
        if matches!(task, Task::Generate | Task::Verify | Task::Prompt) {
            self.rest = FIRST_REST;
        }
        self.unanswered.push_back(task);
    }

    /// How long the next tick may take.
    pub fn pace(&self) -> Duration {
        if self.unanswered.is_empty() {
            self.rest
        } else {
            TICK
        }
    }

    pub fn answered(&mut self) {
        match self.unanswered.pop_front() {
            Some(Task::Generate) => self.in_generation = self.longest,
            Some(Task::Prompt) => self.in_prompt = self.longest,
            _ => {}
        }
        (self.quiet_ticks, self.longest) = (0, 0);
    }

    /// What is left of the worker's start shows progress as any work does.
    pub fn driver_started(&mut self) {
        if let Some(task @ Task::StartDriver) = self.unanswered.front_mut() {
            *task = Task::Ordinary;
            self.quiet_ticks = 0;
        }
    }

    /// `progress` is any number that changes only when the worker gets something done.
    pub fn tick(&mut self, progress: u64) -> Verdict {
        let moved = std::mem::replace(&mut self.progress, progress) != progress;
        self.quiet_ticks = if moved { 0 } else { self.quiet_ticks + 1 };
        self.longest = self.longest.max(self.quiet_ticks.saturating_sub(1));
        match self.unanswered.front().map(|task| self.limit(*task)) {
            None => {
                self.rest = self.longest_rest.min(2 * self.rest);
                Verdict::Ping
            }
            Some(patience) if TICK * self.quiet_ticks >= patience => Verdict::Hung(patience),
            _ => Verdict::Fine,
        }
    }

    fn limit(&self, task: Task) -> Duration {
        let expected = match task {
            Task::Ordinary | Task::StartDriver => 0,
            Task::Generate => self.in_generation,
            Task::Verify | Task::Prompt => self.in_prompt.max(self.in_generation),
        };
        Duration::from_secs(task.patience(self.patience).into()).max(TICK * SLACK * expected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_work_is_no_hang_but_standing_still_is() {
        let mut watchdog = Watchdog::new(5);
        watchdog.asked(Task::Ordinary);
        assert!((8..800).all(|tick| watchdog.tick(tick / 8) == Verdict::Fine));
        let ticks = (1..).find(|_| watchdog.tick(100) != Verdict::Fine);
        assert_eq!(ticks, Some(11));
    }

    #[test]
    fn a_driver_gets_longer_to_start() {
        let mut watchdog = Watchdog::new(5);
        watchdog.asked(Task::StartDriver);
        let ticks = (1..).find(|_| watchdog.tick(0) != Verdict::Fine);
        assert_eq!(ticks, Some(2 * DRIVER_START));
    }

    #[test]
    fn the_self_test_gets_no_longer_than_other_work() {
        let mut watchdog = Watchdog::new(5);
        watchdog.asked(Task::StartDriver);
        assert!((0..100).all(|_| watchdog.tick(0) == Verdict::Fine));
        watchdog.driver_started();
        let ticks = (1..).find(|_| watchdog.tick(0) != Verdict::Fine);
        assert_eq!(ticks, Some(10));
    }

    /// The seconds that a silent task is given, after steps that were silent for so many ticks.
    fn limit_after(steps: &[(Task, u32)], task: Task) -> u64 {
        let mut watchdog = Watchdog::new(5);
        for (step, ticks) in steps {
            watchdog.asked(*step);
            assert!((0..*ticks).all(|_| watchdog.tick(0) == Verdict::Fine));
            watchdog.answered();
        }
        watchdog.asked(task);
        loop {
            if let Verdict::Hung(limit) = watchdog.tick(0) {
                return limit.as_secs();
            }
        }
    }

    #[test]
    fn a_step_gets_ten_times_the_silence_of_the_last_of_its_kind() {
        use Task::{Generate, Ordinary, Prompt};
        let slowing = [(Prompt, 7), (Generate, 1), (Prompt, 25), (Generate, 1)];
        assert_eq!(limit_after(&slowing, Prompt), 120);
        assert_eq!(limit_after(&slowing, Generate), 5);
        assert_eq!(limit_after(&slowing, Ordinary), 5);
        assert_eq!(limit_after(&[(Prompt, 7), (Prompt, 1)], Prompt), 5);
        assert_eq!(limit_after(&[(Generate, 5)], Prompt), 20);
    }

    #[test]
    fn an_idle_worker_is_pinged_ever_more_seldom() {
        let mut watchdog = Watchdog::new(5);
        for seconds in [2, 4, 8, 16, 30, 30] {
            assert_eq!(watchdog.pace().as_secs(), seconds);
            assert_eq!(watchdog.tick(0), Verdict::Ping);
            watchdog.asked(Task::Ordinary);
            assert_eq!(watchdog.pace(), TICK);
            watchdog.answered();
        }
        watchdog.asked(Task::Generate);
        watchdog.answered();
        assert_eq!(watchdog.pace(), FIRST_REST);

        watchdog.keep_card_awake();
        assert!((0..5).all(|_| watchdog.tick(0) == Verdict::Ping && watchdog.pace() == FIRST_REST));
    }
}
