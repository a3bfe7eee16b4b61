//! Giving models their plans. They take turns, each with a survey of its own, so that no two count
//! the same memory.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::model::{Weights, refusal};
use super::{Kept, Message, State};
use crate::actors::scheduler::{self, Survey};
use crate::api::{Error, Layout};
use crate::host::{self, Memory};
use crate::policy::{Ceilings, Machine, Neighbour, Placement, Plan, Subject, place_among};
use crate::state::ModelId;

pub enum Errand {
    /// The scheduler wants a plan for an open model.
    Place(Arc<Weights>, Ceilings),
    /// A client asks what the plan is, or would be.
    Show(Arc<Weights>, oneshot::Sender<Result<Layout, Error>>),
}

/// A plan, and what it means for the other models.
struct Decision {
    placement: Placement,
    leaving: Vec<ModelId>,
    /// The busy models whose GPU memory it has to do without.
    crowded_by: Vec<ModelId>,
}

impl State {
    pub(super) fn enqueue(&mut self, errand: Errand) {
        self.errands.push_back(errand);
        if self.errands.len() == 1 {
            self.ask_for_survey();
        }
    }

    /// If no answer comes the scheduler has failed, and this actor is about to be ended too.
    fn ask_for_survey(&self) {
        let (scheduler, myself) = (self.wiring.scheduler.clone(), self.myself.clone());
        let Some(Errand::Place(weights, _) | Errand::Show(weights, _)) = self.errands.front()
        else {
            return;
        };
        let (reply, survey) = oneshot::channel();
        scheduler.send(scheduler::Message::Survey(weights.id, reply));
        tokio::spawn(async move {
            if let Ok(survey) = survey.await {
                let _ = myself.cast(Message::Surveyed(survey));
            }
        });
    }

    pub(super) fn surveyed(&mut self, survey: &Survey) {
        self.kept.sort_by_key(|kept| kept.last_use);
        match self.errands.pop_front() {
            Some(Errand::Place(weights, ceilings)) => self.place(&weights, &ceilings, survey),
            Some(Errand::Show(weights, reply)) => drop(reply.send(self.show(&weights, survey))),
            None => {}
        }
        self.ask_for_survey();
    }

    fn place(&mut self, weights: &Weights, ceilings: &Ceilings, survey: &Survey) {
        let (id, name) = (weights.id, &weights.name);
        let Decision {
            placement,
            leaving,
            crowded_by,
        } = match self.decide(weights, ceilings, survey) {
            Ok(decision) => decision,
            Err(error) => {
                let refusal = scheduler::Message::Placed(id, Err(error.clone()));
                self.wiring.scheduler.send(refusal);
                let kept: Vec<_> = self.kept.extract_if(.., |kept| kept.id() == id).collect();
                for kept in kept {
                    self.fail(&kept.source, &error, kept.waiting.unwrap_or_default());
                }
                return;
            }
        };
        for kept in self
            .kept
            .extract_if(.., |kept| leaving.contains(&kept.id()))
        {
            log::info!(model:% = kept.source.name; "Unloading {} to make room for {name}.", kept.source.name);
        }
        let current = survey.placements.get(&id).map(|current| &current.plan);
        let outline = |plan: &Plan| (id, plan.stages.clone(), plan.shape.host_experts);
        if current.map(outline) != Some(outline(&placement.plan))
            && (self.plans_logged).is_news(outline(&placement.plan), Instant::now())
        {
            log_plan(weights, &placement);
        }
        weights.set_context(placement.context.clone());
        let uses_gpu = placement.plan.uses_gpu();
        let placed = scheduler::Message::Placed(id, Ok(Arc::new(placement)));
        self.wiring.scheduler.send(placed);
        if let Some(kept) = self.kept.iter_mut().find(|kept| kept.id() == id) {
            kept.crowded_by = crowded_by;
        }
        // A card may yet refuse the memory, and the next plan can have a shorter context only if
        // no request has seen this one.
        if !uses_gpu {
            self.settled(id);
        }
    }

    fn show(&self, weights: &Weights, survey: &Survey) -> Result<Layout, Error> {
        let mut layout = match survey.placements.get(&weights.id) {
            Some(placement) => Layout {
                loaded: true,
                ..placement.layout.clone()
            },
            None => {
                let decision = self.decide(weights, &Ceilings::default(), survey)?;
                let mut layout = decision.placement.layout;
                let leaving = self.names(&decision.leaving);
                let news = leaving.map(|name| format!("{name} would be unloaded to make room."));
                layout.reasons.extend(news);
                layout
            }
        };
        layout.reasons.extend(survey.roster.notes.iter().cloned());
        let has_row = |sentence: &String| {
            let mut rows = layout.devices.iter();
            rows.any(|row| sentence.starts_with(&format!("{} ", row.id)))
        };
        let unmentioned = Vec::from_iter(survey.roster.left_out().filter(|it| !has_row(it)));
        layout.reasons.extend(unmentioned);
        Ok(layout)
    }

    fn decide(
        &self,
        weights: &Weights,
        ceilings: &Ceilings,
        survey: &Survey,
    ) -> Result<Decision, Error> {
        let own = self.kept.iter().find(|kept| kept.id() == weights.id);
        // A model whose file has been replaced is no longer kept, and still has its requests.
        let relied_on = own.map_or(weights.has_had_plan(), Kept::is_held);
        let context = match relied_on {
            true => weights.context(),
            false => weights.wanted_context.clone(),
        };
        let subject = Subject {
            name: &weights.name,
            program: &weights.program,
            context: &context,
            context_is_fixed: relied_on || self.wiring.config.context.is_some(),
            ceilings,
            current: survey.placements.get(&weights.id).map(|current| &**current),
        };
        let machine = Machine {
            gpus: survey.gpus.clone(),
            arrangement: survey.roster.arrangement,
            cpu_name: host::cpu_name(),
            host_memory: Memory::read()
                .available
                .saturating_add_signed(survey.host_gain),
            cache_cap: self.wiring.cache_cap,
            cpu_fallback: self.wiring.config.devices.cpu_fallback,
            cpu_experts: self.wiring.config.devices.cpu_experts,
            running: self.wiring.config.limits.running,
        };
        // A model that is only being moved takes no room from one that was used after it.
        let unused_since = own.filter(|own| !own.in_use()).map(|own| own.last_use);
        let others = self.kept.iter().filter(|kept| kept.id() != weights.id);
        let placed = others.filter_map(|kept| {
            let placement = survey.placements.get(&kept.id())?;
            let idle = !kept.in_use() && unused_since.is_none_or(|since| kept.last_use < since);
            Some((kept.id(), Neighbour { placement, idle }))
        });
        let (ids, neighbours): (Vec<_>, Vec<_>) = placed.unzip();
        let (mut placement, leaving) = place_among(&subject, &machine, &neighbours)
            .map_err(|shortage| refusal(&weights.name, &shortage))?;

        let busy = ids.iter().zip(&neighbours).filter(|(_, neighbour)| {
            placement.warn && !neighbour.idle && neighbour.placement.plan.uses_gpu()
        });
        let mut crowded_by: Vec<_> = busy.map(|(id, _)| *id).collect();
        for name in self.names(&crowded_by) {
            placement.blame(&format!(
                "The model {name} is in use, and holds GPU memory."
            ));
        }
        // Its own requests stand in the way of a shorter context, which might fit on the cards.
        crowded_by.extend((relied_on && placement.warn).then_some(weights.id));
        Ok(Decision {
            placement,
            leaving: leaving.into_iter().map(|index| ids[index]).collect(),
            crowded_by,
        })
    }

    fn names(&self, models: &[ModelId]) -> impl Iterator<Item = &str> {
        let named = self.kept.iter().filter(|kept| models.contains(&kept.id()));
        named.map(|kept| &*kept.source.name)
    }
}

fn log_plan(weights: &Weights, placement: &Placement) {
    if let (Some(why), true) = (&placement.why_wait, placement.plan.stages.is_empty()) {
        return log::warn!(model:% = weights.name; "Requests for {} wait for a GPU, since {why}.", weights.name);
    }
    let stages = placement.plan.stages.iter();
    let devices = Vec::from_iter(stages.map(|(device, _)| device.to_string())).join(",");
    log::info!(model:% = weights.name, device = devices.as_str(); "Loading {}.", weights.summary(placement));
    match &placement.why_cpu {
        Some(why) if placement.warn => {
            log::warn!(model:% = weights.name; "{}: {why}", weights.name)
        }
        Some(why) => log::info!(model:% = weights.name; "{}: {why}", weights.name),
        None => {}
    }
    if !weights.has_had_plan() || weights.context() != placement.context {
        placement
            .context
            .notes
            .iter()
            .for_each(|note| log::info!(model:% = weights.name; "{note}"));
    }
}
