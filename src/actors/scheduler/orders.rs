//! Carrying out what the schedule decides.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Message, Open, State};
use crate::actors::{device, engine_supervisor, loader, shared_file};
use crate::api::DeviceId;
use crate::policy::{Action, Notice, Shape, StageId};

/// How long a step waits for the tokens that are being sampled from the last one. A request that
/// takes longer joins the step after.
const GRACE: Duration = Duration::from_millis(20);

impl State {
    pub(super) fn notify(&mut self, notice: Notice) {
        for action in self.schedule.handle(notice) {
            self.carry_out(action);
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Load(device, stage, shape) => self.load(device, stage, shape),
            Action::Unload(device, stage) => {
                self.devices.order(device, device::Message::Unload(stage))
            }
            Action::Forget(model) => drop(self.models.remove(&model)),
            Action::Place(model) => {
                let Open {
                    weights, ceilings, ..
                } = &self.models[&model];
                self.wiring.loader.send(loader::Message::Place(
                    Arc::clone(weights),
                    ceilings.clone(),
                ));
            }
            Action::Adopt(model) => {
                self.models
                    .entry(model)
                    .and_modify(|open| open.placement = open.next.take());
            }
            Action::Lower(model, device) => self.refused(model, device),
            Action::Settled(model) => self.wiring.loader.send(loader::Message::Settled(model)),
            Action::Run {
                device,
                stage,
                batch,
                input,
            } => {
                self.step_sent = Instant::now();
                self.devices
                    .order(device, device::Message::Run(stage, batch, input));
            }
            Action::Check(card) => self.devices.order(card, device::Message::Check),
            Action::Acquit(card) => self
                .wiring
                .supervisor
                .send(engine_supervisor::Message::Acquit(card)),
            Action::Tell(ticket, update) => {
                if let Some(request) = self.requests.get(&ticket.number) {
                    let _ = request.send(update);
                }
            }
            Action::Report(ticket, report) => {
                if let Some((model, reply)) = self.parting.remove(&ticket.number) {
                    let _ = reply.send(self.explained(report, model));
                }
            }
            Action::Warn(model, news) => {
                let name = &self.models[&model].weights.name;
                log::warn!(model:% = name; "{name}: {news}");
            }
            Action::Free(model, part) => {
                let Open { weights, pages, .. } = &self.models[&model];
                let bytes = self
                    .schedule
                    .store()
                    .extent(weights.sizes.state)
                    .bytes_of(part);
                if let Err(error) = shared_file::punch(pages, bytes.start, bytes.end - bytes.start)
                {
                    log::warn!(model:% = weights.name; "Some attention state could not be given back: {error}.");
                }
            }
            Action::Restore(transfer) => self.restore(transfer),
            Action::Save(transfer) => self.save(transfer),
            Action::StartPause(model) => self.start_pause(model),
            Action::StartGrace { after_step } => {
                self.myself.send_after(GRACE, move || {
                    Message::Notice(Notice::GraceOver { after_step })
                });
            }
            Action::StartIdle { device, spell } => self.start_idle(device, spell),
            Action::Sleep(card, worker) => {
                self.devices.fall_asleep(card);
                self.wiring
                    .supervisor
                    .send(engine_supervisor::Message::Sleep(worker));
                for (model, open) in &mut self.models {
                    if !self.schedule.has_plan(*model) {
                        (open.placement, open.ceilings, open.asking) = Default::default();
                    }
                }
            }
        }
    }

    pub(super) fn is_kept_awake(&self, card: DeviceId) -> bool {
        !self.kept_awake_for(card).is_zero()
    }

    pub(super) fn kept_awake_for(&self, card: DeviceId) -> Duration {
        let left = self.models.values().filter_map(|open| {
            let (since, time) = self.kept_awake.get(&open.weights.name)?;
            let is_on_card = open.placement.as_ref()?.plan.uses(card);
            is_on_card.then(|| time.saturating_sub(since.elapsed()))
        });
        left.max().unwrap_or_default()
    }

    pub(super) fn start_idle(&mut self, device: DeviceId, spell: u64) {
        self.idle_spells.insert(device, spell);
        let Some(wait) = self.wiring.config.devices.idle_after else {
            return;
        };
        let timer = self
            .myself
            .send_after(wait, move || Message::IdleOver { device, spell });
        let timer = (Instant::now() + wait, timer.abort_handle());
        if let Some((_, earlier)) = self.idle_timers.insert(device, timer) {
            earlier.abort();
        }
    }

    fn load(&self, device: DeviceId, stage: StageId, shape: Shape) {
        let Open { weights, pages, .. } = &self.models[&stage.model];
        let spec = shape.spec(&weights.program, stage.cuts());
        let files = [pages].into_iter().chain(&weights.files).cloned().collect();
        self.devices
            .order(device, device::Message::Load(stage, spec, files));
    }
}
