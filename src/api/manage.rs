//! What only a client of the socket may ask: to change the service itself.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub enum Manage {
    /// Read the config again, and apply it.
    Reload,
}

/// Keys only, since a value may be a secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reloaded {
    /// The keys whose new values are in force.
    pub changed: Vec<String>,
    /// The keys that keep their old values until the daemon is restarted.
    pub needs_restart: Vec<String>,
    /// All of that as sentences.
    pub message: String,
}
