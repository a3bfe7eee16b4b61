//! The device actor. It owns one worker, and ends with it: any fault ends both.

mod link;
mod process;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use pilotlight_kernels::cpu::KernelSet;
use pilotlight_kernels::{Batch, StageSpec};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;

use super::blocking::off_task;
use super::{engine_supervisor, scheduler, shared_file};
use crate::host;
use crate::policy::{Cause, Loss, Notice, StageId, Verdict, Watchdog};
use crate::state::{Generation, ModelId};
use crate::worker::protocol::{Answer, Exchange, Order};
use link::Link;
use process::Process;

const VALUE_BYTES: usize = size_of::<f32>();

pub struct DeviceActor;

pub struct Arguments {
    pub generation: Generation,
    pub wrapper: Vec<String>,
    pub threads: usize,
    pub cap: Option<KernelSet>,
    pub supervisor: ActorRef<engine_supervisor::Message>,
    pub scheduler: ActorRef<scheduler::Message>,
    /// Kept until the worker has been reaped.
    pub alive: oneshot::Sender<()>,
}

pub enum Message {
    /// With the model's pages, and then its weight files.
    Load(StageId, StageSpec, Vec<Arc<File>>),
    Unload(ModelId),
    Run(StageId, Arc<Batch>, Vec<f32>),
    Answer(Answer),
    Ended(Cause),
    Tick,
}

pub struct State {
    generation: Generation,
    supervisor: ActorRef<engine_supervisor::Message>,
    scheduler: ActorRef<scheduler::Message>,
    /// Absent if it could not be started.
    worker: Option<Worker>,
    exchanges: HashMap<StageId, (Arc<File>, Exchange)>,
    worked: bool,
}

/// Dropping it kills the process.
struct Worker {
    process: Process,
    link: Link,
    progress: Arc<File>,
    watchdog: Watchdog,
}

impl Actor for DeviceActor {
    type Msg = Message;
    type State = State;
    type Arguments = Arguments;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        arguments: Arguments,
    ) -> Result<State, ActorProcessingErr> {
        let Arguments {
            generation,
            wrapper,
            threads,
            cap,
            supervisor,
            scheduler,
            alive,
        } = arguments;
        let start = || {
            let progress = Arc::new(shared_file::create(
                "pilotlight-progress",
                size_of::<u64>() as u64,
            )?);
            let (process, socket) = Process::start(&wrapper, alive, myself.clone())?;
            let mut worker = Worker {
                process,
                link: Link::new(socket, &myself)?,
                progress,
                watchdog: Watchdog::default(),
            };
            worker.ask(
                &Order::Start { threads, cap },
                vec![Arc::clone(&worker.progress)],
            );
            io::Result::Ok(worker)
        };
        // An error from here would be a spawn error. As a message it is a fault like any other.
        let worker = start()
            .map_err(|error| myself.cast(Message::Ended(Cause::NotStarted(error.to_string()))))
            .ok();
        Ok(State {
            generation,
            supervisor,
            scheduler,
            worker,
            exchanges: HashMap::new(),
            worked: false,
        })
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        state.handle(message).await.map_err(|cause| {
            state.worker = None;
            Loss {
                cause,
                worked: state.worked,
            }
            .into()
        })
    }
}

impl State {
    async fn handle(&mut self, message: Message) -> Result<(), Cause> {
        let Some(worker) = &mut self.worker else {
            return match message {
                Message::Ended(cause) => Err(cause),
                _ => Ok(()),
            };
        };
        match message {
            Message::Load(stage, spec, files) => {
                let layout = Exchange::of(&spec);
                let file = shared_file::create(
                    "pilotlight-exchange",
                    (layout.outbox.end * VALUE_BYTES) as u64,
                );
                let file = Arc::new(file.map_err(exchange_failed)?);
                worker.ask(
                    &Order::Load(stage, spec),
                    [Arc::clone(&file)].into_iter().chain(files).collect(),
                );
                self.exchanges.insert(stage, (file, layout));
            }
            Message::Unload(model) => {
                worker.link.send(&Order::Unload(model), Vec::new());
                self.exchanges.retain(|stage, _| stage.model != model);
            }
            Message::Run(stage, batch, input) => {
                let (file, layout) = self.exchanges.get(&stage).ok_or_else(unknown_stage)?;
                let offset = (layout.inbox.start * VALUE_BYTES) as u64;
                file.write_all_at(bytemuck::cast_slice(&input), offset)
                    .map_err(exchange_failed)?;
                worker.ask(&Order::Run(stage, batch), Vec::new());
            }
            Message::Answer(answer) => {
                worker.watchdog.answered();
                let pid = worker.process.id();
                self.pass_on(answer, pid).await?;
            }
            Message::Ended(cause) => return Err(cause),
            Message::Tick => worker.tick()?,
        }
        Ok(())
    }

    /// If the receiver has gone, the engine is restarting and this actor is about to be ended too.
    async fn pass_on(&mut self, answer: Answer, pid: u32) -> Result<(), Cause> {
        let generation = self.generation;
        let notice = match answer {
            Answer::Pong => return Ok(()),
            Answer::Ready(kernels) => {
                let _ = self.supervisor.cast(engine_supervisor::Message::Ready {
                    generation,
                    pid,
                    kernels,
                });
                return Ok(());
            }
            Answer::Loaded(stage, outcome) => Notice::Loaded(generation, stage, outcome),
            Answer::Ran(_, Err(fault)) => Notice::Stepped(generation, Err(fault)),
            Answer::Ran(stage, Ok(values)) => {
                self.worked = true;
                Notice::Stepped(generation, Ok(self.read_outbox(stage, values).await?))
            }
        };
        let _ = self.scheduler.cast(scheduler::Message::Notice(notice));
        Ok(())
    }

    async fn read_outbox(&self, stage: StageId, values: usize) -> Result<Vec<f32>, Cause> {
        /// Below this, copying takes less time than handing the work to another thread.
        const QUICK: usize = 1 << 20;
        let exchange = self
            .exchanges
            .get(&stage)
            .filter(|(_, layout)| values <= layout.outbox.len());
        let (file, layout) = exchange.ok_or_else(unknown_stage)?;
        let (file, offset) = (Arc::clone(file), (layout.outbox.start * VALUE_BYTES) as u64);
        let read = move || {
            let mut output = vec![0.0; values];
            file.read_exact_at(bytemuck::cast_slice_mut(&mut output), offset)
                .map(|()| output)
        };
        let output = if values <= QUICK {
            read()
        } else {
            off_task(read).await.map_err(io::Error::other).flatten()
        };
        output.map_err(exchange_failed)
    }
}

impl Worker {
    fn ask(&mut self, order: &Order, files: Vec<Arc<File>>) {
        self.watchdog.asked();
        self.link.send(order, files);
    }

    fn tick(&mut self) -> Result<(), Cause> {
        let mut counter = [0; size_of::<u64>()];
        self.progress
            .read_exact_at(&mut counter, 0)
            .map_err(exchange_failed)?;
        // Waiting for a slow disk is progress too.
        let page_faults = host::major_faults(self.process.id()).unwrap_or(0);
        match self
            .watchdog
            .tick(u64::from_ne_bytes(counter).wrapping_add(page_faults))
        {
            Verdict::Fine => {}
            Verdict::Ping => self.ask(&Order::Ping, Vec::new()),
            Verdict::Hung(patience) => return Err(Cause::Hung(patience)),
        }
        Ok(())
    }
}

fn exchange_failed(error: io::Error) -> Cause {
    Cause::Other(format!(
        "the memory shared with its worker failed ({error})"
    ))
}

fn unknown_stage() -> Cause {
    Cause::Other("its worker and the scheduler disagree about a stage".into())
}
