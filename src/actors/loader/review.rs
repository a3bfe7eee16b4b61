//! Letting go of the models that a new config, or a change in the library, has outdated.

use super::source::{Finder, Source};
use super::{Message, Model, State};
use crate::actors::Preload;
use crate::actors::engine_supervisor::Wiring;
use crate::api::{Code, Error};

pub struct Review {
    /// Each kept model, and what its name means by now.
    verdicts: Vec<(Source, Option<Source>)>,
    default: Result<Source, Error>,
}

impl State {
    pub(super) fn reconfigure(&mut self, wiring: Wiring) {
        let finder = Finder::new(&wiring.config, wiring.template.clone());
        let is_same = finder.is_like(&self.finder);
        let has_new_default = wiring.config.model != self.wiring.config.model;
        (self.wiring, self.finder) = (wiring, finder);
        // Requests need not wait for the download of a model that is no longer the default.
        let waiting = self.pulling.take_if(|_| has_new_default);
        for (name, reply) in waiting.unwrap_or_default() {
            self.find(name, reply);
        }
        if !is_same {
            self.trouble.take_if(|_| self.pulling.is_none());
            self.review(true);
        }
    }

    /// With `preload`, the configured model is then loaded as at the start.
    pub(super) fn review(&mut self, preload: bool) {
        self.review_due = !self.loading.is_empty();
        let finder = self.finder.clone();
        let kept = Vec::from_iter(self.kept.iter().map(|kept| kept.source.clone()));
        let look = move || {
            let verdicts = kept.into_iter().map(|source| {
                let now = finder.find(Some(&source.name)).ok();
                (source, now)
            });
            Ok(Review {
                verdicts: verdicts.collect(),
                default: finder.find(None),
            })
        };
        self.in_background(look, move |review| Message::Reviewed(review, preload));
    }

    pub(super) fn reviewed(&mut self, review: Review, preload: bool) {
        let mut lost_default = false;
        for (source, now) in review.verdicts {
            if let Some(kept) = self.kept.iter_mut().find(|kept| kept.source == source) {
                match now.filter(|now| *now == source) {
                    Some(now) => (kept.source, kept.outdated) = (now, false),
                    None => kept.outdated = true,
                }
                lost_default |= kept.outdated && kept.source.configured;
            }
        }
        self.drop_outdated();
        if !self.finder.is_configured(None) || self.wiring.preload == Preload::No {
            return;
        }
        match review.default {
            _ if preload => self.preload(),
            Ok(_) if lost_default || self.trouble.is_some() => self.preload(),
            // What was removed is not fetched again unasked.
            Err(error) if self.pulling.is_none() => self.report(Some(&error)),
            _ => {}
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
