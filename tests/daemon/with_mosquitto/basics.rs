//! Requests and replies, and the socket through `nc`.

use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::broker::{AVAILABILITY, Broker, REPLY, REQUEST};
use crate::commands::finish;
use crate::harness::{ROOMY, assert_error, endless, wait_for};
use crate::tiny::Tiny;

#[test]
#[ignore = "needs Mosquitto and nc"]
fn one_question_is_answered_through_nc_and_mosquitto_rr() {
    let broker = Broker::started();
    let daemon = broker.online_daemon(&[]);
    let (_, reply, _) = finish(broker.client("mosquitto_rr").args([
        "-t",
        REQUEST,
        "-e",
        "pilotlight/shed/reply/me",
        "-m",
        "Is it?",
        "-W",
        "120",
    ]));
    assert_eq!(
        serde_json::from_str::<Value>(&reply).unwrap()["text"],
        "Yes."
    );

    let mut nc = Command::new("nc")
        .arg("-NU")
        .arg(daemon.home.socket())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(nc.stdin.take().unwrap(), "Is it?").unwrap();
    assert_eq!(nc.wait_with_output().unwrap().stdout, b"Yes.\n");
}

#[test]
#[ignore = "needs Mosquitto"]
fn replies_go_where_they_are_asked_to_if_that_is_allowed() {
    let broker = Broker::started();
    let _daemon = broker.online_daemon(&["--set", "mqtt.reply_topics=home/answers/#"]);
    let (replies, home) = (
        broker.subscribe("pilotlight/shed/reply/#"),
        broker.subscribe("home/#"),
    );

    let properties = [
        "-D",
        "publish",
        "response-topic",
        "pilotlight/shed/reply/a",
        "-D",
        "publish",
        "correlation-data",
        "c7",
    ];
    broker.publish(REQUEST, "hi", &properties);
    assert_eq!(replies.message()[..2], ["pilotlight/shed/reply/a", "c7"]);

    for topic in ["home/door/lock", REQUEST, "pilotlight/shed/reply/#"] {
        broker.publish(REQUEST, json!({"prompt": "hi", "reply_to": topic}), &[]);
        assert_error(&replies.event(), "forbidden", topic);
    }
    broker.publish(
        REQUEST,
        json!({"id": 5, "prompt": "hi", "stream": true, "reply_to": "home/answers/x"}),
        &[],
    );
    let texts: Vec<_> = (0..5)
        .map(|_| home.event())
        .filter(|event| event["id"] == 5)
        .map(|event| event["text"].clone())
        .collect();
    assert_eq!(texts, ["Y", "e", "s", ".", "Yes."]);
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_retained_prompt_never_runs_and_is_logged_once_by_each_daemon() {
    let broker = Broker::started();
    let replies = broker.subscribe(REPLY);
    for start in 0..3 {
        let mut daemon = broker.online_daemon(&[]);
        if start == 0 {
            broker.publish(REQUEST, json!({"id": "retained", "prompt": "hi"}), &["-r"]);
        }
        broker.publish(REQUEST, json!({"id": "live", "prompt": "hi"}), &[]);
        assert_eq!(replies.event()["id"], "live");
        assert_eq!(daemon.log().matches("retained").count(), 1);
        daemon.stop([Signal::TERM, Signal::KILL][start % 2]);
        broker.wait_until("offline");
    }
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_large_prompt_is_answered_and_one_over_the_limit_is_refused_on_one_connection() {
    let broker = Broker::started();
    let mut model = Tiny::reciting("Yes.");
    // Reading all of it is the point; computing all of it would only take time.
    model.keys.insert(
        "tokenizer.chat_template".into(),
        crate::tiny::Key::Text(
            "{{ messages[0].content | length }}{{ messages[0].content[-9:] }}{{ '\n' }}".into(),
        ),
    );
    let daemon = broker.daemon(&model, &[]);
    broker.wait_until("online");
    let replies = broker.subscribe(REPLY);

    broker.publish(REQUEST, "a".repeat(64 << 10), &[]);
    assert_eq!(replies.event()["text"], "Yes.");
    broker.publish(
        REQUEST,
        json!({"id": "big", "prompt": "a".repeat(5 << 20)}),
        &[],
    );
    let refusal = replies.event();
    assert_error(&refusal, "too_large", "4.0 MiB");
    assert_eq!(refusal["id"], "big");
    broker.publish(REQUEST, "hi", &[]);
    assert_eq!(replies.event()["text"], "Yes.");
    assert_eq!(daemon.log().matches("Taking requests").count(), 1);
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_broker_that_is_down_at_boot_or_restarts_is_joined_while_the_socket_serves() {
    let mut broker = Broker::new();
    let daemon = broker.daemon(&Tiny::reciting("Yes."), &[]);
    assert_eq!(daemon.ask(json!({"prompt": "hi"}))["text"], "Yes.");
    wait_for("the reason", || {
        daemon.log().contains("cannot be used").then_some(())
    });
    assert!(
        daemon.status()["notes"][0]
            .as_str()
            .unwrap()
            .contains("broker")
    );
    for _ in 0..2 {
        broker.start();
        broker.wait_until("online");
        let replies = broker.subscribe(REPLY);
        broker.publish(REQUEST, "hi", &[]);
        assert_eq!(replies.event()["text"], "Yes.");
        assert_eq!(daemon.status().get("notes"), None);
    }
}

#[test]
#[ignore = "needs Mosquitto"]
fn the_broker_cancels_only_its_own_requests_and_hears_of_a_stop() {
    let broker = Broker::started();
    let mut daemon = broker.daemon(&Tiny::babbling(), &ROOMY);
    broker.wait_until("online");
    let replies = broker.subscribe(REPLY);
    let _local = daemon.begin(&endless("local"));
    for id in ["a", "b"] {
        broker.publish(
            REQUEST,
            json!({"id": id, "prompt": "hi", "ignore_eos": true}),
            &[],
        );
    }
    daemon.wait_for_load(3, 0);

    broker.publish(REQUEST, json!({"op": "cancel", "id": "local"}), &[]);
    assert_error(&replies.event(), "bad_request", "No request");
    broker.publish(REQUEST, json!({"op": "cancel", "id": "a"}), &[]);
    assert_eq!(replies.event()["finish"], "cancelled");
    // At QoS 0 it is not spooled, so nothing would answer it after the stop.
    broker.publish(
        REQUEST,
        json!({"id": "c", "prompt": "hi", "ignore_eos": true}),
        &["-q", "0"],
    );
    daemon.wait_for_load(3, 0);
    daemon.stop_at_once();
    assert_error(&replies.event(), "interrupted", "stopped");
}

#[test]
#[ignore = "needs Mosquitto"]
fn a_reply_that_the_brokers_access_list_refuses_is_reported() {
    let mut broker = Broker::new();
    let rules = broker.home.write(
        "rules",
        format!("topic subscribed\ntopic {REQUEST}\ntopic {AVAILABILITY}\n"),
    );
    broker.start_with(&format!("acl_file {}\n", rules.display()));
    let daemon = broker.online_daemon(&[]);
    broker.publish(REQUEST, "hi", &[]);
    let note = wait_for("a note", || {
        daemon.status()["notes"][0].as_str().map(str::to_owned)
    });
    assert!(
        note.contains("NotAuthorized") && daemon.log().contains(&note),
        "{note}"
    );
}
