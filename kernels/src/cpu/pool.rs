//! The compute threads.
//!
//! A job is a numbered list of items. Each thread starts with an equal run of them and takes them
//! in order, so that it reads memory as one stream; one that finishes early takes from the far end
//! of another's run, since cores differ in speed. A job ends when its items do, not when every
//! thread has shown up, so a thread that the system has put aside holds nobody up unless
//! it has an item.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::Progress;

/// Long enough to bridge the daemon's turn between two steps.
const SPIN: Duration = Duration::from_micros(500);
/// The wait for a thread that still has an item. On a busy host, a virtual CPU that sleeps takes
/// milliseconds to wake. After a shorter wait the others would be asleep by then, and so on in turn.
const SPIN_IN_JOB: Duration = Duration::from_millis(20);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// `Progress` is not `Sync`, so neither is the pool: one job runs at a time.
pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    progress: Progress,
}

#[derive(Default)]
struct Board {
    /// For each thread, the items of its run that nobody has taken: `end << 32 | start`.
    runs: Vec<OwnLine<AtomicU64>>,
    job: AtomicPtr<Job<'static>>,
    unfinished: OwnLine<AtomicUsize>,
    jobs_posted: OwnLine<AtomicU64>,
    /// The helpers that are asleep, or about to be.
    sleepers: OwnLine<AtomicUsize>,
    /// The caller, while it sleeps until the last item is finished.
    waiter: Mutex<Option<Thread>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

impl Pool {
    /// The caller is one of the `threads`.
    pub fn new(threads: usize, progress: Progress) -> std::io::Result<Self> {
        let runs = (0..threads.max(1)).map(|_| OwnLine::default()).collect();
        let mut pool = Self {
            board: Arc::new(Board {
                runs,
                ..Board::default()
            }),
            helpers: Vec::new(),
            progress,
        };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            pool.helpers.push(builder.spawn(move || board.help(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.runs.len()
    }

    /// Calls `job` once for each of `0..items`, and returns when all calls have.
    pub fn run(&self, items: usize, job: Job) {
        if items <= 1 || self.helpers.is_empty() {
            for item in 0..items {
                job(item);
                (self.progress)();
            }
            return;
        }

        let board = &*self.board;
        let count = u64::from(u32::try_from(items).expect("a job has fewer than 2^32 items"));
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.0.store(items, Relaxed);
        let threads = board.runs.len() as u64;
        for (index, run) in (0..).zip(&board.runs) {
            run.0.store(
                (count * (index + 1) / threads) << 32 | (count * index / threads),
                Release,
            );
        }
        board.jobs_posted.0.fetch_add(1, SeqCst);
        if board.sleepers.0.load(SeqCst) > 0 {
            for helper in &self.helpers {
                helper.thread().unpark();
            }
        }

        board.work(0, &self.progress);
        board.wait_for_the_end();
        if let Some(cause) = lock(&board.panic).take() {
            panic::resume_unwind(cause);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper catches every panic, so this cannot fail.
            let _ = helper.join();
        }
    }
}

impl Board {
    fn help(&self, index: usize) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let is_posted = || self.jobs_posted.0.load(Acquire) != seen;
            spin_until(SPIN_IN_JOB, || self.has_ended() || is_posted());
            if spin_until(SPIN, is_posted) {
                seen = self.jobs_posted.0.load(Acquire);
                self.work(index, &|| ());
            } else {
                self.sleepers.0.fetch_add(1, SeqCst);
                if self.jobs_posted.0.load(SeqCst) == seen {
                    thread::park();
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
        }
    }

    fn has_ended(&self) -> bool {
        self.unfinished.0.load(Acquire) == 0
    }

    fn wait_for_the_end(&self) {
        if !spin_until(SPIN_IN_JOB, || self.has_ended()) {
            *lock(&self.waiter) = Some(thread::current());
            while !self.has_ended() {
                thread::park();
            }
            *lock(&self.waiter) = None;
        }
    }

    fn work(&self, own: usize, after_item: &dyn Fn()) {
        let mut finished = 0;
        for owner in (own..self.runs.len()).chain(0..own) {
            while let Some(item) = self.take(owner, owner == own) {
                // SAFETY: `run` stored the job before the item, and does not return, or post
                // another, until this thread has counted the item as finished.
                let job = unsafe { *self.job.load(Relaxed) };
                // Unwinding out of `run` would free the job under the other threads.
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                    job(item);
                    after_item();
                }));
                if let Err(cause) = outcome {
                    *lock(&self.panic) = Some(cause);
                }
                finished += 1;
            }
        }
        let was_last = finished > 0 && self.unfinished.0.fetch_sub(finished, Release) == finished;
        if was_last && let Some(waiter) = &*lock(&self.waiter) {
            waiter.unpark();
        }
    }

    fn take(&self, owner: usize, from_front: bool) -> Option<usize> {
        let split = |run: u64| (run as u32 as usize, (run >> 32) as usize);
        let shorten = |run: u64| {
            let (start, end) = split(run);
            (start < end).then(|| if from_front { run + 1 } else { run - (1 << 32) })
        };
        let (start, end) = split(
            self.runs[owner]
                .0
                .fetch_update(Acquire, Relaxed, shorten)
                .ok()?,
        );
        Some(if from_front { start } else { end - 1 })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `ready` came true in time. It yields as it goes, since with as many threads as cores the
/// daemon has no core but one of these.
fn spin_until(most: Duration, ready: impl Fn() -> bool) -> bool {
    let mut began = None;
    loop {
        for _ in 0..256 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if began.get_or_insert_with(Instant::now).elapsed() > most {
            return false;
        }
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_of_every_job_runs_once() {
        let pool = Pool::new(3, Box::new(|| ())).unwrap();
        for items in (0..40).cycle().take(2000) {
            let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            pool.run(items, &|item| _ = runs[item].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_helpers_wake_for_a_job_and_a_sleeping_caller_at_its_end() {
        let pool = Pool::new(2, Box::new(|| ())).unwrap();
        let (caller, both) = (thread::current().id(), std::sync::Barrier::new(2));
        for _ in 0..20 {
            thread::sleep(4 * SPIN);
            let finished = AtomicUsize::new(0);
            pool.run(2, &|_| {
                both.wait();
                if thread::current().id() != caller {
                    thread::sleep(2 * SPIN_IN_JOB);
                }
                finished.fetch_add(1, Relaxed);
            });
            assert_eq!(finished.into_inner(), 2);
        }
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let pool = Pool::new(3, Box::new(|| ())).unwrap();
        for bad in 0..6 {
            let job = AssertUnwindSafe(|| pool.run(6, &|item| assert_ne!(item, bad)));
            assert!(panic::catch_unwind(job).is_err());
        }
    }
}
