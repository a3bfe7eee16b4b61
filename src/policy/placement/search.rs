//! Choosing the cards, the context and the size of a step.

use std::cmp::Reverse;
use std::ops::Range;

use pilotlight_kernels::{PAGE_TOKENS, Program, gpu};

use super::experts::expert_layers;
use super::fill::{Bin, Packer, Stages, largest};
use super::{Machine, Plan, Shape, Sizes, Subject, layers_in};
use crate::api::DeviceId;
use crate::policy::batching::{CPU_STEP_TOKENS, GPU_STEP_TOKENS, MAX_STEP_OUTPUTS};

/// A context is lowered by this many tokens at a time.
const CONTEXT_UNIT: usize = 512;
/// The most attention state that a card keeps, in contexts.
const MOST_CONTEXTS: usize = 4;

/// What experts on the CPU may cost the host.
#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    /// It takes more of them, so that the cards have room for seats and long steps.
    Roomy,
    /// It takes as few as can be.
    Tight,
}

/// The plan, and its context in tokens.
pub fn best_plan(subject: &Subject, machine: &Machine, host: Host) -> (Plan, usize) {
    let whole = subject.program.whole();
    let on_cards = Search::new(subject, machine).and_then(|search| {
        let without_shared = || search.without_shared()?.run_for_all(host);
        without_shared().or_else(|| search.run(host))
    });
    let (stages, shape, context) = match on_cards {
        Some((mut stages, shape, context)) => {
            let start = stages.first().map_or(0, |(_, cuts)| cuts.start);
            let end = stages.last().map_or(0, |(_, cuts)| cuts.end);
            stages.insert(0, (DeviceId::Cpu, 0..start));
            stages.push((DeviceId::Cpu, end..whole.end));
            (stages, shape, context)
        }
        None => {
            let count = machine.arrangement.cpu_stages.unwrap_or(1);
            let boundary = |index| index * whole.end / count;
            let stage = |index| (DeviceId::Cpu, boundary(index)..boundary(index + 1));
            let stages = (0..count).map(stage).collect();
            (stages, Shape::CPU, subject.context.tokens)
        }
    };
    let stages: Stages = stages.into_iter().filter(|s| !s.1.is_empty()).collect();
    let present = machine.gpus.iter().filter(|gpu| gpu.room.is_ok());
    let plan = Plan {
        stages,
        shape,
        considered: present.map(|gpu| gpu.id).collect(),
        ..Plan::NONE
    };
    (plan, context)
}

/// The smallest shape that holds one sequence of this length, and the page that it copies from.
pub fn shape_for(program: &Program, context: usize, max_tokens: usize) -> Shape {
    Shape {
        max_tokens,
        max_pages: context.div_ceil(PAGE_TOKENS) + 1,
        seats: if has_seats(program) {
            1
        } else {
            MAX_STEP_OUTPUTS
        },
        host_experts: 0,
    }
}

/// Whether each running request takes memory on a card beside its pages.
pub fn has_seats(program: &Program) -> bool {
    !program.cells.is_empty() || program.slots.iter().any(|heads| heads.slides())
}

struct Search<'a> {
    subject: &'a Subject<'a>,
    machine: &'a Machine,
    packer: Packer<'a>,
    /// In the order of their stages.
    bins: Vec<Bin>,
    /// The layers that the config lets the cards have.
    goal: usize,
}

impl<'a> Search<'a> {
    /// Nothing, if no layer may go to a card.
    fn new(subject: &'a Subject, machine: &'a Machine) -> Option<Self> {
        let program = subject.program;
        let bins = machine.gpus.iter().filter_map(|gpu| {
            let room = gpu.room.as_ref().ok()?;
            Some(Bin {
                id: gpu.id,
                budget: machine.budget(subject, gpu.id, room),
                shared: room.own_memory.is_some(),
                bandwidth: room.bandwidth,
                most_layers: room.layers,
            })
        });
        let mut bins: Vec<_> = bins.collect();
        if !machine.arrangement.spread {
            // The last is filled first.
            bins.sort_by_key(|bin| (bin.bandwidth, bin.id));
        }
        let mut cuts = program.cuts.iter();
        let start = cuts.position(|cut| cut.layers >= machine.arrangement.cpu_layers)?;
        let cuts = start..program.whole().end;
        let allowed = bins.iter().map(|bin| bin.most_layers.unwrap_or(usize::MAX));
        let goal = layers_in(program, &cuts).min(allowed.fold(0, usize::saturating_add));
        (goal > 0 && gpu::unsupported(program).is_none()).then_some(Self {
            subject,
            machine,
            packer: Packer { program, cuts },
            bins,
            goal,
        })
    }

    /// An integrated GPU beside cards of their own is little faster than the CPU, so unless it is
    /// named it gets only what they cannot hold. Nothing, if there are not both kinds.
    fn without_shared(&self) -> Option<Self> {
        let bins = Vec::from_iter(self.bins.iter().filter(|bin| !bin.shared).copied());
        let has_both = (1..self.bins.len()).contains(&bins.len());
        (has_both && !self.machine.arrangement.spread).then(|| Self {
            bins,
            packer: self.packer.clone(),
            ..*self
        })
    }

    fn run_for_all(&self, host: Host) -> Option<(Stages, Shape, usize)> {
        self.run(host)
            .filter(|(stages, ..)| self.packer.layers(stages) == self.goal)
    }

    /// The cards' stages, if they can have any.
    fn run(&self, host: Host) -> Option<(Stages, Shape, usize)> {
        // A smaller step or a few experts on the CPU cost only speed, so they come before a shorter context.
        let fitting = (self.shape_that_fits())
            .or_else(|| self.shape_with_host_experts(host))
            .map(|shape| (shape, self.subject.context.tokens))
            .or_else(|| self.lowered());
        let (stages, shape, context) = match fitting {
            Some((shape, context)) => (self.arrange(shape), shape, context),
            None => self.overflow()?,
        };
        let roomier = self.with_more_room(&stages, shape);
        let current = self.current(&stages, shape, roomier.seats);
        let (stages, shape) = current.unwrap_or((stages, roomier));
        Some((stages, shape, context))
    }

    /// The cards' stages as they are loaded, if they are as good as `best` and still fit: moving a
    /// layer or adding pages, or seats beyond the first few, is not worth uploading the weights again.
    fn current(&self, best: &Stages, least: Shape, seats: usize) -> Option<(Stages, Shape)> {
        let Plan { stages, shape, .. } = &self.subject.current?.plan;
        let stages =
            Stages::from_iter(stages.iter().filter(|(device, _)| device.is_gpu()).cloned());
        let fits = |(device, cuts): &(DeviceId, Range<usize>)| {
            let mut own = self.bins.iter().filter(|bin| bin.id == *device);
            own.all(|bin| self.packer.bytes(cuts.clone(), *shape) <= bin.budget)
        };
        let will_do = stages
            .iter()
            .map(|stage| stage.0)
            .eq(best.iter().map(|stage| stage.0))
            && self.packer.layers(&stages) == self.packer.layers(best)
            && shape.max_tokens == least.max_tokens
            && shape.host_experts == least.host_experts
            && shape.seats >= seats.min(self.machine.enough_seats())
            && shape.max_pages >= least.max_pages
            && stages.iter().all(fits);
        will_do.then_some((stages, *shape))
    }

    fn holds_all(&self, bins: &[Bin], shape: Shape) -> bool {
        self.packer.layers(&self.packer.fill(bins, shape)) == self.goal
    }

    fn least(&self, context: usize, step: usize, host_experts: usize) -> Shape {
        Shape {
            host_experts,
            ..shape_for(self.subject.program, context, step)
        }
    }

    /// The longest first. A stage on the CPU takes only the shortest.
    fn steps(&self) -> &'static [usize] {
        let program = self.subject.program;
        match self.goal == layers_in(program, &program.whole()) {
            true => &[GPU_STEP_TOKENS, GPU_STEP_TOKENS / 2, CPU_STEP_TOKENS],
            false => &[CPU_STEP_TOKENS],
        }
    }

    fn lowest_context(&self) -> usize {
        let assured = self.subject.assured_context(self.machine);
        self.subject.lowest_context().max(assured)
    }

    /// The longest context below the wanted one at which the cards hold all their layers. A mixture
    /// has by then left all its experts to the CPU.
    fn lowered(&self) -> Option<(Shape, usize)> {
        let (lowest, wanted) = (self.lowest_context(), self.subject.context.tokens);
        let experts = expert_layers(self.subject.program);
        let steps = match experts {
            0 => self.steps(),
            _ => &[CPU_STEP_TOKENS],
        };
        steps.iter().find_map(|step| {
            let shape = |units| self.least(units * CONTEXT_UNIT, *step, experts);
            let units = lowest.div_ceil(CONTEXT_UNIT)..wanted.div_ceil(CONTEXT_UNIT);
            let units = largest(units, |units| self.holds_all(&self.bins, shape(units)))?;
            Some((shape(units), units * CONTEXT_UNIT))
        })
    }

    /// With the whole context, and all experts on the cards.
    fn shape_that_fits(&self) -> Option<Shape> {
        if self.machine.experts_asked(self.subject.program) > 0 {
            return None;
        }
        let wanted = self.subject.context.tokens;
        let mut shapes = self.steps().iter().map(|step| self.least(wanted, *step, 0));
        shapes.find(|shape| self.holds_all(&self.bins, *shape))
    }

    /// With the whole context, and the fewest experts on the CPU that leave room for a few seats and
    /// a long step. Experts fill a card to the brim, so seats would never come from what is left; and
    /// each step of a prompt reads nearly all experts, however few tokens it has.
    fn shape_with_host_experts(&self, host: Host) -> Option<Shape> {
        let (program, wanted) = (self.subject.program, self.subject.context.tokens);
        let all = Some(expert_layers(program)).filter(|all| *all > 0)?;
        let (enough, steps) = match host {
            Host::Roomy => (self.machine.enough_seats(), self.steps()),
            Host::Tight => (1, &[CPU_STEP_TOKENS][..]),
        };
        let mut seats = vec![enough, enough.min(2), 1];
        seats.dedup();
        let shapes = seats.into_iter().flat_map(|seats| {
            let shapes = steps.iter().map(|step| self.least(wanted, *step, all));
            shapes.map(move |least| Shape {
                seats: least.seats.max(seats),
                ..least
            })
        });
        let shape = { shapes }.find(|shape| self.holds_all(&self.bins, *shape))?;
        let keeping = |kept| Shape {
            host_experts: all - kept,
            ..shape
        };
        let counts = 0..all - self.machine.experts_asked(program) + 1;
        largest(counts, |kept| self.holds_all(&self.bins, keeping(kept))).map(keeping)
    }

    /// Stages run one after another, so among unlike cards the faster ones get all that they hold.
    fn arrange(&self, shape: Shape) -> Stages {
        if self.machine.arrangement.spread {
            return self.packer.spread(&self.bins, shape);
        }
        if self.without_shared().is_some() {
            return self.packer.fill(&self.bins, shape);
        }
        let mut bins = self.fewest_cards(shape);
        let fastest = bins.iter().map(|bin| bin.bandwidth).max().unwrap_or(0);
        let alike = bins.iter().all(|bin| bin.bandwidth >= fastest / 10 * 9);
        if alike && shape.host_experts == 0 {
            return self.packer.spread(&bins, shape);
        }
        let filled = self.packer.fill(&bins, shape);
        if alike || shape.host_experts == 0 {
            return filled;
        }
        // Layers without their experts are small, so the first card has most. It should be the fastest.
        bins.reverse();
        let reversed = self.packer.fill(&bins, shape);
        let on_fastest = |stages: &Stages| {
            let own = stages.iter().filter(|stage| stage.0 == bins[0].id);
            self.packer.layers(&own.cloned().collect())
        };
        let holds_all = self.packer.layers(&reversed) == self.goal;
        match holds_all && on_fastest(&reversed) > on_fastest(&filled) {
            true => reversed,
            false => filled,
        }
    }

    /// The roomiest cards show how few will do. Each then gives way to a faster one that also does.
    fn fewest_cards(&self, shape: Shape) -> Vec<Bin> {
        let in_order = |chosen: &[Bin]| {
            let mut bins = self.bins.clone();
            bins.retain(|bin| chosen.iter().any(|other| other.id == bin.id));
            bins
        };
        let mut bins = self.bins.clone();
        bins.sort_by_key(|bin| (Reverse(bin.budget), bin.id));
        let enough = |count: &usize| self.holds_all(&in_order(&bins[..*count]), shape);
        let count = (1..bins.len()).find(enough).unwrap_or(bins.len());
        bins[count..].sort_by_key(|bin| Reverse(bin.bandwidth));
        for spare in count..bins.len() {
            bins[..count].sort_by_key(|bin| (bin.bandwidth, Reverse(bin.id)));
            for chosen in 0..count {
                let mut swapped = bins.clone();
                swapped.swap(chosen, spare);
                if bins[spare].bandwidth > bins[chosen].bandwidth
                    && self.holds_all(&in_order(&swapped[..count]), shape)
                {
                    bins = swapped;
                    break;
                }
            }
        }
        in_order(&bins[..count])
    }

    /// The cards' share of a model that is too large for them. The context is lowered unless that
    /// gains no layer.
    fn overflow(&self) -> Option<(Stages, Shape, usize)> {
        // Where no card has room for the output matrix, that stays on the CPU too.
        let mut without_output = self.packer.clone();
        without_output.cuts.end -= 1;
        let with = |context| {
            let shape = self.least(
                context,
                CPU_STEP_TOKENS,
                expert_layers(self.subject.program),
            );
            let mut attempts = [&self.packer, &without_output].into_iter();
            attempts.find_map(|packer| {
                let stages = packer.fill(&self.bins, shape);
                (!stages.is_empty()).then_some((stages, shape, context))
            })
        };
        let lowered = with(self.lowest_context())?;
        let layers = self.packer.layers(&lowered.0);
        let whole = with(self.subject.context.tokens);
        let as_good = whole.filter(|(stages, ..)| self.packer.layers(stages) >= layers);
        as_good.or(Some(lowered))
    }

    /// More seats and pages let more requests share a step. They take at most half of what is to
    /// spare, so that another model may still find room. A few seats come first, since without one
    /// a request waits however short it is.
    fn with_more_room(&self, stages: &Stages, least: Shape) -> Shape {
        let on_host = Sizes::of(self.subject.program).pages_within(self.machine.cache_cap);
        // The host has those pages already, and would only hold them twice.
        let mut used = self
            .bins
            .iter()
            .filter(|bin| stages.iter().any(|it| it.0 == bin.id));
        let contexts = if used.any(|bin| bin.shared) {
            1
        } else {
            MOST_CONTEXTS
        };
        let most_pages = (least.max_pages * contexts).min(on_host);
        let affordable = |shape: Shape| {
            stages.iter().all(|(device, cuts)| {
                let bytes = |shape| self.packer.bytes(cuts.clone(), shape);
                let mut own = self.bins.iter().filter(|bin| bin.id == *device);
                own.all(|bin| bytes(shape) <= bin.budget.midpoint(bytes(least)))
            })
        };
        let with_seats = |before: Shape, most: usize| {
            let shape = |seats| Shape { seats, ..before };
            let counts = before.seats..most.min(self.machine.running) + 1;
            largest(counts, |seats| affordable(shape(seats))).map_or(before, shape)
        };
        let seated = with_seats(least, self.machine.enough_seats());
        let shape = |max_pages| Shape {
            max_pages,
            ..seated
        };
        let pages = largest(least.max_pages..most_pages + 1, |it| affordable(shape(it)));
        with_seats(pages.map_or(seated, shape), usize::MAX)
    }
}
