//! Cards that fail under running answers, and come back.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::kinds;
use super::rig::{
    Rig, assert_follows, assert_says, counts, device, greedy, set_fault, stages, wait_for_stages,
};
use crate::harness::{Client, Daemon, assert_error, merged, signal, wait_for};
use crate::tiny::words;

/// Long enough that an endless answer outlasts any test.
const CONTEXT: [&str; 2] = ["--context", "40000"];
const BOTH: &str = "cuda:0=2,cuda:1=1";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Load,
    Prompt,
    Answer,
}

/// A streamed request, with what it has been sent so far.
pub struct Stream {
    pub client: Client,
    prompt: Vec<u32>,
    text: String,
}

impl Stream {
    pub fn begin(daemon: &Daemon, prompt: Vec<u32>, tokens: usize) -> Self {
        let request = merged(greedy(&prompt, tokens), json!({"stream": true, "id": "a"}));
        Self {
            client: daemon.begin(&request),
            prompt,
            text: String::new(),
        }
    }

    pub fn hear_one(&mut self) {
        self.text += self.client.event()["text"].as_str().unwrap();
    }

    /// Checks that each token came once and follows from those before, and gives the last event.
    #[track_caller]
    fn finish(self, cpu: &Daemon) -> Value {
        self.finish_replaying(cpu, 0)
    }

    /// The same, where up to `most` tokens may have been computed twice.
    #[track_caller]
    pub fn finish_replaying(mut self, cpu: &Daemon, most: u64) -> Value {
        let (deltas, done) = self.client.stream();
        assert_eq!(done["text"], self.text + &deltas.concat(), "{done}");
        assert!(done["recomputed"].as_u64().unwrap_or(0) <= most, "{done}");
        assert_follows(cpu, &self.prompt, &done);
        done
    }

    #[track_caller]
    fn cancel(mut self, cpu: &Daemon) -> Value {
        self.client.send(&json!({"op": "cancel", "id": "a"}));
        let done = self.finish(cpu);
        assert_eq!(done["finish"], "cancelled");
        done
    }
}

fn on_cpu() -> Daemon {
    Daemon::serving(kinds::plain().bytes(), &CONTEXT)
}

fn kill_worker(daemon: &Daemon, card: usize) {
    let pid = device(daemon, &format!("cuda:{card}"), "ready")["pid"].as_u64();
    signal(pid.unwrap() as u32, Signal::KILL);
}

/// Waits until a card has generated some more tokens. Its tests have graphs too, but fewer.
pub fn wait_for_tokens_from(daemon: &Daemon, card: usize) {
    let graphs = || {
        let waits = counts(&daemon.home).into_iter();
        waits
            .filter(|wait| wait["gpu"] == card && wait["graph_launches"] == 1)
            .count()
    };
    let before = graphs();
    wait_for("tokens from the card", || {
        (graphs() > before + 20).then_some(())
    });
}

/// `sign` is what the status and the replies must say of the fault.
fn survive(fault: &str, sign: &str, moments: &[Moment]) {
    let cpu = on_cpu();
    for (moment, cards) in moments
        .iter()
        .flat_map(|moment| [(*moment, &[1][..]), (*moment, &[0, 1])])
    {
        println!("{fault} at the {moment:?}, on {cards:?}");
        let rig = Rig::new("sm_70:160,sm_61:100", &kinds::plain());
        if moment == Moment::Load {
            cards
                .iter()
                .for_each(|card| set_fault(&rig.home, *card, "hang:1"));
        }
        let patience = if fault == "hang" {
            "worker.patience=3"
        } else {
            "worker.patience=170"
        };
        let daemon = rig.serve(&[&CONTEXT[..], &["--devices", "0,1", "--set", patience]].concat());
        if moment != Moment::Load {
            wait_for_stages(&daemon, BOTH);
        }

        // Held like this, the cards cannot get past the prompts before the fault comes.
        if moment == Moment::Prompt {
            cards
                .iter()
                .for_each(|card| set_fault(&daemon.home, *card, "hang"));
        }
        let mut endless = Stream::begin(&daemon, words(0, 200), 30_000);
        let others = [1, 2].map(|number| Stream::begin(&daemon, words(number, 220), 40));
        match moment {
            Moment::Load => wait_for("the uploads", || {
                let status = daemon.status();
                cards
                    .iter()
                    .all(|card| status["devices"][card]["upload"].is_object())
                    .then_some(())
            }),
            Moment::Prompt => daemon.wait_for_load(3, 0),
            Moment::Answer => endless.hear_one(),
        }
        for card in cards {
            set_fault(&daemon.home, *card, fault);
            // These strike only a worker that starts or allocates.
            if ["init:999", "oom"].contains(&fault) {
                kill_worker(&daemon, *card);
            }
        }

        wait_for("the status to say why", || {
            let status = daemon.status();
            let reasons = status["reasons"].to_string();
            let named = cards
                .iter()
                .all(|card| reasons.contains(&format!("cuda:{card}")));
            (status["state"] == "degraded" && named && reasons.contains(sign)).then_some(())
        });
        for stream in others {
            assert_eq!(stream.finish(&cpu)["usage"]["completion"], 40);
        }
        let meanwhile = Stream::begin(&daemon, words(3, 10), 5).finish(&cpu);
        assert_eq!(meanwhile["degraded"], true, "{meanwhile}");
        assert_says(&meanwhile["notes"], "cuda:1");

        cards
            .iter()
            .for_each(|card| set_fault(&daemon.home, *card, ""));
        wait_for_stages(&daemon, BOTH);
        wait_for_tokens_from(&daemon, 1);
        let done = endless.cancel(&cpu);
        assert_eq!(
            done["devices"],
            json!(["cuda:0", "cuda:1", "cpu"]),
            "{done}"
        );
        assert_eq!(done["degraded"], true);
        assert_says(&done["notes"], "cuda:1 was lost: ");
    }
}

const ALWAYS: [Moment; 3] = [Moment::Load, Moment::Prompt, Moment::Answer];

#[test]
fn answers_outlast_a_sticky_error() {
    survive("719", "error 719", &ALWAYS);
}

#[test]
fn answers_outlast_a_card_that_no_longer_starts() {
    survive("init:999", "error 999", &ALWAYS);
}

#[test]
fn answers_outlast_a_hang() {
    survive("hang", "no progress", &ALWAYS);
}

#[test]
fn answers_outlast_a_crash_in_the_driver() {
    survive("segv", "SIGSEGV", &ALWAYS);
}

#[test]
fn answers_outlast_a_card_that_has_no_memory() {
    survive("oom", "out of memory", &ALWAYS);
}

#[test]
fn answers_outlast_nan() {
    survive("nan", "wrong numbers", &ALWAYS);
}

/// Later it spoils tokens before it is caught, which `wrong_numbers` is about.
#[test]
fn answers_outlast_garbage_at_load() {
    survive("garbage", "wrong numbers", &[Moment::Load]);
}

#[test]
fn an_idle_card_takes_over_from_one_that_stays_away() {
    let daemon = Rig::new("sm_80:128,sm_61:128", &kinds::plain()).serve(&CONTEXT);
    let mut endless = Stream::begin(&daemon, words(0, 50), 30_000);
    endless.hear_one();
    assert_eq!(stages(&daemon.status()["models"][0]), "cuda:0=3");
    set_fault(&daemon.home, 0, "999");
    wait_for_tokens_from(&daemon, 1);
    set_fault(&daemon.home, 0, "");
    wait_for_stages(&daemon, "cuda:0=3");
    assert_says(&endless.cancel(&on_cpu())["notes"], "nvidia_uvm");
}

#[test]
fn a_card_that_dies_in_large_steps_gets_smaller_ones() {
    let rig = Rig::new("sm_70:128", &kinds::plain());
    set_fault(&rig.home, 0, "719:128");
    let (daemon, cpu) = (rig.serve(&CONTEXT), on_cpu());
    let on_card_alone = (0..6).position(|number| {
        wait_for_stages(&daemon, "cuda:0=3");
        let prompt = [words(number, 200), words(0, 200), words(1, 200)].concat();
        Stream::begin(&daemon, prompt, 2).finish(&cpu)["devices"] == json!(["cuda:0"])
    });
    let card = device(&daemon, "cuda:0", "ready");
    assert!(on_card_alone.is_some() && card["restarts"] == 4, "{card}");
    assert_says(&card["reason"], "at most 128 tokens");
}

#[test]
fn without_cpu_fallback_requests_wait_for_the_card() {
    let arguments = [&CONTEXT[..], &["--set", "devices.cpu_fallback=false"]].concat();
    let daemon = Rig::new("sm_70:128", &kinds::plain()).serve(&arguments);
    let mut endless = Stream::begin(&daemon, words(0, 50), 30_000);
    endless.hear_one();
    set_fault(&daemon.home, 0, "719");
    device(&daemon, "cuda:0", "unavailable");
    assert_says(
        &daemon.status()["reasons"],
        "wait for a GPU, since devices.cpu_fallback is false",
    );
    let impatient = merged(greedy(&[300], 1), json!({"timeout": 0.3}));
    assert_error(&daemon.ask(impatient), "timeout", "0.3 s");

    set_fault(&daemon.home, 0, "");
    wait_for_stages(&daemon, "cuda:0=3");
    wait_for_tokens_from(&daemon, 0);
    let done = endless.cancel(&on_cpu());
    assert_eq!(
        (&done["devices"], &done["degraded"]),
        (&json!(["cuda:0"]), &json!(true))
    );
}

#[test]
fn without_cpu_fallback_a_card_that_has_no_memory_is_waited_for_too() {
    let rig = Rig::new("sm_70:64", &kinds::plain());
    set_fault(&rig.home, 0, "oom");
    let daemon = rig.serve(&["--set", "devices.cpu_fallback=false"]);
    let mut client = daemon.begin(&greedy(&[300], 2));
    wait_for("the wait", || {
        daemon.status()["reasons"]
            .to_string()
            .contains("out of memory")
            .then_some(())
    });
    set_fault(&daemon.home, 0, "");
    assert_eq!(client.last()["devices"], json!(["cuda:0"]));
}

#[test]
fn a_card_that_passes_its_self_test_and_fails_all_work_does_not_fill_the_log() {
    let rig = Rig::new("sm_70:64", &kinds::plain());
    set_fault(&rig.home, 0, "hang:0.5");
    let daemon = rig.serve(&["--set", "worker.patience=1"]);
    let after = |losses: u64| {
        wait_for("another loss", || {
            (device(&daemon, "cuda:0", "unavailable")["restarts"] == losses).then_some(())
        });
        assert_eq!(daemon.ask(greedy(&[300], 2))["devices"], json!(["cpu"]));
        let log = daemon.log();
        let others = log.lines().filter(|line| !line.starts_with("Request #"));
        (
            Vec::from_iter(others.map(str::to_owned)),
            daemon.status()["history"].as_array().unwrap().len(),
        )
    };
    assert_eq!(after(4), after(5));
}
