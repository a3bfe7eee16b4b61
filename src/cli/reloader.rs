//! The daemon's side of a reload. All that can fail comes first, so a wrong config changes nothing.

use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Outcome, serve};
use crate::actors::{Engine, FrontEnd};
use crate::api::{Error, Reloaded};
use crate::config::{Config, Difference, Effect, Reading, read_text};
use crate::frontends::{http, mqtt};
use crate::host::systemd;

const REFUSED: &str = "config refused";
const PENDING: &str = "config pending";

pub struct Reloader {
    args: Arc<serve::Args>,
    running: Reading,
    http: http::Control,
    mqtt: mqtt::Control,
    hangups: Signal,
}

impl Reloader {
    /// From here on, SIGHUP does not end the process.
    pub fn new(args: serve::Args, config: &Config) -> Outcome<Self> {
        Ok(Self {
            hangups: signal(SignalKind::hangup())?,
            args: Arc::new(args),
            running: Reading::of(config.clone()),
            http: http::Control::new(&config.http)?,
            mqtt: mqtt::Control::new(config),
        })
    }

    /// The front ends that follow the config. Each is idle while the config has no use for it.
    pub fn front_ends(&self) -> [FrontEnd; 2] {
        [self.http.front_end(), self.mqtt.front_end()]
    }

    /// Carries out reloads, one at a time, until the daemon stops.
    pub fn start(mut self, engine: Engine) {
        let mut asked = engine.take_reloads();
        tokio::spawn(async move {
            loop {
                let reply = tokio::select! {
                    Some(reply) = asked.recv() => Some(reply),
                    Some(()) = self.hangups.recv() => None,
                    () = engine.draining() => return,
                };
                systemd::reloading();
                let outcome = tokio::select! {
                    biased;
                    () = engine.draining() => return,
                    outcome = self.reload(&engine) => outcome,
                };
                systemd::ready();
                if let Some(reply) = reply {
                    let _ = reply.send(outcome);
                }
            }
        });
    }

    async fn reload(&mut self, engine: &Engine) -> Result<Reloaded, Error> {
        let outcome = self.apply(engine).await.map_err(|cause| {
            let message =
                format!("The config was not reloaded, and the old one stays in force. {cause}");
            Error::new(cause.code, message)
        });
        // Cleared first, so that the log has each refusal, even for the same reason.
        engine.report(REFUSED, None);
        match &outcome {
            Ok(reloaded) => {
                log::info!("{}", reloaded.message);
                engine.report(PENDING, pending(&reloaded.needs_restart));
            }
            Err(error) => engine.report(REFUSED, Some(error.message.clone())),
        }
        outcome
    }

    async fn apply(&mut self, engine: &Engine) -> Result<Reloaded, Error> {
        let (args, http) = (Arc::clone(&self.args), self.http.clone());
        let read = tokio::task::spawn_blocking(move || {
            let reading = Reading::of(args.config()?);
            let config = &reading.config;
            let template = config.template.as_deref().map(read_text).transpose()?;
            let port = http.prepare(&config.http)?;
            Outcome::Ok((reading, template, port))
        });
        let read = read.await.map_err(|_| Error::interrupted())?;
        let (mut reading, template, port) = read.map_err(Error::bad_request)?;
        let difference = reading.since(&self.running);
        reading.keep_fixed_keys(&self.running);
        let config = &reading.config;
        if difference.needs(Effect::Broker) {
            mqtt::check(&config.mqtt).await?;
        }
        engine
            .reconfigure(config.clone(), template, &difference)
            .await?;

        log::set_max_level(config.log.level.into());
        crate::host::log::show_prompts(config.log.prompts);
        self.http.apply(port);
        if difference.needs(Effect::Broker) {
            self.mqtt.apply(config);
        }
        self.running = reading;
        Ok(describe(&difference))
    }
}

fn describe(difference: &Difference) -> Reloaded {
    let changed = difference.keys(|effect| effect != Effect::Restart);
    let needs_restart = difference.keys(|effect| effect == Effect::Restart);
    let mut sentences = vec![match (&changed[..], &needs_restart[..]) {
        ([], []) => "Reloaded the config. Nothing has changed.".into(),
        ([], _) => "Reloaded the config.".into(),
        _ => format!("Reloaded the config. Changed: {}.", changed.join(", ")),
    }];
    if difference.needs(Effect::Engine) {
        sentences.push("Models are loaded again, and cached prompts have left memory.".into());
    } else if difference.needs(Effect::Workers) {
        sentences.push("The workers are being replaced.".into());
    }
    if difference.has("http.listen") && systemd::tcp_socket().is_some() {
        sentences
            .push("HTTP stays on the port of pilotlight.socket, which beats http.listen.".into());
    }
    sentences.extend(pending(&needs_restart));
    Reloaded {
        changed,
        needs_restart,
        message: sentences.join(" "),
    }
}

fn pending(keys: &[String]) -> Option<String> {
    let keys = keys.join(" and ");
    (!keys.is_empty()).then(|| {
        format!("The change of {keys} needs a restart of Pilotlight, and is not in force yet.")
    })
}
