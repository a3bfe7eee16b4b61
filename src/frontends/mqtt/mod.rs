//! MQTT: requests on one topic, and their events on another.

mod bulletin;
mod control;
mod link;
mod reply;
mod requests;
mod spool;
mod topics;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{AbortHandle, JoinSet};

use crate::actors::Engine;
use crate::config::{Broker, Config, Mqtt, Node};
use crate::host;
use bulletin::{Bulletin, Inbox};
use control::Setups;
pub use control::{Control, check};
pub use link::probe;
use link::{Delivery, Link, Publisher, Subscription, Terms};
use requests::{Requests, Source};
use spool::Spool;
use topics::Topics;

const NAME: &str = "MQTT front end";
const POOL: &str = "MQTT pool";

struct Setup {
    config: Mqtt,
    broker: Broker,
    node: String,
    state_dir: PathBuf,
}

impl Setup {
    /// Nothing, if no broker is configured.
    fn of(config: &Config) -> Option<Arc<Self>> {
        let mqtt = config.mqtt.clone();
        let node = mqtt.node.clone().or_else(|| host::name().try_into().ok());
        Some(Arc::new(Self {
            broker: mqtt.url.clone()?,
            node: node.map_or_else(|| "localhost".into(), |Node(name)| name),
            state_dir: config.state_dir(),
            config: mqtt,
        }))
    }

    fn topics(&self, name: &str) -> Arc<Topics> {
        let allowed = self.config.reply_topics.clone();
        Arc::new(Topics::new(name, allowed, self.config.discovery_prefix()))
    }

    fn own_terms(&self, topics: &Topics, bulletin: &Bulletin) -> Terms {
        let requests = Subscription {
            filter: topics.request.clone(),
            for_requests: true,
        };
        Terms {
            name: NAME,
            config: self.config.clone(),
            broker: self.broker.clone(),
            client_id: format!("pilotlight-{}", self.node),
            lasting: true,
            last_online: None,
            availability: Some(topics.availability.clone()),
            subscriptions: Vec::from_iter([requests].into_iter().chain(bulletin.subscriptions())),
        }
    }

    /// A connection of its own, since a dead member with a lasting session keeps taking its share.
    fn pool_terms(&self, pool: &Topics) -> Terms {
        Terms {
            name: POOL,
            config: self.config.clone(),
            broker: self.broker.clone(),
            client_id: format!("pilotlightpool-{}", self.node),
            lasting: false,
            last_online: None,
            availability: None,
            subscriptions: vec![
                Subscription {
                    filter: format!("$share/pilotlight/{}", pool.request),
                    for_requests: true,
                },
                Subscription {
                    filter: pool.cancel.clone(),
                    for_requests: false,
                },
            ],
        }
    }

    fn pool(&self, engine: &Engine) -> Option<Arc<Topics>> {
        let Node(pool) = self.config.pool.as_ref()?;
        if *pool == self.node {
            let trouble = format!(
                "The pool {pool:?} is not joined: it has this node's name, so requests would run twice. Give mqtt.pool a name that no node has."
            );
            engine.report(POOL, Some(trouble));
            return None;
        }
        Some(self.topics(pool))
    }
}

/// Serves as one node, until the daemon stops or the config no longer has that node.
async fn serve(setup: Arc<Setup>, setups: Setups, engine: Engine) {
    let (topics, pool) = (setup.topics(&setup.node), setup.pool(&engine));
    let (spool, left) = Spool::open(&setup.state_dir, &setup.node, engine.clone()).await;
    let bulletin = Bulletin::new(&setup.config, &setup.node, Arc::clone(&topics));
    let terms = Terms {
        last_online: left.last_online,
        ..setup.own_terms(&topics, &bulletin)
    };
    let (link, publisher, deliveries) = Link::new(terms, engine.clone());
    let mut requests = Requests::new(
        &engine,
        publisher.clone(),
        bulletin.inbox(),
        spool,
        Arc::clone(&topics),
        pool.clone(),
    );
    requests.resume(left.entries);
    let mut parts = JoinSet::new();
    let mut session = Session {
        bulletin: bulletin.inbox(),
        telling: parts.spawn(bulletin.run(engine.clone(), publisher.clone())),
        parts,
        pool: None,
        setup,
        engine,
        topics,
        publisher,
        requests,
    };
    session.join_pool(pool);
    tokio::join!(link.run(), session.run(deliveries, setups));
}

/// The pool's link.
type Membership = (Publisher, UnboundedReceiver<Delivery>);

struct Session {
    setup: Arc<Setup>,
    bulletin: Inbox,
    engine: Engine,
    topics: Arc<Topics>,
    publisher: Publisher,
    requests: Requests,
    pool: Option<Membership>,
    /// The bulletin and the pool's link.
    parts: JoinSet<()>,
    telling: AbortHandle,
}

impl Session {
    async fn run(mut self, mut deliveries: UnboundedReceiver<Delivery>, mut setups: Setups) {
        loop {
            tokio::select! {
                // The pool's other members can answer what this one could only keep.
                () = self.engine.draining(), if self.pool.is_some() => self.leave_pool().await,
                Some(delivery) = deliveries.recv() => self.receive(delivery),
                Some((delivery, link)) = next_shared(&mut self.pool) => self.requests.take(delivery, Source::Pool, link),
                () = self.requests.tend() => {}
                Some(ended) = self.parts.join_next() => {
                    if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                        std::panic::resume_unwind(panic);
                    }
                }
                Ok(()) = setups.changed() => {
                    let setup = setups.borrow_and_update().clone();
                    match setup.filter(|setup| setup.node == self.setup.node) {
                        Some(setup) => self.adopt(setup).await,
                        None => break,
                    }
                }
                () = self.engine.stopping() => break,
            }
        }
        // First, since a broker that has gone silent uses up all the time that a stop has.
        self.requests.note_clean_stop();
        self.leave_pool().await;
        self.requests.finish().await;
        self.publisher.leave();
    }

    /// The requests and the link's outbox stay, so replies go out on the next connection.
    async fn adopt(&mut self, setup: Arc<Setup>) {
        self.leave_pool().await;
        self.engine.report(POOL, None);
        let earlier = std::mem::replace(&mut self.setup, Arc::clone(&setup));
        self.topics = setup.topics(&setup.node);
        let bulletin = Bulletin::new(&setup.config, &setup.node, Arc::clone(&self.topics));
        let terms = setup.own_terms(&self.topics, &bulletin);
        // A new bulletin would announce old outages again.
        if setup.config.discovery_prefix() != earlier.config.discovery_prefix() {
            self.telling.abort();
            self.bulletin = bulletin.inbox();
            let telling = bulletin.run(self.engine.clone(), self.publisher.clone());
            self.telling = self.parts.spawn(telling);
        }
        let (topics, pool) = (Arc::clone(&self.topics), setup.pool(&self.engine));
        self.requests
            .move_to(terms, self.bulletin.clone(), topics, pool.clone());
        self.join_pool(pool);
    }

    fn join_pool(&mut self, pool: Option<Arc<Topics>>) {
        self.pool = pool.map(|pool| {
            let terms = self.setup.pool_terms(&pool);
            let (link, publisher, deliveries) = Link::new(terms, self.engine.clone());
            self.parts.spawn(link.run());
            (publisher, deliveries)
        });
    }

    /// The broker keeps what this node has not acknowledged, but not what the pool has sent it.
    async fn leave_pool(&mut self) {
        if let Some((link, _)) = &self.pool {
            link.leave();
        }
        while let Some((delivery, link)) = next_shared(&mut self.pool).await {
            self.requests.take(delivery, Source::Pool, link);
        }
        self.pool = None;
    }

    fn receive(&mut self, delivery: Delivery) {
        if delivery.message.topic == self.topics.request {
            self.requests.take(delivery, Source::Node, &self.publisher);
        } else {
            self.bulletin.offer(&delivery.message);
            self.requests.pass(delivery.receipt, &self.publisher);
        }
    }
}

async fn next_shared(pool: &mut Option<Membership>) -> Option<(Delivery, &Publisher)> {
    let (link, deliveries) = pool.as_mut()?;
    Some((deliveries.recv().await?, link))
}
