//! The search for GPUs. It loads drivers, so workers do it, and are then ended. Each API has its own,
//! so that a driver which crashes or hangs costs only its own cards.

use std::collections::BTreeMap;
use std::env;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use pilotlight_kernels::gpu::{Api, Card, HostCpu};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::blocking::off_task;
use super::device::{Process, read_answer, vulkan_cache};
use crate::config::Config;
use crate::host::{self, Cores, NvidiaDriver, ProvenCards, VulkanCache};
use crate::policy::{
    Cause, CudaFindings, Findings, Hiding, Roster, SearchError, TICK, Task, VulkanFindings,
};
use crate::worker::protocol::{Answer, Order, frame};

/// A timing takes a second or two, which is too long for every command. It is not kept for good,
/// since a machine that was busy may have spoilt it.
const SPEED_KEPT: Duration = Duration::from_secs(24 * 60 * 60);

/// What a search starts from.
#[derive(Clone, Default)]
pub struct Known {
    /// As the last roster has them.
    pub listed: Vec<Card>,
    /// These two are as in the findings.
    pub left_to_vulkan: Vec<String>,
    pub speeds: BTreeMap<String, Result<f64, String>>,
    /// It is to time nothing, which takes long and writes a file.
    pub hurried: bool,
}

pub struct Found {
    pub roster: Roster,
    pub speeds: BTreeMap<String, Result<f64, String>>,
    /// What is wrong with the file of cards that have worked here.
    pub file_trouble: Option<String>,
}

/// The workers of one search.
struct Scouts<'a> {
    config: &'a Config,
    alive: Arc<oneshot::Sender<()>>,
}

/// `alive` is dropped once the search has no worker.
pub async fn find(config: &Config, known: Known, alive: oneshot::Sender<()>) -> Found {
    let scouts = Scouts {
        config,
        alive: Arc::new(alive),
    };
    let (mask, hiding) = (mask(), hiding());
    // These are the usual ways to hide every card. Then even a broken driver is of no concern.
    let (cuda, vulkan) = join(
        scouts.list(Api::Cuda, matches!(mask.as_deref(), Some("" | "-1"))),
        scouts.list(Api::Vulkan, hiding == Hiding::All),
    )
    .await;
    // After the search, since a driver makes its device files when it starts.
    let file = ProvenCards::new(config.state_dir());
    let proven_file = file.path();
    let reading = off_task(move || (host::displays(), NvidiaDriver::read(), file.read()));
    let (bus, driver, proven) = reading.await.unwrap_or((Vec::new(), None, Ok(Vec::new())));
    let file_trouble = proven.as_ref().err().map(ToString::to_string);
    let mut findings = Findings {
        cuda: CudaFindings {
            cards: cuda,
            driver,
            mask,
            left_to_vulkan: known.left_to_vulkan,
        },
        vulkan: VulkanFindings {
            cards: vulkan,
            hiding,
            speeds: known.speeds,
        },
        bus,
        proven: proven.unwrap_or_default(),
        proven_file,
    };
    for card in Roster::new(&config.devices, &findings, &known.listed).untimed {
        let speed = scouts.time(&card, known.hurried).await;
        findings
            .vulkan
            .speeds
            .extend(speed.map(|speed| (card.uuid, speed)));
    }
    let roster = Roster::new(&config.devices, &findings, &known.listed);
    Found {
        roster,
        speeds: findings.vulkan.speeds,
        file_trouble,
    }
}

pub fn mask() -> Option<String> {
    env::var_os("CUDA_VISIBLE_DEVICES").map(|mask| mask.to_string_lossy().into_owned())
}

pub fn hiding() -> Hiding {
    const DISABLE: &str = "VK_LOADER_DRIVERS_DISABLE";
    const SELECT: &str = "VK_LOADER_DRIVERS_SELECT";
    let value = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    // The loader lets a selection overrule what is disabled.
    if value(DISABLE).is_some_and(|it| it == "*" || it == "~all~") && value(SELECT).is_none() {
        return Hiding::All;
    }
    let mut names = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", SELECT, DISABLE].into_iter();
    (names.find(|name| value(name).is_some())).map_or(Hiding::None, Hiding::Some)
}

impl Scouts<'_> {
    async fn list(&self, api: Api, hidden: bool) -> Result<Vec<Card>, SearchError> {
        if hidden {
            return Ok(Vec::new());
        }
        match self.ask(api, Order::Discover(api)).await {
            Ok(Answer::Cards(cards)) => cards.map_err(SearchError::Driver),
            outcome => Err(SearchError::Worker(outcome.err().unwrap_or_else(nonsense))),
        }
    }

    /// An integrated GPU's speed, where the CPU's is 1.
    async fn time(&self, card: &Card, hurried: bool) -> Option<Result<f64, String>> {
        let host = HostCpu {
            threads: (self.config.cpu.threads).unwrap_or_else(|| Cores::read().threads),
            cap: self.config.cpu.kernels,
        };
        let key = format!("{} {:?} {host:?}", env!("CARGO_PKG_VERSION"), card.reach);
        let name = format!("{}.speed", card.uuid);
        let file = || Some(VulkanCache::new(&vulkan_cache()?, &name, [key.as_bytes()]));
        let kept = file();
        if let Ok(Some(speed)) = off_task(move || kept_speed(&kept?)).await {
            return Some(Ok(speed));
        }
        if hurried {
            return None;
        }
        let speed = match self.ask(card.api(), Order::Race(card.clone(), host)).await {
            Ok(Answer::Raced(speed)) => speed,
            outcome => Err(outcome.err().unwrap_or_else(nonsense).to_string()),
        };
        if let (Ok(speed), Some(file)) = (speed.clone(), file()) {
            let _ = off_task(move || file.write(&speed.to_le_bytes())).await;
        }
        Some(speed)
    }

    /// Gives a worker of its own one order.
    async fn ask(&self, api: Api, order: Order) -> Result<Answer, Cause> {
        let ((end, ended), (own_life, reaped)) = (oneshot::channel(), oneshot::channel());
        let alive = Arc::clone(&self.alive);
        tokio::spawn(async move { drop((reaped.await, alive)) });
        let on_end = move |cause| drop(end.send(cause));
        let worker = &self.config.worker;
        let (_process, socket) =
            Process::start((None, Some(api)), &worker.wrapper.0, own_life, on_end)
                .map_err(|error| Cause::NotStarted(error.to_string()))?;
        let patience = Duration::from_secs(Task::StartDriver.patience(worker.patience).into());
        match tokio::time::timeout(patience, exchange(socket, &order)).await {
            Ok(Ok(answer)) => Ok(answer),
            // The socket closes just before the exit status is known, and that says more.
            Ok(Err(error)) => Err(match tokio::time::timeout(TICK, ended).await {
                Ok(Ok(cause)) => cause,
                _ => Cause::Ended(format!("stopped answering ({error})")),
            }),
            Err(_) => Err(Cause::Hung(patience)),
        }
    }
}

fn kept_speed(file: &VulkanCache) -> Option<f64> {
    file.age().filter(|age| *age < SPEED_KEPT)?;
    Some(f64::from_le_bytes(file.read()?.try_into().ok()?))
}

async fn exchange(socket: std::os::unix::net::UnixStream, order: &Order) -> io::Result<Answer> {
    socket.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
    writer.write_all(&frame(order)).await?;
    read_answer(&mut BufReader::new(reader)).await
}

fn nonsense() -> Cause {
    Cause::Ended("sent nonsense".into())
}
