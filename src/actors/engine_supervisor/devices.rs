//! The lives of device actors: their starts, their ends, and sleep.

use std::time::{Duration, Instant};

use pilotlight_kernels::gpu::{Api, Card, HostCpu};
use ractor::{Actor, ActorId, ActorProcessingErr};
use tokio::sync::oneshot;

use super::record::{Life, Phase, Record};
use super::{Message, State, now};
use crate::actors::device::{self, DeviceActor};
use crate::actors::scheduler::{self, Condition};
use crate::api::{Bytes, CardMemory, DeviceId, DeviceState, Happening};
use crate::host::Cores;
use crate::policy::{Cause, Doubt, Loss, Notice, RELEASE, Remains};
use crate::state::Generation;
use crate::worker::protocol::{Readiness, Setup};

/// How long a card that has relapsed must last, if it gets no work, to count as back.
const PROBATION: Duration = Duration::from_secs(60);

impl State {
    pub(super) fn add(&mut self, id: DeviceId, card: Option<Card>) {
        self.devices.insert(id, Record::new(id, card, &self.config));
        self.announce_start(id);
    }

    /// For a start that plans should wait for.
    pub(super) fn announce_start(&mut self, id: DeviceId) {
        let status = self.record(id).status(DeviceState::Starting);
        self.tell(scheduler::Message::Device(status, Condition::Starting));
        self.start_after(id, Duration::ZERO);
    }

    pub(super) fn start_after(&mut self, id: DeviceId, wait: Duration) {
        self.record(id).phase = Phase::Waiting(Instant::now() + wait);
        self.remind(id, wait);
    }

    fn remind(&self, id: DeviceId, wait: Duration) {
        if wait.is_zero() {
            let _ = self.myself.cast(Message::Due(id));
        } else {
            self.myself.send_after(wait, move || Message::Due(id));
        }
    }

    /// Reminders are never called off, so any number may come, and at any time.
    pub(super) async fn start_if_due(&mut self, id: DeviceId) -> Result<(), ActorProcessingErr> {
        let record = self.record(id);
        let Phase::Waiting(due) = record.phase else {
            return Ok(());
        };
        match record.remains() {
            Remains::None => {}
            Remains::Leaving => return Ok(()),
            Remains::Stuck => {
                record.stuck = true;
                self.reconsider(id);
            }
            Remains::Blocking => {
                self.block(id);
                return Ok(());
            }
        }
        if due <= Instant::now() {
            self.start(id).await?;
        }
        Ok(())
    }

    async fn start(&mut self, id: DeviceId) -> Result<(), ActorProcessingErr> {
        self.generations += 1;
        let (generation, (alive, reaped)) = (Generation(self.generations), oneshot::channel());
        let Record { card, health, .. } = &self.devices[&id];
        let caveat = health.caveat();
        let cpu = self.devices.get(&DeviceId::Cpu);
        let cpu_cap = cpu.and_then(|cpu| cpu.health.cap());
        let arguments = device::Arguments {
            id,
            generation,
            settings: self.config.worker.clone(),
            setup: match card {
                Some(card) => Setup::Gpu {
                    card: card.clone(),
                    cache: device::vulkan_cache().filter(|_| card.api() == Api::Vulkan),
                    tensor_cores: health.tensor_cores(),
                    host: HostCpu {
                        threads: self.cores.threads,
                        // What the CPU's worker has learnt of this CPU holds here too.
                        cap: cpu_cap.into_iter().chain(health.cap()).min(),
                    },
                },
                None => Setup::Cpu {
                    threads: self.cores.threads,
                    cap: health.cap(),
                },
            },
            supervisor: self.myself.clone(),
            scheduler: self.scheduler.clone(),
            alive,
        };
        let (actor, _) =
            Actor::spawn_linked(None, DeviceActor, arguments, self.myself.get_cell()).await?;
        self.record(id).phase = Phase::Running(Life {
            actor,
            generation,
            is_ready: false,
            dismissed: false,
            caveat,
            reaped,
        });
        Ok(())
    }

    pub(super) fn ready(&mut self, generation: Generation, pid: u32, readiness: Readiness) {
        // News of a death overtakes other messages, so this worker may already be gone.
        let Some(id) = self.device_whose(|life| life.generation == generation) else {
            return;
        };
        let Cores {
            threads, reason, ..
        } = &self.cores;
        let mut status = self.devices[&id].status(DeviceState::Ready);
        let (set, kernels, means, caveat) = match readiness {
            Readiness::Cpu(set) => {
                status.threads = Some(*threads);
                let means = format!("threads: {threads} ({reason})");
                (set, set.to_string(), means, None)
            }
            Readiness::Gpu {
                kernels,
                host,
                free,
                caveat,
            } => {
                let card = self.devices[&id].card.as_ref();
                let total = card.map_or(free, |card| card.memory);
                let mut members = self.search.roster().into_iter().flat_map(|it| &it.gpus);
                let own = members.find(|it| it.id == id).and_then(|it| it.own_memory);
                let shared = own.map_or(0, |own| total.saturating_sub(own));
                status.memory = Some(CardMemory {
                    free,
                    total,
                    shared,
                });
                let means = format!("{} of {} free", Bytes(free), Bytes(total));
                (host, kernels, means, caveat)
            }
        };
        let record = self.record(id);
        let Phase::Running(life) = &mut record.phase else {
            return;
        };
        life.is_ready = true;
        (record.trouble, record.case, record.driver) = (None, None, None);
        record.health.ready(Some(set));
        record.healthy_since.get_or_insert_with(Instant::now);
        let condition = Condition::Ready(life.actor.clone(), generation);
        status.reason = caveat.or_else(|| life.caveat.clone());

        let arrival = format!("{}, {kernels} kernels, {means}", status.name);
        record.arrival = Some((arrival, status.reason.clone()));
        if record.relapsed {
            self.myself
                .send_after(PROBATION, move || Message::Proven(generation));
        } else {
            self.announce(generation);
        }
        (status.pid, status.kernels) = (Some(pid), Some(kernels));
        self.claim_card(id);
        self.tell(scheduler::Message::Device(status, condition));
        self.remember(id);
    }

    /// Tells the log and the history that a worker is ready, unless they know.
    pub(super) fn announce(&mut self, generation: Generation) {
        let Some(id) = self.device_whose(|life| life.generation == generation) else {
            return;
        };
        let record = self.record(id);
        let Some((arrival, caveat)) = record.arrival.take() else {
            return;
        };
        record.relapsed = false;
        let again = if self.history.is_down(id) {
            self.history
                .add(now(), id, Happening::Recovered, caveat.clone());
            " again"
        } else {
            ""
        };
        log::info!(device:% = id; "{id} is ready{again}: {arrival}.");
        if let Some(caveat) = caveat {
            log::warn!(device:% = id; "{id} is not at its best: {caveat}.");
        }
    }

    /// A device actor has ended. One that was put to sleep is nobody's by now.
    pub(super) fn ended(&mut self, actor: ActorId, cause: ActorProcessingErr) {
        let Some(id) = self.device_whose(|life| life.actor.get_id() == actor) else {
            return;
        };
        let dismissed = self.record(id).life().is_some_and(|life| life.dismissed);
        let at_start = self.record(id).life().is_some_and(|life| !life.is_ready);
        self.retire(id);
        match cause.downcast::<Loss>() {
            Ok(loss) => self.lost(id, *loss, at_start),
            Err(_) if dismissed => {
                self.record(id).health.replaced();
                let reason = "it was restarted on request".into();
                self.report_lost(id, DeviceState::Restarting, reason, Doubt::None);
            }
            Err(other) => {
                let cause = Cause::Other(format!("its actor failed ({other})"));
                let worked = false;
                self.lost(id, Loss { cause, worked }, at_start);
            }
        }
        if dismissed {
            self.start_after(id, Duration::ZERO);
        }
    }

    /// Ends a device's actor if it has not ended, and watches for its worker to be reaped, which may
    /// never happen. The device has no next worker until one is asked for.
    pub(super) fn retire(&mut self, id: DeviceId) {
        let myself = self.myself.clone();
        let record = self.record(id);
        let Phase::Running(life) = std::mem::replace(&mut record.phase, Phase::Asleep) else {
            return;
        };
        life.actor.kill();
        record.unreaped += 1;
        record.last_ended = Instant::now();
        self.remind(id, RELEASE);
        tokio::spawn(async move {
            let _ = life.reaped.await;
            let _ = myself.cast(Message::Reaped(id, life.generation));
        });
    }

    /// This comes by way of the supervisor so that the scheduler hears of the loss first.
    pub(super) fn reaped(&mut self, id: DeviceId, generation: Generation) {
        let record = self.record(id);
        record.unreaped -= 1;
        record.stuck &= record.unreaped > 0;
        self.tell(scheduler::Message::Notice(Notice::Reaped(generation)));
        self.remind(id, Duration::ZERO);
    }

    pub(super) fn sleep(&mut self, generation: Generation) {
        // The scheduler is about to hear that a dismissed worker is lost, and expects another.
        let found = self.device_whose(|life| life.generation == generation && !life.dismissed);
        if let Some(id) = found {
            self.retire(id);
            log::info!(device:% = id; "{id} is idle, and sleeps until a request needs it.");
        }
    }

    pub(super) fn wake(&mut self, id: DeviceId) {
        let record = self.devices.get(&id);
        if record.is_some_and(|record| matches!(record.phase, Phase::Asleep) && !record.stood_down)
        {
            self.announce_start(id);
        }
    }

    pub(super) fn acquit(&mut self, id: DeviceId) {
        let Some(record) = self.devices.get_mut(&id) else {
            return;
        };
        if !record.health.acquit() {
            return;
        }
        if let Phase::Waiting(_) = record.phase {
            self.start_after(id, Duration::ZERO);
        }
        let reason = "the values that were not finite came from a model, not from the card";
        if self
            .history
            .add(now(), id, Happening::Acquitted, Some(reason.into()))
        {
            log::info!(device:% = id; "{id} was not at fault: {reason}.");
        }
    }

    pub(super) fn record(&mut self, id: DeviceId) -> &mut Record {
        self.devices
            .get_mut(&id)
            .expect("no record is ever removed")
    }

    fn device_whose(&self, is_it: impl Fn(&Life) -> bool) -> Option<DeviceId> {
        let mut records = self.devices.values();
        let found = records.find(|record| record.life().is_some_and(&is_it));
        found.map(|record| record.id)
    }
}
