//! When to search for cards, what to do with those that are found, and remembering those that work.

use std::sync::Arc;
use std::time::Instant;

use pilotlight_kernels::gpu::{Api, Kind};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::losses::code_in;
use super::{Message, State, now};
use crate::actors::blocking::off_task;
use crate::actors::discovery::{self, Found, Known};
use crate::actors::scheduler;
use crate::api::{DeviceId, Happening};
use crate::host::{ProvenCard, ProvenCards};
use crate::policy::{Backoff, MOST_UNREAPED, Member, Roster, Standing};

const BLOCKED: &str = "The search for GPUs has stopped: two searches are stuck in the driver and cannot be ended. A card has probably fallen off the bus (see dmesg, where NVIDIA's driver calls that Xid 79), so reboot.";

#[derive(Default)]
pub struct Search {
    roster: Option<Roster>,
    pub known: Known,
    under_way: bool,
    /// Another was asked for meanwhile, perhaps after a change that this one has missed.
    repeat: bool,
    backoff: Backoff,
    due: Option<Instant>,
    /// Each closes when the worker of a search has been reaped.
    workers: Vec<oneshot::Receiver<()>>,
    blocked: bool,
    /// What is wrong with the file of cards that have worked here.
    file_trouble: Option<String>,
}

impl Search {
    /// Absent until the first search has ended.
    pub fn roster(&self) -> Option<&Roster> {
        self.roster.as_ref()
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let blocked = self.blocked.then(|| BLOCKED.to_owned());
        blocked.into_iter().chain(self.file_trouble.clone())
    }

    pub fn set_file_trouble(&mut self, trouble: Option<String>) {
        if let Some(news) = trouble.as_ref().filter(|_| trouble != self.file_trouble) {
            log::warn!("{news}");
        }
        self.file_trouble = trouble;
    }
}

impl State {
    pub(super) fn search_if_due(&mut self) {
        if self.search.due.is_some_and(|due| due <= Instant::now()) {
            self.search_now();
        }
    }

    pub(super) fn search_now(&mut self) {
        let search = &mut self.search;
        if search.under_way {
            search.repeat = true;
            return;
        }
        search
            .workers
            .retain_mut(|worker| worker.try_recv() == Err(TryRecvError::Empty));
        let blocked = search.workers.len() >= MOST_UNREAPED;
        if !std::mem::replace(&mut search.blocked, blocked) && blocked {
            log::warn!("{BLOCKED}");
        }
        if blocked {
            return self.search_later();
        }
        let (alive, reaped) = oneshot::channel();
        search.workers.push(reaped);
        (search.under_way, search.due) = (true, None);
        let known = search.known.clone();
        let (config, myself) = (Arc::clone(&self.config), self.myself.clone());
        tokio::spawn(async move {
            let found = discovery::find(&config, known, alive).await;
            let _ = myself.cast(Message::Found(Box::new(found)));
        });
    }

    fn search_later(&mut self) {
        let wait = self.search.backoff.next_wait();
        self.search.due = Some(Instant::now() + wait);
        self.myself.send_after(wait, || Message::SearchDue);
    }

    pub(super) fn found(&mut self, found: Found) {
        let Found {
            roster,
            speeds,
            file_trouble,
        } = found;
        self.search.under_way = false;
        // Deleting the file is how one card is forgotten, and the others should not go with it.
        for record in self
            .devices
            .values()
            .filter(|it| it.healthy_since.is_some())
        {
            self.remember(record.id);
        }
        // That the file can be read does not show that it can be written.
        if file_trouble.is_some() || self.devices.keys().all(|id| !id.is_gpu()) {
            self.search.set_file_trouble(file_trouble);
        }
        self.search.known.speeds = speeds;
        self.search.known.listed.clone_from(&roster.listed);
        let incomplete = roster.incomplete;
        self.adopt(roster);
        if std::mem::take(&mut self.search.repeat) {
            self.search_now();
        } else if incomplete {
            self.search_later();
        }
    }

    /// Starts the cards that are new, and logs what is.
    pub(super) fn adopt(&mut self, roster: Roster) {
        let earlier = self.search.roster.replace(roster.clone());
        let changed = earlier.as_ref() != Some(&roster);
        let earlier = earlier.unwrap_or_default();
        for member in &roster.gpus {
            self.enrol(member, !earlier.gpus.contains(member));
        }
        for note in roster.notes.iter().filter(|it| !earlier.notes.contains(it)) {
            log::warn!("{note}");
        }
        let told = Vec::from_iter(earlier.left_out());
        for note in roster.left_out().filter(|it| !told.contains(it)) {
            log::info!("{note}");
        }
        // Only now, so that no plan is made before the scheduler knows which cards to wait for.
        if changed {
            self.tell(scheduler::Message::Found(roster));
        }
    }

    fn enrol(&mut self, member: &Member, changed: bool) {
        let Member { id, name, .. } = member;
        let stood_down = self.devices.get(id).map(|record| record.stood_down);
        match &member.standing {
            Standing::Usable(card) if stood_down == Some(true) && self.admits(card) => {
                self.record(*id).stood_down = false;
                self.announce_start(*id);
            }
            _ if stood_down.is_some() => {}
            Standing::Usable(card) if self.admits(card) => self.add(*id, Some(card.clone())),
            Standing::Usable(_) => {}
            Standing::Unusable { reason, missed } => {
                let is_news = match missed {
                    true => self
                        .history
                        .add(now(), *id, Happening::Failed, Some(reason.clone())),
                    false => changed,
                };
                if is_news {
                    log::warn!(device:% = id, error_code:% = code_in(reason); "{id} ({name}) is unavailable: {reason}.");
                }
            }
            Standing::Unwanted(_) | Standing::Spare(_) => {}
        }
    }

    /// For a device that has passed its self-test.
    pub(super) fn remember(&self, id: DeviceId) {
        let card = self.devices[&id].card.clone();
        let Some(card) = card.filter(|card| card.kind() != Kind::Software) else {
            return;
        };
        let card = ProvenCard {
            api: card.api(),
            uuid: card.uuid,
            name: card.name,
            pci: card.pci,
            ordinal: card.ordinal,
            mask: discovery::mask().filter(|_| id.api() == Some(Api::Cuda)),
        };
        let listed = self
            .search
            .known
            .listed
            .iter()
            .map(|card| card.uuid.clone());
        let listed = Vec::from_iter(listed);
        let (file, myself) = (
            ProvenCards::new(self.config.state_dir()),
            self.myself.clone(),
        );
        tokio::spawn(async move {
            if let Ok(outcome) = off_task(move || file.remember(card, &listed)).await {
                let _ = myself.cast(Message::Remembered(outcome.err().map(|it| it.to_string())));
            }
        });
    }
}
