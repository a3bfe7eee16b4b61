//! The vocabulary that everything shares: requests, events, errors and the status.

mod chat;
mod error;
mod event;
mod fields;
mod request;
mod status;
mod wording;

pub use chat::{Chat, Message, Role};
pub use error::{Code, Error};
pub use event::{Done, Event, Finish, Reply, Scores, Timing, Usage};
pub use request::{
    Envelope, Generate, Input, MAX_REQUEST_BYTES, Priority, Request, RequestId, Sampling,
};
pub use status::{DeviceId, DeviceState, DeviceStatus, ModelStatus, StageStatus, State, Status};
pub use wording::{Bytes, Count, did_you_mean, excerpt};
