//! Guesses at an answer's next tokens, which on the CPU change no byte of it.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::families;
use crate::harness::{Daemon, merged, signal};
use crate::tiny::{FIRST_WORD, Tiny, WIDTH, tokens_of, words};

const OFF: [&str; 2] = ["--set", "speculation=false"];

/// Its likeliest word is one of two, so it often repeats itself, and often stops doing so.
pub fn stammering(mut model: Tiny) -> Tiny {
    let rows = &mut model.tensor("output").values[FIRST_WORD as usize * WIDTH..];
    for column in 0..WIDTH {
        rows[column] *= 8.0;
        rows[WIDTH + column] = -rows[column];
    }
    rows[2 * WIDTH..].fill(0.0);
    model
}

/// The guesses that were right and wrong. Whether a step takes any depends on the time that others
/// took, so a test goes on until it has seen enough of both.
#[derive(Debug, Default)]
pub struct Seen {
    right: u64,
    wrong: u64,
}

impl Seen {
    #[track_caller]
    pub fn until_enough(enough: u64, mut ask: impl FnMut(u64) -> Vec<Value>) {
        let mut seen = Self::default();
        for seed in 0..100 {
            for done in ask(seed) {
                let count = |name| done["timing"][name].as_u64().unwrap();
                seen.right += count("accepted");
                seen.wrong += count("guessed") - count("accepted");
            }
            if seen.right.min(seen.wrong) >= enough {
                return;
            }
        }
        panic!("too few guesses: {seen:?}");
    }
}

/// Even seeds are greedy, and odd ones sample.
fn request(seed: u64) -> Value {
    json!({"raw": words(seed, 40), "max_tokens": 150, "ignore_eos": true, "seed": seed,
        "temperature": seed % 2, "top_k": 2})
}

#[track_caller]
fn assert_same(ours: &Value, plain: &Value) {
    assert_eq!(plain["timing"]["guessed"], 0, "{plain}");
    for field in ["text", "finish", "data"] {
        assert_eq!(ours[field], plain[field], "{ours}");
    }
    assert_eq!(ours["usage"]["completion"], plain["usage"]["completion"]);
}

fn on_and_off(model: Tiny) -> [Daemon; 2] {
    let model = stammering(model).bytes();
    [&[][..], &OFF].map(|arguments| Daemon::serving(model.clone(), arguments))
}

fn answers_and_their_sequels_are_the_same(model: Tiny) {
    let [daemon, plain] = on_and_off(model);
    Seen::until_enough(60, |round| {
        let requests = Vec::from_iter((0..1 + round % 3).map(|index| request(3 * round + index)));
        let clients = Vec::from_iter(requests.iter().map(|request| daemon.begin(request)));
        let answers = clients
            .into_iter()
            .zip(requests)
            .map(|(mut client, request)| {
                let done = client.last();
                assert_same(&done, &plain.ask(request.clone()));
                // Only a greedy answer is all words, whose tokens can be read from its text.
                if request["temperature"] != 0 {
                    return done;
                }

                // Sampling from all tokens shows whether a wrong guess left anything in the cache.
                let prompt: Vec<u32> = serde_json::from_value(request["raw"].clone()).unwrap();
                let sequel = json!({"raw": ([prompt, tokens_of(&done)].concat()), "max_tokens": 20,
                "temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0});
                let sequel = merged(request, sequel);
                let next = daemon.ask(sequel.clone());
                assert_same(&next, &plain.ask(sequel));
                assert_eq!(next["usage"]["cached"], 40 + 149, "{next}");
                done
            });
        answers.collect()
    });
}

#[test]
fn guesses_change_no_answer_and_leave_nothing_wrong_in_the_cache() {
    answers_and_their_sequels_are_the_same(Tiny::babbling());
}

#[test]
fn the_same_holds_with_a_window_recurrent_layers_or_experts() {
    (families::all().into_iter()).for_each(answers_and_their_sequels_are_the_same);
}

#[test]
fn a_stop_string_or_a_limit_ends_an_answer_in_the_middle_of_its_guesses() {
    let [daemon, plain] = on_and_off(Tiny::babbling());
    Seen::until_enough(60, |seed| {
        let whole = plain.ask(request(seed));
        let text = whole["text"].as_str().unwrap();
        let limits = [
            json!({"stop": [text[400..500]], "stream": true}),
            json!({"max_tokens": 60 + seed}),
        ];
        let answers = limits.map(|limit| {
            let request = merged(request(seed), limit);
            let (deltas, done) = daemon.begin(&request).stream();
            assert!(deltas.is_empty() || done["text"] == deltas.concat());
            assert_same(&done, &plain.ask(request));
            done
        });
        answers.into()
    });
}

#[test]
fn what_a_schema_forces_is_guessed_though_the_context_does_not_have_it() {
    let [daemon, plain] = on_and_off(Tiny::babbling());
    let (mut accepted, mut tokens) = (0, 0);
    let schema = json!({"type": "object", "required": ["Quick_Zephyrs", "Blow_Vexing"],
        "properties": {"Quick_Zephyrs": {"type": "boolean"}, "Blow_Vexing": {"enum": ["daft", "Jim"]}},
        "additionalProperties": false});
    for seed in 0..100 {
        let request = json!({"raw": words(seed, 40), "schema": schema, "seed": seed});
        let done = daemon.ask(request.clone());
        assert_same(&done, &plain.ask(request));
        assert!(done["data"]["Quick_Zephyrs"].is_boolean(), "{done}");
        accepted = accepted.max(done["timing"]["accepted"].as_u64().unwrap());
        tokens = done["usage"]["completion"].as_u64().unwrap();
        if accepted >= 15 {
            return;
        }
    }
    panic!("at most {accepted} of {tokens} tokens were guessed");
}

#[test]
fn a_worker_that_is_killed_among_guesses_changes_no_answer() {
    for model in [Tiny::babbling(), families::recurrent()] {
        let [daemon, plain] = on_and_off(model);
        let (mut worker, mut felt) = (daemon.worker(), 0);
        Seen::until_enough(20, |seed| {
            let request = merged(request(seed), json!({"max_tokens": 600, "stream": true}));
            let mut client = daemon.begin(&request);
            client.event();
            signal(worker, Signal::KILL);
            worker = daemon.worker_other_than(worker);
            let done = client.last();
            assert_same(&done, &plain.ask(request));
            felt += done["recoveries"].as_u64().unwrap();
            Vec::from_iter((felt >= 3).then_some(done))
        });
    }
}

#[test]
fn a_reload_turns_it_off_and_on() {
    let daemon = Daemon::configured(&stammering(Tiny::babbling()), "", &[]);
    assert_eq!(daemon.reload("speculation = false"), json!(["speculation"]));
    let plain = Vec::from_iter((0..4).map(|seed| daemon.ask(request(seed))));
    daemon.reload("speculation = 'on'");
    Seen::until_enough(1, |seed| {
        let done = daemon.ask(request(seed % 4));
        assert_same(&done, &plain[seed as usize % 4]);
        vec![done]
    });
}
