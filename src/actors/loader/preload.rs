//! Loading the configured model before any request asks for it.

use tokio::sync::oneshot;

use super::source::Source;
use super::{Message, State};
use crate::api::{Code, Error};

impl State {
    pub(super) fn preload(&self) {
        let finder = self.finder.clone();
        self.in_background(move || finder.find(None), Message::Preloading);
    }

    pub(super) fn go_on_preloading(&mut self, found: Result<Source, Error>) {
        let (config, nobody) = (&self.wiring.config, oneshot::channel().0);
        let may_pull = config.pull_at_start.unwrap_or(true) || self.pulling.is_some();
        let unasked = config.model.as_ref().filter(|_| !may_pull);
        match (found, unasked) {
            (Ok(source), _) => self.get(source, nobody),
            (Err(error), Some(name))
                if error.code == Code::ModelNotFound && self.finder.pullable().is_some() =>
            {
                let trouble = format!(
                    "The model {name} is not downloaded yet: run `pilotlight pull {name}`. Otherwise the first request for it waits for the download."
                );
                if self.trouble.as_ref() != Some(&trouble) {
                    log::warn!("{trouble}");
                }
                self.trouble = Some(trouble);
            }
            (Err(error), _) => self.not_found(error, None, nobody),
        }
    }
}
