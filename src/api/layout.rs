//! A plan as users see it: the answer to `{"op": "plan"}`. Sizes are in bytes.

use serde::{Deserialize, Serialize};

use super::DeviceId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub model: String,
    /// This is the plan in use, and free memory is as it was when the plan was made.
    pub loaded: bool,
    pub context: usize,
    /// The most tokens in a step.
    pub step: usize,
    /// The requests that can run at once on the cards, for a model with windows or recurrent state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seats: Option<usize>,
    pub stages: Vec<StageLayout>,
    /// Every device, those left out too.
    pub devices: Vec<DeviceLayout>,
    pub cpu_fallback: Fallback,
    pub reasons: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageLayout {
    pub device: DeviceId,
    pub first_layer: usize,
    pub layers: usize,
    /// This many of a card's layers, from its first, have their experts on the CPU.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cpu_experts: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceLayout {
    pub id: DeviceId,
    pub name: String,
    /// Before the model is loaded. Unknown for a card that is not in use.
    pub free: Option<u64>,
    pub weights: u64,
    /// On the host this is a whole context's, which is taken only as it is needed.
    pub attention_state: u64,
    pub scratch: u64,
    /// Why a card has no layers.
    pub reason: Option<String>,
}

/// Whether the CPU could run the whole model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub fits: bool,
    pub needed: u64,
    pub available: u64,
}

pub(super) fn is_zero<T: Default + PartialEq>(count: &T) -> bool {
    *count == T::default()
}

impl DeviceLayout {
    pub fn used(&self) -> u64 {
        self.weights + self.attention_state + self.scratch
    }
}
