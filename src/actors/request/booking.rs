//! A request's place in the scheduler.

use std::ops::{Deref, Range};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::actors::address::Address;
use crate::actors::loader::Model;
use crate::actors::scheduler::Message;
use crate::api::Error;
use crate::policy::{Job, Notice, Report, Ticket, Update};
use crate::text::Guess;

/// Dropping it stops the request's work with the step that is under way.
pub struct Booking {
    scheduler: Address<Message>,
    ticket: Ticket,
    updates: mpsc::UnboundedReceiver<Update>,
    /// Keeps the model loaded for as long as the scheduler knows the request.
    pub model: Arc<Model>,
}

/// Rows of a step's logits.
pub struct Logits(Arc<Vec<f32>>, Range<usize>);

impl Booking {
    pub fn take(scheduler: Address<Message>, ticket: Ticket, model: Arc<Model>, job: Job) -> Self {
        let (sender, updates) = mpsc::unbounded_channel();
        scheduler.send(Message::Submit(
            ticket,
            job,
            Arc::clone(&model.weights),
            sender,
        ));
        Self {
            scheduler,
            ticket,
            updates,
            model,
        }
    }

    pub async fn logits(&mut self) -> Result<Logits, Error> {
        match self.updates.recv().await {
            Some(Update::Logits(step, rows)) => Ok(Logits(step, rows)),
            Some(Update::Failed(error)) => Err(error),
            None => Err(Error::interrupted()),
        }
    }

    pub fn resume(&self, token: Option<u32>, guesses: Vec<Guess>) {
        self.scheduler
            .send(Message::Notice(Notice::Resume(self.ticket, token, guesses)));
    }

    /// Says how many of the last step's guesses were right.
    pub fn verify(&self, right: usize) {
        self.scheduler
            .send(Message::Notice(Notice::Verified(self.ticket, right)));
    }

    pub async fn finish(self) -> Report {
        self.scheduler
            .ask(|reply| Message::Finish(self.ticket, self.model.weights.id, reply))
            .await
            .unwrap_or_default()
    }
}

impl Drop for Booking {
    /// Leaving twice does no harm.
    fn drop(&mut self) {
        self.scheduler.send(Message::Finish(
            self.ticket,
            self.model.weights.id,
            oneshot::channel().0,
        ));
    }
}

impl Logits {
    pub fn skip(&mut self, values: usize) {
        self.1.start += values;
    }
}

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0[self.1.clone()]
    }
}
