//! MQTT 5: requests on one topic, and their events on another.

mod publisher;
mod topics;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rumqttc::Outgoing;
use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{LastWill, Packet, PubAckReason, Publish, SubscribeReasonCode};
use rumqttc::v5::{AsyncClient, Event, EventLoop, MqttOptions};
use tokio::task::JoinSet;

use crate::actors::{Client, Engine, FrontEnd, Reach};
use crate::api::Envelope;
use crate::config::{Broker, Mqtt, Node};
use crate::host;
use crate::policy::Backoff;
use publisher::{Destination, OFFLINE, Publisher};
use topics::Topics;

const NAME: &str = "MQTT front end";
const PUBLISHING: &str = "MQTT publishing";
/// Far above the limit on a request, so that one too large gets an error instead of silence.
const MAX_PACKET_BYTES: u32 = 64 << 20;
/// Requests whose replies have not gone out. Past this not even `busy` could be sent.
const MAX_UNANSWERED: usize = 4096;
const LONGEST_RETRY: Duration = Duration::from_secs(4);

/// Nothing, if no broker is configured.
pub fn front_end(config: &Mqtt) -> Option<FrontEnd> {
    let broker = config.url.clone()?;
    let node = config.node.clone().or_else(|| host::name().try_into().ok());
    let node = node.map_or_else(|| "localhost".into(), |Node(name)| name);
    let topics = Arc::new(Topics::new(&node, config.reply_topics.clone()));
    Some(FrontEnd::new(NAME, move |engine| {
        let (client, connection) = AsyncClient::new(options(&broker, &node, &topics), 64);
        let session = Session {
            client: Client::new(engine.clone(), Reach::Own),
            engine,
            broker: broker.clone(),
            publisher: Publisher::new(client, Arc::clone(&topics)),
            topics: Arc::clone(&topics),
            tasks: JoinSet::new(),
            retained: (RandomState::new(), None),
        };
        session.run(connection)
    }))
}

fn options(broker: &Broker, node: &str, topics: &Topics) -> MqttOptions {
    let mut options = MqttOptions::new(format!("pilotlight-{node}"), &broker.host, broker.port);
    let mut network = options.network_options();
    network.set_tcp_nodelay(true);
    options
        .set_network_options(network)
        .set_keep_alive(Duration::from_secs(30))
        .set_max_packet_size(Some(MAX_PACKET_BYTES))
        .set_last_will(LastWill::new(
            &topics.availability,
            OFFLINE,
            QoS::AtLeastOnce,
            true,
            None,
        ));
    options
}

struct Session {
    engine: Engine,
    /// Everyone behind the broker.
    client: Client,
    broker: Broker,
    topics: Arc<Topics>,
    publisher: Publisher,
    /// Everything that publishes. The polling task must not: only it can make room.
    tasks: JoinSet<()>,
    /// A hash of the last retained prompt, which the broker sends again at every connection.
    retained: (RandomState, Option<u64>),
}

impl Session {
    async fn run(mut self, mut connection: EventLoop) {
        let engine = self.engine.clone();
        tokio::select! {
            () = self.serve(&mut connection) => {}
            () = engine.stopping() => {}
        }
        if !self.publisher.is_connected() {
            return;
        }
        let farewell = async {
            while self.tasks.join_next().await.is_some() {}
            self.publisher.say_goodbye().await;
        };
        let sending = async {
            while connection
                .poll()
                .await
                .is_ok_and(|event| event != Event::Outgoing(Outgoing::Disconnect))
            {}
        };
        tokio::join!(farewell, sending);
    }

    async fn serve(&mut self, connection: &mut EventLoop) {
        let (mut backoff, mut since) = (Backoff::default(), Instant::now());
        loop {
            while self.tasks.try_join_next().is_some() {}
            match connection.poll().await {
                Ok(Event::Incoming(packet)) => self.receive(packet),
                Ok(Event::Outgoing(_)) => {}
                Err(error) => {
                    self.publisher.disconnected();
                    let trouble = format!(
                        "The broker at {} cannot be used: {error}. Pilotlight keeps trying; check that it runs, speaks MQTT 5 and needs no password.",
                        self.broker
                    );
                    self.engine.report(NAME, Some(trouble));
                    tokio::time::sleep(backoff.after(since.elapsed()).min(LONGEST_RETRY)).await;
                    since = Instant::now();
                }
            }
        }
    }

    fn receive(&mut self, packet: Packet) {
        let publisher = self.publisher.clone();
        match packet {
            // The broker may have forgotten everything, and rumqttc does not subscribe again.
            Packet::ConnAck(ack) => {
                publisher.connected(
                    ack.properties
                        .and_then(|properties| properties.max_packet_size),
                );
                self.tasks.spawn(publisher.subscribe());
            }
            // Only now, so that whoever waits for `online` is heard.
            Packet::SubAck(ack)
                if matches!(ack.return_codes[..], [SubscribeReasonCode::Success(_)]) =>
            {
                log::info!(
                    "Taking requests on {} at {}.",
                    self.topics.request,
                    self.broker
                );
                self.engine.report(NAME, None);
                self.tasks.spawn(publisher.announce());
            }
            Packet::SubAck(ack) => {
                let trouble = format!(
                    "The broker refused a subscription to {} ({:?}). Allow it in the broker's access list.",
                    self.topics.request, ack.return_codes
                );
                self.engine.report(NAME, Some(trouble));
            }
            Packet::PubAck(ack) => {
                let refused = !matches!(
                    ack.reason,
                    PubAckReason::Success | PubAckReason::NoMatchingSubscribers
                );
                let trouble = || {
                    format!(
                        "The broker refused a message ({:?}). In its access list, let Pilotlight write {}/# and {}.",
                        ack.reason, self.topics.reply, self.topics.availability
                    )
                };
                self.engine.report(PUBLISHING, refused.then(trouble));
            }
            Packet::Publish(message) => self.take_request(message),
            _ => {}
        }
    }

    fn take_request(&mut self, message: Publish) {
        let Some(Envelope {
            id,
            reply_to,
            mut request,
            ..
        }) = Envelope::parse(&message.payload)
        else {
            return;
        };
        if message.retain {
            let (hasher, last) = &mut self.retained;
            let hash = hasher.hash_one(&message.payload);
            if last.replace(hash) != Some(hash) {
                log::warn!(
                    "A retained message on {} is ignored, or it would run at every start. Publish requests without retain.",
                    self.topics.request
                );
            }
            return;
        }
        if self.tasks.len() >= MAX_UNANSWERED {
            return log::warn!(
                "A request is dropped: the broker has not taken the replies to {MAX_UNANSWERED} earlier ones."
            );
        }

        let properties = message.properties.unwrap_or_default();
        let mut topic = self.topics.reply.clone();
        if let Some(asked) = reply_to.or(properties.response_topic) {
            match self.topics.check_reply(&asked) {
                Ok(()) => topic = asked,
                Err(error) => {
                    // Whoever waits on the topic that they named will not see the error.
                    log::warn!("{error}");
                    request = Err(error);
                }
            }
        }
        let events = self.client.submit(id.as_ref(), request);
        let destination = Destination {
            topic,
            correlation: properties.correlation_data.map(Vec::from),
            id,
        };
        self.tasks
            .spawn(self.publisher.clone().relay(events, destination));
    }
}
