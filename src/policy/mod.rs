//! Decisions, as plain functions and state machines: no I/O, no clock and no processes.

mod batching;
mod diagnosis;
mod health;
mod history;
pub mod ledger;
mod placement;
mod repeats;
mod roster;
mod schedule;
mod speculation;
mod watchdog;

pub use diagnosis::{Case, barred, mismatch};
pub use health::{Backoff, Cause, Doubt, Health, Loss, MOST_UNREAPED, RELEASE, Remains};
pub use history::History;
pub use placement::{
    Absence, Ceilings, Context, Gpu, Machine, Neighbour, Placement, Plan, Room, Shape, Shortage,
    Sizes, Stages, Subject, place_among,
};
pub use repeats::Repeats;
pub use roster::{
    Arrangement, CudaFindings, Findings, Hiding, Member, Roster, SearchError, Standing,
    VulkanFindings,
};
pub use schedule::{
    Action, Job, Lost, Notice, Report, Schedule, StageId, Ticket, Transfer, Update, Warm,
};
pub use speculation::MOST_GUESSES;
pub use watchdog::{TICK, Task, Verdict, Watchdog};
