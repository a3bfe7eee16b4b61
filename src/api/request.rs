//! What a client asks for.

use std::time::Duration;

use super::{Chat, Form, Manage, PartialSampling, ToolChoice};

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Work(Box<Work>),
    Status,
    /// The daemon examines its machine and its settings.
    Doctor,
    /// Where this model, or the default, runs or would run.
    Plan(Option<String>),
    /// Starts the device of this name afresh, and now.
    Restart(String),
    /// Empties the session of this name, after the turns that were sent before.
    Forget(String),
    /// Ends the request that has this envelope's id.
    Cancel,
    Manage(Manage),
}

/// A request that needs a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub model: Option<String>,
    pub input: Input,
    /// The length of the request as it came, which tells how costly its input is to read.
    pub bytes: usize,
    pub purpose: Purpose,
    /// The name under which earlier turns are remembered.
    pub session: Option<String>,
    pub priority: Priority,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Generate(Box<Generate>),
    Render,
    Score,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Generate {
    pub stream: bool,
    pub max_tokens: Option<usize>,
    pub sampling: PartialSampling,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub form: Option<Form>,
    pub tool_choice: ToolChoice,
    /// The answer ends with its first call.
    pub single_call: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Chat(Chat),
    /// Text with no template. Its author plays the template's part, so control tokens count.
    Text(String),
    Tokens(Vec<u32>),
}

/// Ordered so that the most urgent sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}
