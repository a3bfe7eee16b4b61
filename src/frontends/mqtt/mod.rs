//! MQTT: requests on one topic, and their events on another.

mod bulletin;
mod link;
mod reply;
mod requests;
mod spool;
mod topics;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::actors::{Engine, FrontEnd};
use crate::config::{Broker, Config, Mqtt, Node};
use crate::host;
use bulletin::{Bulletin, Inbox};
pub use link::probe;
use link::{Delivery, Link, Publisher, Subscription, Terms};
use requests::{Requests, Source};
use spool::Spool;
use topics::Topics;

const NAME: &str = "MQTT front end";
const POOL: &str = "MQTT pool";

/// Nothing, if no broker is configured.
pub fn front_end(config: &Config) -> Option<FrontEnd> {
    let mqtt = config.mqtt.clone();
    let node = mqtt.node.clone().or_else(|| host::name().try_into().ok());
    let setup = Arc::new(Setup {
        broker: mqtt.url.clone()?,
        node: node.map_or_else(|| "localhost".into(), |Node(name)| name),
        state_dir: config.state_dir(),
        config: mqtt,
    });
    Some(FrontEnd::new(NAME, move |engine| {
        serve(Arc::clone(&setup), engine)
    }))
}

struct Setup {
    config: Mqtt,
    broker: Broker,
    node: String,
    state_dir: PathBuf,
}

impl Setup {
    fn topics(&self, name: &str) -> Arc<Topics> {
        let allowed = self.config.reply_topics.clone();
        Arc::new(Topics::new(name, allowed, self.config.discovery_prefix()))
    }

    fn own_terms(&self, topics: &Topics) -> Terms {
        Terms {
            name: NAME,
            config: self.config.clone(),
            broker: self.broker.clone(),
            client_id: format!("pilotlight-{}", self.node),
            lasting: true,
            last_online: None,
            availability: Some(topics.availability.clone()),
            subscriptions: vec![Subscription {
                filter: topics.request.clone(),
                for_requests: true,
            }],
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

async fn serve(setup: Arc<Setup>, engine: Engine) {
    let (topics, pool) = (setup.topics(&setup.node), setup.pool(&engine));
    let (spool, left) = Spool::open(&setup.state_dir, &setup.node, engine.clone()).await;
    let bulletin = Bulletin::new(&setup.config, &setup.node, Arc::clone(&topics));
    let mut terms = Terms {
        last_online: left.last_online,
        ..setup.own_terms(&topics)
    };
    terms.subscriptions.extend(bulletin.subscriptions());
    let (link, publisher, deliveries) = Link::new(terms, engine.clone());
    let (pool_link, membership) = pool
        .as_ref()
        .map(|pool| Link::new(setup.pool_terms(pool), engine.clone()))
        .map(|(link, publisher, deliveries)| (link, (publisher, deliveries)))
        .unzip();
    let mut requests = Requests::new(
        &engine,
        publisher.clone(),
        bulletin.inbox(),
        spool,
        Arc::clone(&topics),
        pool,
    );
    requests.resume(left.entries);
    let inbox = bulletin.inbox();
    let telling = bulletin.run(engine.clone(), publisher.clone());
    let session = Session {
        bulletin: inbox,
        engine,
        topics,
        publisher,
        requests,
    };
    let sharing = async {
        if let Some(link) = pool_link {
            link.run().await;
        }
    };
    tokio::join!(
        link.run(),
        sharing,
        telling,
        session.run(deliveries, membership)
    );
}

/// The pool's link.
type Membership = (Publisher, UnboundedReceiver<Delivery>);

struct Session {
    bulletin: Inbox,
    engine: Engine,
    topics: Arc<Topics>,
    publisher: Publisher,
    requests: Requests,
}

impl Session {
    async fn run(
        mut self,
        mut deliveries: UnboundedReceiver<Delivery>,
        mut pool: Option<Membership>,
    ) {
        let mut sharing = pool.as_ref().map(|(link, _)| link.clone());
        loop {
            tokio::select! {
                // The pool's other members can answer what this one could only keep.
                () = self.engine.draining(), if sharing.is_some() => sharing.take().iter().for_each(Publisher::leave),
                Some(delivery) = deliveries.recv() => self.receive(delivery),
                Some((delivery, link)) = next_shared(&mut pool) => self.requests.take(delivery, Source::Pool, link),
                () = self.requests.tend() => {}
                () = self.engine.stopping() => break,
            }
        }
        // First, since a broker that has gone silent uses up all the time that a stop has.
        self.requests.note_clean_stop();
        // The broker keeps what this node has not acknowledged, but not what the pool has sent it.
        if let Some(link) = sharing {
            link.leave();
        }
        while let Some((delivery, link)) = next_shared(&mut pool).await {
            self.requests.take(delivery, Source::Pool, link);
        }
        self.requests.finish().await;
        self.publisher.leave();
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
