//! The worker's main loop.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use memmap2::{Advice, Mmap, MmapMut, MmapRaw};
use pilotlight_kernels::gpu;
use pilotlight_kernels::{Backend, Batch, Fault, Memory, Pages, Stage, StageSpec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::Signal;

use super::device::Device;
use super::protocol::{Answer, Exchange, Failure, MAX_FILES, News, Order, frame};
use super::self_test::Setback;
use crate::host;
use crate::policy::StageId;

/// Serves the daemon on standard input until it hangs up.
pub fn run() -> io::Result<()> {
    // The daemon has set this for its own child, but a wrapper may have forked since.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // Both are courtesies: a name in `top`, and being the first to go when memory runs out.
    let _ = rustix::thread::set_name(c"pilotlight-work");
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    serve(&UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))
}

fn serve(mut daemon: &UnixStream) -> io::Result<()> {
    let (setup, needs, files) = match receive(daemon)? {
        Some((Order::Start(setup, needs), files)) => (setup, needs, files),
        // Not confined: it reads nothing from outside, and at its first start a driver may run the
        // setuid nvidia-modprobe to make its device files.
        Some((Order::Discover(api), _)) => {
            return daemon.write_all(&frame(&Answer::Cards(gpu::discover(api))));
        }
        Some((Order::Race(card, host), _)) => {
            let speed = super::race::speed_of(&card, host).map_err(|error| error.to_string());
            return daemon.write_all(&frame(&Answer::Raced(speed)));
        }
        _ => return Ok(()),
    };
    let caches = super::compiled::folders(&setup);
    for gap in needs.iter().flat_map(|it| host::confine(it, &caches)) {
        daemon.write_all(&frame(&Answer::News(News::Unconfined(gap))))?;
    }
    let counter = files
        .first()
        .ok_or_else(|| io::Error::other("no progress counter came"))?;
    let opened = Device::open(setup, counter, daemon)?;
    let mut device = match opened {
        Ok(device) => device,
        Err(error) => return give_up(daemon, Failure::Driver(error)),
    };
    let readiness = match device.get_ready() {
        Ok(readiness) => readiness,
        Err(failure) => return give_up(daemon, failure),
    };
    device.save_compiled();
    daemon.write_all(&frame(&Answer::Ready(readiness)))?;

    let mut stages = HashMap::<StageId, Loaded>::new();
    while let Some((order, files)) = receive(daemon)? {
        let answer = match order {
            Order::Discover(_) | Order::Race(..) | Order::Start(..) => {
                return Err(io::Error::other("told to start twice"));
            }
            Order::Load(id, spec) => match device.backend_for(&spec) {
                Ok(backend) => {
                    let loaded = Loaded::new(backend, spec, &files);
                    if loaded.is_ok() {
                        device.save_compiled();
                    }
                    Answer::Loaded(id, loaded.map(|loaded| drop(stages.insert(id, loaded))))
                }
                Err(Setback::OutOfMemory) => Answer::Loaded(id, Err(Fault::OutOfMemory)),
                Err(Setback::Failed(failure)) => Answer::Failed(failure),
            },
            Order::Unload(id) => {
                stages.remove(&id);
                continue;
            }
            Order::Run(id, batch) => {
                let stage = stages
                    .get_mut(&id)
                    .ok_or_else(|| io::Error::other("told to run an unknown stage"))?;
                Answer::Ran(id, stage.run(&batch))
            }
            Order::Check => device
                .check()
                .map_or_else(Answer::Failed, |()| Answer::Checked),
            Order::TryMemory(bytes) => device
                .grants(bytes)
                .map_or_else(Answer::Failed, Answer::Granted),
            Order::Ping => device
                .free_memory()
                .map_or_else(Answer::Failed, Answer::Pong),
        };
        match answer {
            Answer::Failed(failure) => return give_up(daemon, failure),
            Answer::Loaded(_, Err(Fault::Device(error)))
            | Answer::Ran(_, Err(Fault::Device(error))) => {
                return give_up(daemon, Failure::Driver(error));
            }
            answer => daemon.write_all(&frame(&answer))?,
        }
    }
    Ok(())
}

/// Reports a card's failure, and waits to be killed. News of an exit could overtake the report, and
/// freeing anything would call the driver again.
fn give_up(mut daemon: &UnixStream, failure: Failure) -> io::Result<()> {
    daemon.write_all(&frame(&Answer::Failed(failure)))?;
    io::copy(&mut daemon, &mut io::sink()).map(drop)
}

struct Loaded {
    spec: StageSpec,
    stage: Box<dyn Stage>,
    exchange: MmapMut,
}

impl Loaded {
    fn new(backend: &dyn Backend, spec: StageSpec, files: &[File]) -> Result<Self, Fault> {
        let [exchange, pages, weights @ ..] = files else {
            return Err(Fault::Invalid("too few files".into()));
        };
        let unmappable = |error| Fault::Invalid(format!("a file that cannot be mapped ({error})"));
        let memory = Memory {
            files: weights
                .iter()
                .map(map_weights)
                .collect::<Result<_, _>>()
                .map_err(unmappable)?,
            pages: Pages::new(
                MmapRaw::map_raw(pages).map_err(unmappable)?,
                spec.program.page_layout(),
            ),
        };
        // SAFETY: the daemon touches the exchange only between an answer and the next order.
        let exchange = unsafe { MmapMut::map_mut(exchange) }.map_err(unmappable)?;
        Ok(Self {
            stage: backend.compile(spec.clone(), memory)?,
            spec,
            exchange,
        })
    }

    fn run(&mut self, batch: &Batch) -> Result<usize, Fault> {
        let StageSpec { program, cuts, .. } = &self.spec;
        let values: &mut [f32] = bytemuck::cast_slice_mut(&mut self.exchange);
        let (inbox, outbox) = values.split_at_mut(Exchange::of(&self.spec).outbox.start);
        let input = &inbox[..batch.tokens() * program.crossing_width(cuts.start)];
        let output =
            &mut outbox[..program.output_values(cuts.end, batch.tokens(), batch.outputs())];
        self.stage.run(batch, input, output)?;
        Ok(output.len())
    }
}

fn map_weights(file: &File) -> io::Result<Arc<dyn AsRef<[u8]> + Send + Sync>> {
    // SAFETY: someone may still change or cut the file. Any bytes are valid weights, and the SIGBUS
    // that follows a cut ends only this process, which is why only workers map.
    let weights = unsafe { Mmap::map(file) }?;
    // Not every kernel or file system has huge pages to give.
    let _ = weights.advise(Advice::HugePage);
    Ok(Arc::new(weights))
}

/// The next order and its files, or nothing if the daemon has hung up.
fn receive(mut daemon: &UnixStream) -> io::Result<Option<(Order, Vec<File>)>> {
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            daemon,
            &mut [IoSliceMut::new(&mut length)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    if received.bytes == 0 {
        return Ok(None);
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            files.extend(descriptors.map(File::from));
        }
    }
    daemon.read_exact(&mut length[received.bytes..])?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    daemon.read_exact(&mut body)?;
    Ok(Some((
        postcard::from_bytes(&body).map_err(io::Error::other)?,
        files,
    )))
}
