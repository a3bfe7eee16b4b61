//! Decisions, as plain functions and state machines: no I/O, no clock and no processes.

mod batching;
mod health;
mod placement;
mod schedule;
mod watchdog;

pub use batching::{MAX_STEP_OUTPUTS, MAX_STEP_TOKENS};
pub use health::{Backoff, Cause, Health, Loss};
pub use placement::{Context, Plan, Shortage, Sizes};
pub use schedule::{Action, Job, Notice, Report, Schedule, StageId, Ticket, Update};
pub use watchdog::{TICK, Verdict, Watchdog};
