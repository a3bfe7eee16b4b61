//! The state of the cards at one moment, which a plan is made from.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Message, State};
use crate::actors::engine_supervisor;
use crate::policy::{Gpu, Placement, Roster, Standing};
use crate::state::ModelId;

/// Time for the news of a lost worker to arrive.
const RETRY: Duration = Duration::from_millis(20);

pub struct Survey {
    pub roster: Arc<Roster>,
    /// Their free memory is what the other models of `placements` leave to the one it is for.
    pub gpus: Vec<Gpu>,
    /// What the same adds to the host's available memory, for cards that have the host's.
    pub host_gain: i64,
    pub placements: BTreeMap<ModelId, Arc<Placement>>,
}

impl State {
    /// Starts on the surveys that were asked for, unless a card is still to be waited for.
    pub(super) fn start_surveys(&mut self) {
        for card in self.devices.wake_all() {
            self.wiring
                .supervisor
                .send(engine_supervisor::Message::Wake(card));
        }
        if let Some(roster) = self
            .devices
            .settled()
            .filter(|_| !self.schedule.is_changing_plans())
        {
            for (subject, reply) in std::mem::take(&mut self.surveys) {
                self.survey(Arc::clone(&roster), subject, reply);
            }
        }
    }

    fn survey(&self, roster: Arc<Roster>, subject: ModelId, reply: oneshot::Sender<Survey>) {
        let models = self.models.iter();
        let placements: BTreeMap<_, _> = models
            .filter_map(|(model, open)| Some((*model, open.placement.clone()?)))
            .collect();
        let members = roster.gpus.iter();
        let members = members.filter(|member| !matches!(member.standing, Standing::Spare(_)));
        let cards = members.map(|member| {
            // The subject may reuse what it holds. What another is yet to load is not to be had.
            let share = |own: bool, held: bool| -> u64 {
                let counted = placements.iter().filter(|(model, _)| {
                    (**model == subject) == own && self.schedule.holds(member.id, **model) == held
                });
                counted.map(|(_, placed)| placed.holds(member.id)).sum()
            };
            (
                self.devices.measure(member),
                share(true, true),
                share(false, false),
            )
        });
        let (cards, myself) = (cards.collect::<Vec<_>>(), self.myself.clone());
        tokio::spawn(async move {
            let (mut gpus, mut host_gain) = (Vec::new(), 0);
            for (measuring, own, promised) in cards {
                let Some(mut gpu) = measuring.await else {
                    return drop(myself.send_after(RETRY, move || Message::Survey(subject, reply)));
                };
                if let Ok(room) = &mut gpu.room {
                    room.free += own;
                    host_gain += room.cost_to_host(own) as i64 - room.cost_to_host(promised) as i64;
                    room.free = room.free.saturating_sub(promised);
                }
                gpus.push(gpu);
            }
            let _ = reply.send(Survey {
                roster,
                gpus,
                host_gain,
                placements,
            });
        });
    }
}
