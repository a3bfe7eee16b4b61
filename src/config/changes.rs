//! What differs between two readings of the config, and what each difference takes to apply.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::{
    Cache, Config, Cpu, Devices, Http, Limits, Log, Mqtt, Sessions, Socket, Worker, read_text,
};

/// What a running daemon must do for a key's new value to hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Nothing but to hand it out.
    Now,
    /// Connect to the broker again.
    Broker,
    /// Load again the models that it concerns.
    Models,
    /// Make the loaded models' plans anew.
    Plans,
    /// Look for cards again, which makes a new roster.
    Roster,
    /// Replace the workers.
    Workers,
    /// Hold new requests, let the others finish, and start the engine afresh.
    Engine,
    /// It cannot be changed while the daemon runs.
    Restart,
}

/// The config, with what the files that it names held at the time.
#[derive(Clone)]
pub struct Reading {
    pub config: Config,
    /// By key. A file that could not be read has none.
    digests: BTreeMap<&'static str, Vec<u8>>,
}

pub struct Difference(Vec<(&'static str, Effect)>);

/// Lists the keys of a struct that differ. The pattern has no `..`, so a new key does not compile
/// until it is given its [`Effect`] here.
macro_rules! differing {
    ($old:expr, $new:expr, $prefix:literal, $table:ident {
        $($key:ident: $effect:ident,)* $(; $($inner:ident),*)?
    }) => {{
        let $table { $($key,)* $($($inner: _,)*)? } = &$new;
        let keys = [$((concat!($prefix, stringify!($key)), Effect::$effect, *$key != $old.$key)),*];
        keys.into_iter().filter_map(|(key, effect, differs)| differs.then_some((key, effect)))
    }};
}

impl Reading {
    /// Blocks while it reads the files.
    pub fn of(config: Config) -> Self {
        let files = [
            ("template", &config.template),
            ("http.api_key_file", &config.http.api_key_file),
            ("mqtt.password_file", &config.mqtt.password_file),
            ("mqtt.ca_file", &config.mqtt.ca_file),
            ("mqtt.cert_file", &config.mqtt.cert_file),
            ("mqtt.key_file", &config.mqtt.key_file),
        ];
        let digests = files.into_iter().filter_map(|(key, path)| {
            let text = read_text(path.as_ref()?).ok()?;
            Some((key, Sha256::digest(text).to_vec()))
        });
        Self {
            digests: digests.collect(),
            config,
        }
    }

    /// A key that names a file also differs when the file's contents do.
    pub fn since(&self, earlier: &Self) -> Difference {
        let mut keys = differing_keys(&earlier.config, &self.config);
        for (&key, digest) in &self.digests {
            if earlier.digests.get(key) != Some(digest) && keys.iter().all(|it| it.0 != key) {
                let effect = match key.split_once('.') {
                    None => Effect::Models,
                    Some(("mqtt", _)) => Effect::Broker,
                    Some(_) => Effect::Now,
                };
                keys.push((key, effect));
            }
        }
        Difference(keys)
    }

    /// Takes back the keys whose effect is [`Effect::Restart`].
    pub fn keep_fixed_keys(&mut self, running: &Self) {
        self.config.state_dir.clone_from(&running.config.state_dir);
        self.config.socket.clone_from(&running.config.socket);
    }
}

impl Difference {
    pub fn needs(&self, effect: Effect) -> bool {
        self.0.iter().any(|it| it.1 == effect)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|it| it.0 == key)
    }

    pub fn keys(&self, which: impl Fn(Effect) -> bool) -> Vec<String> {
        let chosen = self.0.iter().filter(|it| which(it.1));
        chosen.map(|it| it.0.replace("r#", "")).collect()
    }
}

fn differing_keys(old: &Config, new: &Config) -> Vec<(&'static str, Effect)> {
    let mut keys = Vec::from_iter(differing!(old, new, "", Config {
        model: Models,
        context: Models,
        template: Models,
        pull_at_start: Now,
        speculation: Now,
        state_dir: Restart,
        ; socket, mqtt, http, devices, cpu, cache, sessions, limits, worker, log, file
    }));
    macro_rules! table {
        ($name:ident, $prefix:literal, $table:ident $keys:tt) => {
            keys.extend(differing!(old.$name, new.$name, $prefix, $table $keys))
        };
    }
    table! { socket, "socket.", Socket { path: Restart, } }
    table! { http, "http.", Http {
        listen: Now, allow: Now, api_key: Now, api_key_file: Now, hosts: Now, origins: Now,
        keep_awake: Now,
    } }
    table! { mqtt, "mqtt.", Mqtt {
        url: Broker, username: Broker, password: Broker, password_file: Broker, ca_file: Broker,
        cert_file: Broker, key_file: Broker, node: Broker, pool: Broker, reply_topics: Broker,
        discovery: Broker, discovery_prefix: Broker,
    } }
    table! { devices, "devices.", Devices {
        r#use: Engine, exclude: Engine, reserve: Roster, cpu_fallback: Plans, cpu_experts: Plans,
        idle_after: Now,
    } }
    table! { cpu, "cpu.", Cpu { threads: Workers, kernels: Workers, } }
    table! { cache, "cache.", Cache { memory: Engine, disk: Now, transient: Restart, } }
    table! { sessions, "sessions.", Sessions { memory: Now, } }
    table! { limits, "limits.", Limits { running: Plans, queued: Now, stop_grace: Now, } }
    table! { worker, "worker.", Worker {
        wrapper: Workers, patience: Workers, confine: Workers, writable: Workers,
    } }
    table! { log, "log.", Log { level: Now, prompts: Now, } }
    keys
}
