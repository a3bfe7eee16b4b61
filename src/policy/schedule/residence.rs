//! Which requests a GPU has room for. It keeps a fixed number of pages, and a step may name no more.
//! It also has a fixed number of seats, each for the window or the recurrent state of one request.

use std::collections::HashSet;

use pilotlight_kernels::PAGE_TOKENS;

use super::{Schedule, Ticket};
use crate::policy::placement::Shape;
use crate::state::ModelId;

impl Schedule {
    /// The requests of a model whose state fits beside that of all ahead of them. A group's `first` is
    /// the only one if it is on trial.
    ///
    /// A request counts with its whole prompt, and also while it samples. Otherwise those behind it
    /// would get turns, each of which pushed its pages off the card. The first in line always stays,
    /// since a card has room for a whole context.
    pub(super) fn residents(&self, model: ModelId, shape: Shape, first: Ticket) -> Vec<Ticket> {
        if self.requests[&first].trial.is_some() {
            return vec![first];
        }
        let max_pages = shape.max_pages;
        let seats = match self.store.sizes(model).forgets() {
            true => shape.seats,
            false => usize::MAX,
        };
        let running = self.requests.iter().take(self.max_running);
        let rivals = running.filter(|(_, entry)| entry.job.model == model && entry.trial.is_none());
        // One more for a part-filled page that has to be copied, or that guesses reach into.
        let most = |tokens: &[u32]| tokens.len().div_ceil(PAGE_TOKENS) + 1;
        let unshared = rivals.clone().map(|(_, entry)| most(&entry.job.tokens));
        if unshared.sum::<usize>() <= max_pages {
            return rivals.map(|(ticket, _)| *ticket).take(seats).collect();
        }

        let (mut shared, mut own, mut resident) = (HashSet::new(), 0, Vec::new());
        for (ticket, entry) in rivals {
            let full = &entry.sequence.pages()[..entry.sequence.length() / PAGE_TOKENS];
            let new = full.iter().filter(|page| !shared.contains(*page)).count();
            let to_write = most(&entry.job.tokens) - full.len();
            if resident.is_empty() || shared.len() + new + own + to_write <= max_pages {
                shared.extend(full.iter().copied());
                own += to_write;
                resident.push(*ticket);
            }
        }
        resident.truncate(seats);
        resident
    }
}
