//! How many guesses a step takes: as many as give the most tokens for its time.
//!
//! What a guess costs depends on the machine, the model and the requests beside it, so it is measured:
//! a step with guesses is compared with the *plain* steps that the same requests have just had.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use pilotlight_kernels::PAGE_TOKENS;

/// For one request in one step.
pub const MOST_GUESSES: usize = 15;
/// A card has one page to spare for each request, among its frames and in its window.
const _: () = assert!(MOST_GUESSES < PAGE_TOKENS);

/// Guesses must promise this much more than a plain step, since both figures are estimates.
const LEAST_GAIN: f32 = 1.05;
/// Until it is measured: a guess's share of one request's plain step.
const USUAL_PRICE: f32 = 0.13;
/// Leaving the kernels for single tokens costs about as much as this many guesses.
const ENTRY_FEE: f32 = 1.5;
/// After so many steps with guesses comes a plain one, since the context and the load change.
const STEPS_BETWEEN_PLAIN: u32 = 32;
/// A price that has not been paid for so many steps is forgotten, or a busy moment would count for ever.
const PRICE_LIFE: u64 = 512;
const PLAIN_STEPS_KEPT: usize = 3;
const PRICES_KEPT: usize = 5;

/// The costs of one model's steps on one route.
#[derive(Default)]
pub struct Costs {
    steps: u64,
    /// The seconds of the latest plain steps.
    plain: VecDeque<f32>,
    since_plain: u32,
    /// By [`class`]: the latest prices of a guess, and the step of the last.
    prices: BTreeMap<(u32, u32), (VecDeque<f32>, u64)>,
}

impl Costs {
    /// Other requests share the steps from now on.
    pub fn regroup(&mut self) {
        self.plain.clear();
    }

    /// Takes the time of a step that had a token of each of `runs` answers, and these `guesses`.
    pub fn record(&mut self, runs: usize, guesses: usize, time: Duration) {
        self.steps += 1;
        if guesses == 0 {
            self.since_plain = 0;
            keep(&mut self.plain, time.as_secs_f32(), PLAIN_STEPS_KEPT);
        } else if let Some(plain) = median(self.plain.iter().copied()).filter(|it| *it > 0.0) {
            self.since_plain += 1;
            let price = (time.as_secs_f32() / plain - 1.0).max(0.0) / (guesses as f32 + ENTRY_FEE);
            let (prices, last) = self.prices.entry(class(runs, guesses)).or_default();
            keep(prices, price, PRICES_KEPT);
            *last = self.steps;
        }
        (self.prices).retain(|_, (_, last)| self.steps - *last < PRICE_LIFE);
    }

    /// How many of its guesses each answer gets, of `most` in all. `chances` has, for each answer, the
    /// chance that its guesses are right up to each.
    pub fn grant(&self, chances: &[Vec<f32>], most: usize) -> Vec<usize> {
        let runs = chances.len();
        let mut granted = vec![0; runs];
        if self.plain.is_empty() || self.since_plain >= STEPS_BETWEEN_PLAIN {
            return granted;
        }
        let owned = chances.iter().enumerate();
        let mut offers =
            Vec::from_iter(owned.flat_map(|(run, own)| own.iter().map(move |it| (*it, run))));
        offers.sort_by(|a, b| b.0.total_cmp(&a.0));

        let (mut tokens, mut best) = (runs as f32, (runs as f32 * LEAST_GAIN, 0));
        for (count, (chance, _)) in (1..=most).zip(&offers) {
            tokens += chance;
            let rate = tokens / (1.0 + self.price(runs, count) * (count as f32 + ENTRY_FEE));
            if rate > best.0 {
                best = (rate, count);
            }
        }
        offers[..best.1].iter().for_each(|it| granted[it.1] += 1);
        granted
    }

    /// One slow step does not set it: the first of a kind also pays for its memory.
    fn price(&self, runs: usize, guesses: usize) -> f32 {
        let usual = USUAL_PRICE / (1.0 + USUAL_PRICE * (runs - 1) as f32);
        // Until a class has a price, it goes by the nearest that has.
        let (group, size) = class(runs, guesses);
        let known = self.prices.range((group, 0)..(group + 1, 0));
        let Some((_, (prices, _))) = known.min_by_key(|((_, it), _)| it.abs_diff(size)) else {
            return usual;
        };
        let padding = std::iter::repeat_n(usual, 3_usize.saturating_sub(prices.len()));
        median(prices.iter().copied().chain(padding)).unwrap_or(usual)
    }
}

/// Steps whose requests and whose guesses are within a factor of two share a price.
fn class(runs: usize, guesses: usize) -> (u32, u32) {
    (runs.ilog2(), guesses.ilog2())
}

fn keep(latest: &mut VecDeque<f32>, value: f32, most: usize) {
    latest.truncate(most - 1);
    latest.push_front(value);
}

/// The lower, of two.
fn median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f32::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::Guesser;

    /// What a step of so many tokens costs, in plain steps.
    type Machine = fn(f32) -> f32;
    const FAST: Machine = |tokens| 1.0 + 0.15 * (tokens - 1.0) + 0.15 * f32::from(tokens > 1.0);
    /// Its multiplier is the limit, and its kernels for batches are the worse ones.
    const SLOW: Machine = |tokens| tokens + 0.3 * f32::from(tokens > 1.0);

    /// A prompt of 1,000 tokens, and an answer that copies pieces of it which are up to so long.
    fn text(longest_piece: usize) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = Vec::from_iter((0..1000).map(|_| random.u32(..5000)));
        while text.len() < 5000 {
            let start = random.usize(..1000 - longest_piece);
            text.extend_from_within(start..start + random.usize(1..=longest_piece));
        }
        text
    }

    /// Against plain steps, on a machine whose times vary by a fifth, and now and then tenfold.
    fn speed_up(machine: Machine, text: &[u32]) -> f32 {
        let (mut guesser, mut costs) = (Guesser::new(&text[..1000]), Costs::default());
        let (mut random, mut spent, mut rest) = (fastrand::Rng::with_seed(2), 0.0, &text[1000..]);
        while !rest.is_empty() {
            let guesses = guesser.repeats(MOST_GUESSES.min(rest.len() - 1));
            let chances = guesses.iter().map(|guess| guess.chance).collect();
            let count = costs.grant(&[chances], MOST_GUESSES)[0];
            let cost = machine(1.0 + count as f32);
            let noise = (0.9 + 0.2 * random.f32()) * if random.u8(..30) == 0 { 10.0 } else { 1.0 };
            costs.record(1, count, Duration::from_secs_f32(cost * noise));
            spent += cost;
            let pairs = guesses[..count].iter().zip(rest);
            let right = pairs.take_while(|(guess, it)| guess.token == **it).count();
            let made = rest.split_off(..=right).unwrap();
            made.iter().for_each(|token| guesser.push(*token));
        }
        (text.len() - 1000) as f32 / spent
    }

    #[test]
    fn an_answer_that_repeats_its_prompt_is_much_faster() {
        let gain = speed_up(FAST, &text(200));
        assert!(gain > 3.0, "{gain}");
    }

    #[test]
    fn no_text_loses_three_per_cent_on_any_machine() {
        for longest_piece in [1, 3, 4, 6, 10, 20, 50, 200] {
            for machine in [FAST, SLOW, |tokens| 0.5 + 0.5 * tokens] {
                let gain = speed_up(machine, &text(longest_piece));
                assert!(gain > 0.97, "{gain} with pieces of {longest_piece}");
            }
        }
    }

    #[test]
    fn the_likeliest_guesses_get_the_room_once_a_plain_step_has_been_timed() {
        let chances = [vec![0.9, 0.8, 0.1], vec![], vec![0.99, 0.98, 0.97]];
        let mut costs = Costs::default();
        assert_eq!(costs.grant(&chances, 60), [0, 0, 0]);
        costs.record(3, 0, Duration::from_millis(10));
        assert_eq!(costs.grant(&chances, 60), [2, 0, 3]);
        assert_eq!(costs.grant(&chances, 4), [1, 0, 3]);
        costs.regroup();
        assert_eq!(costs.grant(&chances, 60), [0, 0, 0]);
    }

    #[test]
    fn a_busy_spell_is_forgotten() {
        let (mut costs, sure) = (Costs::default(), [vec![1.0]]);
        for (guesses, time) in [(0, 1), (1, 9), (1, 9)] {
            costs.record(1, guesses, Duration::from_secs(time));
        }
        assert_eq!(costs.grant(&sure, 1), [0]);
        (0..PRICE_LIFE).for_each(|_| costs.record(1, 0, Duration::from_secs(1)));
        assert_eq!(costs.grant(&sure, 1), [1]);
    }
}
