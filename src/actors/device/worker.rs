//! A worker as its device actor holds it: the process, the orders that it owes an answer to, and
//! the watch on its progress.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use pilotlight_kernels::gpu::Kind;
use ractor::ActorRef;
use tokio::sync::oneshot;

use super::link::Link;
use super::{Message, Process, exchange_failed};
use crate::actors::engine::lock;
use crate::actors::shared_file;
use crate::api::DeviceId;
use crate::config;
use crate::host::{Effort, Needs};
use crate::policy::{Cause, StageId, Task, Verdict, Watchdog};
use crate::worker::protocol::{Answer, News, Order, Setup};

/// Dropping it kills the process.
pub struct Worker {
    process: Process,
    link: Link,
    progress: Arc<File>,
    watchdog: Watchdog,
    compiling: bool,
    is_software: bool,
    /// For each ping that is unanswered, whoever wants its figure.
    pings: VecDeque<Option<oneshot::Sender<u64>>>,
    tries: VecDeque<oneshot::Sender<bool>>,
}

impl Worker {
    pub fn start(
        id: DeviceId,
        settings: &config::Worker,
        setup: Setup,
        alive: oneshot::Sender<()>,
        actor: &ActorRef<Message>,
    ) -> io::Result<Self> {
        let progress = shared_file::create("pilotlight-progress", size_of::<u64>() as u64)?;
        let told = actor.clone();
        let on_end = move |cause| drop(told.cast(Message::Ended(cause)));
        let (process, socket) =
            Process::start((Some(id), id.api()), &settings.wrapper.0, alive, on_end)?;
        let kind = match &setup {
            Setup::Gpu { card, .. } => Some(card.kind()),
            Setup::Cpu { .. } => None,
        };
        let mut worker = Self {
            process,
            link: Link::new(socket, actor)?,
            progress: Arc::new(progress),
            watchdog: Watchdog::new(settings.patience),
            compiling: false,
            is_software: kind == Some(Kind::Software),
            pings: VecDeque::new(),
            tries: VecDeque::new(),
        };
        if matches!((id, kind), (DeviceId::Vulkan(_), Some(Kind::Discrete))) {
            worker.watchdog.keep_card_awake();
        }
        let task = match setup {
            Setup::Cpu { .. } => Task::Ordinary,
            Setup::Gpu { .. } => Task::StartDriver,
        };
        let needs = settings.confine.then(|| Needs {
            driver: id.is_gpu(),
            writable: settings.writable.clone(),
        });
        worker.ask(
            &Order::Start(setup, needs),
            vec![Arc::clone(&worker.progress)],
            task,
        );
        Ok(worker)
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn unload(&mut self, stage: StageId) {
        self.link.send(&Order::Unload(stage), Vec::new());
        self.ping(None);
    }

    pub fn ask(&mut self, order: &Order, files: Vec<Arc<File>>, task: Task) {
        self.watchdog.asked(task);
        self.link.set_pace(self.watchdog.pace());
        self.link.send(order, files);
    }

    /// A card answers with its free memory, so this also keeps the status fresh.
    pub fn ping(&mut self, reply: Option<oneshot::Sender<u64>>) {
        self.pings.push_back(reply);
        self.ask(&Order::Ping, Vec::new(), Task::Ordinary);
    }

    pub fn try_memory(&mut self, bytes: u64, reply: oneshot::Sender<bool>) {
        self.tries.push_back(reply);
        self.ask(&Order::TryMemory(bytes), Vec::new(), Task::Ordinary);
    }

    pub fn hear(&mut self, answer: &Answer) {
        self.compiling = matches!(answer, Answer::News(News::Compiling(true)));
        match answer {
            Answer::News(News::DriverStarted) => self.watchdog.driver_started(),
            Answer::News(News::Unconfined(gap)) => log_once(gap),
            Answer::News(_) => {}
            _ => self.watchdog.answered(),
        }
        self.link.set_pace(self.watchdog.pace());
        if let Answer::Granted(granted) = answer
            && let Some(reply) = self.tries.pop_front()
        {
            let _ = reply.send(*granted);
        }
        if let Answer::Pong(free) = answer
            && let Some((reply, free)) = self.pings.pop_front().flatten().zip(*free)
        {
            let _ = reply.send(free);
        }
    }

    pub fn tick(&mut self) -> Result<(), Cause> {
        let mut counter = [0; size_of::<u64>()];
        self.progress
            .read_exact_at(&mut counter, 0)
            .map_err(exchange_failed)?;
        // Waiting for a slow disk is progress too. CPU time is not as a rule, since a driver spins
        // while it waits for a card that has hung. A software renderer has no card, and compiles
        // whenever it likes.
        let effort = Effort::of(self.process.id()).unwrap_or_default();
        let computes = self.compiling || self.is_software;
        let compiled = if computes { effort.user_time } else { 0 };
        let progress = u64::from_ne_bytes(counter).wrapping_add(effort.major_faults + compiled);
        match self.watchdog.tick(progress) {
            Verdict::Fine => {}
            Verdict::Ping => self.ping(None),
            Verdict::Hung(patience) => return Err(Cause::Hung(patience)),
        }
        Ok(())
    }
}

/// Every worker on one system has the same gaps.
fn log_once(gap: &str) {
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&TOLD).insert(gap.to_owned()) {
        log::info!("On this system, workers cannot wholly give up {gap}.");
    }
}
