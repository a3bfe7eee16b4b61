//! Keeping each model's stages loaded on their devices.

use pilotlight_kernels::Fault;

use super::{Action, Presence, Schedule, StageId, Ticket};
use crate::api::{Code, DeviceId, Error};
use crate::policy::Plan;
use crate::state::ModelId;

/// A model that this many workers in a row have died loading is taken to be the cause.
const FATAL_LOADS: u32 = 4;

pub(super) struct Placed {
    pub plan: Plan,
    /// For each stage.
    loads: Vec<Load>,
    /// Load it although no request waits for it.
    wanted: bool,
    /// It has been wholly loaded at least once.
    pub proven: bool,
    /// Unload it when its last request has gone.
    pub closed: bool,
    /// Workers lost while they loaded it, since one last succeeded.
    losses: u32,
    /// Why the last attempt to load it was given up.
    pub refusal: Option<String>,
    pub last_step: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Absent,
    Asked,
    Done,
}

impl Placed {
    pub fn new(plan: Plan) -> Self {
        let loads = vec![Load::Absent; plan.stages.len()];
        Self {
            plan,
            loads,
            wanted: true,
            proven: false,
            closed: false,
            losses: 0,
            refusal: None,
            last_step: 0,
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loads.iter().all(|load| *load == Load::Done)
    }

    /// Each stage's device, with how far it has got.
    fn stages(&mut self) -> impl Iterator<Item = (DeviceId, &mut Load)> {
        self.plan
            .stages
            .iter()
            .map(|stage| stage.0)
            .zip(&mut self.loads)
    }
}

impl Schedule {
    /// Loads the stages that are needed, unloads those of closed models, and fails the requests that
    /// have no device to wait for. After a restart, models that nobody uses wait until someone does.
    pub(super) fn tidy_models(&mut self) {
        for model in self.models.keys().copied().collect::<Vec<_>>() {
            let used = self.requests.values().any(|entry| entry.job.model == model);
            let Some(placed) = self.models.get_mut(&model) else {
                continue;
            };
            if placed.closed && !used {
                self.models.remove(&model);
                self.store.close(model);
                self.actions.push(Action::Unload(model));
                continue;
            }
            let (needed, mut refusal) = (placed.wanted || used, None);
            for (index, (device, load)) in placed.stages().enumerate() {
                match self.devices.get(&device) {
                    Some(Presence::Ready(_)) if *load == Load::Absent && needed => {
                        *load = Load::Asked;
                        self.actions
                            .push(Action::Load(device, StageId { model, index }));
                    }
                    Some(Presence::Unavailable(error)) => refusal = Some(error.clone()),
                    _ => {}
                }
            }
            if let Some(error) = refusal {
                self.fail_users(model, &error);
            }
        }
    }

    pub(super) fn loaded(&mut self, stage: StageId, outcome: Result<(), Fault>) {
        let Some(placed) = self.models.get_mut(&stage.model) else {
            return;
        };
        if let Err(fault) = outcome {
            placed.loads[stage.index] = Load::Absent;
            return self.refuse(stage.model, &fault.to_string());
        }
        placed.loads[stage.index] = Load::Done;
        if placed.is_loaded() {
            (placed.proven, placed.wanted, placed.losses, placed.refusal) = (true, false, 0, None);
        }
    }

    /// Forgets the stages of a lost worker. Tells whether it was in the middle of loading one.
    pub(super) fn unloaded(&mut self, device: DeviceId, reason: &str) -> bool {
        let (mut was_loading, mut fatal) = (false, Vec::new());
        for (model, placed) in &mut self.models {
            let mut asked = false;
            for (_, load) in placed.stages().filter(|(holder, _)| *holder == device) {
                asked |= std::mem::replace(load, Load::Absent) == Load::Asked;
            }
            was_loading |= asked;
            placed.losses += u32::from(asked);
            fatal.extend((asked && placed.losses >= FATAL_LOADS).then_some(*model));
        }
        for model in fatal {
            self.refuse(model, &format!("each time, {reason}"));
        }
        was_loading
    }

    /// Gives up on loading a model, until it is next asked for.
    fn refuse(&mut self, model: ModelId, cause: &str) {
        let message = format!(
            "The device could not load the model: {cause}. Check the model's file and the free memory, and ask again."
        );
        self.fail_users(model, &Error::new(Code::BadModel, &message));
        self.actions.push(Action::Warn(model, message.clone()));
        self.models
            .entry(model)
            .and_modify(|placed| (placed.wanted, placed.refusal) = (false, Some(message)));
    }

    fn fail_users(&mut self, model: ModelId, error: &Error) {
        let users = self
            .requests
            .iter()
            .filter(|(_, entry)| entry.job.model == model && !entry.left);
        for ticket in users.map(|(ticket, _)| *ticket).collect::<Vec<Ticket>>() {
            self.fail(ticket, error.clone());
        }
    }
}
