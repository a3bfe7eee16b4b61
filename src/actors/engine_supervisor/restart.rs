//! Restarts that a client asks for.

use std::time::Duration;

use super::record::Phase;
use super::{State, now};
use crate::actors::scheduler;
use crate::api::{Code, DeviceId, Error, Event, Happening, excerpt};
use crate::config::CardName;
use crate::policy::{Notice, Remains, Standing};

impl State {
    pub(super) fn restart(&mut self, name: &str) -> Result<Event, Error> {
        let device = self.named(name)?;
        let news = if self.devices.contains_key(&device) {
            self.restart_worker(device)?
        } else {
            self.search_now();
            "is being looked for again"
        };
        if self.history.add(now(), device, Happening::Restarted, None) {
            log::info!(device:% = device; "A restart of {device} was asked for.");
        }
        let message = format!("{device} {news}. `pilotlight status` shows how that goes.");
        Ok(Event::Restarting { device, message })
    }

    fn restart_worker(&mut self, id: DeviceId) -> Result<&'static str, Error> {
        let record = self.record(id);
        if record.life().is_none() && record.remains() == Remains::Blocking {
            let message = format!(
                "{id} cannot be restarted: two of its workers are stuck in the driver, and a third would be too. Reboot."
            );
            return Err(Error::new(Code::DeviceFailed, message));
        }
        record.health.pardon();
        let news = match &mut record.phase {
            Phase::Running(life) if life.is_ready => {
                life.dismissed = true;
                life.actor.kill();
                "is getting a new worker"
            }
            Phase::Running(_) => "is already starting",
            Phase::Waiting(_) => {
                self.start_after(id, Duration::ZERO);
                "is starting now"
            }
            Phase::Asleep => {
                self.wake(id);
                "is waking"
            }
        };
        self.tell(scheduler::Message::Notice(Notice::Pardoned(id)));
        Ok(news)
    }

    fn named(&self, name: &str) -> Result<DeviceId, Error> {
        if name.parse() == Ok(DeviceId::Cpu) {
            return Ok(DeviceId::Cpu);
        }
        let cards = self.search.roster().map_or(&[][..], |roster| &roster.gpus);
        let card = name.parse::<CardName>().ok();
        // A slot that both APIs see means the one that is in use.
        let named = cards
            .iter()
            .filter(|it| card.as_ref().is_some_and(|name| it.is(name)));
        let message = match named.min_by_key(|card| card.left_out().is_some()) {
            Some(card) => match &card.standing {
                Standing::Unwanted(why) => format!(
                    "{} is left out, since {why}. Change that setting, and run `pilotlight reload`.",
                    card.id
                ),
                // One that no driver lists has no UUID, and is looked for.
                Standing::Spare(why) if card.uuid.is_some() => {
                    format!("{} is left out: {why}.", card.id)
                }
                _ => return Ok(card.id),
            },
            None if self.search.roster().is_none() => {
                "The search for GPUs is still under way. Ask again in a moment.".into()
            }
            None => {
                let wanted = cards.iter().filter(|card| card.left_out().is_none());
                let known = wanted.map(|card| card.id).chain([DeviceId::Cpu]);
                let known = Vec::from_iter(known.map(String::from)).join(", ");
                format!(
                    "There is no device \"{}\". Name one of these: {known}.",
                    excerpt(name)
                )
            }
        };
        Err(Error::bad_request(message))
    }
}
