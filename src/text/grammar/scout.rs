//! Looks ahead in a grammar, for guesses at an answer's next tokens.
//!
//! Looking ahead spends a lexer's allowance, and one that has none left fails for good. Plain clones
//! share their lexer. So the scout has its own, and nothing that befalls it can change a mask.

use llguidance::Matcher;

/// More forced tokens than a step takes.
const FARTHEST: usize = 16;
/// The tokens before a scout that failed is replaced. A new one may spend a whole allowance at once.
const REST: usize = 256;

/// What a grammar knows of the tokens to come.
pub struct Outlook {
    /// How many of some guesses it may allow.
    pub allowed: usize,
    /// The text that must follow, in the longest tokens. The model may split it otherwise.
    pub forced: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Scout {
    /// It remembers the forced text that it has walked, so a long one is walked only once.
    matcher: Option<Matcher>,
    resting: usize,
}

impl Scout {
    /// Takes a token that the grammar has taken.
    pub fn follow(&mut self, token: u32) {
        self.resting = self.resting.saturating_sub(1);
        if (self.matcher.as_mut()).is_some_and(|it| it.consume_token(token).is_err()) {
            (self.matcher, self.resting) = (None, REST);
        }
    }

    pub fn outlook(&mut self, grammar: &Matcher, guesses: &[u32]) -> Outlook {
        let (mut allowed, mut forced) = (guesses.len(), Vec::new());
        if self.resting == 0 {
            let matcher = self.matcher.get_or_insert_with(|| grammar.deep_clone());
            allowed = matcher.validate_tokens(guesses).unwrap_or(0);
            let (text, vocabulary) = (matcher.compute_ff_bytes(), grammar.tok_env());
            let mut rest = &text[..];
            while let (Ok(vocabulary), [_, ..]) = (&vocabulary, rest)
                && forced.len() < FARTHEST
                && let (token, length @ 1..) = vocabulary.tok_trie().prefix_token_id(rest)
            {
                forced.push(token);
                rest = &rest[length..];
            }
        }
        Outlook { allowed, forced }
    }
}

/// A clone of a grammar makes its own scout, if it needs one.
impl Clone for Scout {
    fn clone(&self) -> Self {
        Self::default()
    }
}
