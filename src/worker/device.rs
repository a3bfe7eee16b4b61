//! A worker's back end, and how it shows progress.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use pilotlight_kernels::cpu::Cpu;
use pilotlight_kernels::gpu::{self, Activity, Gpu};
use pilotlight_kernels::{Backend, Progress, StageSpec};

use super::compiled::Compiled;
use super::protocol::{Answer, Failure, News, Readiness, Setup, frame};
use super::self_test::{Setback, TestedCard};

pub enum Device {
    Cpu(Cpu),
    Gpu(Box<TestedCard>, Rc<Reporter>, Option<Box<Compiled>>),
}

impl Device {
    /// The inner error is the driver's, which the daemon is to be told.
    pub fn open(
        setup: Setup,
        counter: &File,
        daemon: &UnixStream,
    ) -> io::Result<Result<Self, gpu::Error>> {
        let progress = progress_counter(counter)?;
        let (card, cache, tensor_cores, host) = match setup {
            Setup::Cpu { threads, cap } => {
                return Ok(Ok(Self::Cpu(Cpu::new(cap, threads, progress)?)));
            }
            Setup::Gpu {
                card,
                cache,
                tensor_cores,
                host,
            } => (card, cache, tensor_cores, host),
        };
        let reporter = Rc::new(Reporter::new(progress, daemon.try_clone()?));
        let told = Rc::clone(&reporter);
        let report = Box::new(move |activity| told.note(activity));
        let mut gpu = match Gpu::open(card.api(), &card.uuid, report) {
            Ok(gpu) => gpu.with_host(host),
            Err(error) => return Ok(Err(error)),
        };
        reporter.tell(News::DriverStarted);
        if !tensor_cores {
            gpu.multiply_plainly();
        }
        let compiled = cache.map(|folder| Box::new(Compiled::restore(&folder, &gpu)));
        let card = Box::new(TestedCard::new(gpu)?);
        Ok(Ok(Self::Gpu(card, reporter, compiled)))
    }

    /// Follows whatever may have compiled kernels.
    pub fn save_compiled(&self) {
        if let Self::Gpu(card, _, Some(compiled)) = self {
            compiled.save(card.gpu());
        }
    }

    /// Runs a card's first self-test.
    pub fn get_ready(&mut self) -> Result<Readiness, Failure> {
        let card = match self {
            Self::Cpu(cpu) => return Ok(Readiness::Cpu(cpu.kernels())),
            Self::Gpu(card, ..) => card,
        };
        // A card that is full is sound as far as anyone knows, and each load tries again.
        if let Err(Setback::Failed(failure)) = card.test(None) {
            return Err(failure);
        }
        Ok(Readiness::Gpu {
            kernels: card.gpu().kernels(),
            host: card.gpu().host_kernels(),
            free: card.gpu().free_memory().map_err(Failure::Driver)?,
            caveat: card.take_caveat(),
        })
    }

    /// The back end, once the kernels that this stage needs have passed their self-test.
    pub fn backend_for(&mut self, spec: &StageSpec) -> Result<&dyn Backend, Setback> {
        let (card, reporter) = match self {
            Self::Cpu(cpu) => return Ok(cpu),
            Self::Gpu(card, reporter, _) => (card, reporter),
        };
        reporter.testing.set(true);
        let outcome = card.test(Some(spec));
        reporter.testing.set(false);
        if !matches!(outcome, Err(Setback::Failed(_)))
            && let Some(caveat) = card.take_caveat()
        {
            let kernels = card.gpu().kernels();
            reporter.tell(News::Demoted { kernels, caveat });
        }
        outcome.map(|()| card.gpu() as _)
    }

    /// The CPU gave the known answer, and so has no such test.
    pub fn check(&mut self) -> Result<(), Failure> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Gpu(card, ..) => card.check(),
        }
    }

    pub fn grants(&self, bytes: u64) -> Result<bool, Failure> {
        match self {
            Self::Cpu(_) => Ok(true),
            Self::Gpu(card, ..) => card.gpu().grants(bytes).map_err(Failure::Driver),
        }
    }

    pub fn free_memory(&self) -> Result<Option<u64>, Failure> {
        match self {
            Self::Cpu(_) => Ok(None),
            Self::Gpu(card, ..) => card.gpu().free_memory().map(Some).map_err(Failure::Driver),
        }
    }
}

/// Counts a card's activities, and tells the daemon of those that it cannot see from the count.
pub struct Reporter {
    progress: Progress,
    daemon: UnixStream,
    compiling: Cell<bool>,
    percent: Cell<Option<u64>>,
    /// The self-test's uploads are no model's.
    testing: Cell<bool>,
}

impl Reporter {
    fn new(progress: Progress, daemon: UnixStream) -> Self {
        Self {
            progress,
            daemon,
            compiling: Cell::new(false),
            percent: Cell::new(None),
            testing: Cell::new(true),
        }
    }

    fn note(&self, activity: Activity) {
        (self.progress)();
        let compiling = matches!(activity, Activity::Compiling);
        if self.compiling.replace(compiling) != compiling {
            self.tell(News::Compiling(compiling));
        }
        if let Activity::Uploaded { done, total } = activity
            && !self.testing.get()
        {
            let percent = (done * 100).checked_div(total);
            if self.percent.replace(percent) != percent {
                self.tell(News::Uploaded { done, total });
            }
        }
    }

    /// If the daemon has gone, the main loop finds out.
    fn tell(&self, news: News) {
        let _ = (&self.daemon).write_all(&frame(&Answer::News(news)));
    }
}

fn progress_counter(file: &File) -> io::Result<Progress> {
    let memory = MmapRaw::map_raw(file)?;
    assert!(memory.len() >= size_of::<AtomicU64>());
    Ok(Box::new(move || {
        // SAFETY: the mapping is aligned and long enough, and lives as long as this closure.
        let counter = unsafe { AtomicU64::from_ptr(memory.as_mut_ptr().cast()) };
        counter.store(counter.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }))
}
