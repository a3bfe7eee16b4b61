//! What a new config means for the devices.

use std::sync::Arc;
use std::time::Duration;

use super::State;
use super::record::Phase;
use crate::config::Config;
use crate::host::Cores;

pub struct Reconfigure {
    pub config: Arc<Config>,
    pub new_workers: bool,
    pub new_roster: bool,
}

impl State {
    pub(super) fn reconfigure(&mut self, order: Reconfigure) {
        let earlier = std::mem::replace(&mut self.config, order.config);
        if order.new_roster && !self.config.devices.cpu_only() {
            self.search_now();
        }
        if !order.new_workers {
            return;
        }
        self.cores = cores_of(&self.config);
        let kernels = self.config.cpu.kernels;
        for id in Vec::from_iter(self.devices.keys().copied()) {
            let record = self.record(id);
            if kernels != earlier.cpu.kernels {
                record.health.set_cap(kernels);
            }
            match &mut record.phase {
                Phase::Running(life) => {
                    life.dismissed = true;
                    life.actor.kill();
                }
                // The old settings may be why it failed.
                Phase::Waiting(_) => self.start_after(id, Duration::ZERO),
                Phase::Asleep => {}
            }
        }
    }
}

pub(super) fn cores_of(config: &Config) -> Cores {
    match config.cpu.threads {
        Some(threads) => Cores {
            ceiling: threads,
            threads,
            reason: "as configured".into(),
        },
        None => Cores::read(),
    }
}
