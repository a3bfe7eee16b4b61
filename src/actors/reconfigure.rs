//! Giving a running engine a new config.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::blocking::off_task;
use super::engine_supervisor::{self, Wiring};
use super::{Engine, loader, scheduler};
use crate::api::{Code, Error, Reloaded};
use crate::config::{Config, Difference, Effect};
use crate::host::systemd;

const WRAPPER_PATIENCE: Duration = Duration::from_secs(20);
const MAX_WAITING_RELOADS: usize = 64;

/// Where the outcome of a reload that a client asked for goes.
pub type ReloadReply = oneshot::Sender<Result<Reloaded, Error>>;

impl Engine {
    /// Makes the caller the one who carries out the reloads that clients ask for.
    pub fn take_reloads(&self) -> mpsc::Receiver<ReloadReply> {
        let (sender, reloads) = mpsc::channel(MAX_WAITING_RELOADS);
        let _ = self.reloader().set(sender);
        reloads
    }

    pub(super) async fn reload(&self) -> Result<Reloaded, Error> {
        let (reply, outcome) = oneshot::channel();
        let reloader = self.reloader().get().ok_or_else(Error::interrupted)?;
        reloader.try_send(reply).map_err(|error| match error {
            TrySendError::Full(_) => Error::new(
                Code::Busy,
                "Too many reloads are waiting. Ask again in a moment.",
            ),
            TrySendError::Closed(_) => Error::interrupted(),
        })?;
        outcome.await.map_err(|_| Error::interrupted())?
    }

    /// Applies all of `config` that is the engine's, or else nothing. One call at a time.
    pub async fn reconfigure(
        &self,
        config: Config,
        template: Option<String>,
        difference: &Difference,
    ) -> Result<(), Error> {
        let mut wiring = self.wiring();
        if difference.has("cache.memory") {
            wiring.cache_cap = Wiring::cache_cap_of(&config);
        }
        (wiring.config, wiring.template) = (Arc::new(config), template.map(Arc::from));

        if difference.has("worker.wrapper") {
            try_wrapper(&wiring.config.worker.wrapper.0).await?;
        }
        if difference.needs(Effect::Models) || difference.has("cache.memory") {
            let (wiring, is_new) = (wiring.clone(), difference.has("model"));
            off_task(move || loader::try_default(&wiring, is_new)).await??;
        }
        if difference.needs(Effect::Engine) {
            return self.start_afresh(wiring, difference).await;
        }

        self.rewire(wiring.clone());
        // The loader goes first, since it makes the plans that the others ask for.
        self.loader()
            .send(loader::Message::Reconfigure(Box::new(wiring.clone())));
        self.scheduler().send(scheduler::Message::Reconfigure {
            config: Arc::clone(&wiring.config),
            replan: difference.needs(Effect::Plans),
        });
        let order = engine_supervisor::Reconfigure {
            config: wiring.config,
            new_workers: difference.needs(Effect::Workers),
            new_roster: difference.needs(Effect::Roster),
        };
        wiring
            .supervisor
            .send(engine_supervisor::Message::Reconfigure(order));
        Ok(())
    }

    async fn start_afresh(&self, wiring: Wiring, difference: &Difference) -> Result<(), Error> {
        let grace = wiring.config.limits.stop_grace;
        let (_hold, drained) = self.hold_requests();
        let keys = difference
            .keys(|effect| effect == Effect::Engine)
            .join(", ");
        log::info!("New requests wait while the engine is started afresh for {keys}.");
        if timeout(grace, drained).await.is_err() {
            let message = format!(
                "A change of {keys} has to wait for the running requests, and they did not end within {} s. Reload again when they have, or raise limits.stop_grace.",
                grace.as_secs_f32()
            );
            return Err(Error::new(Code::Busy, message));
        }
        self.replace_actors(wiring).await
    }
}

/// A wrapper that cannot start this program would leave the daemon with no worker at all.
async fn try_wrapper(wrapper: &[String]) -> Result<(), Error> {
    let [program, arguments @ ..] = wrapper else {
        return Ok(());
    };
    let mut trial = tokio::process::Command::new(program);
    trial
        .args(arguments)
        .args([&format!("/proc/{}/exe", std::process::id()), "--version"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .kill_on_drop(true);
    systemd::withhold_from(trial.as_std_mut());
    let why = match timeout(WRAPPER_PATIENCE, trial.status()).await {
        Ok(Ok(status)) if status.success() => return Ok(()),
        Ok(Ok(status)) => format!("it ended with {status}"),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("it took more than {} s", WRAPPER_PATIENCE.as_secs()),
    };
    Err(Error::bad_request(format!(
        "A worker cannot be started under {program}: {why}. Correct worker.wrapper."
    )))
}
