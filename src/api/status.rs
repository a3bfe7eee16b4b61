//! What runs where, and why.

use serde::{Deserialize, Serialize};

use super::DeviceId;
use super::layout::is_zero;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    /// Why the state is `degraded`.
    pub reasons: Vec<String>,
    pub devices: Vec<DeviceStatus>,
    pub models: Vec<ModelStatus>,
    pub running: usize,
    pub queued: usize,
    /// The speed of the latest answer that was long enough to have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    /// What is worth knowing, and leaves the service whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// A sentence for each GPU that is not among `devices`, with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The latest faults and recoveries, the oldest first.
    #[serde(default)]
    pub history: Vec<Incident>,
    /// The daemon's, which after an upgrade may not be the client's.
    #[serde(default)]
    pub version: String,
    /// In seconds. This and `memory` change with no event, so only a status that was asked for has
    /// them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uptime: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<HostMemory>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attention_state: Option<AttentionState>,
}

/// In bytes, within the limits of the daemon's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostMemory {
    /// Counts what caches would give back, mapped weights among them.
    pub available: u64,
    pub total: u64,
}

/// What the host keeps for running requests and for the prompt cache, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionState {
    pub used: u64,
    pub cap: u64,
}

impl Status {
    /// Among the notes until `devices` is complete.
    pub const SEARCHING: &str = "The search for GPUs is under way.";

    /// Drops the countdowns and gauges, for those who pass on every change: each would be one, and
    /// wrong for whoever reads it later.
    pub fn keep_lasting(&mut self) {
        (self.uptime, self.memory, self.attention_state) = (None, None, None);
        self.devices.iter_mut().for_each(|it| it.next_try = None);
        self.models.iter_mut().for_each(|it| it.sleeps_in = None);
    }
}

/// The number of the driver's error that a device's reason cites.
pub fn driver_code(reason: &str) -> Option<i32> {
    let (_, rest) = ["CUDA error ", "Vulkan error "]
        .iter()
        .find_map(|words| reason.split_once(words))?;
    let mut numbers = rest.split(|c: char| !c.is_ascii_digit() && c != '-');
    numbers.next()?.parse().ok()
}

/// Something that happened to a device, once or many times over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// When it last happened, in RFC 3339.
    pub time: String,
    pub device: DeviceId,
    pub what: Happening,
    pub reason: Option<String>,
    pub count: u32,
    /// When it first happened, if it has happened again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Happening {
    Failed,
    Recovered,
    /// On request.
    Restarted,
    /// What was taken for its fault was a model's.
    Acquitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ok,
    Degraded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub id: DeviceId,
    pub name: String,
    pub state: DeviceState,
    /// Why it is not ready, or not at its best.
    pub reason: Option<String>,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// Workers that were lost or failed to start. A restart on request is none.
    #[serde(default)]
    pub faults: u32,
    pub kernels: Option<String>,
    pub threads: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<CardMemory>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upload: Option<Upload>,
    /// Seconds until it is next started or looked for, while it waits for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_try: Option<u64>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardMemory {
    pub free: u64,
    pub total: u64,
    /// As much of the total as is the host's memory too, as an integrated GPU's is.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub shared: u64,
}

/// Weights on their way to a card, in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upload {
    pub model: String,
    pub done: u64,
    pub total: u64,
}

impl DeviceStatus {
    pub fn new(id: DeviceId, name: String, state: DeviceState) -> Self {
        Self {
            id,
            name,
            state,
            reason: None,
            pid: None,
            restarts: 0,
            faults: 0,
            kernels: None,
            threads: None,
            uuid: None,
            pci: None,
            memory: None,
            upload: None,
            next_try: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceState {
    Starting,
    Ready,
    Asleep,
    Restarting,
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelStatus {
    pub name: String,
    pub context: usize,
    /// In bytes.
    #[serde(default)]
    pub weights: u64,
    pub stages: Vec<StageStatus>,
    /// Seconds until the first of its cards sleeps, if no request comes. Absent if none is going to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sleeps_in: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageStatus {
    pub device: DeviceId,
    pub layers: usize,
    /// This many of a card's layers, from its first, have their experts on the CPU.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cpu_experts: usize,
}
