//! The loader: finds models, checks them, and keeps them while they fit. Their files are read off
//! the actor's task.

mod model;
mod source;
pub mod template_trial;

use std::sync::Arc;
use std::time::Instant;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;

use super::blocking::off_task;
use super::engine_supervisor::Wiring;
use super::scheduler;
use crate::api::{Code, Error};
use crate::host::Memory;
pub use model::{Model, Weights};
use source::{Finder, Source};

type Reply = oneshot::Sender<Result<Arc<Model>, Error>>;

pub struct Loader;

pub enum Message {
    /// The model of this name, or the default.
    Get(Option<String>, Reply),
    /// Why the configured model cannot answer, if it cannot.
    Trouble(oneshot::Sender<Option<String>>),
    Pulled(Result<(), Error>),
    Found(Result<Source, Error>, Option<String>, Reply),
    Loaded(Source, Result<Arc<Model>, Error>),
}

pub struct State {
    myself: ActorRef<Message>,
    wiring: Wiring,
    finder: Finder,
    kept: Vec<Kept>,
    /// The files being read, and who waits for each.
    loading: Vec<(Source, Vec<Reply>)>,
    /// While the configured model is pulled: the requests that wait for it.
    pulling: Option<Vec<(Option<String>, Reply)>>,
    trouble: Option<String>,
}

struct Kept {
    source: Source,
    model: Arc<Model>,
    last_use: Instant,
}

impl Actor for Loader {
    type Msg = Message;
    type State = State;
    type Arguments = Wiring;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        wiring: Wiring,
    ) -> Result<State, ActorProcessingErr> {
        if wiring.config.model.is_some() {
            myself.cast(Message::Get(None, oneshot::channel().0))?;
        }
        let finder = Finder::new(&wiring.config);
        Ok(State {
            myself,
            wiring,
            finder,
            kept: Vec::new(),
            loading: Vec::new(),
            pulling: None,
            trouble: None,
        })
    }

    /// A reply that cannot be sent is for a request that has ended.
    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Get(name, reply) => state.find(name, reply),
            Message::Trouble(reply) => drop(reply.send(state.trouble.clone())),
            Message::Found(Ok(source), _, reply) => state.get(source, reply),
            Message::Found(Err(error), name, reply) => state.not_found(error, name, reply),
            Message::Pulled(outcome) => state.pulled(&outcome),
            Message::Loaded(source, outcome) => state.loaded(source, outcome),
        }
        Ok(())
    }
}

impl State {
    /// Looks each time, since a pull or a copy may have replaced the file.
    fn find(&self, name: Option<String>, reply: Reply) {
        let (finder, asked) = (self.finder.clone(), name.clone());
        self.in_background(
            move || finder.find(asked.as_deref()),
            |source| Message::Found(source, name, reply),
        );
    }

    fn not_found(&mut self, error: Error, name: Option<String>, reply: Reply) {
        if !self.finder.is_configured(name.as_deref()) {
            return drop(reply.send(Err(error)));
        }
        let Some(wanted) = self
            .finder
            .pullable()
            .filter(|_| error.code == Code::ModelNotFound)
        else {
            self.report(Some(&error));
            return drop(reply.send(Err(error)));
        };
        if self.pulling.is_none() {
            log::info!("Pulling the configured model, {wanted}.");
            self.trouble = Some(format!("The model {wanted} is being downloaded."));
            let finder = self.finder.clone();
            self.in_background(move || finder.pull(&wanted), Message::Pulled);
        }
        let waiting = self.pulling.get_or_insert_default();
        waiting.retain(|(_, reply)| !reply.is_closed());
        waiting.push((name, reply));
    }

    fn pulled(&mut self, outcome: &Result<(), Error>) {
        self.report(outcome.as_ref().err());
        for (name, reply) in self.pulling.take().unwrap_or_default() {
            match outcome {
                Ok(()) => self.find(name, reply),
                Err(error) => drop(reply.send(Err(error.clone()))),
            }
        }
    }

    fn get(&mut self, source: Source, reply: Reply) {
        if let Some(kept) = self.kept.iter_mut().find(|kept| kept.source == source) {
            kept.last_use = Instant::now();
            let _ = reply.send(Ok(Arc::clone(&kept.model)));
            if source.configured {
                self.report(None);
            }
        } else if let Some((_, waiting)) = self
            .loading
            .iter_mut()
            .find(|(loading, _)| *loading == source)
        {
            waiting.push(reply);
        } else {
            self.kept.retain(|kept| kept.source.name != source.name);
            self.loading.push((source.clone(), vec![reply]));
            let (wiring, read) = (self.wiring.clone(), source.clone());
            self.in_background(
                move || Model::load(&read, &wiring).map(Arc::new),
                |model| Message::Loaded(source, model),
            );
        }
    }

    fn loaded(&mut self, source: Source, outcome: Result<Arc<Model>, Error>) {
        let outcome = outcome.and_then(|model| self.keep(&source, model));
        match &outcome {
            _ if source.configured => self.report(outcome.as_ref().err()),
            Err(error) => log::warn!("{error}"),
            Ok(_) => {}
        }
        for (_, waiting) in self
            .loading
            .extract_if(.., |(loading, _)| *loading == source)
        {
            for reply in waiting {
                let _ = reply.send(outcome.clone());
            }
        }
    }

    /// Makes room for a model by dropping idle ones, the least recently used first. Mapped weights
    /// are page cache, which counts as available, so the kept models' share is taken off here.
    fn keep(&mut self, source: &Source, model: Arc<Model>) -> Result<Arc<Model>, Error> {
        let weights = Arc::clone(&model.weights);
        let available = Memory::read().available;
        let room = |kept: &[Kept], counted: fn(&&Kept) -> bool| {
            available.saturating_sub(
                kept.iter()
                    .filter(counted)
                    .map(|kept| kept.model.weights.sizes.weights)
                    .sum(),
            )
        };
        weights
            .sizes
            .fit(room(&self.kept, |kept| kept.in_use()))
            .map_err(|shortage| model::refusal(&weights.name, &shortage))?;

        self.kept.sort_by_key(|kept| kept.last_use);
        while weights.sizes.fit(room(&self.kept, |_| true)).is_err()
            && let Some(idle) = self.kept.iter().position(|kept| !kept.in_use())
        {
            log::info!(
                "Unloading {} to make room for {}.",
                self.kept.remove(idle).source.name,
                weights.name
            );
        }

        log::info!("Loading {}.", weights.summary());
        model.notes().for_each(|note| log::info!("{note}"));
        self.wiring
            .scheduler
            .send(scheduler::Message::Open(weights));
        self.kept.push(Kept {
            source: source.clone(),
            model: Arc::clone(&model),
            last_use: Instant::now(),
        });
        Ok(model)
    }

    /// Records how the configured model is, and logs each new problem once.
    fn report(&mut self, problem: Option<&Error>) {
        let trouble = problem.map(|error| error.message.clone());
        if let Some(new) = trouble.as_ref().filter(|_| trouble != self.trouble) {
            log::error!("{new}");
        }
        self.trouble = trouble;
    }

    fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
        then: impl FnOnce(Result<T, Error>) -> Message + Send + 'static,
    ) {
        let myself = self.myself.clone();
        tokio::spawn(async move { drop(myself.cast(then(off_task(work).await.flatten()))) });
    }
}

impl Kept {
    fn in_use(&self) -> bool {
        Arc::strong_count(&self.model) > 1
    }
}
