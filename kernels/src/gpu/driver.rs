//! What the back end needs of a driver, and owned handles over it.
//!
//! All work on a card is in one queue, and runs in order. Memory waits for the queue before it is
//! freed, so queued work never outlives what it touches. Errors in `drop` are ignored: they are
//! sticky, and met elsewhere.

use std::ops::Range;
use std::rc::Rc;

use super::kernel::{Kernel, Multiplier};
use super::{Activity, Card, Error};

/// An address on the card, or 0 for none.
pub type Address = u64;
pub type Context = dyn Driver;
pub type Report = Rc<dyn Fn(Activity)>;
pub type Opened = (Card, Rc<Context>, Multiplier);

/// Work is counted in multiply-adds of bytes. These take about as long as so many: a multiply-add of
/// floats, and reading a byte of the card's memory.
pub const FLOAT_WORK: usize = 4;
pub const READING_WORK: usize = 16;

/// The extent of a launch. Shaders fix their own threads and shared memory.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Roughly, for a driver that must keep each submission short.
    pub work: usize,
}

impl Grid {
    /// For a kernel whose threads each move a few floats.
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self {
            blocks,
            threads,
            shared_bytes: 0,
            work: blocks.iter().product::<usize>() * threads * 16 * READING_WORK,
        }
    }

    pub fn working(self, work: usize) -> Self {
        Self { work, ..self }
    }
}

pub enum Waiting {
    Asleep,
    /// For waits so short that waking up would be a large part of them.
    Spinning,
}

pub trait Driver {
    /// Makes this the card that the thread's calls go to.
    fn bind(&self) -> Result<(), Error>;

    fn free_memory(&self) -> Result<u64, Error>;

    /// What can be divided should be allocated in pieces of no more than this.
    fn piece_bytes(&self) -> usize;

    /// At least one byte.
    fn allocate(&self, bytes: usize) -> Result<Address, Error>;

    /// # Safety
    /// It must come from [`Self::allocate`], and no queued work may be left.
    unsafe fn free(&self, address: Address);

    /// At least one byte of host memory that the card can copy from and to by itself.
    fn pin(&self, bytes: usize) -> Result<*mut u8, Error>;

    /// # Safety
    /// It must come from [`Self::pin`], and no queued work may be left.
    unsafe fn unpin(&self, start: *mut u8);

    /// # Safety
    /// The host's bytes must be pinned, and stay so until the copy has run.
    unsafe fn copy_up(&self, to: Address, from: *mut u8, bytes: usize) -> Result<(), Error>;

    /// # Safety
    /// As for [`Self::copy_up`], and no reference to them may be in use until then.
    unsafe fn copy_down(&self, to: *mut u8, from: Address, bytes: usize) -> Result<(), Error>;

    /// Whole words.
    fn clear(&self, address: Address, bytes: usize) -> Result<(), Error>;

    /// Makes a kernel ready to be launched.
    fn load(&self, kernel: Kernel) -> Result<(), Error>;

    /// `arguments` are the bytes of the struct that the kernel takes.
    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u8]) -> Result<(), Error>;

    /// Has the card start on all that is queued. Every wait does so too.
    fn submit(&self) -> Result<(), Error>;

    fn wait(&self) -> Result<(), Error>;

    fn event(self: Rc<Self>, waiting: Waiting) -> Result<Box<dyn Event>, Error>;

    /// What is queued from now on is recorded, instead of run.
    fn begin_capture(&self) -> Result<(), Error>;

    fn end_capture(self: Rc<Self>) -> Result<Box<dyn Graph>, Error>;

    /// See [`Gpu::take_compiled`](super::Gpu::take_compiled).
    fn take_compiled(&self) -> Option<Vec<u8>> {
        None
    }

    /// # Safety
    /// See [`Gpu::restore_compiled`](super::Gpu::restore_compiled).
    unsafe fn restore_compiled(&self, _: &[u8]) {}
}

/// A place in the queue that the host can wait for.
pub trait Event {
    fn record(&self) -> Result<(), Error>;

    fn wait(&self) -> Result<(), Error>;
}

/// Recorded work, which one call submits again.
pub trait Graph {
    /// # Safety
    /// All memory that it names must still exist, and the rule of [`Context::download`] holds for
    /// each of its downloads.
    unsafe fn launch(&self) -> Result<(), Error>;
}

impl Context {
    /// Queues a copy. `from` must not change until it has run.
    pub fn upload(&self, to: Address, from: &Pinned, bytes: Range<usize>) -> Result<(), Error> {
        // SAFETY: the host's range is in memory that outlives queued work.
        unsafe { self.copy_up(to, from.at(&bytes), bytes.len()) }
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// No reference to those bytes of `to` may be in use between now and the end of a wait for it.
    pub unsafe fn download(
        &self,
        to: &Pinned,
        bytes: Range<usize>,
        from: Address,
    ) -> Result<(), Error> {
        // SAFETY: as in `upload`, and the caller keeps clear of it.
        unsafe { self.copy_down(to.at(&bytes), from, bytes.len()) }
    }

    /// Records what `work` queues, instead of running it.
    pub fn capture(
        self: &Rc<Self>,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Box<dyn Graph>, Error> {
        self.begin_capture()?;
        let queued = work();
        let graph = Rc::clone(self).end_capture();
        queued.and(graph)
    }

    /// Within [`Self::capture`], takes what has been recorded so far as a graph of its own.
    pub fn cut_capture(self: &Rc<Self>) -> Result<Box<dyn Graph>, Error> {
        let graph = Rc::clone(self).end_capture()?;
        self.begin_capture().map(|()| graph)
    }

    /// Makes it safe to free something that queued work may use.
    fn settle(&self) {
        let _ = self.bind().and_then(|()| self.wait());
    }
}

/// Joins neighbours into pieces of up to `most`. A part that is longer is a piece by itself.
pub fn joined(parts: impl Iterator<Item = Range<usize>>, most: usize) -> Vec<Range<usize>> {
    let mut pieces: Vec<Range<usize>> = Vec::new();
    for part in parts {
        match pieces.last_mut() {
            Some(piece) if part.end - piece.start <= most => piece.end = part.end,
            _ => pieces.push(part),
        }
    }
    pieces
}

/// Memory on the card.
pub struct Allocation {
    pub address: Address,
    context: Rc<Context>,
}

impl Allocation {
    /// An empty one has the address 0.
    pub fn new(context: &Rc<Context>, bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            address: if bytes > 0 {
                context.allocate(bytes)?
            } else {
                0
            },
            context: Rc::clone(context),
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.address != 0 {
            self.context.settle();
            // SAFETY: it was allocated in `new`, and no queued work is left.
            unsafe { self.context.free(self.address) }
        }
    }
}

/// Host memory that the card can copy from and to by itself.
pub struct Pinned {
    start: *mut u8,
    bytes: usize,
    context: Rc<Context>,
}

impl Pinned {
    pub fn new(context: &Rc<Context>, bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            start: context.pin(bytes.max(1))?,
            bytes,
            context: Rc::clone(context),
        })
    }

    pub fn capacity(&self) -> usize {
        self.bytes
    }

    pub fn part(&self, bytes: Range<usize>) -> &[u8] {
        // SAFETY: it is in range, any contents will do, and callers of `download` keep clear.
        unsafe { std::slice::from_raw_parts(self.at(&bytes), bytes.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `part`, and this is the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }

    fn at(&self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        self.start.wrapping_add(bytes.start)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.context.settle();
        // SAFETY: it was allocated in `new`, and no queued work is left.
        unsafe { self.context.unpin(self.start) }
    }
}
