//! A first run of a template from outside, in a place where it can do no harm.
//!
//! MiniJinja recurses without a limit when it compiles a long chain of operators, and when it prints,
//! compares or drops a nested value. Its fuel counts none of that, and a stack overflow cannot be
//! caught. So the caller runs a [`Trial`] in a process that it can afford to lose.

use std::{io, panic, thread};

use serde::{Deserialize, Serialize};

use super::jinja::{Jinja, SpecialTokens};
use crate::api::{Code, Error};

const TRIAL_STACK_BYTES: usize = 2 << 20;
/// Well above the trial's, so that what only just passed cannot overflow in real use.
const STACK_BYTES: usize = 4 * TRIAL_STACK_BYTES;

/// All that a template can see of its model, so that it behaves in the trial as it will later.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub(super) source: String,
    pub(super) tokens: SpecialTokens,
}

pub enum Verdict {
    Survived,
    /// Why, as a clause such as "it overflows the stack".
    Died(String),
}

/// Runs a trial somewhere safe. An error means that it could not be held, and blames no template.
pub type Judge<'a> = &'a dyn Fn(&Trial) -> Result<Verdict, Error>;

impl Trial {
    /// Does what a load will do. Only coming back matters: the load finds ordinary errors again.
    pub fn run(&self) -> io::Result<()> {
        on_stack(TRIAL_STACK_BYTES, || {
            if let Ok(jinja) = Jinja::new(&self.source, &self.tokens) {
                super::write_samples(&jinja);
            }
        })
    }
}

/// Runs a template's work with more stack than its trial had, whatever the calling thread has left.
pub fn with_ample_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Error> {
    on_stack(STACK_BYTES, work).map_err(|error| {
        let message = format!(
            "A thread for the chat template cannot be started: {error}. Free some memory or raise \
             the limit on tasks, and send the request again."
        );
        Error::new(Code::Interrupted, message)
    })
}

fn on_stack<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new()
            .name("template".into())
            .stack_size(bytes);
        let outcome = builder.spawn_scoped(scope, work)?.join();
        Ok(outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}
