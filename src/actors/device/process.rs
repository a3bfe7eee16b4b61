//! Starting, killing and reaping a worker process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use pilotlight_kernels::gpu::Api;
use rustix::process::{Pid, Signal};
use tokio::process::Command;
use tokio::sync::oneshot;

use crate::api::DeviceId;
use crate::host;
use crate::policy::Cause;
use crate::worker::protocol;

/// Dropping it kills the process. A task reaps it, which for a process stuck in a driver may be
/// never; nothing else waits for that.
pub struct Process {
    id: u32,
    _kill_on_drop: oneshot::Sender<()>,
}

impl Process {
    /// Gives the daemon's end of the worker's socket too. `alive` is dropped once it is reaped.
    ///
    /// The parent-death signal follows the calling *thread*, so this must run on one of the
    /// runtime's own threads, which last as long as the daemon.
    pub fn start(
        (device, api): (Option<DeviceId>, Option<Api>),
        wrapper: &[String],
        alive: oneshot::Sender<()>,
        on_end: impl FnOnce(Cause) + Send + 'static,
    ) -> io::Result<(Self, UnixStream)> {
        // Through /proc, so that an upgrade on disk cannot mix versions.
        let mut command;
        if let [program, arguments @ ..] = wrapper {
            command = Command::new(program);
            command
                .args(arguments)
                .arg(format!("/proc/{}/exe", std::process::id()));
        } else {
            command = Command::new("/proc/self/exe");
            command.arg0("pilotlight");
        }
        host::systemd::withhold_from(command.as_std_mut());
        command.envs(api.into_iter().flat_map(super::drivers::environment));
        let (ours, theirs) = UnixStream::pair()?;
        // A group of its own keeps Ctrl-C from it, and lets a wrapper's children be killed with it.
        command
            .arg(protocol::COMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .process_group(0);
        // A command's own daemon has no log, and leaves the worker its standard error.
        if log::max_level() != log::LevelFilter::Off {
            command.stderr(Stdio::piped());
        }
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(
                    Signal::KILL,
                ))?)
            });
        }
        let mut child = command.spawn().map_err(|error| match wrapper.first() {
            Some(program) => io::Error::other(format!("worker.wrapper names {program}: {error}")),
            None => error,
        })?;
        let id = child
            .id()
            .ok_or_else(|| io::Error::other("it has no process id"))?;

        if let Some(words) = child.stderr.take() {
            tokio::spawn(super::stderr::relay(words, device));
        }

        let (kill_on_drop, dropped) = oneshot::channel();
        tokio::spawn(async move {
            tokio::select! {
                status = child.wait() => on_end(cause_of(status)),
                _ = dropped => {
                    // It has not been reaped, so the id is still its own.
                    if let Some(group) = Pid::from_raw(id as i32) {
                        let _ = rustix::process::kill_process_group(group, Signal::KILL);
                    }
                    let _ = child.kill().await;
                }
            }
            drop(alive);
        });
        Ok((
            Self {
                id,
                _kill_on_drop: kill_on_drop,
            },
            ours,
        ))
    }

    pub fn id(&self) -> u32 {
        self.id
    }
}

fn cause_of(status: io::Result<ExitStatus>) -> Cause {
    let status = match status {
        Ok(status) => status,
        Err(error) => return Cause::Ended(format!("cannot be watched ({error})")),
    };
    match status.signal().and_then(Signal::from_named_raw) {
        Some(Signal::ILL) => Cause::IllegalInstruction,
        Some(Signal::KILL) => {
            Cause::Ended("was killed (SIGKILL), by someone or for lack of memory".into())
        }
        Some(Signal::BUS) => Cause::Ended(
            "could not read a model file (SIGBUS), which has shrunk or is on a failing disk".into(),
        ),
        _ => Cause::Ended(format!("ended ({status})")),
    }
}
