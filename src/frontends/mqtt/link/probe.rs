//! Trying the broker once, for `doctor`.

use super::Terms;
use super::wire::{Connection, Signal, Version};
use crate::config::{Broker, Mqtt};

/// Connects and leaves. With an id of its own, no will and no lasting session, it publishes nothing
/// and takes nothing from a daemon. Gives the protocol's version, or what is wrong.
pub async fn probe(config: &Mqtt, broker: &Broker) -> Result<&'static str, String> {
    let terms = Terms {
        name: "MQTT probe",
        config: config.clone(),
        broker: broker.clone(),
        // A daemon's id has a hyphen after `pilotlight`. Every broker takes 23 letters and digits.
        client_id: format!("pilotlightdoctor{:07x}", fastrand::u32(..1 << 28)),
        lasting: false,
        last_online: None,
        availability: None,
        subscriptions: Vec::new(),
    };
    let opened = Connection::open(&terms, false).await;
    let Connection {
        mut wire, version, ..
    } = opened.map_err(|failure| failure.describe(&terms))?;
    wire.sender.disconnect();
    while !matches!(wire.next().await, Ok(Signal::Disconnected) | Err(_)) {}
    Ok(match version {
        Version::V5 => "MQTT 5",
        Version::V311 => "MQTT 3.1.1",
    })
}
