//! The actor that keeps a front end running.

use std::pin::Pin;
use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::task::JoinSet;

use super::Engine;

type Serving = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone)]
pub struct FrontEnd {
    pub(super) name: &'static str,
    serve: Arc<dyn Fn(Engine) -> Serving + Send + Sync>,
}

impl FrontEnd {
    /// `serve` runs until [`Engine::stopping`], sends its last replies, and returns. It is called
    /// again if it panics.
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        name: &'static str,
        serve: impl Fn(Engine) -> F + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            serve: Arc::new(move |engine| Box::pin(serve(engine))),
        }
    }
}

#[derive(Clone)]
pub struct FrontEndActor;

/// Without the message, which may quote a prompt. The panic hook has logged what it may.
pub struct Panicked;

impl Actor for FrontEndActor {
    type Msg = Panicked;
    /// Dropping it ends the front end.
    type State = JoinSet<()>;
    type Arguments = (FrontEnd, Engine);

    async fn pre_start(
        &self,
        myself: ActorRef<Panicked>,
        (front_end, engine): Self::Arguments,
    ) -> Result<JoinSet<()>, ActorProcessingErr> {
        let mut watcher = JoinSet::new();
        watcher.spawn(async move {
            let _awaited = engine.delay_stop();
            let mut serving = JoinSet::from_iter([(front_end.serve)(engine)]);
            if let Some(Err(_)) = serving.join_next().await {
                let _ = myself.cast(Panicked);
            }
        });
        Ok(watcher)
    }

    async fn handle(
        &self,
        _: ActorRef<Panicked>,
        _: Panicked,
        _: &mut JoinSet<()>,
    ) -> Result<(), ActorProcessingErr> {
        Err("it panicked".into())
    }
}
