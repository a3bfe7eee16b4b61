//! A grammar at work on an answer. Its sums are done on other threads, while the model's step runs.
//!
//! For each token: `mask`, sample, `accept`. `start` may come before any `mask`.

use tokio::task::JoinSet;

use crate::actors::blocking::off_task;
use crate::api::Error;
use crate::text::Guess;
use crate::text::grammar::{Grammar, Mask, Outlook};

/// It allows every token until it is started, and again once its grammar is complete.
#[derive(Default)]
pub struct Constraint {
    /// At most one task, which has the grammar and is working out its next mask.
    masking: JoinSet<Result<(Grammar, Mask), Error>>,
    /// The grammar, between `mask` and `accept`.
    waiting: Option<Grammar>,
}

impl Constraint {
    /// Holds the tokens from the next one on to `grammar`, in place of any earlier one.
    pub fn start(&mut self, mut grammar: Grammar) {
        *self = Self::default();
        self.masking
            .spawn_blocking(move || grammar.mask().map(|mask| (grammar, mask)));
    }

    /// What the next token must be among, if a grammar is in force.
    pub async fn mask(&mut self) -> Result<Option<Mask>, Error> {
        let Some(outcome) = self.masking.join_next().await else {
            return Ok(None);
        };
        let (grammar, mask) = outcome.map_err(|_| Error::interrupted())??;
        self.waiting = Some(grammar);
        Ok(Some(mask))
    }

    /// Takes the token that was sampled, and says whether it completed the grammar. One that goes on
    /// gives its outlook on any `guesses` at what follows.
    pub async fn accept(
        &mut self,
        token: u32,
        guesses: Option<&[Guess]>,
    ) -> Result<(bool, Option<Outlook>), Error> {
        let Some(mut grammar) = self.waiting.take() else {
            return Ok((false, None));
        };
        let guesses = guesses.map(|guesses| Vec::from_iter(guesses.iter().map(|it| it.token)));
        let accept = move || {
            grammar.accept(token)?;
            let guesses = guesses.filter(|_| !grammar.is_complete());
            let outlook = guesses.map(|guesses| grammar.outlook(&guesses));
            Ok::<_, Error>((grammar, outlook))
        };
        let (grammar, outlook) = off_task(accept).await??;
        let is_complete = grammar.is_complete();
        if !is_complete {
            self.start(grammar);
        }
        Ok((is_complete, outlook))
    }
}
