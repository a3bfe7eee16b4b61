//! Whose library `pull`, `list` and `rm` work on: the running daemon's, or one that they open.

use std::path::Path;

use serde_json::json;

use super::Outcome;
use super::client::{Connection, Target};
use crate::api::Event;
use crate::config::Config;
use crate::library::Library;

pub enum Place {
    Daemon(Connection),
    Local(Library, Box<Config>),
}

impl Place {
    pub fn find(target: &Target) -> Outcome<Self> {
        let config = target.config()?;
        let library = Library::new(&config.state_dir());
        let daemon = match Connection::to_running(&config, None) {
            // Whoever names a folder does not need the socket.
            Err(_) if config.names_state_dir() => None,
            daemon => daemon?,
        };
        let brings_config = target.names_config() && config.socket.path.is_none();
        let daemon = match daemon {
            Some(mut daemon) if config.names_state_dir() || brings_config => {
                is_meant(&mut daemon, &config, &library)?.then_some(daemon)
            }
            daemon => daemon,
        };
        Ok(daemon.map_or_else(|| Self::Local(library, Box::new(config)), Self::Daemon))
    }
}

/// Whether the settings that were given lead to this daemon's library.
fn is_meant(daemon: &mut Connection, config: &Config, library: &Library) -> Outcome<bool> {
    let Event::Library {
        inventory,
        config: file,
    } = daemon.exchange(json!({"op": "list"}), |_| Ok(()))?
    else {
        return Ok(false);
    };
    let is_its_config = (config.file().zip(file.as_deref()))
        .is_some_and(|(ours, its)| is_same(ours, Path::new(its)));
    // The folder above, since the library's own is made only by the first pull.
    let folders = library.folder().parent().zip(inventory.folder.parent());
    Ok(folders.is_some_and(|(ours, its)| is_same(ours, its))
        || is_its_config && !config.names_state_dir())
}

fn is_same(one: &Path, other: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    real(one) == real(other)
}
