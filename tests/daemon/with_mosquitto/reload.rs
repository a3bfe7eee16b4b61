//! New `[mqtt]` settings under a running request.

use rustix::process::Signal;
use serde_json::json;

use super::broker::{Broker, REPLY, REQUEST};
use crate::harness::{Daemon, assert_error, signal};
use crate::tiny::Tiny;

fn settings(broker: &Broker, node: &str, more: &str) -> String {
    let port = broker.port;
    format!("mqtt.url = 'mqtt://127.0.0.1:{port}'\nmqtt.node = '{node}'\n{more}")
}

/// A daemon that was given its broker by a reload, with a request that waits for the stopped worker.
fn stalled(broker: &Broker) -> (Daemon, u32) {
    let daemon = Daemon::configured(&Tiny::reciting("Yes."), "", &[]);
    daemon.reload(&settings(broker, "shed", ""));
    broker.wait_until("online");
    daemon.ask(json!({"prompt": "Loaded?"}));
    let worker = daemon.worker();
    signal(worker, Signal::STOP);
    broker.publish(REQUEST, json!({"id": 1, "prompt": "Well?"}), &[]);
    daemon.wait_for_load(1, 0);
    (daemon, worker)
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_reply_is_delivered_once_across_a_new_connection() {
    let broker = Broker::started();
    let (replies, own) = (broker.subscribe(REPLY), broker.subscribe("own/#"));
    let (daemon, worker) = stalled(&broker);
    let more = "mqtt.username = 'me'\nmqtt.pool = 'house'\nmqtt.reply_topics = ['own/#']";
    daemon.reload(&settings(&broker, "shed", more));
    daemon.wait_for_log("Taking requests on pilotlight/shed/request", 2);
    daemon.wait_for_log("pilotlight/house/request", 1);
    signal(worker, Signal::CONT);
    let done = replies.event();
    assert_eq!((&done["id"], &done["text"]), (&json!(1), &json!("Yes.")));

    let request = json!({"prompt": "Well?", "reply_to": "own/topic"});
    broker.publish("pilotlight/house/request", request, &[]);
    assert_eq!(own.event()["text"], "Yes.");
    for op in ["reload", "list", "pull"] {
        broker.publish(REQUEST, json!({"op": op}), &[]);
        assert_error(&replies.event(), "forbidden", "socket");
    }
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_reply_follows_the_daemon_to_another_broker() {
    let (old, new) = (Broker::started(), Broker::started());
    let replies = new.subscribe(REPLY);
    let (daemon, worker) = stalled(&old);
    daemon.reload(&settings(&new, "shed", ""));
    old.wait_until("offline");
    new.wait_until("online");
    signal(worker, Signal::CONT);
    assert_eq!(replies.event()["text"], "Yes.");
}

#[test]
#[ignore = "needs Mosquitto"]
fn an_old_node_name_leaves_only_when_its_replies_are_out() {
    let broker = Broker::started();
    let replies = broker.subscribe(REPLY);
    let (daemon, worker) = stalled(&broker);
    daemon.reload(&settings(&broker, "barn", ""));
    let barn = broker.subscribe("pilotlight/barn/availability");
    assert_eq!(barn.message()[2], "online");
    daemon.reload("");
    assert_eq!(barn.message()[2], "offline");
    signal(worker, Signal::CONT);
    assert_eq!(replies.event()["text"], "Yes.");
    broker.wait_until("offline");
}
