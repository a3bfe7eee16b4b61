//! New `[devices]` settings for a daemon that is running.

use serde_json::json;

use super::rig::{Rig, device, greedy, wait_for_stages};
use crate::tiny::{Tiny, words};

#[test]
fn a_reload_moves_a_model_between_cards_and_lets_them_sleep() {
    let daemon = Rig::new("sm_70:1000,sm_70:900", &Tiny::babbling()).serve(&[]);
    let config = daemon.home.path(".config/pilotlight/pilotlight.toml");
    let usual = std::fs::read_to_string(&config).unwrap();
    let reload = |settings: &str| {
        std::fs::write(&config, format!("{usual}\n{settings}")).unwrap();
        let reply = daemon.ask(json!({"op": "reload"}));
        assert_eq!(reply["event"], "reloaded", "{reply}");
    };
    let ask = || daemon.ask(greedy(&words(1, 8), 1));
    assert_eq!(ask()["devices"], json!(["cuda:0"]));
    let layers = daemon.status()["models"][0]["stages"][0]["layers"].clone();

    reload("devices.reserve = ['cuda:0=1000 MiB']");
    wait_for_stages(&daemon, &format!("cuda:1={layers}"));
    assert_eq!(ask()["usage"]["cached"], 7);

    reload("devices.exclude = ['cuda:1']");
    assert_eq!(ask()["devices"], json!(["cuda:0"]));
    reload("devices.exclude = ['cuda:1']\ndevices.idle_after = 1");
    device(&daemon, "cuda:0", "asleep");
}
