//! The [`Driver`] over Vulkan. Commands gather on the host, and go to the card when they are enough
//! for one submission, or when somebody waits.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ash::vk;

use super::Error;
use super::commands::{ALL_ARGUMENT_BYTES, Bindings, Command, Commands, Dispatch, parts};
use super::device::Device;
use super::memory::{Buffers, Place};
use super::pipelines::Pipelines;
use super::queue::{Queue, Recorded};
use crate::gpu::driver::{Address, Driver, Event, Graph, Grid, READING_WORK, Report, Waiting};
use crate::gpu::kernel::Kernel;
use crate::gpu::{self, Activity, Kind};

/// Drivers limit an allocation to between 1 and 4 GiB, and smaller ones find room more easily.
const PIECE_BYTES: usize = 256 << 20;
/// The work of copying a byte across one lane of the bus.
const COPYING_WORK: usize = 256;

pub struct Context {
    /// First, since it waits for the card as it is dropped.
    queue: RefCell<Queue>,
    pending: RefCell<Commands>,
    /// The command buffers so far, while a graph is being recorded.
    captured: RefCell<Option<Vec<Recorded>>>,
    /// Once commands have been lost, nothing that follows them can be trusted.
    failure: RefCell<Option<Error>>,
    buffers: RefCell<Buffers>,
    bindings: Bindings,
    pipelines: RefCell<Pipelines>,
    device: Rc<Device>,
    report: Report,
}

impl Context {
    pub fn new(device: Device, report: Report) -> Result<Self, Error> {
        let device = Rc::new(device);
        let (pipelines, mut buffers) = (Pipelines::new(&device)?, Buffers::new(&device));
        let arguments = buffers.allocate_regardless(ALL_ARGUMENT_BYTES as u64)?;
        let bindings = Bindings {
            layout: pipelines.layout,
            arguments: (arguments, buffers.on_card(arguments, 0)),
        };
        Ok(Self {
            queue: RefCell::new(Queue::new(&device)?),
            pending: RefCell::default(),
            captured: RefCell::default(),
            failure: RefCell::default(),
            buffers: RefCell::new(buffers),
            bindings,
            pipelines: RefCell::new(pipelines),
            device,
            report,
        })
    }

    /// The work of one submission. The kernel resets a card that spends seconds on one, and some of
    /// Intel's after 640 ms; this much is meant to take the slowest of its kind about a tenth of that.
    fn most_work(&self) -> usize {
        match self.device.physical.card.kind() {
            Kind::Discrete => 1 << 35,
            Kind::Integrated => 1 << 32,
            Kind::Software => 1 << 30,
        }
    }

    fn push(&self, command: Command, work: usize) -> Result<(), Error> {
        let pending = self.pending.borrow();
        let enough = pending.is_full() || pending.work + work > self.most_work();
        drop(pending);
        if enough {
            self.flush()?;
        }
        self.pending.borrow_mut().push(command, work);
        Ok(())
    }

    fn copy(&self, from: Place, to: Place, bytes: u64) -> Result<(), Error> {
        let most = self.most_work() / COPYING_WORK;
        for done in (0..bytes).step_by(most) {
            let [from, to] = [from, to].map(|place| Place {
                offset: place.offset + done,
                ..place
            });
            let bytes = (bytes - done).min(most as u64);
            self.push(
                Command::Copy { from, to, bytes },
                bytes as usize * COPYING_WORK,
            )?;
        }
        Ok(())
    }

    /// Ends a submission: it goes to the card, or into the graph that is being recorded.
    fn flush(&self) -> Result<(), Error> {
        let commands = self.pending.take();
        if commands.is_empty() {
            return Ok(());
        }
        let (mut queue, bindings) = (self.queue.borrow_mut(), &self.bindings);
        if let Some(captured) = &mut *self.captured.borrow_mut() {
            let again = vk::CommandBufferUsageFlags::empty();
            // SAFETY: memory waits for the queue before it is freed, which leaves nothing pending.
            captured.push(unsafe { queue.record(&commands, bindings, again) }?);
            return Ok(());
        }
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        // SAFETY: as above, and the buffer has just been recorded.
        self.unless_failed(|| unsafe {
            let buffer = queue.record(&commands, bindings, once)?;
            let submitted = queue.submit(&buffer);
            queue.give_back(&buffer);
            submitted
        })
    }

    fn unless_failed(&self, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        if let Some(failure) = &*self.failure.borrow() {
            return Err(failure.clone());
        }
        work().map_err(|error| self.fail(error))
    }

    fn fail(&self, error: Error) -> Error {
        let error = match error.is_out_of_memory() {
            true => Error::Dropped(Box::new(error)),
            false => error,
        };
        self.failure.replace(Some(error.clone()));
        error
    }

    /// Each submission that ends is a sign of life, however long the whole wait.
    fn wait_for(&self, submission: u64) -> Result<(), Error> {
        let mut queue = self.queue.borrow_mut();
        while queue.finished < submission.min(queue.submitted) {
            // What was submitted before a failure still runs, and must end before memory is freed.
            queue.finish_one().map_err(|error| self.fail(error))?;
            (self.report)(Activity::Worked);
        }
        self.unless_failed(|| Ok(()))
    }
}

impl Driver for Context {
    fn bind(&self) -> Result<(), gpu::Error> {
        Ok(())
    }

    /// It gives the card something to do, which shows that it is there, and keeps amdgpu from taking
    /// it for idle.
    fn free_memory(&self) -> Result<u64, gpu::Error> {
        self.clear(self.bindings.arguments.0, size_of::<u32>())?;
        self.wait()?;
        Ok(self
            .buffers
            .borrow()
            .free_bytes()
            .map(|(_, bytes)| bytes)
            .sum())
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES.min(self.device.physical.largest_allocation as usize)
    }

    fn allocate(&self, bytes: usize) -> Result<Address, gpu::Error> {
        let address = self.buffers.borrow_mut().allocate(bytes as u64)?;
        // The kernel may clear it first.
        (self.report)(Activity::Worked);
        Ok(address)
    }

    unsafe fn free(&self, address: Address) {
        self.buffers.borrow_mut().free(address);
    }

    fn pin(&self, bytes: usize) -> Result<*mut u8, gpu::Error> {
        Ok(self.buffers.borrow_mut().pin(bytes as u64)?)
    }

    unsafe fn unpin(&self, start: *mut u8) {
        self.buffers.borrow_mut().unpin(start);
    }

    unsafe fn copy_up(&self, to: Address, from: *mut u8, bytes: usize) -> Result<(), gpu::Error> {
        let (buffers, bytes) = (self.buffers.borrow(), bytes as u64);
        if bytes > 0 {
            self.copy(
                buffers.on_host(from, bytes),
                buffers.on_card(to, bytes),
                bytes,
            )?;
        }
        Ok(())
    }

    unsafe fn copy_down(&self, to: *mut u8, from: Address, bytes: usize) -> Result<(), gpu::Error> {
        let (buffers, bytes) = (self.buffers.borrow(), bytes as u64);
        if bytes > 0 {
            self.copy(
                buffers.on_card(from, bytes),
                buffers.on_host(to, bytes),
                bytes,
            )?;
        }
        Ok(())
    }

    fn clear(&self, address: Address, bytes: usize) -> Result<(), gpu::Error> {
        let (work, bytes) = (bytes * READING_WORK, bytes as u64);
        let at = self.buffers.borrow().on_card(address, bytes);
        Ok(self.push(Command::Clear { at, bytes }, work)?)
    }

    fn load(&self, kernel: Kernel) -> Result<(), gpu::Error> {
        let mut pipelines = self.pipelines.borrow_mut();
        if pipelines.get(kernel).is_none() {
            (self.report)(Activity::Compiling);
            pipelines.compile(kernel)?;
            (self.report)(Activity::Worked);
        }
        Ok(())
    }

    /// A launch with too much work for one submission is divided, but not so finely that a part would
    /// leave the card idle: fewer blocks would take no less time.
    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u8]) -> Result<(), gpu::Error> {
        let pipeline = self.pipelines.borrow().get(kernel);
        let pipeline = pipeline.expect("a stage loads every kernel that it launches");
        let each = (grid.work / grid.blocks.iter().product::<usize>().max(1)).max(1);
        let fewest = 4 * self.device.physical.card.multiprocessors as usize;
        for part in parts(grid.blocks, (self.most_work() / each).max(fewest)) {
            let dispatch = Dispatch {
                pipeline,
                grid: grid.blocks,
                part,
            };
            let work = each * part.blocks.iter().product::<usize>();
            self.push(Command::Dispatch(dispatch, arguments), work)?;
        }
        Ok(())
    }

    fn submit(&self) -> Result<(), gpu::Error> {
        Ok(self.flush()?)
    }

    fn wait(&self) -> Result<(), gpu::Error> {
        let flushed = self.flush();
        Ok(self.wait_for(u64::MAX).and(flushed)?)
    }

    fn event(self: Rc<Self>, _: Waiting) -> Result<Box<dyn Event>, gpu::Error> {
        Ok(Box::new(Mark {
            context: self,
            submission: Cell::new(0),
        }))
    }

    fn begin_capture(&self) -> Result<(), gpu::Error> {
        self.flush()?;
        self.captured.replace(Some(Vec::new()));
        Ok(())
    }

    fn end_capture(self: Rc<Self>) -> Result<Box<dyn Graph>, gpu::Error> {
        let flushed = self.flush();
        let recording = Recording {
            buffers: self.captured.take().unwrap_or_default(),
            last_submission: Cell::new(0),
            context: self,
        };
        flushed?;
        Ok(Box::new(recording))
    }

    fn take_compiled(&self) -> Option<Vec<u8>> {
        self.pipelines.borrow_mut().take_cache()
    }

    unsafe fn restore_compiled(&self, compiled: &[u8]) {
        // SAFETY: the caller vouches for it.
        unsafe { self.pipelines.borrow_mut().restore_cache(compiled) }
    }
}

/// It stands for the whole submission that it falls in, so marks cost the card nothing.
struct Mark {
    context: Rc<Context>,
    submission: Cell<u64>,
}

impl Event for Mark {
    fn record(&self) -> Result<(), gpu::Error> {
        let pending = !self.context.pending.borrow().is_empty();
        let submitted = self.context.queue.borrow().submitted;
        self.submission.set(submitted + u64::from(pending));
        Ok(())
    }

    fn wait(&self) -> Result<(), gpu::Error> {
        self.context.flush()?;
        Ok(self.context.wait_for(self.submission.get())?)
    }
}

/// Command buffers that are submitted again for every token.
struct Recording {
    context: Rc<Context>,
    buffers: Vec<Recorded>,
    last_submission: Cell<u64>,
}

impl Graph for Recording {
    unsafe fn launch(&self) -> Result<(), gpu::Error> {
        self.context.flush()?;
        self.context.wait_for(self.last_submission.get())?;
        let mut queue = self.context.queue.borrow_mut();
        for buffer in &self.buffers {
            // SAFETY: its last run has ended, and the caller vouches for its memory.
            (self.context).unless_failed(|| unsafe { queue.submit(buffer) })?;
        }
        self.last_submission.set(queue.submitted);
        Ok(())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let mut queue = self.context.queue.borrow_mut();
        (self.buffers.iter()).for_each(|buffer| queue.give_back(buffer));
    }
}
