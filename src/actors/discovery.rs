//! The search for GPUs. It loads the driver, so a worker does it, and is then ended.

use std::io;
use std::time::Duration;

use pilotlight_kernels::cuda::{self, Card};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::blocking::off_task;
use super::device::{Process, read_answer};
use crate::config::Config;
use crate::host::{self, NvidiaDriver, ProvenCards};
use crate::policy::{Cause, Findings, SearchError, TICK, Task};
use crate::worker::protocol::{Answer, Order, frame};

/// `alive` is dropped once the search has no worker. Also gives what is wrong with the file of
/// cards that have worked here.
pub async fn find(config: &Config, alive: oneshot::Sender<()>) -> (Findings, Option<String>) {
    let mask = mask();
    let cards = match mask.as_deref() {
        // The usual ways to hide every card. Then even a broken driver is of no concern.
        Some("" | "-1") => Ok(Ok(Vec::new())),
        _ => search(config, alive).await,
    };
    // After the search, since a driver makes its device files when it starts.
    let file = ProvenCards::new(config.state_dir());
    let proven_file = file.path();
    let reading = off_task(move || (host::nvidia_cards(), NvidiaDriver::read(), file.read()));
    let (bus, driver, proven) = reading.await.unwrap_or((Vec::new(), None, Ok(Vec::new())));
    let file_trouble = proven.as_ref().err().map(ToString::to_string);
    let findings = Findings {
        cards: cards
            .map_err(SearchError::Worker)
            .and_then(|cards| cards.map_err(SearchError::Driver)),
        bus,
        driver,
        mask,
        proven: proven.unwrap_or_default(),
        proven_file,
    };
    (findings, file_trouble)
}

pub fn mask() -> Option<String> {
    std::env::var_os("CUDA_VISIBLE_DEVICES").map(|mask| mask.to_string_lossy().into_owned())
}

async fn search(
    config: &Config,
    alive: oneshot::Sender<()>,
) -> Result<Result<Vec<Card>, cuda::Error>, Cause> {
    let (end, ended) = oneshot::channel();
    let on_end = move |cause| drop(end.send(cause));
    let (_process, socket) = Process::start(None, &config.worker.wrapper.0, alive, on_end)
        .map_err(|error| Cause::NotStarted(error.to_string()))?;
    let patience = Duration::from_secs(Task::StartDriver.patience(config.worker.patience).into());
    match tokio::time::timeout(patience, ask(socket)).await {
        Ok(Ok(cards)) => Ok(cards),
        // The socket closes just before the exit status is known, and that says more.
        Ok(Err(error)) => Err(match tokio::time::timeout(TICK, ended).await {
            Ok(Ok(cause)) => cause,
            _ => Cause::Ended(format!("stopped answering ({error})")),
        }),
        Err(_) => Err(Cause::Hung(patience)),
    }
}

async fn ask(socket: std::os::unix::net::UnixStream) -> io::Result<Result<Vec<Card>, cuda::Error>> {
    socket.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
    writer.write_all(&frame(&Order::Discover)).await?;
    match read_answer(&mut BufReader::new(reader)).await? {
        Answer::Cards(cards) => Ok(cards),
        _ => Err(io::Error::other("it sent nonsense")),
    }
}
