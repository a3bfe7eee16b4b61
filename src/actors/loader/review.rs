//! Letting go of the models that a new config, or a change in the library, has outdated.

use super::source::{Finder, Source};
use super::{Message, Model, State};
use crate::actors::Preload;
use crate::actors::engine_supervisor::Wiring;
use crate::api::{Code, Error};

/// Each kept model, and what its name means by now.
pub type Verdicts = Vec<(Source, Option<Source>)>;

impl State {
    pub(super) fn reconfigure(&mut self, wiring: Wiring) {
        let finder = Finder::new(&wiring.config, wiring.template.clone());
        let is_same = finder.is_like(&self.finder);
        (self.wiring, self.finder) = (wiring, finder);
        if !is_same {
            self.trouble = None;
            self.review(true);
        }
    }

    /// With `preload`, the configured model is loaded afterwards.
    pub(super) fn review(&mut self, preload: bool) {
        self.review_due = !self.loading.is_empty();
        let finder = self.finder.clone();
        let kept = Vec::from_iter(self.kept.iter().map(|kept| kept.source.clone()));
        let look = move || {
            let verdicts = kept.into_iter().map(|source| {
                let now = finder.find(Some(&source.name)).ok();
                (source, now)
            });
            Ok(verdicts.collect())
        };
        self.in_background(look, move |verdicts| {
            Message::Reviewed(verdicts.unwrap_or_default(), preload)
        });
    }

    pub(super) fn reviewed(&mut self, verdicts: Verdicts, preload: bool) {
        for (source, now) in verdicts {
            if let Some(kept) = self.kept.iter_mut().find(|kept| kept.source == source) {
                match now.filter(|now| *now == source) {
                    Some(now) => (kept.source, kept.outdated) = (now, false),
                    None => kept.outdated = true,
                }
            }
        }
        self.drop_outdated();
        if preload && self.finder.is_configured(None) && self.wiring.preload == Preload::Yes {
            self.preload();
        }
    }

    /// Requests that hold a model finish on it, and those that wait for its plan get it first.
    pub(super) fn drop_outdated(&mut self) {
        let leaving = self
            .kept
            .extract_if(.., |kept| kept.outdated && kept.waiting.is_none());
        for kept in leaving {
            let name = &kept.source.name;
            log::info!(model:% = name; "Unloading {name}, since its file or its settings have changed.");
        }
    }
}

/// Whether the default model could be used under a new config. It blocks, and loads no weights.
///
/// A model that was absent before may stay so, since its download may be under way.
pub fn try_default(wiring: &Wiring, is_new: bool) -> Result<(), Error> {
    let finder = Finder::new(&wiring.config, wiring.template.clone());
    match finder.find(None) {
        Ok(source) => Model::load(&source, wiring).map(drop),
        Err(error) if is_new && finder.is_configured(None) => Err(error),
        Err(error) if error.code == Code::ModelNotFound || !finder.is_configured(None) => Ok(()),
        Err(error) => Err(error),
    }
}
