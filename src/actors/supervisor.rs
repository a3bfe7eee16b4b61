//! A supervisor that starts its children in order, and starts again any one that ends.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};
use tokio::sync::oneshot;

use crate::policy::Backoff;

type Starting = Pin<Box<dyn Future<Output = Result<ActorCell, SpawnErr>> + Send>>;

/// How to start one child.
#[derive(Clone)]
pub struct Child {
    name: &'static str,
    start: Arc<dyn Fn(ActorCell) -> Starting + Send + Sync>,
}

impl Child {
    pub fn new<A: Actor + Clone>(name: &'static str, actor: A, arguments: A::Arguments) -> Self
    where
        A::Arguments: Clone + Sync,
    {
        let start = move |parent| -> Starting {
            let spawning = Actor::spawn_linked(None, actor.clone(), arguments.clone(), parent);
            Box::pin(async move { Ok(spawning.await?.0.get_cell()) })
        };
        Self {
            name,
            start: Arc::new(start),
        }
    }
}

#[derive(Clone)]
pub struct Supervisor;

pub struct Watched {
    child: Child,
    running: Option<ActorCell>,
    since: Instant,
    backoff: Backoff,
}

pub enum Message {
    /// Start the child with this index.
    Restart(usize),
    /// End the child of this name, which is no fault, and start it again.
    Replace(&'static str, oneshot::Sender<()>),
    Ping(oneshot::Sender<()>),
}

impl Actor for Supervisor {
    type Msg = Message;
    type State = Vec<Watched>;
    type Arguments = Vec<Child>;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        children: Vec<Child>,
    ) -> Result<Self::State, ActorProcessingErr> {
        let mut watched = Vec::new();
        for child in children {
            let running = Some((child.start)(myself.get_cell()).await?);
            watched.push(Watched {
                child,
                running,
                since: Instant::now(),
                backoff: Backoff::default(),
            });
        }
        Ok(watched)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        children: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let (index, done) = match message {
            Message::Restart(index) if children[index].running.is_none() => (index, None),
            Message::Restart(_) => return Ok(()),
            Message::Replace(name, done) => {
                let index = children.iter().position(|it| it.child.name == name);
                (index.ok_or("no child has that name")?, Some(done))
            }
            Message::Ping(reply) => {
                let _ = reply.send(());
                return Ok(());
            }
        };
        let watched = &mut children[index];
        if let Some(old) = watched.running.take() {
            let _ = old.kill_and_wait(None).await;
        }
        watched.since = Instant::now();
        match (watched.child.start)(myself.get_cell()).await {
            Ok(cell) => watched.running = Some(cell),
            Err(error) => watched.restart_later(&myself, index, &error.to_string()),
        }
        if let Some(done) = done {
            let _ = done.send(());
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Message>,
        event: SupervisionEvent,
        children: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        if let Some((id, cause)) = ending(event)
            && let Some(index) = children
                .iter()
                .position(|watched| watched.running.as_ref().map(ActorCell::get_id) == Some(id))
        {
            children[index].restart_later(&myself, index, &cause.to_string());
        }
        Ok(())
    }
}

impl Watched {
    fn restart_later(&mut self, supervisor: &ActorRef<Message>, index: usize, cause: &str) {
        self.running = None;
        let wait = self.backoff.after(self.since.elapsed());
        log::error!(
            "The {} failed: {cause}. It starts again {}.",
            self.child.name,
            when(wait)
        );
        supervisor.send_after(wait, move || Message::Restart(index));
    }
}

/// The child that an event says has ended, and why.
pub fn ending(event: SupervisionEvent) -> Option<(ActorId, ActorProcessingErr)> {
    match event {
        SupervisionEvent::ActorFailed(cell, cause) => Some((cell.get_id(), cause)),
        SupervisionEvent::ActorTerminated(cell, _, reason) => Some((
            cell.get_id(),
            reason.unwrap_or_else(|| "it stopped".into()).into(),
        )),
        _ => None,
    }
}

pub fn when(wait: Duration) -> String {
    if wait.is_zero() {
        "at once".into()
    } else {
        format!("in {} s", wait.as_secs())
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    /// Reports each of its lives, and panics at any message.
    #[derive(Clone)]
    struct Fragile;

    impl Actor for Fragile {
        type Msg = ();
        type State = ();
        type Arguments = mpsc::UnboundedSender<ActorRef<()>>;

        async fn pre_start(
            &self,
            myself: ActorRef<()>,
            lives: Self::Arguments,
        ) -> Result<(), ActorProcessingErr> {
            Ok(lives.send(myself)?)
        }

        async fn handle(
            &self,
            _: ActorRef<()>,
            (): (),
            (): &mut (),
        ) -> Result<(), ActorProcessingErr> {
            panic!("as expected");
        }
    }

    #[tokio::test]
    async fn a_child_that_panics_is_restarted_and_its_sibling_is_left_alone() {
        let (sender, mut lives) = mpsc::unbounded_channel();
        let children = vec![
            Child::new("first", Fragile, sender.clone()),
            Child::new("second", Fragile, sender),
        ];
        Actor::spawn(None, Supervisor, children).await.unwrap();
        let (first, second) = (lives.recv().await.unwrap(), lives.recv().await.unwrap());

        first.cast(()).unwrap();
        assert_ne!(lives.recv().await.unwrap().get_id(), first.get_id());
        assert!(second.get_status() <= ractor::ActorStatus::Running);
    }
}
