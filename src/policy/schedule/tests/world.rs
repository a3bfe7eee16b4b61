//! A schedule with a pretend worker, which keeps tokens where a real one keeps keys and values. Its
//! logit for a token is a hash of all that it finds in the pages, so any slip in them shows.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use pilotlight_kernels::{Batch, Fault, PAGE_TOKENS, PageId, StateSizes};

use super::super::*;
use super::recall::{PLAIN, Recall};
use crate::api::{Code, Priority};
use crate::policy::placement::Shape;
use crate::policy::{Doubt, Plan};
use crate::state::{Generation, Part, Stride};
use crate::text::Guess;

pub const MODEL: ModelId = ModelId(0);
pub const CPU: DeviceId = DeviceId::Cpu;
pub const GPU: DeviceId = DeviceId::Cuda(0);
pub const LAST_CUT: usize = 2;

pub struct World {
    pub schedule: Schedule,
    /// Of each device that is ready.
    pub workers: BTreeMap<DeviceId, Generation>,
    generations: u64,
    /// Cards that compute wrong numbers.
    pub wrong: BTreeSet<DeviceId>,
    /// With `Some`, the cards' loads wait here.
    pub uploading: Option<Vec<(Generation, StageId)>>,
    /// Where the step is, and whether an earlier stage has got it wrong.
    pub at: (DeviceId, StageId, bool),
    pub reports: HashMap<u64, Report>,
    pub acquitted: Vec<DeviceId>,
    pub idle: BTreeMap<DeviceId, u64>,
    pages: HashMap<PageId, [u32; PAGE_TOKENS]>,
    pub recall: Recall,
    pub step: Option<Arc<Batch>>,
    /// Steps of killed workers, which may still write.
    pub strays: Vec<(Generation, Arc<Batch>)>,
    wanted: HashMap<u64, usize>,
    pub answers: HashMap<u64, Result<Vec<u32>, Code>>,
    pub computed: usize,
    /// The next this many workers die while they load.
    pub dying_loads: u32,
    /// The next this many loads are refused their memory.
    pub refusals: u32,
    /// What a model is given when it needs a plan, and how often one was.
    pub plan: Plan,
    pub plans: u32,
    /// With a plan for a GPU: its copies, by page and version, the most recently used last.
    copies: Vec<(PageId, u64, [u32; PAGE_TOKENS], usize)>,
    pub uploads: usize,
    /// With `Some`, tasks guess, and their notices wait in `thinking` until they are delivered.
    pub guessing: Option<fastrand::Rng>,
    pub thinking: VecDeque<Notice>,
    prompts: HashMap<u64, Vec<u32>>,
    offered: HashMap<u64, Vec<u32>>,
    pub accepted: usize,
    pub rejected: usize,
}

pub fn hash_on(before: Option<u32>, tokens: &[u32]) -> u32 {
    let step = |hash, token| (hash * 31 + token) % 65_521;
    tokens.iter().fold(before.unwrap_or(7), step)
}

pub fn next_token(tokens: &[u32]) -> u32 {
    hash_on(None, tokens)
}

pub fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

pub fn prompt(first: u32, length: usize) -> Vec<u32> {
    (first..).take(length).collect()
}

pub fn ticket(number: u64) -> Ticket {
    Ticket {
        priority: Priority::Normal,
        number,
    }
}

pub fn plan_on(device: DeviceId, max_pages: usize) -> Plan {
    Plan {
        stages: vec![(device, 0..LAST_CUT)],
        shape: Shape {
            seats: 2,
            host_experts: 0,
            max_pages,
            ..Shape::CPU
        },
        considered: vec![device],
        cpu_stands_in: false,
        cramped: false,
    }
}

impl World {
    pub fn new(pages: u64, max_running: usize) -> Self {
        Self::with_plan(pages, max_running, plan_on(CPU, usize::MAX))
    }

    pub fn with_plan(pages: u64, max_running: usize, plan: Plan) -> Self {
        Self::with_state(PLAIN, pages, max_running, plan)
    }

    pub fn with_state(sizes: StateSizes, cap: u64, max_running: usize, plan: Plan) -> Self {
        let mut world = Self {
            schedule: Schedule::new(Store::new(cap), max_running),
            recall: Recall::new(sizes),
            workers: BTreeMap::new(),
            generations: 0,
            wrong: BTreeSet::new(),
            uploading: None,
            at: (CPU, StageId::new(MODEL, &(0..0)), false),
            reports: HashMap::new(),
            acquitted: Vec::new(),
            idle: BTreeMap::new(),
            pages: HashMap::new(),
            step: None,
            strays: Vec::new(),
            wanted: HashMap::new(),
            answers: HashMap::new(),
            computed: 0,
            dying_loads: 0,
            refusals: 0,
            plan,
            plans: 0,
            copies: Vec::new(),
            uploads: 0,
            guessing: None,
            thinking: VecDeque::new(),
            prompts: HashMap::new(),
            offered: HashMap::new(),
            accepted: 0,
            rejected: 0,
        };
        for device in
            BTreeSet::from_iter(world.plan.stages.iter().map(|stage| stage.0).chain([CPU]))
        {
            world.start(device);
        }
        world.open(MODEL);
        world
    }

    pub fn open(&mut self, model: ModelId) {
        self.tell(Notice::Open {
            model,
            sizes: self.recall.sizes,
            last_cut: LAST_CUT,
        });
    }

    pub fn start(&mut self, device: DeviceId) {
        let ready = self.new_worker(device);
        self.tell(ready);
    }

    pub fn lose(&mut self, device: DeviceId, unavailable: bool, doubt: Doubt) {
        let lost = self.end_worker(device, unavailable, doubt);
        self.tell(lost);
    }

    pub fn finish_uploads(&mut self) {
        for (worker, stage) in self
            .uploading
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
        {
            self.tell(Notice::Loaded(worker, stage, Ok(())));
        }
    }

    /// Has the device that holds the step answer with a fault.
    pub fn fail_step(&mut self, fault: Fault) {
        self.step = None;
        self.tell(Notice::Stepped(self.workers[&self.at.0], Err(fault)));
    }

    /// That of the plan's first stage.
    pub fn device(&self) -> DeviceId {
        self.plan.stages[0].0
    }

    pub fn ask(&mut self, number: u64, tokens: Vec<u32>, count: usize) {
        self.ask_as(ticket(number), tokens, &[], count);
    }

    pub fn ask_as(&mut self, ticket: Ticket, tokens: Vec<u32>, turns: &[usize], count: usize) {
        self.wanted.insert(ticket.number, count);
        self.prompts.insert(ticket.number, tokens.clone());
        let job = Job {
            model: MODEL,
            tokens,
            scoring: false,
            turns: turns.to_vec(),
            keepable: 0,
        };
        self.tell(Notice::Submit(ticket, job));
    }

    /// What has been written and not given back.
    pub fn memory(&self) -> u64 {
        let Recall {
            sizes,
            windows,
            snapshots,
            ..
        } = &self.recall;
        (self.pages.len() + windows.len() * sizes.sliding + snapshots.len() * sizes.snapshot) as u64
    }

    /// Has another model take this many pages.
    pub fn make_room_for(&mut self, pages: u64) {
        let (store, other) = (&mut self.schedule.store, ModelId(99));
        store.open(other, PLAIN);
        let stride = Stride {
            tokens: pages as usize * PAGE_TOKENS,
            ..Stride::default()
        };
        assert!(store.reserve(&mut Sequence::new(other), stride));
        self.tell(Notice::Reaped(Generation(0)));
    }

    pub fn tell(&mut self, notice: Notice) {
        let mut notices = VecDeque::from([notice]);
        while let Some(notice) = notices.pop_front() {
            for action in self.schedule.handle(notice) {
                match action {
                    Action::Load(..) if self.dying_loads > 0 => {
                        self.dying_loads -= 1;
                        notices.extend(self.replace_worker());
                    }
                    Action::Load(device, stage, _) if self.refusals > 0 => {
                        self.refusals -= 1;
                        notices.push_back(Notice::Loaded(
                            self.workers[&device],
                            stage,
                            Err(Fault::OutOfMemory),
                        ))
                    }
                    Action::Place(model) => {
                        self.plans += 1;
                        notices.push_back(Notice::Planned(model, Ok(self.plan.clone())))
                    }
                    Action::Load(device, stage, _) => {
                        match (&mut self.uploading, self.workers.get(&device)) {
                            (Some(waiting), Some(worker)) if device.is_gpu() => {
                                waiting.push((*worker, stage))
                            }
                            (_, worker) => notices.extend(
                                worker.map(|worker| Notice::Loaded(*worker, stage, Ok(()))),
                            ),
                        }
                    }
                    Action::Run {
                        device,
                        stage,
                        batch,
                        input,
                    } => {
                        assert!(self.step.replace(batch).is_none());
                        self.at = (device, stage, input == [1.0]);
                    }
                    Action::Check(card) if self.wrong.contains(&card) => {
                        notices.push_back(self.end_worker(card, false, Doubt::Wrong))
                    }
                    Action::Check(card) => {
                        notices.extend(self.workers.get(&card).copied().map(Notice::Checked))
                    }
                    Action::Report(ticket, report) => {
                        drop(self.reports.insert(ticket.number, report))
                    }
                    Action::Acquit(card) => self.acquitted.push(card),
                    Action::StartIdle { device, spell } => drop(self.idle.insert(device, spell)),
                    Action::Sleep(card, _) => drop(self.workers.remove(&card)),
                    Action::Free(_, part) => {
                        self.recall.free(part);
                        if let Part::Page(page) = part {
                            self.pages.remove(&page);
                        }
                    }
                    Action::Tell(ticket, Update::Failed(error)) => {
                        drop(self.answers.insert(ticket.number, Err(error.code)))
                    }
                    Action::Tell(ticket, Update::Logits(logits, rows)) => {
                        let replies = self.sample(ticket, &logits[rows]);
                        match self.guessing {
                            Some(_) => self.thinking.extend(replies),
                            None => notices.extend(replies),
                        }
                    }
                    Action::Unload(device, _) => {
                        self.recall.empty(device);
                        self.copies.clear();
                    }
                    Action::Forget(_)
                    | Action::Adopt(_)
                    | Action::Lower(..)
                    | Action::Settled(_)
                    | Action::Warn(..)
                    | Action::Restore(_)
                    | Action::Save(_)
                    | Action::StartPause(_)
                    | Action::StartGrace { .. } => {}
                }
            }
        }
    }

    /// What a request's task does with its rows.
    fn sample(&mut self, ticket: Ticket, rows: &[f32]) -> Vec<Notice> {
        let (number, wanted) = (ticket.number, self.wanted[&ticket.number]);
        let answer = self.answers.entry(number).or_insert(Ok(Vec::new()));
        let answer = answer.as_mut().unwrap();
        let offered = self.offered.remove(&number).unwrap_or_default();
        let pairs = rows.iter().zip(&offered[..rows.len() - 1]);
        let right = pairs.take_while(|(row, it)| **row as u32 == **it).count();
        answer.extend(rows[..=right].iter().map(|row| *row as u32));
        self.accepted += right;
        self.rejected += rows.len() - 1 - right;
        let mut notices =
            Vec::from_iter((rows.len() > 1).then_some(Notice::Verified(ticket, right)));
        if answer.len() == wanted {
            notices.push(Notice::Leave(ticket));
            return notices;
        }

        let mut tokens = Vec::new();
        if let Some(random) = &mut self.guessing {
            let known = [&self.prompts[&number][..], answer].concat();
            tokens = expected(&known, random.usize(..wanted - answer.len()));
            tokens
                .iter_mut()
                .for_each(|it| *it += u32::from(random.u8(..5) == 0));
        }
        let guesses = tokens.iter().map(|&token| Guess { token, chance: 0.9 });
        notices.push(Notice::Resume(
            ticket,
            answer.last().copied(),
            guesses.collect(),
        ));
        self.offered.insert(number, tokens);
        notices
    }

    pub fn write(&mut self, batch: &Batch, token_for: impl Fn(u32) -> u32) {
        for run in &batch.runs {
            for (position, token) in (run.start..).zip(&run.tokens) {
                self.pages
                    .entry(run.pages[position / PAGE_TOKENS])
                    .or_default()[position % PAGE_TOKENS] = token_for(*token);
            }
        }
    }

    /// Keeps copies as a GPU does, and checks each one that it would trust against the host's page.
    pub fn check_copies(&mut self, batch: &Batch) {
        let max_pages = self.plan.shape.max_pages;
        let named: HashSet<_> = batch.runs.iter().flat_map(|run| &run.pages).collect();
        assert!(named.len() <= max_pages);
        for run in &batch.runs {
            for (index, (page, version)) in run.pages.iter().zip(&run.versions).enumerate() {
                let filled = |end: usize| end.saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS);
                let (needed, now) = (filled(run.start), self.pages[page]);
                let old = self.copies.extract_if(.., |copy| copy.0 == *page).next();
                match old.filter(|copy| copy.1 == *version && copy.3 >= needed) {
                    Some((_, _, copy, _)) => assert_eq!(copy[..needed], now[..needed]),
                    None => self.uploads += usize::from(needed > 0),
                }
                let end = run.start + run.tokens.len();
                self.copies.push((*page, *version, now, filled(end)));
            }
        }
        self.copies
            .drain(..self.copies.len().saturating_sub(max_pages));
    }

    /// Whether there was a step to finish.
    pub fn finish_step(&mut self) -> bool {
        let Some(batch) = self.step.take() else {
            return false;
        };
        let (device, stage, wrong) = self.at;
        let (worker, wrong) = (self.workers[&device], wrong || self.wrong.contains(&device));
        self.recall
            .compute(device, stage, &batch, self.plan.shape.seats);
        self.schedule.add_time(Duration::from_millis(1));
        if stage.end < LAST_CUT {
            self.tell(Notice::Stepped(worker, Ok(vec![f32::from(wrong)])));
            return true;
        }
        for run in &batch.runs {
            if let Some(source) = run.copy_from {
                self.pages
                    .insert(run.pages[run.start / PAGE_TOKENS], self.pages[&source]);
            }
        }
        self.write(&batch, |token| token + u32::from(wrong));
        if device == GPU && self.plan.stages.len() == 1 {
            self.check_copies(&batch);
        }
        for (_, stray) in self.strays.clone() {
            self.write(&stray, |_| 999);
            self.recall.scribble(&stray);
        }
        let mut logits = Vec::new();
        for (index, run) in batch.runs.iter().enumerate() {
            let mut seen: Vec<_> = run.pages.iter().flat_map(|page| self.pages[page]).collect();
            seen.truncate(run.positions().end);
            self.recall.check(index, run, &seen);
            let ends = seen.len() + 1 - run.outputs..=seen.len();
            logits.extend(ends.map(|end| next_token(&seen[..end]) as f32));
        }
        // A step that was in doubt before it ended is one that was lost.
        if self
            .schedule
            .step
            .as_ref()
            .is_some_and(|step| !step.doubtful)
        {
            self.computed += batch.tokens();
        }
        self.tell(Notice::Stepped(worker, Ok(logits)));
        true
    }

    fn end_worker(&mut self, device: DeviceId, unavailable: bool, doubt: Doubt) -> Notice {
        if let Some(worker) = self.workers.remove(&device) {
            let step = self.step.take_if(|_| self.at.0 == device);
            self.strays.extend(step.map(|batch| (worker, batch)));
        }
        self.copies.clear();
        self.recall.empty(device);
        Notice::Lost(Lost {
            device,
            reason: "killed".into(),
            unavailable,
            doubt,
        })
    }

    fn new_worker(&mut self, device: DeviceId) -> Notice {
        self.generations += 1;
        self.workers.insert(device, Generation(self.generations));
        Notice::Ready(device, Generation(self.generations))
    }

    fn replace_worker(&mut self) -> [Notice; 2] {
        [
            self.end_worker(self.device(), false, Doubt::None),
            self.new_worker(self.device()),
        ]
    }

    pub fn kill(&mut self) {
        self.replace_worker()
            .into_iter()
            .for_each(|notice| self.tell(notice));
    }

    pub fn reap(&mut self) {
        for (generation, _) in std::mem::take(&mut self.strays) {
            self.tell(Notice::Reaped(generation));
        }
    }

    pub fn step_holds(&self, token: u32) -> bool {
        self.step
            .iter()
            .flat_map(|batch| &batch.runs)
            .any(|run| run.tokens.contains(&token))
    }
}
