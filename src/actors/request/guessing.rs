//! An answer's rows of logits, and its guesses at the tokens to come.
//!
//! A step gives a row for the last token, and one for each guess that it took. The next row is used
//! only if the token that was sampled is that guess, so the sampler sees just what it would have seen
//! without any guessing. For each token: `row`, sample, `take`, and then `advance` or `resume`.

use std::collections::VecDeque;

use super::booking::{Booking, Logits};
use crate::api::Error;
use crate::policy::MOST_GUESSES;
use crate::text::grammar::Outlook;
use crate::text::{Guess, Guesser};

#[derive(Default)]
pub struct Guessing {
    /// Absent if speculation is off.
    guesser: Option<Guesser>,
    /// The rows of the last step, from the one that is due.
    rows: Option<Logits>,
    /// The guesses that were offered; once the step has answered, those whose rows are still to come.
    ahead: VecDeque<u32>,
    /// While the scheduler waits to hear it, how many guesses of the last step have been right.
    verdict: Option<usize>,
    pub guessed: usize,
    pub accepted: usize,
}

impl Guessing {
    pub fn after(prompt: &[u32]) -> Self {
        Self {
            guesser: Some(Guesser::new(prompt)),
            ..Self::default()
        }
    }

    pub async fn row(&mut self, booking: &mut Booking) -> Result<&[f32], Error> {
        let width = booking.model.weights.program.vocabulary;
        let rows = match self.rows.take() {
            Some(rows) => rows,
            None => {
                let rows = booking.logits().await?;
                self.ahead.truncate(rows.len() / width - 1);
                self.guessed += self.ahead.len();
                self.verdict = (!self.ahead.is_empty()).then_some(0);
                rows
            }
        };
        Ok(&self.rows.insert(rows)[..width])
    }

    /// Takes the token that was sampled, and says whether its row is here already.
    pub fn take(&mut self, token: u32) -> bool {
        if let Some(guesser) = &mut self.guesser {
            guesser.push(token);
        }
        self.ahead.front() == Some(&token)
    }

    /// Moves on to that row.
    pub fn advance(&mut self, booking: &Booking) {
        self.ahead.pop_front();
        self.accepted += 1;
        self.verdict = self.verdict.map(|right| right + 1);
        if let Some(rows) = &mut self.rows {
            rows.skip(booking.model.weights.program.vocabulary);
        }
    }

    /// What the context suggests, for an answer with `room` for so many more tokens. Its last token needs
    /// no row. Nothing, if speculation is off.
    pub fn repeats(&self, room: usize, end_tokens: &[u32]) -> Option<Vec<Guess>> {
        let mut guesses = self.guesser.as_ref()?.repeats(most_guesses(room));
        let end = guesses.iter().position(|it| end_tokens.contains(&it.token));
        guesses.truncate(end.unwrap_or(usize::MAX));
        Some(guesses)
    }

    /// Asks for the step that follows `token`. A grammar's `outlook` is on the `repeats`.
    pub fn resume(
        &mut self,
        booking: &Booking,
        (token, room): (u32, usize),
        repeats: Option<Vec<Guess>>,
        outlook: Option<Outlook>,
    ) {
        let mut guesses = repeats.unwrap_or_default();
        if let (Some(guesser), Some(outlook)) = (&mut self.guesser, outlook) {
            guesses.truncate(outlook.allowed);
            guesses = guesser.choose(guesses, &outlook.forced);
            guesses.truncate(most_guesses(room));
        }
        self.settle(booking);
        self.ahead.extend(guesses.iter().map(|guess| guess.token));
        booking.resume(Some(token), guesses);
    }

    /// Is done with the last step. What was right in it joins the cache.
    pub fn settle(&mut self, booking: &Booking) {
        self.rows = None;
        self.ahead.clear();
        if let Some(right) = self.verdict.take() {
            booking.verify(right);
        }
    }
}

fn most_guesses(room: usize) -> usize {
    room.saturating_sub(1).min(MOST_GUESSES)
}
