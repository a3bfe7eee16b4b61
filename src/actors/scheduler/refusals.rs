//! Cards that refuse memory which they reported free. The plan takes less, and the card is asked for
//! the rest again from time to time, which disturbs nothing that runs.

use tokio::sync::oneshot;

use super::{Message, State};
use crate::actors::device;
use crate::api::{Bytes, DeviceId};
use crate::policy::Notice;
use crate::state::ModelId;

impl State {
    pub(super) fn refused(&mut self, model: ModelId, card: DeviceId) {
        let Some((open, bytes)) = self.models.get_mut(&model).and_then(|open| {
            let bytes = open.placement.as_ref()?.holds(card);
            Some((open, bytes))
        }) else {
            return;
        };
        let is_first = open.ceilings.of(card).is_none();
        open.ceilings.refused(card, bytes);
        if is_first {
            let name = &open.weights.name;
            log::warn!(
                device:% = card, model:% = name; "{name}: {card} refused {} of memory, so a plan is made with less.",
                Bytes(bytes)
            );
            self.ask_later(model, card);
        }
    }

    pub(super) fn ask_again(&mut self, model: ModelId, card: DeviceId) {
        let Some(open) = self.models.get(&model) else {
            return;
        };
        let Some(wanted) = open.ceilings.first_refused(card) else {
            return;
        };
        // What the card holds is known only while no plan is on its way.
        let placement = open
            .placement
            .as_ref()
            .filter(|_| self.schedule.is_at_ease(model));
        let (reply, answer) = oneshot::channel();
        if let Some(placement) = placement {
            let rest = wanted.saturating_sub(placement.holds(card));
            self.devices
                .order(card, device::Message::TryMemory(rest, reply));
        }
        let myself = self.myself.clone();
        tokio::spawn(async move {
            let granted = answer.await.unwrap_or(false);
            let _ = myself.cast(Message::Asked {
                model,
                card,
                granted,
            });
        });
    }

    pub(super) fn asked(&mut self, model: ModelId, card: DeviceId, granted: bool) {
        match self.models.get_mut(&model) {
            Some(open) if granted => {
                open.ceilings.lift(card);
                log::info!(
                    device:% = card, model:% = open.weights.name; "{}: {card} now grants the memory that it refused.",
                    open.weights.name
                );
                self.notify(Notice::Reconsider(model));
            }
            _ => self.ask_later(model, card),
        }
    }

    fn ask_later(&mut self, model: ModelId, card: DeviceId) {
        if let Some(open) = self.models.get_mut(&model) {
            self.myself.send_after(open.asking.next_wait(), move || {
                Message::AskAgain(model, card)
            });
        }
    }
}
