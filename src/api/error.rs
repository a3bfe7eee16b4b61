//! The error that ends a request.

use serde::{Deserialize, Serialize};

/// What kind of thing went wrong, for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    BadRequest,
    TooLarge,
    ContextOverflow,
    ModelNotFound,
    BadModel,
    OutOfMemory,
    Busy,
    Timeout,
    Forbidden,
    DeviceFailed,
    /// The daemon is stopping, or a part of it failed. The same request may be sent again.
    Interrupted,
}

impl Code {
    pub const ALL: [Self; 11] = [
        Self::BadRequest,
        Self::TooLarge,
        Self::ContextOverflow,
        Self::ModelNotFound,
        Self::BadModel,
        Self::OutOfMemory,
        Self::Busy,
        Self::Timeout,
        Self::Forbidden,
        Self::DeviceFailed,
        Self::Interrupted,
    ];
}

impl std::fmt::Display for Code {
    /// As the protocol spells it.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// An error as a client sees it. The message says what happened, why, and what to do, in whole
/// sentences: a voice assistant may read it aloud.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(Code::BadRequest, message)
    }

    /// For a request whose actor or task went away before it was answered.
    pub fn interrupted() -> Self {
        Self::new(
            Code::Interrupted,
            "Pilotlight stopped, or restarted a part of itself, before it finished this request. \
             Send it again.",
        )
    }
}
