//! The MQTT broker: whether it can be reached, and takes the login and the certificates.

use super::Patient;
use crate::api::{Finding, Subject::Broker as BROKER};
use crate::frontends::mqtt;

pub async fn examine(patient: &Patient) -> Vec<Finding> {
    let config = &patient.config.mqtt;
    let Some(broker) = &config.url else {
        return vec![BROKER.ok("MQTT is off, since mqtt.url is not set.")];
    };
    // A daemon's own connection is the best witness: it also meets the broker's access list.
    match patient.troubles("MQTT").as_deref() {
        Some([]) => vec![BROKER.ok(format!("The daemon has met no trouble with {broker}."))],
        Some(troubles) => troubles.iter().map(|it| BROKER.problem(it)).collect(),
        None => vec![match mqtt::probe(config, broker).await {
            Ok(version) => BROKER.ok(format!("{broker} accepts a connection, in {version}.")),
            Err(trouble) => BROKER.problem(trouble),
        }],
    }
}
