//! The daemon on lavapipe, as itself and dressed as cards. `--nocapture` shows the figures.

mod choice;
mod faults;
mod scores;

use super::rig::Rig;
use crate::tiny::Tiny;

/// `cards` are as `tests/vulkan-shim/run` takes them.
fn on(cards: &str, model: &Tiny) -> Rig {
    Rig::new("", model).with_vulkan(&["--cards", cards])
}

const TWO: &str = "software,software";
const BOTH: [&str; 2] = ["--devices", "vulkan:0,vulkan:1"];
/// Their slots are not those of the simulator's cards.
const TWO_RADEONS: &str = "discrete:220:33:1002,discrete:150:34:1002";
