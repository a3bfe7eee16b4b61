//! Everything that goes out to the broker.
//!
//! The client refuses a packet only when the connection's task has ended, and then nobody is left
//! to tell.

use std::sync::Arc;

use rumqttc::v5::AsyncClient;
use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Filter, PublishProperties};
use tokio::sync::watch;

use super::topics::Topics;
use crate::actors::Events;
use crate::api::{Bytes, Code, Error, Event, Reply, RequestId};

const ONLINE: &str = "online";
pub const OFFLINE: &str = "offline";
/// More than a packet's fixed fields take.
const PACKET_OVERHEAD: usize = 32;

#[derive(Clone)]
pub struct Publisher {
    client: AsyncClient,
    topics: Arc<Topics>,
    /// While there is a connection: the largest packet that the broker takes.
    largest_packet: watch::Sender<Option<usize>>,
}

/// Where one request's events go.
pub struct Destination {
    pub topic: String,
    pub correlation: Option<Vec<u8>>,
    pub id: Option<RequestId>,
}

impl Publisher {
    pub fn new(client: AsyncClient, topics: Arc<Topics>) -> Self {
        Self {
            client,
            topics,
            largest_packet: watch::Sender::new(None),
        }
    }

    pub fn connected(&self, largest_packet: Option<u32>) {
        self.largest_packet
            .send_replace(Some(largest_packet.unwrap_or(u32::MAX) as usize));
    }

    pub fn disconnected(&self) {
        self.largest_packet.send_replace(None);
    }

    pub fn is_connected(&self) -> bool {
        self.largest_packet.borrow().is_some()
    }

    pub async fn subscribe(self) {
        // Without Retain As Published, a prompt that is being retained looks like a live one.
        let filter = Filter {
            preserve_retain: true,
            ..Filter::new(&self.topics.request, QoS::AtLeastOnce)
        };
        let _ = self.client.subscribe_many([filter]).await;
    }

    pub async fn announce(self) {
        self.say(ONLINE).await;
    }

    /// A broker does not send the will of a client that leaves in good order.
    pub async fn say_goodbye(&self) {
        self.say(OFFLINE).await;
        let _ = self.client.disconnect().await;
    }

    pub async fn relay(self, mut events: Events, destination: Destination) {
        let Destination {
            topic,
            correlation,
            id,
        } = destination;
        let mut connection = self.largest_packet.subscribe();
        while let Some(event) = events.next().await {
            // rumqttc throws away what is published between two connections.
            let Ok(Some(largest)) = connection
                .wait_for(Option::is_some)
                .await
                .map(|largest| *largest)
            else {
                return;
            };
            let json = |event| {
                Reply {
                    id: id.clone(),
                    event,
                }
                .to_json()
            };
            let mut payload = json(event);
            let size = payload.len()
                + topic.len()
                + correlation.as_ref().map_or(0, Vec::len)
                + PACKET_OVERHEAD;
            if size > largest {
                let (size, largest) = (Bytes(size as u64), Bytes(largest as u64));
                let message = format!(
                    "The reply has {size}, and the broker takes {largest}. Raise its max_packet_size."
                );
                payload = json(Event::Error(Error::new(Code::TooLarge, message)));
            }
            let properties = PublishProperties {
                correlation_data: correlation.clone().map(Into::into),
                ..PublishProperties::default()
            };
            let _ = self
                .client
                .publish_with_properties(&topic, QoS::AtLeastOnce, false, payload, properties)
                .await;
            if size > largest {
                return;
            }
        }
    }

    async fn say(&self, availability: &'static str) {
        let _ = self
            .client
            .publish(
                &self.topics.availability,
                QoS::AtLeastOnce,
                true,
                availability,
            )
            .await;
    }
}
