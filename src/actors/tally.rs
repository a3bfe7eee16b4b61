//! What has become of the requests of every front end. It is written only when one ends.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use serde::Serialize;

use super::engine::lock;
use crate::api::{Code, DeviceId, Done, Event, Finish, Usage, word_for};

const SPEEDS_KEPT: usize = 60;
/// From a cached prompt on a card to a long one on a small CPU.
const FIRST_TOKEN_SECONDS: [f64; 12] = [
    0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0,
];
const TOKENS_PER_SECOND: [f64; 12] = [
    1.0, 2.0, 5.0, 10.0, 15.0, 20.0, 30.0, 50.0, 75.0, 100.0, 200.0, 500.0,
];

type CounterBy = Family<[(&'static str, String); 1], Counter>;

pub struct Tally {
    start: Instant,
    outcomes: CounterBy,
    errors: CounterBy,
    degraded: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    guessed_tokens: Counter,
    accepted_tokens: Counter,
    first_token: Histogram,
    speed: Histogram,
    speeds: Mutex<VecDeque<Speed>>,
}

/// How fast one answer came.
#[derive(Clone, Serialize)]
pub struct Speed {
    /// When it ended, in RFC 3339.
    time: String,
    tokens_per_second: f64,
    devices: Vec<DeviceId>,
    degraded: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Completed,
    Cancelled,
    Failed,
}

impl Default for Tally {
    fn default() -> Self {
        let tally = Self {
            start: Instant::now(),
            outcomes: Family::default(),
            errors: Family::default(),
            degraded: Counter::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            guessed_tokens: Counter::default(),
            accepted_tokens: Counter::default(),
            first_token: Histogram::new(FIRST_TOKEN_SECONDS),
            speed: Histogram::new(TOKENS_PER_SECOND),
            speeds: Mutex::default(),
        };
        // Prometheus misses the first event of a series that does not start at zero.
        for outcome in [Outcome::Completed, Outcome::Cancelled, Outcome::Failed] {
            tally.add_outcome(outcome, 0);
        }
        for code in Code::ALL {
            tally.add_error(code, 0);
        }
        tally
    }
}

impl Tally {
    /// Takes a request's last event.
    pub(super) fn count(&self, last: &Event) {
        match last {
            Event::Error(error) => {
                self.add_outcome(Outcome::Failed, 1);
                self.add_error(error.code, 1);
            }
            Event::Done(done) => self.count_answer(done),
            _ => self.add_outcome(Outcome::Completed, 1),
        }
    }

    /// For a request whose client left before its last event.
    pub(super) fn count_abandoned(&self, usage: Usage) {
        self.add_outcome(Outcome::Cancelled, 1);
        self.add_tokens(usage);
    }

    pub(super) fn uptime(&self) -> Duration {
        self.start.elapsed()
    }

    pub(super) fn latest_speed(&self) -> Option<f64> {
        lock(&self.speeds).back().map(|it| it.tokens_per_second)
    }

    /// The oldest first.
    pub fn speeds(&self) -> Vec<Speed> {
        lock(&self.speeds).iter().cloned().collect()
    }

    pub fn register(&self, registry: &mut Registry) {
        for (name, help, family) in [
            ("requests", "Requests that have ended", &self.outcomes),
            ("request_errors", "Requests that failed", &self.errors),
        ] {
            registry.register(name, help, family.clone());
        }
        #[rustfmt::skip]
        let counters = [
            ("degraded_answers", "Answers given without a device that they should have had", &self.degraded),
            ("prompt_tokens", "Tokens in prompts, cached or not", &self.prompt_tokens),
            ("cached_tokens", "Tokens in prompts that were not computed again", &self.cached_tokens),
            ("generated_tokens", "Tokens in answers", &self.generated_tokens),
            ("guessed_tokens", "Tokens that were computed on a guess", &self.guessed_tokens),
            ("accepted_tokens", "Guessed tokens that were right", &self.accepted_tokens),
        ];
        for (name, help, counter) in counters {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "first_token_seconds",
            "Time from a request's arrival to its first token",
            self.first_token.clone(),
        );
        registry.register(
            "answer_tokens_per_second",
            "The rate of an answer's tokens after the first",
            self.speed.clone(),
        );
    }

    fn count_answer(&self, done: &Done) {
        let outcome = match done.finish {
            Finish::Cancelled => Outcome::Cancelled,
            _ => Outcome::Completed,
        };
        self.add_outcome(outcome, 1);
        self.add_tokens(done.usage);
        self.guessed_tokens.inc_by(done.timing.guessed as u64);
        self.accepted_tokens.inc_by(done.timing.accepted as u64);
        self.degraded.inc_by(done.degraded.into());
        if done.usage.completion > 0 {
            (self.first_token).observe(done.timing.first_token_ms / 1000.0);
        }
        // An answer of one token has a speed of zero, which says nothing.
        let tokens_per_second = done.timing.tokens_per_second;
        if tokens_per_second > 0.0 {
            self.speed.observe(tokens_per_second);
            let mut speeds = lock(&self.speeds);
            if speeds.len() == SPEEDS_KEPT {
                speeds.pop_front();
            }
            speeds.push_back(Speed {
                time: format!("{:.0}", jiff::Timestamp::now()),
                tokens_per_second,
                devices: done.devices.clone(),
                degraded: done.degraded,
            });
        }
    }

    fn add_outcome(&self, outcome: Outcome, count: u64) {
        let labels = [("outcome", word_for(&outcome))];
        self.outcomes.get_or_create(&labels).inc_by(count);
    }

    fn add_error(&self, code: Code, count: u64) {
        let labels = [("code", word_for(&code))];
        self.errors.get_or_create(&labels).inc_by(count);
    }

    fn add_tokens(&self, usage: Usage) {
        self.prompt_tokens.inc_by(usage.prompt as u64);
        self.cached_tokens.inc_by(usage.cached as u64);
        self.generated_tokens.inc_by(usage.completion as u64);
    }
}
