//! Telling the scheduler, the log and the history why a device is down.

use super::{Message, State, now};
use crate::actors::blocking::off_task;
use crate::actors::scheduler::{self, Condition};
use crate::actors::supervisor::when;
use crate::api::{DeviceId, DeviceState, DeviceStatus, Happening, driver_code};
use crate::host::NvidiaDriver;
use crate::policy::{Case, Cause, Doubt, Loss};

const BLOCKED: &str = "two of its workers are stuck in the driver and cannot be ended, so no more are started; the card has probably fallen off the bus (see dmesg, where NVIDIA's driver calls that Xid 79), so reboot";

impl State {
    /// With `at_start`, the worker never got ready.
    pub(super) fn lost(&mut self, id: DeviceId, loss: Loss, at_start: bool) {
        let confined = self.config.worker.confine;
        let record = self.record(id);
        record.faults = record.faults.saturating_add(1);
        let healthy = record.end_health();
        let wait = record.health.lost(&loss, healthy);
        let state = match record.health.unavailable() {
            true => DeviceState::Unavailable,
            false => DeviceState::Restarting,
        };
        record.arrival = None;
        let changed =
            !record.relapsed && record.trouble.as_ref().is_none_or(|(was, _)| *was != state);
        record.relapsed |= id.is_gpu() && !at_start && !loss.worked && !wait.is_zero();
        let doubt = loss.cause.doubt();
        let case = match (record.case.take(), loss.cause) {
            // The wrong numbers may differ each time, and that is no new reason.
            (
                Some(
                    last @ Case {
                        cause: Cause::Wrong(_),
                        ..
                    },
                ),
                Cause::Wrong(_),
            ) => last,
            (_, cause) => Case {
                cause,
                at_start,
                confined,
            },
        };
        let reason = record.explain(&case);
        record.case = Some(case);
        self.report_lost(id, state, reason.clone(), doubt);
        if self
            .history
            .add(now(), id, Happening::Failed, Some(reason.clone()))
            || changed
        {
            let later = match state {
                DeviceState::Unavailable => {
                    ", and until it works; `pilotlight status` shows each try"
                }
                _ => "",
            };
            log::warn!(
                device:% = id, error_code:% = code_in(&reason); "{id} {}: {reason}. It starts again {}{later}.",
                verb(state),
                when(wait)
            );
        }
        self.start_after(id, wait);
        self.examine(id);
        if at_start && state == DeviceState::Unavailable {
            self.leave_to_vulkan(id);
        }
    }

    /// Failover does not wait for this: the facts may be slow to read.
    fn examine(&mut self, id: DeviceId) {
        if !id.is_gpu() || std::mem::replace(&mut self.record(id).examining, true) {
            return;
        }
        let myself = self.myself.clone();
        tokio::spawn(async move {
            let driver = off_task(NvidiaDriver::read).await.unwrap_or_default();
            let _ = myself.cast(Message::Examined(id, driver));
        });
    }

    pub(super) fn examined(&mut self, id: DeviceId, driver: Option<NvidiaDriver>) {
        let record = self.record(id);
        record.examining = false;
        record.driver = driver.filter(|_| record.case.is_some());
        self.reconsider(id);
    }

    /// Gives a better reason for the last loss, if one is known by now.
    pub(super) fn reconsider(&mut self, id: DeviceId) {
        let record = &self.devices[&id];
        let (Some(case), Some((state, old))) = (&record.case, record.trouble.clone()) else {
            return;
        };
        let reason = record.explain(case);
        if reason == old {
            return;
        }
        self.report_lost(id, state, reason.clone(), Doubt::None);
        self.history.retract(id, &old);
        if self
            .history
            .add(now(), id, Happening::Failed, Some(reason.clone()))
        {
            log::warn!(device:% = id, error_code:% = code_in(&reason); "{id} {}: {reason}.", verb(state));
        }
    }

    pub(super) fn block(&mut self, id: DeviceId) {
        let record = self.record(id);
        record.case = None;
        if record
            .trouble
            .as_ref()
            .is_none_or(|(_, reason)| reason != BLOCKED)
        {
            self.report_lost(id, DeviceState::Unavailable, BLOCKED.into(), Doubt::None);
            if self
                .history
                .add(now(), id, Happening::Failed, Some(BLOCKED.into()))
            {
                log::warn!(device:% = id; "{id} is unavailable: {BLOCKED}.");
            }
        }
    }

    pub(super) fn report_lost(
        &mut self,
        id: DeviceId,
        state: DeviceState,
        reason: String,
        doubt: Doubt,
    ) {
        let record = self.record(id);
        record.trouble = Some((state, reason.clone()));
        let status = DeviceStatus {
            reason: Some(reason),
            ..record.status(state)
        };
        self.tell(scheduler::Message::Device(status, Condition::Lost(doubt)));
    }
}

/// For the journal's field, which is left out if empty.
pub(super) fn code_in(reason: &str) -> String {
    driver_code(reason).map_or_else(String::new, |code| code.to_string())
}

fn verb(state: DeviceState) -> &'static str {
    match state {
        DeviceState::Unavailable => "is unavailable",
        _ => "was lost",
    }
}
