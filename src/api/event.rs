//! What the daemon sends back.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Checkup, DeviceId, Error, Inventory, Layout, Reloaded, RequestId, Status, Task, ToolCall,
};

/// An event with the id of the request that it answers: one line on the socket, or one MQTT
/// message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<RequestId>,
    #[serde(flatten)]
    pub event: Event,
}

impl Reply {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an event has only string keys")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Delta(Delta),
    Done(Done),
    Error(Error),
    Status(Status),
    Plan(Layout),
    Checkup(Checkup),
    Rendered {
        text: String,
        tokens: Vec<u32>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        notes: Vec<String>,
    },
    Scores(Scores),
    /// Answers a restart, with what is being done about it.
    Restarting {
        device: DeviceId,
        message: String,
    },
    /// Answers a cancel that came from another client than the request did.
    Cancelled,
    Forgotten,
    Reloaded(Reloaded),
    Library {
        #[serde(flatten)]
        inventory: Inventory,
        /// The daemon's config file.
        config: Option<String>,
    },
    /// How far a pull has come with one file, in bytes.
    Progress {
        task: Task,
        file: String,
        done: u64,
        total: u64,
    },
    /// News of a pull.
    Note {
        message: String,
    },
    Pulled {
        model: String,
    },
    Removed {
        message: String,
    },
}

impl Event {
    /// Whether this event ends its request. Exactly one does.
    pub fn is_last(&self) -> bool {
        !matches!(
            self,
            Self::Delta(_) | Self::Progress { .. } | Self::Note { .. }
        )
    }
}

/// What an answer has gained since the last. Thinking comes before text, and text before calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub text: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    /// Each comes once, and whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Done {
    pub text: String,
    /// The text as a value, if it was held to a form and is complete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    pub finish: Finish,
    pub usage: Usage,
    pub timing: Timing,
    /// Each device that computed for this request.
    pub devices: Vec<DeviceId>,
    /// Workers lost while they held a step of this request.
    pub recoveries: u32,
    /// Tokens whose state it had, lost, and computed again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recomputed: Option<NonZeroUsize>,
    pub degraded: bool,
    /// What was changed, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Stop,
    Length,
    ToolCalls,
    Cancelled,
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub prompt: usize,
    /// The part of the prompt that was not computed again.
    pub cached: usize,
    pub completion: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    /// From the arrival of the request to its first token.
    pub first_token_ms: f64,
    /// The rate of the tokens after the first.
    pub tokens_per_second: f64,
    /// Tokens that were computed on a guess, and those of them that were right.
    #[serde(default)]
    pub guessed: usize,
    #[serde(default)]
    pub accepted: usize,
}

/// For each token after the first: its natural-log probability, and the likeliest id in its place.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scores {
    pub logprobs: Vec<f32>,
    pub best: Vec<u32>,
    pub devices: Vec<DeviceId>,
    pub degraded: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
