//! The engine's door: all that a front end knows of the rest of the daemon.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, mpsc, watch};

use super::address::Address;
use super::engine_supervisor::Wiring;
use super::request::Task;
use super::{loader, scheduler};
use crate::api::{Code, Error, Event, Request, RequestId, State, Status};

/// Events that may wait for a client. Past this, the text of deltas is joined up instead.
const EVENTS_BUFFERED: usize = 32;

#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    loader: Address<loader::Message>,
    scheduler: Address<scheduler::Message>,
    /// The most requests that may be admitted at once. Mailboxes have no bound but this.
    capacity: usize,
    /// By the order of their arrival.
    admitted: Mutex<BTreeMap<u64, Admitted>>,
    arrivals: AtomicU64,
    /// By front end.
    troubles: Mutex<BTreeMap<&'static str, String>>,
    stopping: watch::Sender<bool>,
}

struct Admitted {
    client: Client,
    id: Option<RequestId>,
    cancel: Arc<Notify>,
}

/// Who sent a request, which decides what its cancels can reach.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// One connection on this machine. It may cancel anyone's requests, but its own come first.
    Local(u64),
    /// Everyone behind a broker. They may cancel only what came that way.
    Broker,
}

/// The events of one request. Dropping this cancels it.
pub struct Events {
    /// Absent once the last event has been taken.
    receiver: Option<mpsc::Receiver<Event>>,
}

/// A request's place among those admitted, which it gives up when dropped.
pub(super) struct Admission {
    engine: Engine,
    pub number: u64,
    pub cancel: Arc<Notify>,
}

impl Engine {
    pub(super) fn new(wiring: &Wiring) -> Self {
        let limits = &wiring.config.limits;
        Self(Arc::new(Shared {
            loader: wiring.loader.clone(),
            scheduler: wiring.scheduler.clone(),
            capacity: limits.running + usize::from(limits.queued),
            admitted: Mutex::default(),
            arrivals: AtomicU64::new(0),
            troubles: Mutex::default(),
            stopping: watch::Sender::new(false),
        }))
    }

    /// Starts on a request, or on the error that it was read as.
    pub fn submit(
        &self,
        client: Client,
        id: Option<&RequestId>,
        request: Result<Request, Error>,
    ) -> Events {
        let (events, receiver) = mpsc::channel(EVENTS_BUFFERED);
        let at_once = match request {
            Err(error) => Event::Error(error),
            Ok(Request::Cancel) => match self.cancel(client, id) {
                Some(event) => event,
                None => return Events { receiver: None },
            },
            Ok(Request::Status) => {
                let engine = self.clone();
                tokio::spawn(async move {
                    events
                        .send(
                            engine
                                .status()
                                .await
                                .map_or_else(Event::Error, Event::Status),
                        )
                        .await
                });
                return Events {
                    receiver: Some(receiver),
                };
            }
            Ok(Request::Work(work)) => match self.admit(client, id) {
                Ok(admission) => {
                    tokio::spawn(Task::new(self.clone(), admission, events).run(*work));
                    return Events {
                        receiver: Some(receiver),
                    };
                }
                Err(error) => Event::Error(error),
            },
        };
        // The channel is new, so it has room.
        let _ = events.try_send(at_once);
        Events {
            receiver: Some(receiver),
        }
    }

    /// Says what keeps a front end from serving, or that nothing does. The status shows it, and
    /// the log has it once.
    pub fn report(&self, front_end: &'static str, trouble: Option<String>) {
        let mut troubles = lock(&self.0.troubles);
        let Some(trouble) = trouble else {
            return drop(troubles.remove(front_end));
        };
        if troubles.insert(front_end, trouble.clone()).as_ref() != Some(&trouble) {
            log::warn!("{trouble}");
        }
    }

    /// Completes when the daemon is asked to stop.
    pub async fn stopping(&self) {
        // The sender lives as long as `self`.
        let _ = self
            .0
            .stopping
            .subscribe()
            .wait_for(|stopping| *stopping)
            .await;
    }

    /// [`Self::stop`] waits until the result has been dropped.
    pub(super) fn delay_stop(&self) -> impl Send + use<> {
        self.0.stopping.subscribe()
    }

    pub(super) async fn stop(&self) {
        self.0.stopping.send_replace(true);
        self.0.stopping.closed().await;
    }

    pub(super) fn loader(&self) -> &Address<loader::Message> {
        &self.0.loader
    }

    pub(super) fn scheduler(&self) -> &Address<scheduler::Message> {
        &self.0.scheduler
    }

    async fn status(&self) -> Result<Status, Error> {
        let mut status = self.scheduler().ask(scheduler::Message::Status).await?;
        if let Some(trouble) = self.loader().ask(loader::Message::Trouble).await? {
            status.state = State::Degraded;
            status.reasons.push(trouble);
        }
        status
            .notes
            .extend(lock(&self.0.troubles).values().cloned());
        // Requests that wait for their model have not reached the scheduler.
        status.queued = status
            .queued
            .max(self.admitted().len().saturating_sub(status.running));
        Ok(status)
    }

    fn admit(&self, client: Client, id: Option<&RequestId>) -> Result<Admission, Error> {
        let mut admitted = self.admitted();
        if admitted.len() >= self.0.capacity {
            let message = format!(
                "Pilotlight is busy with {} requests. Ask again in a moment, or raise limits.queued.",
                admitted.len()
            );
            return Err(Error::new(Code::Busy, message));
        }
        let (number, cancel) = (
            self.0.arrivals.fetch_add(1, Ordering::Relaxed),
            Arc::new(Notify::new()),
        );
        admitted.insert(
            number,
            Admitted {
                client,
                id: id.cloned(),
                cancel: Arc::clone(&cancel),
            },
        );
        Ok(Admission {
            engine: self.clone(),
            number,
            cancel,
        })
    }

    /// A client's own request answers the cancel with its `done`, so that its id ends only once.
    fn cancel(&self, client: Client, id: Option<&RequestId>) -> Option<Event> {
        let admitted = self.admitted();
        let named = || {
            admitted
                .values()
                .filter(|request| request.id.as_ref() == id)
        };
        let own = named().any(|request| request.client == client);
        let reached =
            named().filter(|request| request.client == client || !own && client != Client::Broker);
        match reached.map(|request| request.cancel.notify_one()).count() {
            0 => Some(Event::Error(Error::bad_request(
                "No request with this id is running. It may have ended already.",
            ))),
            _ if own => None,
            _ => Some(Event::Cancelled),
        }
    }

    fn admitted(&self) -> MutexGuard<'_, BTreeMap<u64, Admitted>> {
        lock(&self.0.admitted)
    }
}

impl Events {
    /// Gives exactly one last event, even if the request's task has panicked, and then nothing.
    pub async fn next(&mut self) -> Option<Event> {
        let event = self.receiver.as_mut()?.recv().await;
        let event = event.unwrap_or_else(|| Event::Error(Error::interrupted()));
        self.receiver.take_if(|_| event.is_last());
        Some(event)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.engine.admitted().remove(&self.number);
    }
}

/// No update under these locks can be left half done, so a panic elsewhere does not matter.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
