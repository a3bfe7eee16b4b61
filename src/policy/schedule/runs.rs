//! The runs of a step: how far each request gets, and the state that it takes.

use std::ops::Bound::{Excluded, Unbounded};

use pilotlight_kernels::{MAX_SAVES, Recurrence, Run};

use super::stages::Hop;
use super::{Schedule, Ticket, entry_of};
use crate::policy::batching::{Demand, MAX_STEP_OUTPUTS, share};
use crate::policy::placement::Shape;
use crate::state::{ModelId, Stride};

/// The most tokens of an answer that the loss of a card makes a recurrent model compute again.
const TOKENS_BETWEEN_SAVES: usize = 32;

impl Schedule {
    pub(super) fn reserve_runs(
        &mut self,
        model: ModelId,
        route: &[Hop],
        shape: Shape,
        mut group: Vec<Ticket>,
    ) -> Vec<(Ticket, Run)> {
        let on_card = route.iter().any(|(device, _)| device.is_gpu());
        self.placed(model).seats.follow(route);
        group.iter().for_each(|ticket| self.catch_up(*ticket));
        let residents = self.residents(model, shape, group[0]);
        group.retain(|ticket| residents.contains(ticket));

        let demands: Vec<_> = group.iter().map(|ticket| self.demand(*ticket)).collect();
        let shares = share(&demands, shape.max_tokens);
        let starts = Vec::from_iter(demands.iter().map(|demand| demand.start));
        let guesses = self.grant_guesses(model, (route, shape), &group, &shares);
        let (mut runs, mut saves_left) = (Vec::new(), MAX_SAVES);
        for (index, ticket) in group.into_iter().enumerate() {
            let (start, count, guesses) = (starts[index], shares[index], guesses[index]);
            // One ahead of it has just taken its memory.
            if self.requests[&ticket].sequence.length() < start {
                continue;
            }
            let run = match guesses > 0 && self.reserve_guesses(ticket, guesses) {
                true => Some(self.run_with_guesses(ticket, guesses)),
                false => self.reserve_run(ticket, count, on_card, saves_left),
            };
            let Some(mut run) = run else {
                continue;
            };
            let positions = run.positions();
            if let Some(recurrence) = &mut run.recurrence {
                saves_left -= recurrence.saves.len();
                if on_card {
                    let seats = &mut self.placed(model).seats;
                    let count = shape.seats.min(MAX_STEP_OUTPUTS);
                    recurrence.seated = seats.holds(ticket, positions.start);
                    recurrence.seat = seats.take(ticket, positions.end, count, &residents);
                }
            }
            runs.push((ticket, run));
        }
        runs
    }

    /// Looks in the cache before every step, since another request may have got further meanwhile.
    fn catch_up(&mut self, ticket: Ticket) {
        let entry = entry_of(&mut self.requests, ticket);
        let (sequence, seats) = (&mut entry.sequence, &self.models[&entry.job.model].seats);
        if std::mem::take(&mut entry.tainted) {
            self.store.release(sequence);
        }
        if sequence.saved_length() < sequence.length() && !seats.holds(ticket, sequence.length()) {
            self.store.rewind(sequence);
        }
        let tokens = &entry.job.tokens;
        // The cache has no logits, so it cannot stand in for a token that needs them.
        let reusable = if entry.job.scoring {
            entry.reached
        } else {
            tokens.len() - 1
        };
        if entry.trial.is_none() && sequence.length() < reusable {
            let matched = self.store.catch_up(sequence, &tokens[..reusable]);
            if matched > entry.reached {
                entry.seen_before = entry.seen_before.max(matched);
                entry.landmarks.looked_up(sequence.length(), matched);
            }
            entry.account.report.cached += sequence.length().saturating_sub(entry.reached);
            entry.reached = entry.reached.max(sequence.length());
        }
    }

    fn demand(&self, ticket: Ticket) -> Demand<'_> {
        let entry = &self.requests[&ticket];
        let start = entry.sequence.length();
        Demand {
            priority: ticket.priority,
            start,
            pending: &entry.job.tokens[start..],
            scoring: entry.job.scoring,
            losses: entry.losses,
        }
    }

    /// A run stops short of a checkpoint that the step has no save left for.
    fn reserve_run(
        &mut self,
        ticket: Ticket,
        count: usize,
        on_card: bool,
        saves_left: usize,
    ) -> Option<Run> {
        let entry = &self.requests[&ticket];
        let start = entry.sequence.length();
        let mut end = start + count;
        let mut checkpoints = entry.landmarks.within(start + 1..=end);
        let is_recurrent = self.store.sizes(entry.job.model).snapshot > 0;
        if is_recurrent && checkpoints.len() > saves_left {
            end = checkpoints[saves_left] - 1;
            checkpoints.truncate(saves_left);
        }
        let saved = checkpoints.last().copied();
        let unsaved = end - saved.unwrap_or(entry.sequence.saved_length());
        let is_due = end < entry.job.tokens.len() || unsaved >= TOKENS_BETWEEN_SAVES;
        let stride = Stride {
            tokens: end - start,
            guesses: 0,
            checkpoints: &checkpoints,
            on_card,
            save: on_card && is_due && checkpoints.len() < saves_left,
        };
        (end > start && self.reserve(ticket, stride)).then(|| self.run_to(ticket, end))
    }

    /// When memory is short, takes it from the requests behind this one, the last first. They keep
    /// their tokens, and compute again what gets evicted. The first in line therefore always runs.
    fn reserve(&mut self, ticket: Ticket, stride: Stride) -> bool {
        loop {
            let sequence = &mut entry_of(&mut self.requests, ticket).sequence;
            if self.store.reserve(sequence, stride) {
                return true;
            }
            let mut behind = self.requests.range_mut((Excluded(ticket), Unbounded)).rev();
            match behind.find(|(_, entry)| entry.sequence.length() > 0) {
                Some((_, last)) => {
                    last.drop_unverified(&mut self.store);
                    self.store.release(&mut last.sequence);
                }
                None => return false,
            }
        }
    }

    fn run_with_guesses(&self, ticket: Ticket, count: usize) -> Run {
        let entry = &self.requests[&ticket];
        let mut run = self.run_to(ticket, entry.job.tokens.len());
        run.tokens
            .extend(entry.guesses[..count].iter().map(|guess| guess.token));
        run.outputs += count;
        run
    }

    fn run_to(&self, ticket: Ticket, end: usize) -> Run {
        let entry = &self.requests[&ticket];
        let (sequence, start) = (&entry.sequence, entry.sequence.length());
        Run {
            tokens: entry.job.tokens[start..end].to_vec(),
            start,
            pages: sequence.pages().to_vec(),
            versions: self.store.versions(sequence),
            copy_from: sequence.copy_from(),
            outputs: if entry.job.scoring {
                end.saturating_sub(start.max(entry.reached))
            } else {
                usize::from(end == entry.job.tokens.len())
            },
            recurrence: sequence.snapshots().map(|(from, to, saves)| Recurrence {
                from,
                to,
                seat: 0,
                seated: false,
                saves: saves.to_vec(),
            }),
        }
    }
}
