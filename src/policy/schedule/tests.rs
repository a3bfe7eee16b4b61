//! Scenarios on a pretend worker, which keeps tokens where a real one keeps keys and values. Its
//! logit for a token is a hash of all that it finds in the pages, so any slip in them shows.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use pilotlight_kernels::{Batch, Fault, PAGE_TOKENS, PageId};

use super::*;
use crate::api::{Code, Priority};
use crate::policy::Plan;

const MODEL: ModelId = ModelId(0);
const CPU: DeviceId = DeviceId::Cpu;

struct World {
    schedule: Schedule,
    generation: Generation,
    pages: HashMap<PageId, [u32; PAGE_TOKENS]>,
    step: Option<Arc<Batch>>,
    /// Steps of killed workers, which may still write.
    strays: Vec<(Generation, Arc<Batch>)>,
    wanted: HashMap<u64, usize>,
    answers: HashMap<u64, Result<Vec<u32>, Code>>,
    computed: usize,
    /// The next this many workers die while they load.
    dying_loads: u32,
}

fn next_token(tokens: &[u32]) -> u32 {
    tokens
        .iter()
        .fold(7, |hash, token| (hash * 31 + token) % 65_521)
}

fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

fn prompt(first: u32, length: usize) -> Vec<u32> {
    (first..).take(length).collect()
}

fn ticket(number: u64) -> Ticket {
    Ticket {
        priority: Priority::Normal,
        number,
    }
}

impl World {
    fn new(pages: u64, max_running: usize) -> Self {
        let mut world = Self {
            schedule: Schedule::new(Store::new(pages), max_running),
            generation: Generation(0),
            pages: HashMap::new(),
            step: None,
            strays: Vec::new(),
            wanted: HashMap::new(),
            answers: HashMap::new(),
            computed: 0,
            dying_loads: 0,
        };
        world.tell(Notice::Ready(CPU, world.generation));
        world.tell(Notice::Open {
            model: MODEL,
            plan: Plan {
                stages: vec![(CPU, 0..1)],
            },
            page_bytes: 1,
        });
        world
    }

    fn ask(&mut self, number: u64, tokens: Vec<u32>, count: usize) {
        self.wanted.insert(number, count);
        self.tell(Notice::Submit(
            ticket(number),
            Job {
                model: MODEL,
                tokens,
                scoring: false,
            },
        ));
    }

    fn tell(&mut self, notice: Notice) {
        let mut notices = VecDeque::from([notice]);
        while let Some(notice) = notices.pop_front() {
            for action in self.schedule.handle(notice) {
                match action {
                    Action::Load(..) if self.dying_loads > 0 => {
                        self.dying_loads -= 1;
                        notices.extend(self.replace_worker());
                    }
                    Action::Load(_, stage) => {
                        notices.push_back(Notice::Loaded(self.generation, stage, Ok(())))
                    }
                    Action::Run { batch, .. } => assert!(self.step.replace(batch).is_none()),
                    Action::Free(_, page) => drop(self.pages.remove(&page)),
                    Action::Tell(ticket, Update::Failed(error)) => {
                        drop(self.answers.insert(ticket.number, Err(error.code)))
                    }
                    Action::Tell(ticket, Update::Logits(logits, rows)) => {
                        let answer = self
                            .answers
                            .entry(ticket.number)
                            .or_insert(Ok(Vec::new()))
                            .as_mut()
                            .unwrap();
                        answer.push(logits[rows.start] as u32);
                        let more = answer.len() < self.wanted[&ticket.number];
                        notices.push_back(if more {
                            Notice::Resume(ticket, answer.last().copied())
                        } else {
                            Notice::Leave(ticket)
                        });
                    }
                    Action::Unload(_) | Action::Warn(..) | Action::StartGrace { .. } => {}
                }
            }
        }
    }

    fn write(&mut self, batch: &Batch, token_for: impl Fn(u32) -> u32) {
        for run in &batch.runs {
            for (position, token) in (run.start..).zip(&run.tokens) {
                self.pages
                    .entry(run.pages[position / PAGE_TOKENS])
                    .or_default()[position % PAGE_TOKENS] = token_for(*token);
            }
        }
    }

    /// Whether there was a step to finish.
    fn finish_step(&mut self) -> bool {
        let Some(batch) = self.step.take() else {
            return false;
        };
        for run in &batch.runs {
            if let Some(source) = run.copy_from {
                self.pages
                    .insert(run.pages[run.start / PAGE_TOKENS], self.pages[&source]);
            }
        }
        self.write(&batch, |token| token);
        for (_, stray) in self.strays.clone() {
            self.write(&stray, |_| 999);
        }
        let logits = batch.runs.iter().filter(|run| run.outputs > 0).map(|run| {
            let seen: Vec<_> = run.pages.iter().flat_map(|page| self.pages[page]).collect();
            next_token(&seen[..run.start + run.tokens.len()]) as f32
        });
        let logits = logits.collect();
        self.computed += batch.tokens();
        self.tell(Notice::Stepped(self.generation, Ok(logits)));
        true
    }

    fn replace_worker(&mut self) -> [Notice; 2] {
        self.strays
            .extend(self.step.take().map(|batch| (self.generation, batch)));
        self.generation.0 += 1;
        [
            Notice::Lost {
                device: CPU,
                reason: "killed".into(),
                unavailable: false,
            },
            Notice::Ready(CPU, self.generation),
        ]
    }

    fn kill(&mut self) {
        self.replace_worker()
            .into_iter()
            .for_each(|notice| self.tell(notice));
    }

    fn reap(&mut self) {
        for (generation, _) in std::mem::take(&mut self.strays) {
            self.tell(Notice::Reaped(generation));
        }
    }

    fn step_holds(&self, token: u32) -> bool {
        self.step
            .iter()
            .flat_map(|batch| &batch.runs)
            .any(|run| run.tokens.contains(&token))
    }
}

#[test]
fn answers_survive_kills_stray_writes_and_a_full_store() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(random.u64(9..40), random.usize(1..6));
        let prompts: Vec<_> = (0..8)
            .map(|_| {
                [
                    prompt(0, random.usize(..100)),
                    prompt(random.u32(..3), random.usize(1..100)),
                ]
                .concat()
            })
            .collect();
        for (number, prompt) in (0..).zip(&prompts) {
            world.ask(number, prompt.clone(), 40);
            (0..random.usize(..5)).for_each(|_| _ = world.finish_step());
        }
        loop {
            match random.u32(..12) {
                0 => world.kill(),
                1 | 2 => world.reap(),
                _ => {}
            }
            if !world.finish_step() && world.strays.is_empty() && world.step.is_none() {
                break;
            }
        }
        for (number, prompt) in (0..).zip(&prompts) {
            assert_eq!(
                world.answers[&number],
                Ok(expected(prompt, 40)),
                "seed {seed}, request {number}"
            );
        }
    }
}

#[test]
fn a_kill_costs_only_the_step_that_was_lost() {
    let mut world = World::new(100, 4);
    world.ask(0, prompt(0, 300), 10);
    while world.finish_step() {
        world.kill();
    }
    assert_eq!(world.answers[&0], Ok(expected(&prompt(0, 300), 10)));
    assert_eq!(world.computed, 300 + 9);
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_about_once() {
    let mut world = World::new(200, 8);
    for number in 0..8 {
        world.ask(
            number,
            [
                prompt(0, 2000),
                prompt(9000 + number as u32, 12 - number as usize),
            ]
            .concat(),
            1,
        );
    }
    while world.finish_step() {}
    assert_eq!(world.answers.len(), 8);
    assert!(world.computed < 2000 + 8 * 30, "{}", world.computed);
}

#[test]
fn a_short_request_gets_most_of_each_step_beside_a_long_one() {
    for (length, steps) in [(40, 1), (200, 5)] {
        let mut world = World::new(200, 8);
        world.ask(0, prompt(0, 4000), 1);
        world.ask(1, prompt(9000, length), 1);
        (0..=steps).for_each(|_| _ = world.finish_step());
        assert_eq!(world.answers.keys().collect::<Vec<_>>(), [&1]);
    }
}

#[test]
fn deaths_while_loading_are_held_against_the_model_and_not_its_requests() {
    let mut world = World::new(100, 1);
    world.ask(0, prompt(0, 20), 10);
    world.ask(1, prompt(50, 20), 10);
    while world.finish_step() {
        world.dying_loads = 3;
        world.kill();
    }
    assert_eq!(world.answers[&1], Ok(expected(&prompt(50, 20), 10)));

    world.dying_loads = 4;
    world.ask(2, prompt(0, 20), 10);
    assert_eq!(world.answers[&2], Err(Code::BadModel));
    assert!(
        world
            .schedule
            .refusal(MODEL)
            .is_some_and(|why| why.contains("killed"))
    );
    world.ask(3, prompt(0, 20), 1);
    assert!(world.finish_step() && world.schedule.refusal(MODEL).is_none());
}

#[test]
fn models_take_turns_unless_one_has_a_more_urgent_request() {
    for (priority, turns) in [(Priority::Normal, 4), (Priority::High, 8)] {
        let (mut world, model) = (World::new(100, 8), ModelId(1));
        world.tell(Notice::Open {
            model,
            plan: Plan {
                stages: vec![(CPU, 0..1)],
            },
            page_bytes: 1,
        });
        world.ask(0, prompt(0, 1000), 1);
        world.tell(Notice::Submit(
            Ticket {
                priority,
                number: 1,
            },
            Job {
                model,
                tokens: vec![5000; 2000],
                scoring: false,
            },
        ));
        assert_eq!(
            (0..8)
                .filter(|_| world.finish_step() && world.step_holds(5000))
                .count(),
            turns
        );
    }
}

#[test]
fn work_stops_with_the_step_that_a_request_leaves_in() {
    for steps_before in [0, 5] {
        let mut world = World::new(100, 1);
        world.ask(0, prompt(0, 300), 100);
        world.ask(1, prompt(9000, 300), 100);
        (0..steps_before).for_each(|_| _ = world.finish_step());
        world.tell(Notice::Leave(ticket(1)));
        world.tell(Notice::Leave(ticket(0)));
        assert!(world.finish_step() && !world.finish_step());
        assert_eq!(world.schedule.load(), (0, 0));
    }
}

#[test]
fn only_the_request_that_causes_a_fault_fails() {
    const POISON: u32 = 70_000;
    for (deadly, code) in [(true, Code::DeviceFailed), (false, Code::BadModel)] {
        let mut world = World::new(100, 4);
        world.ask(0, prompt(0, 20), 30);
        world.ask(1, [prompt(500, 150), vec![POISON]].concat(), 30);
        while world.step.is_some() {
            if !world.step_holds(POISON) {
                world.finish_step();
            } else if deadly {
                world.kill();
            } else {
                world.step = None;
                world.tell(Notice::Stepped(world.generation, Err(Fault::NotFinite)));
            }
        }
        assert_eq!(world.answers[&0], Ok(expected(&prompt(0, 20), 30)));
        assert_eq!(world.answers[&1], Err(code));
    }
}

#[test]
fn a_late_answer_from_a_killed_worker_is_ignored() {
    let mut world = World::new(100, 4);
    world.ask(0, prompt(0, 5), 3);
    let old = world.generation;
    world.kill();
    world.tell(Notice::Stepped(old, Ok(vec![1.0])));
    while world.finish_step() {}
    assert_eq!(world.answers[&0], Ok(expected(&prompt(0, 5), 3)));
}
