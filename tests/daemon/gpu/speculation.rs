//! Guesses on cards, where an answer is the same only to rounding.

use serde_json::json;

use super::rig::{Rig, assert_follows, greedy, wait_for_stages};
use crate::families;
use crate::harness::Daemon;
use crate::speculation::{Seen, stammering};
use crate::tiny::{Tiny, tokens_of, words};

const SPLIT: &str = "cuda:0=2,cuda:1=1";

#[test]
fn wrong_guesses_stay_neither_on_the_cards_nor_in_the_cache() {
    for model in [Tiny::babbling(), families::sliding()].map(stammering) {
        let cpu = Daemon::serving(model.bytes(), &[]);
        Seen::until_enough(4, |seed| {
            // A guess costs the simulator a whole step, which a new daemon has yet to learn.
            let rig = Rig::new("sm_75:200,sm_61:200", &model);
            let daemon = rig.serve(&["--context", "512", "--devices", SPLIT]);
            wait_for_stages(&daemon, SPLIT);
            let prompt = words(seed, 20);
            let done = daemon.ask(greedy(&prompt, 80));
            assert_follows(&cpu, &prompt, &done);
            assert_eq!(done["devices"], json!(["cuda:0", "cuda:1"]));

            let longer = [prompt, tokens_of(&done), words(seed, 1)].concat();
            let next = daemon.ask(greedy(&longer, 12));
            assert_follows(&cpu, &longer, &next);
            assert_eq!(next["usage"]["cached"], 20 + 79);
            vec![done, next]
        });
    }
}
