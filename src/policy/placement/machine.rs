//! What placement knows of the machine.

use std::collections::BTreeMap;

use pilotlight_kernels::Program;
use pilotlight_kernels::gpu::{Card, Kind};

use super::experts::expert_layers;
use super::{Sizes, Subject};
use crate::api::DeviceId;
use crate::policy::Arrangement;

const LARGEST_MARGIN: u64 = 384 << 20;
/// A card's budget falls by a tenth for this many refusals, and from then on by half.
const GENTLE_REFUSALS: u32 = 6;
/// Seats up to this many are worth a new plan, or some experts on the CPU.
const ENOUGH_SEATS: usize = 4;

#[derive(Clone, Debug)]
pub struct Machine {
    pub gpus: Vec<Gpu>,
    pub arrangement: Arrangement,
    pub cpu_name: String,
    /// What the host has available.
    pub host_memory: u64,
    /// The host's cap on attention state.
    pub cache_cap: u64,
    /// Whether the config lets the CPU do the work of a card that is missing.
    pub cpu_fallback: bool,
    /// The first layers whose experts the config leaves to the CPU, whatever room the cards have.
    /// Any number accepts that more go there for lack of room.
    pub cpu_experts: Option<usize>,
    /// The requests that may run at once.
    pub running: usize,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub id: DeviceId,
    pub name: String,
    pub room: Result<Room, Absence>,
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub free: u64,
    pub total: u64,
    /// Generation is bound by memory, so this stands for the card's speed.
    pub bandwidth: u64,
    pub reserve: u64,
    /// The layers that the config gives it.
    pub layers: Option<usize>,
    /// If its memory is the host's: the bytes of it that the firmware has set aside, and so are not.
    pub own_memory: Option<u64>,
}

/// Why a card takes no part.
#[derive(Clone, Debug)]
pub enum Absence {
    /// By the config's choice.
    Unwanted(String),
    Unusable(String),
    /// It may come back.
    Down(String),
}

/// For each card that has refused memory to a model, the most to ask of it.
#[derive(Clone, Debug, Default)]
pub struct Ceilings(BTreeMap<DeviceId, Ceiling>);

#[derive(Clone, Debug)]
struct Ceiling {
    bytes: u64,
    first_refused: u64,
    refusals: u32,
}

impl Machine {
    pub(super) fn enough_seats(&self) -> usize {
        self.running.clamp(1, ENOUGH_SEATS)
    }

    /// The same with no room on the cards that have the host's memory, unless none has any.
    pub(super) fn without_shared(&self) -> Option<Self> {
        let mut machine = self.clone();
        let rooms = machine
            .gpus
            .iter_mut()
            .filter_map(|gpu| gpu.room.as_mut().ok());
        let shared = rooms.filter(|room| room.own_memory.is_some());
        let taken: u64 = shared.map(|room| std::mem::take(&mut room.free)).sum();
        (taken > 0).then_some(machine)
    }

    /// The most that a model's stage may take of a card. One that has the host's memory leaves room
    /// there for the host's own copy of the attention state, and for the programs that run.
    pub(super) fn budget(&self, subject: &Subject, id: DeviceId, room: &Room) -> u64 {
        let budget = room.budget(subject.ceilings.of(id));
        if room.own_memory.is_none() {
            return budget;
        }
        let sizes = Sizes::of(subject.program);
        let kept = sizes.scratch + sizes.state_for(subject.context.tokens) + room.margin();
        budget.min(room.own_free() + self.host_memory.saturating_sub(kept))
    }

    /// The layers of a model whose experts the config leaves to the CPU.
    pub(super) fn experts_asked(&self, program: &Program) -> usize {
        self.cpu_experts.unwrap_or(0).min(expert_layers(program))
    }
}

impl Room {
    /// Vulkan does not say, so a card's memory has to stand for it: from an RX 580 to an RX 7900 XTX,
    /// a card reads all of it 24 to 40 times a second. Of cards with as much, the larger chip wins.
    pub fn bandwidth_of(card: &Card) -> u64 {
        const GIB: u64 = 1 << 30;
        match card.kind() {
            _ if card.bandwidth > 0 => card.bandwidth,
            Kind::Discrete => {
                32 * ((card.memory + GIB / 2) / GIB * GIB) + u64::from(card.multiprocessors)
            }
            Kind::Integrated => 1,
            Kind::Software => 0,
        }
    }

    /// What taking this much of it would take of the host's memory.
    pub fn cost_to_host(&self, bytes: u64) -> u64 {
        self.own_memory
            .map_or(0, |_| bytes.saturating_sub(self.own_free()))
    }

    /// The driver fills what has been set aside first.
    pub(super) fn own_free(&self) -> u64 {
        let taken = self.total.saturating_sub(self.free);
        self.own_memory.unwrap_or(0).saturating_sub(taken)
    }

    /// What is left to the driver, for graphs, compiled code and its rounding of allocations, and
    /// to a desktop that grows.
    pub fn margin(&self) -> u64 {
        (self.total / 32).min(LARGEST_MARGIN).min(self.free / 4)
    }

    /// The most that a stage may take.
    pub fn budget(&self, ceiling: Option<u64>) -> u64 {
        let spare = (self.free - self.margin()).saturating_sub(self.reserve);
        spare.min(ceiling.unwrap_or(u64::MAX))
    }
}

impl Ceilings {
    pub fn refused(&mut self, device: DeviceId, bytes: u64) {
        let first = Ceiling {
            bytes,
            first_refused: bytes,
            refusals: 0,
        };
        let ceiling = self.0.entry(device).or_insert(first);
        ceiling.refusals += 1;
        ceiling.bytes = match ceiling.refusals {
            ..=GENTLE_REFUSALS => bytes / 10 * 9,
            _ => bytes / 2,
        };
    }

    pub fn lift(&mut self, device: DeviceId) {
        self.0.remove(&device);
    }

    pub fn of(&self, device: DeviceId) -> Option<u64> {
        self.0.get(&device).map(|ceiling| ceiling.bytes)
    }

    pub fn first_refused(&self, device: DeviceId) -> Option<u64> {
        self.0.get(&device).map(|ceiling| ceiling.first_refused)
    }
}
