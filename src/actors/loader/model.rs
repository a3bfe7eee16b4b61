//! A model that is ready to be used.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pilotlight_kernels::Program;

use super::source::Source;
use super::template_trial;
use crate::actors::address::Address;
use crate::actors::engine_supervisor::Wiring;
use crate::actors::scheduler;
use crate::api::{Bytes, Code, Count, Error, ModelStatus, StageStatus};
use crate::model::gguf::Gguf;
use crate::model::{Network, Problem};
use crate::policy::{Context, Notice, Plan, Shortage, Sizes};
use crate::state::ModelId;
use crate::text::{Template, Tokenizer};

/// It is unloaded when the loader and the last request have both let go of it.
pub struct Model {
    pub weights: Arc<Weights>,
    pub tokenizer: Tokenizer,
    pub template: Template,
    scheduler: Address<scheduler::Message>,
}

/// The part of a model that the scheduler and the workers need.
pub struct Weights {
    pub id: ModelId,
    pub name: String,
    pub program: Arc<Program>,
    pub files: Vec<Arc<File>>,
    pub plan: Plan,
    pub sizes: Sizes,
    pub context: Context,
}

impl Model {
    pub(super) fn load(source: &Source, wiring: &Wiring) -> Result<Self, Error> {
        static LOADS: AtomicU64 = AtomicU64::new(0);

        let in_file = |problem: Problem| problem.in_file(&source.path);
        let file = Gguf::open(&source.path)?;
        let Network {
            program,
            trained_context,
        } = Network::build(&file).map_err(in_file)?;
        let tokenizer =
            Tokenizer::for_weights(&file.metadata, program.vocabulary).map_err(in_file)?;
        // With no default model, the template can only be meant for whichever is asked for.
        let replacement = wiring
            .template
            .as_deref()
            .filter(|_| source.configured || wiring.config.model.is_none());
        let template = Template::new(
            &file.metadata,
            &tokenizer,
            &source.name,
            replacement,
            &template_trial::judge,
        )?;

        let sizes = Sizes::of(&program);
        let context = sizes.context(
            wiring.config.context.map(usize::from),
            trained_context,
            wiring.cache_cap,
        );
        let weights = Weights {
            id: ModelId(LOADS.fetch_add(1, Ordering::Relaxed)),
            name: source.name.clone(),
            plan: Plan::spread(&program, &wiring.config.devices.r#use.resolve()),
            program: Arc::new(program),
            files: file.files.into_iter().map(Arc::new).collect(),
            sizes,
            context: context.map_err(|shortage| refusal(&source.name, &shortage))?,
        };
        Ok(Self {
            weights: Arc::new(weights),
            tokenizer,
            template,
            scheduler: wiring.scheduler.clone(),
        })
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = &String> {
        self.weights
            .context
            .notes
            .iter()
            .chain(self.template.notes())
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.scheduler
            .send(scheduler::Message::Notice(Notice::Close(self.weights.id)));
    }
}

impl Weights {
    pub fn status(&self) -> ModelStatus {
        let layers = |cut: usize| self.program.cuts[cut].layers;
        let stages = self.plan.stages.iter();
        ModelStatus {
            name: self.name.clone(),
            context: self.context.tokens,
            stages: stages
                .map(|(device, cuts)| StageStatus {
                    device: *device,
                    layers: layers(cuts.end) - layers(cuts.start),
                })
                .collect(),
            notes: self.context.notes.clone(),
        }
    }

    pub(super) fn summary(&self) -> String {
        let (weights, context) = (Bytes(self.sizes.weights), Count(self.context.tokens));
        format!(
            "{}: {weights} of weights, a context of {context} tokens",
            self.name
        )
    }
}

pub(super) fn refusal(name: &str, shortage: &Shortage) -> Error {
    Error::new(Code::OutOfMemory, format!("The model {name} {shortage}"))
}
