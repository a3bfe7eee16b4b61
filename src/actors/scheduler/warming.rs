//! The scheduler's side of the warm start: its timers, and its work off the actor's task.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Message, Open, State};
use crate::actors::blocking::off_task;
use crate::actors::warm::{Subject, WarmStart};
use crate::policy::{Notice, Transfer, Warm};
use crate::state::ModelId;

/// From the end of a request that reused a prefix until that is written, if nothing runs by then.
const PAUSE: Duration = Duration::from_secs(3);
/// The longest that requests wait for the disk after their model is opened.
const PATIENCE: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(6 * 3600);

impl State {
    pub(super) fn keeps_prefixes(&self) -> bool {
        let cache = &self.wiring.config.cache;
        cache.disk > 0 && !cache.transient
    }

    pub(super) fn sweep(&self) {
        let warm = Arc::clone(&self.wiring.warm);
        if !self.wiring.config.cache.transient {
            tokio::spawn(off_task(move || warm.sweep()));
        }
    }

    pub(super) fn sweep_regularly(&self) {
        self.sweep();
        self.myself.send_after(SWEEP_EVERY, || Message::Sweep);
    }

    pub(super) fn look_for_prefixes(&mut self, model: ModelId) {
        if self.keeps_prefixes() {
            self.notify(Notice::Warm(model, Warm::Looking));
            self.tell_after(PATIENCE, model, Warm::Overdue);
            self.on_disk(model, |warm, subject| warm.find(subject), Warm::Found);
        }
    }

    pub(super) fn restore(&self, transfer: Transfer) {
        let model = transfer.model;
        let restore = move |warm: &WarmStart, subject: &Subject| warm.restore(subject, &transfer);
        self.on_disk(model, restore, |filled| Warm::Done { filled });
    }

    pub(super) fn save(&self, transfer: Transfer) {
        let model = transfer.model;
        let save = move |warm: &WarmStart, subject: &Subject| warm.save(subject, &transfer);
        self.on_disk(model, save, |()| Warm::Done { filled: false });
    }

    pub(super) fn start_pause(&self, model: ModelId) {
        self.tell_after(PAUSE, model, Warm::PauseOver);
    }

    pub(super) fn flush(&mut self, reply: oneshot::Sender<()>) {
        self.flushing = Some(reply);
        for model in Vec::from_iter(self.models.keys().copied()) {
            self.notify(Notice::Warm(model, Warm::Hurry));
        }
    }

    pub(super) fn end_flush(&mut self) {
        if let Some(reply) = self.flushing.take_if(|_| !self.schedule.is_saving()) {
            let _ = reply.send(());
        }
    }

    fn tell_after(&self, wait: Duration, model: ModelId, notice: Warm) {
        let message = move || Message::Notice(Notice::Warm(model, notice));
        self.myself.send_after(wait, message);
    }

    /// Work that panics counts as having found and read nothing.
    fn on_disk<T: Default + Send + 'static>(
        &self,
        model: ModelId,
        work: impl FnOnce(&WarmStart, &Subject) -> T + Send + 'static,
        then: fn(T) -> Warm,
    ) {
        let Open { weights, pages, .. } = &self.models[&model];
        let subject = Subject {
            weights: Arc::clone(weights),
            pages: Arc::clone(pages),
        };
        let (warm, myself) = (Arc::clone(&self.wiring.warm), self.myself.clone());
        tokio::spawn(async move {
            let outcome = off_task(move || work(&warm, &subject)).await;
            let notice = Notice::Warm(model, then(outcome.unwrap_or_default()));
            drop(myself.cast(Message::Notice(notice)));
        });
    }
}
