//! Guessed tokens in a step.
//!
//! Only a request's task can tell which were right. So a run with guesses does not commit with its
//! step: it stays reserved, where nobody finds it, until the task's verdict.

use pilotlight_kernels::MAX_SAVES;

use super::stages::Hop;
use super::step::Step;
use super::{Entry, Schedule, Ticket, entry_of};
use crate::api::DeviceId;
use crate::policy::batching::MAX_STEP_OUTPUTS;
use crate::policy::placement::Shape;
use crate::policy::speculation::{Costs, MOST_GUESSES};
use crate::state::{ModelId, Store, Stride};

/// Guesses may push this share of the store out, for their snapshots.
const SNAPSHOT_SHARE: u64 = 8;

/// What a model's steps cost, and on which route and for which requests that was last measured.
#[derive(Default)]
pub(super) struct Timings {
    costs: Costs,
    route: Vec<Hop>,
    tickets: Vec<Ticket>,
}

impl Timings {
    fn of(&mut self, route: &[Hop], tickets: &[Ticket]) -> &mut Costs {
        if self.route != route {
            (self.costs, self.route) = (Costs::default(), route.to_vec());
        }
        if self.tickets != tickets {
            self.tickets = tickets.to_vec();
            self.costs.regroup();
        }
        &mut self.costs
    }
}

impl Schedule {
    /// How many guesses each request of a group gets beside its share of a step. There are none beside
    /// a prompt, and none for a request that would hold up a more urgent one.
    pub(super) fn grant_guesses(
        &mut self,
        model: ModelId,
        (route, shape): (&[Hop], Shape),
        group: &[Ticket],
        shares: &[usize],
    ) -> Vec<usize> {
        let entries = group.iter().map(|ticket| &self.requests[ticket]);
        if shares.iter().any(|share| *share > 1) || entries.clone().all(|it| it.guesses.is_empty())
        {
            return vec![0; group.len()];
        }
        let answering = group.iter().zip(shares).filter(|(_, share)| **share == 1);
        let tickets = Vec::from_iter(answering.map(|(ticket, _)| *ticket));
        let mut most = shape
            .max_tokens
            .min(MAX_STEP_OUTPUTS)
            .saturating_sub(tickets.len());
        let cards = route.iter().map(|hop| hop.0).filter(|it| it.is_gpu());
        let snapshot = self.store.sizes(model).snapshot as u64;
        if let Some(snapshots) = (self.store.cap() / SNAPSHOT_SHARE).checked_div(snapshot) {
            // Each guess needs a snapshot to go back to, which a card would have to send and fetch.
            let due = entries.filter(|entry| entry.room_before_checkpoint(0).is_none());
            let saves = match cards.clone().next() {
                Some(_) => 0,
                None => MAX_SAVES.saturating_sub(due.count()),
            };
            most = most.min(saves).min(snapshots as usize);
        }
        let each = cards.map(|card| self.rows_before_check(card).saturating_sub(1));
        let each = each.fold(MOST_GUESSES, usize::min);

        let chances = tickets.iter().map(|ticket| {
            let entry = &self.requests[ticket];
            let is_free = ticket.priority == group[0].priority && entry.may_guess();
            let room = entry.room_before_checkpoint(each).filter(|_| is_free);
            let guesses = entry.guesses.iter().take(room.unwrap_or(0));
            guesses.map(|guess| guess.chance).collect()
        });
        let chances = Vec::from_iter(chances);
        let costs = self.placed(model).timings.of(route, &tickets);
        let mut granted = costs.grant(&chances, most).into_iter();
        let of_each = shares.iter().map(|share| match share {
            0 => 0,
            _ => granted.next().unwrap_or(0),
        });
        of_each.collect()
    }

    /// Room for a request's next token and its guesses, if that can be had without pausing another.
    pub(super) fn reserve_guesses(&mut self, ticket: Ticket, guesses: usize) -> bool {
        let stride = Stride {
            tokens: 1 + guesses,
            guesses,
            ..Stride::default()
        };
        let sequence = &mut entry_of(&mut self.requests, ticket).sequence;
        self.store.reserve(sequence, stride)
    }

    /// Notes the time of a step of answers.
    pub(super) fn time(&mut self, step: &Step) {
        let (runs, guesses) = (step.batch.runs.len(), step.guesses);
        if step.batch.tokens() == runs + guesses {
            let timings = &mut self.placed(step.model).timings;
            (timings.of(&step.route, &step.tickets)).record(runs, guesses, step.time);
        }
    }

    /// Commits a run as far as its guesses were right.
    pub(super) fn verified(&mut self, ticket: Ticket, right: usize) {
        let Some(entry) = self.requests.get_mut(&ticket) else {
            return;
        };
        let guesses = entry.guesses.drain(..).take(right);
        entry.job.tokens.extend(guesses.map(|guess| guess.token));
        let Some(cards) = entry.unverified.take() else {
            return;
        };
        entry.commit(&mut self.store, entry.job.tokens.len(), &cards);
        // If a card has been tested meanwhile, that did not vouch for these pages.
        for card in cards {
            let steps = &mut self.device(card).unchecked_steps;
            *steps = (*steps).max(1);
        }
    }

    /// A lost card's runs that have not committed are computed again.
    pub(super) fn drop_unverified(&mut self, card: DeviceId) {
        for entry in self.requests.values_mut() {
            if entry.unverified.iter().flatten().any(|it| *it == card) {
                entry.drop_unverified(&mut self.store);
            }
        }
    }
}

impl Entry {
    pub(super) fn drop_unverified(&mut self, store: &mut Store) {
        if self.unverified.take().is_some() {
            store.abandon(&mut self.sequence, None);
        }
    }

    /// A request that is under suspicion must show what its own tokens do.
    fn may_guess(&self) -> bool {
        let is_next = self.sequence.length() + 1 == self.job.tokens.len();
        is_next && self.trial.is_none() && self.accused.is_none()
    }

    /// How many of `most` guesses fit before its next checkpoint. Nothing, if its next token has one.
    fn room_before_checkpoint(&self, most: usize) -> Option<usize> {
        let next = self.sequence.length() + 1;
        match self.landmarks.within(next..=next + most).first() {
            Some(checkpoint) => (checkpoint - next).checked_sub(1),
            None => Some(most),
        }
    }
}
