//! Supervises the loader, the scheduler and the devices, and keeps each device's health record.
//!
//! A device is restarted alone. The loader and the scheduler share knowledge of every model, so if
//! either fails this actor fails too, and the root starts the whole engine afresh.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use pilotlight_kernels::cpu::KernelSet;
use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::oneshot;

use super::address::Address;
use super::device::{self, DeviceActor};
use super::loader::{self, Loader};
use super::scheduler::{self, Scheduler};
use super::supervisor::{ending, when};
use crate::api::{DeviceId, DeviceState, DeviceStatus};
use crate::config::Config;
use crate::host::{self, Cores};
use crate::policy::{Cause, Health, Loss, Notice};
use crate::state::Generation;

/// What the engine's actors are given.
#[derive(Clone)]
pub struct Wiring {
    pub config: Arc<Config>,
    pub template: Option<Arc<str>>,
    /// The cap on attention state, in bytes.
    pub cache_cap: u64,
    pub loader: Address<loader::Message>,
    pub scheduler: Address<scheduler::Message>,
}

#[derive(Clone)]
pub struct EngineSupervisor;

pub enum Message {
    Start(DeviceId),
    Ready {
        generation: Generation,
        pid: u32,
        kernels: KernelSet,
    },
}

pub struct State {
    config: Arc<Config>,
    scheduler: ActorRef<scheduler::Message>,
    cores: Cores,
    devices: BTreeMap<DeviceId, Record>,
    generations: u64,
}

struct Record {
    name: String,
    health: Health,
    life: Option<Life>,
}

/// One device actor and its worker.
struct Life {
    actor: ActorRef<device::Message>,
    generation: Generation,
    since: Instant,
    /// Closes when the worker has been reaped.
    reaped: oneshot::Receiver<()>,
}

impl Actor for EngineSupervisor {
    type Msg = Message;
    type State = State;
    type Arguments = Wiring;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        wiring: Wiring,
    ) -> Result<State, ActorProcessingErr> {
        let (scheduler, _) =
            Actor::spawn_linked(None, Scheduler, wiring.clone(), myself.get_cell()).await?;
        wiring.scheduler.point_at(scheduler.clone());
        let (loader, _) =
            Actor::spawn_linked(None, Loader, wiring.clone(), myself.get_cell()).await?;
        wiring.loader.point_at(loader);

        let config = wiring.config;
        let cores = match config.cpu.threads {
            Some(threads) => Cores {
                threads,
                reason: "as configured".into(),
            },
            None => Cores::read(),
        };
        let mut state = State {
            config,
            scheduler,
            cores,
            devices: BTreeMap::new(),
            generations: 0,
        };
        for id in BTreeSet::from_iter(state.config.devices.r#use.resolve()) {
            let record = Record {
                name: host::cpu_name(),
                health: Health::new(state.config.cpu.kernels),
                life: None,
            };
            state.scheduler.cast(scheduler::Message::Device(
                record.status(id, DeviceState::Starting),
                None,
            ))?;
            state.devices.insert(id, record);
            myself.cast(Message::Start(id))?;
        }
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Start(id) => state.start(&myself, id).await,
            Message::Ready {
                generation,
                pid,
                kernels,
            } => state.ready(generation, pid, kernels),
        }
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match ending(event) {
            Some((actor, cause)) => state.lost(&myself, actor, cause),
            None => Ok(()),
        }
    }
}

impl State {
    async fn start(
        &mut self,
        myself: &ActorRef<Message>,
        id: DeviceId,
    ) -> Result<(), ActorProcessingErr> {
        let record = self
            .devices
            .get_mut(&id)
            .ok_or("an unknown device was started")?;
        self.generations += 1;
        let (generation, (alive, reaped)) = (Generation(self.generations), oneshot::channel());
        let arguments = device::Arguments {
            generation,
            wrapper: self.config.worker.wrapper.0.clone(),
            threads: self.cores.threads,
            cap: record.health.cap(),
            supervisor: myself.clone(),
            scheduler: self.scheduler.clone(),
            alive,
        };
        let (actor, _) =
            Actor::spawn_linked(None, DeviceActor, arguments, myself.get_cell()).await?;
        record.life = Some(Life {
            actor,
            generation,
            since: Instant::now(),
            reaped,
        });
        Ok(())
    }

    fn ready(
        &mut self,
        generation: Generation,
        pid: u32,
        kernels: KernelSet,
    ) -> Result<(), ActorProcessingErr> {
        for (id, record) in &mut self.devices {
            // News of a death overtakes other messages, so this worker may already be gone.
            let Some(life) = record
                .life
                .as_ref()
                .filter(|life| life.generation == generation)
            else {
                continue;
            };
            record.health.ready(kernels);
            let Cores { threads, reason } = &self.cores;
            log::info!(
                "{id} is ready: {}, {kernels} kernels, threads: {threads} ({reason}).",
                record.name
            );
            let status = DeviceStatus {
                reason: record.health.caveat(),
                pid: Some(pid),
                kernels: Some(kernels.to_string()),
                threads: Some(*threads),
                ..record.status(*id, DeviceState::Ready)
            };
            self.scheduler.cast(scheduler::Message::Device(
                status,
                Some((life.actor.clone(), generation)),
            ))?;
        }
        Ok(())
    }

    fn lost(
        &mut self,
        myself: &ActorRef<Message>,
        actor: ActorId,
        cause: ActorProcessingErr,
    ) -> Result<(), ActorProcessingErr> {
        let found = self.devices.iter_mut().find_map(|(id, record)| {
            Some((
                *id,
                record.life.take_if(|life| life.actor.get_id() == actor)?,
                record,
            ))
        });
        let Some((id, life, record)) = found else {
            return Err(cause);
        };
        let loss = cause.downcast::<Loss>().map_or_else(
            |other| Loss {
                cause: Cause::Other(format!("its actor failed ({other})")),
                worked: false,
            },
            |loss| *loss,
        );
        let wait = record.health.lost(&loss, life.since.elapsed());
        log::warn!("{id} was lost: {loss}. It starts again {}.", when(wait));

        let state = if record.health.unavailable() {
            DeviceState::Unavailable
        } else {
            DeviceState::Restarting
        };
        let status = DeviceStatus {
            reason: Some(loss.to_string()),
            ..record.status(id, state)
        };
        self.scheduler
            .cast(scheduler::Message::Device(status, None))?;
        myself.send_after(wait, move || Message::Start(id));

        // Only now, so that the scheduler hears of the loss first. This may never happen.
        let scheduler = self.scheduler.clone();
        tokio::spawn(async move {
            let _ = life.reaped.await;
            let _ = scheduler.cast(scheduler::Message::Notice(Notice::Reaped(life.generation)));
        });
        Ok(())
    }
}

impl Record {
    fn status(&self, id: DeviceId, state: DeviceState) -> DeviceStatus {
        let (name, restarts) = (self.name.clone(), self.health.restarts());
        DeviceStatus {
            id,
            name,
            state,
            reason: None,
            pid: None,
            restarts,
            kernels: None,
            threads: None,
        }
    }
}
