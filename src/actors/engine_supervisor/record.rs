//! What the supervisor knows of one device.

use std::time::{Duration, Instant};

use pilotlight_kernels::gpu::Card;
use ractor::ActorRef;
use tokio::sync::oneshot;

use crate::actors::device;
use crate::api::{DeviceId, DeviceState, DeviceStatus};
use crate::config::Config;
use crate::host::{self, NvidiaDriver};
use crate::policy::{Case, Health, Remains};
use crate::state::Generation;

pub struct Record {
    pub id: DeviceId,
    pub name: String,
    /// Absent for the CPU.
    pub card: Option<Card>,
    pub health: Health,
    pub faults: u32,
    pub phase: Phase,
    /// When it was first ready after its last fault.
    pub healthy_since: Option<Instant>,
    /// What the scheduler was last told, while it is lost.
    pub trouble: Option<(DeviceState, String)>,
    /// Its last loss, until it is ready again.
    pub case: Option<Case>,
    /// The host's facts as of that loss or the one before, so that a reason holds from try to try.
    pub driver: Option<NvidiaDriver>,
    /// They are being read.
    pub examining: bool,
    /// It has passed a self-test and then failed again with no work done, so its next return is not
    /// announced until it has proved itself.
    pub relapsed: bool,
    /// What is yet to be announced of its ready worker, with any caveat.
    pub arrival: Option<(String, Option<String>)>,
    /// Workers that have been ended and not yet reaped.
    pub unreaped: usize,
    /// One of them has taken too long.
    pub stuck: bool,
    pub last_ended: Instant,
    /// Another API has its card, so it gets no worker.
    pub stood_down: bool,
}

pub enum Phase {
    /// For the time of its next worker.
    Waiting(Instant),
    Running(Life),
    Asleep,
}

/// One device actor and its worker.
pub struct Life {
    pub actor: ActorRef<device::Message>,
    pub generation: Generation,
    pub is_ready: bool,
    /// It is being ended on request.
    pub dismissed: bool,
    /// Why it was not allowed its best kernels.
    pub caveat: Option<String>,
    /// Closes when the worker has been reaped.
    pub reaped: oneshot::Receiver<()>,
}

impl Record {
    pub fn new(id: DeviceId, card: Option<Card>, config: &Config) -> Self {
        let now = Instant::now();
        Self {
            id,
            name: card
                .as_ref()
                .map_or_else(host::cpu_name, |card| card.name.clone()),
            card,
            health: Health::new(id, config.cpu.kernels),
            faults: 0,
            phase: Phase::Waiting(now),
            healthy_since: None,
            trouble: None,
            case: None,
            driver: None,
            examining: false,
            relapsed: false,
            arrival: None,
            unreaped: 0,
            stuck: false,
            last_ended: now,
            stood_down: false,
        }
    }

    pub fn status(&self, state: DeviceState) -> DeviceStatus {
        DeviceStatus {
            restarts: self.health.restarts(),
            faults: self.faults,
            uuid: self.card.as_ref().map(|card| card.uuid.clone()),
            pci: (self.card.as_ref().map(|card| card.pci.clone())).filter(|pci| !pci.is_empty()),
            ..DeviceStatus::new(self.id, self.name.clone(), state)
        }
    }

    pub fn explain(&self, case: &Case) -> String {
        let pci = self.card.as_ref().map(|card| &*card.pci);
        case.reason(pci, self.driver.as_ref(), self.stuck)
    }

    pub fn life(&self) -> Option<&Life> {
        match &self.phase {
            Phase::Running(life) => Some(life),
            _ => None,
        }
    }

    /// The CPU's next worker needs nothing that its last one holds.
    pub fn remains(&self) -> Remains {
        match self.card {
            Some(_) => Remains::of(self.unreaped, self.last_ended.elapsed()),
            None => Remains::None,
        }
    }

    /// When its next worker starts, if one is to.
    pub fn due(&self) -> Option<Instant> {
        match self.phase {
            Phase::Waiting(due) if self.remains() != Remains::Blocking => Some(due),
            _ => None,
        }
    }

    /// How long it had been healthy, now that it no longer is.
    pub fn end_health(&mut self) -> Duration {
        let since = self.healthy_since.take();
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}
