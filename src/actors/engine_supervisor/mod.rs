//! Supervises the loader, the scheduler and the devices, and keeps each device's health record.
//!
//! A device is restarted alone. The loader and the scheduler share knowledge of every model, so if
//! either fails this actor fails too, and the root starts the whole engine afresh.

mod devices;
mod losses;
mod reconfigure;
mod record;
mod restart;
mod search;
mod twins;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::oneshot;

use super::address::Address;
use super::changes::Changes;
use super::discovery::Found;
use super::loader::{self, Loader};
use super::scheduler::{self, Scheduler};
use super::supervisor::ending;
use super::warm::WarmStart;
use super::{Engine, Preload};
use crate::api::{DeviceId, DeviceState, Error, Event, Status};
use crate::config::Config;
use crate::host::{Cores, Memory, NvidiaDriver};
use crate::policy::{History, Roster};
use crate::state::Generation;
use crate::worker::protocol::Readiness;
pub use reconfigure::Reconfigure;
use record::Record;
use search::Search;

pub const NAME: &str = "engine";

/// What the engine's actors are given.
#[derive(Clone)]
pub struct Wiring {
    pub config: Arc<Config>,
    pub template: Option<Arc<str>>,
    /// The cap on attention state, in bytes.
    pub cache_cap: u64,
    pub preload: Preload,
    pub warm: Arc<WarmStart>,
    pub loader: Address<loader::Message>,
    pub scheduler: Address<scheduler::Message>,
    pub supervisor: Address<Message>,
    pub changes: Changes,
}

impl Wiring {
    pub fn cache_cap_of(config: &Config) -> u64 {
        let cap = config.cache.memory.as_ref();
        cap.map_or_else(|| Memory::read().total / 4, |size| size.0)
    }
}

#[derive(Clone)]
pub struct EngineSupervisor;

pub enum Message {
    Found(Box<Found>),
    /// A card has been put in the file of those that have worked here, unless this is wrong.
    Remembered(Option<String>),
    /// The host's facts after a card's loss.
    Examined(DeviceId, Option<NvidiaDriver>),
    /// It may be time to search for cards again.
    SearchDue,
    /// It may be time to start this device's next worker.
    Due(DeviceId),
    Reaped(DeviceId, Generation),
    /// From a client, with the device's name as it was typed.
    Restart(String, oneshot::Sender<Result<Event, Error>>),
    /// Add the history and the times of the next tries to a status.
    Complete(Status, oneshot::Sender<Status>),
    /// From the scheduler: end this worker, if it is still there. That is no fault.
    Sleep(Generation),
    /// This worker has finished a step, or has lasted for a while.
    Proven(Generation),
    /// From the scheduler: start a card that is asleep.
    Wake(DeviceId),
    /// From the scheduler: the card's last NaN was the model's, so it is not to be held against it.
    Acquit(DeviceId),
    Reconfigure(Reconfigure),
    Ready {
        generation: Generation,
        pid: u32,
        readiness: Readiness,
    },
}

pub struct State {
    myself: ActorRef<Message>,
    config: Arc<Config>,
    scheduler: ActorRef<scheduler::Message>,
    loader: ActorId,
    cores: Cores,
    devices: BTreeMap<DeviceId, Record>,
    generations: u64,
    search: Search,
    history: History,
    changes: Changes,
}

impl Actor for EngineSupervisor {
    type Msg = Message;
    type State = State;
    type Arguments = Engine;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        engine: Engine,
    ) -> Result<State, ActorProcessingErr> {
        let wiring = engine.wiring();
        wiring.supervisor.point_at(myself.clone());
        let (scheduler, _) =
            Actor::spawn_linked(None, Scheduler, wiring.clone(), myself.get_cell()).await?;
        wiring.scheduler.point_at(scheduler.clone());
        let (loader, _) =
            Actor::spawn_linked(None, Loader, wiring.clone(), myself.get_cell()).await?;
        wiring.loader.point_at(loader.clone());

        let config = wiring.config;
        let cores = reconfigure::cores_of(&config);
        let mut state = State {
            myself,
            config,
            scheduler,
            loader: loader.get_id(),
            cores,
            devices: BTreeMap::new(),
            generations: 0,
            search: Search::default(),
            history: History::default(),
            changes: wiring.changes,
        };
        state.add(DeviceId::Cpu, None);
        if state.config.devices.cpu_only() {
            state.adopt(Roster::cpu_only(&state.config.devices));
        } else {
            state.search_now();
        }
        Ok(state)
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        if !matches!(message, Message::Complete(..)) {
            state.changes.mark();
        }
        match message {
            Message::Found(found) => state.found(*found),
            Message::Remembered(trouble) => state.search.set_file_trouble(trouble),
            Message::Examined(id, driver) => state.examined(id, driver),
            Message::SearchDue => state.search_if_due(),
            Message::Due(id) => state.start_if_due(id).await?,
            Message::Reaped(id, generation) => state.reaped(id, generation),
            Message::Restart(name, reply) => drop(reply.send(state.restart(&name))),
            Message::Complete(status, reply) => drop(reply.send(state.complete(status))),
            Message::Proven(generation) => state.announce(generation),
            Message::Sleep(generation) => state.sleep(generation),
            Message::Wake(id) => state.wake(id),
            Message::Reconfigure(order) => state.reconfigure(order),
            Message::Acquit(id) => state.acquit(id),
            Message::Ready {
                generation,
                pid,
                readiness,
            } => state.ready(generation, pid, readiness),
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        state.changes.mark();
        match ending(event) {
            Some((actor, cause)) if [state.loader, state.scheduler.get_id()].contains(&actor) => {
                return Err(cause);
            }
            Some((actor, cause)) => state.ended(actor, cause),
            None => {}
        }
        Ok(())
    }
}

impl State {
    /// If the scheduler has failed, the news of that is on its way, and ends this actor.
    fn tell(&self, message: scheduler::Message) {
        let _ = self.scheduler.cast(message);
    }

    fn complete(&self, mut status: Status) -> Status {
        let now = Instant::now();
        let down = status.devices.iter_mut();
        for device in down.filter(|device| device.state == DeviceState::Unavailable) {
            let due = self
                .devices
                .get(&device.id)
                .map_or(self.search.due(), Record::due);
            let wait = due.map(|due| due.saturating_duration_since(now));
            device.next_try = wait.map(|wait| wait.as_secs_f64().ceil() as u64);
        }
        status.notes.extend(self.search.notes());
        status.history = self.history.incidents().to_vec();
        status
    }
}

/// The time, as the history has it.
fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
