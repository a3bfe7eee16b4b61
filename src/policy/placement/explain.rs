//! A plan's use of memory, and the reasons for it in words.

use pilotlight_kernels::gpu;

use super::experts::host_scratch;
use super::search::{has_seats, shape_for};
use super::sizes::{side_table_bytes, weight_bytes};
use super::{
    Absence, Gpu, Machine, Placement, Plan, Room, Shape, Shortage, Sizes, Subject, layers_in,
    layers_on,
};
use crate::api::{Bytes, Count, DeviceId, DeviceLayout, Fallback, Layout, StageLayout};
use crate::policy::batching::{CPU_STEP_TOKENS, GPU_STEP_TOKENS};

/// Fails if the host has too little memory for its part.
pub fn account(
    subject: &Subject,
    machine: &Machine,
    plan: Plan,
    tokens: usize,
) -> Result<Placement, Shortage> {
    let stages = plan.stages.iter().map(|(device, cuts)| StageLayout {
        device: *device,
        first_layer: subject.program.cuts[cuts.start].layers,
        layers: layers_in(subject.program, cuts),
        cpu_experts: match device.is_gpu() {
            true => plan.shape.host_experts_in(subject.program, cuts),
            false => 0,
        },
    });
    let stages = Vec::from_iter(stages);
    let account = Account {
        subject,
        machine,
        plan: &plan,
        stages: &stages,
        tokens,
    };
    let (sizes, host) = (Sizes::of(subject.program), account.host());
    let why_cpu = account.why_cpu();
    let on_host = Sizes {
        weights: host.weights,
        scratch: host.scratch + account.beside_shared(),
        ..sizes
    };
    let reason = why_cpu.as_ref().map(|(reason, _)| reason.clone());
    on_host.fit(machine.host_memory, reason.clone())?;

    let warn = why_cpu.is_some_and(|(_, unasked)| unasked);
    let mut context = subject.context.clone();
    if tokens < context.tokens {
        context.notes.push(format!(
            "The context is {} tokens, not {}, to keep more layers on the GPU. Set context to insist on a length.",
            Count(tokens),
            Count(context.tokens)
        ));
        context.tokens = tokens;
    }
    let (why_wait, starved) = (account.why_wait(), account.starved());
    let reasons = match &why_wait {
        Some(why) if plan.stages.is_empty() => {
            vec![Some(format!("It waits for a GPU, since {why}."))]
        }
        _ => vec![
            account.why_these_cards(),
            reason.clone(),
            account.why_small_steps(),
            account.why_few_seats(),
            account.unpartable_layers(),
            account.side_tables(),
        ],
    };
    let reasons = reasons.into_iter().flatten().chain(account.limits());
    let cards = machine.gpus.iter().map(|gpu| account.card(gpu));
    let layout = Layout {
        model: subject.name.to_owned(),
        loaded: false,
        context: tokens,
        step: plan.shape.max_tokens,
        seats: account.seats(),
        stages: stages.clone(),
        devices: cards.chain([host]).collect(),
        cpu_fallback: Fallback {
            fits: sizes.needed() <= machine.host_memory,
            needed: sizes.needed(),
            available: machine.host_memory,
        },
        reasons: reasons.chain(context.notes.iter().cloned()).collect(),
    };
    let seats_lacking =
        (layout.seats).map_or(0, |seats| machine.enough_seats().saturating_sub(seats));
    // A cramped plan is given up when any card sleeps, and one that it does without has no seats for it.
    let lacks_seats = seats_lacking > 0 && plan.considered.iter().all(|card| plan.uses(*card));
    // The CPU is so nearly as fast as an integrated GPU that its help is no news for every reply.
    let is_shared = |gpu: &Gpu| gpu.room.as_ref().is_ok_and(|it| it.own_memory.is_some());
    let accepted = machine.cpu_experts.is_some() && !account.has_unasked_layers()
        || !machine.arrangement.spread && machine.gpus.iter().all(is_shared);
    Ok(Placement {
        warn_in_replies: warn && !accepted,
        seats_lacking,
        assured_context: match subject.context_is_fixed {
            true => subject.assured_context(machine),
            false => tokens,
        },
        plan: Plan {
            cpu_stands_in: why_wait.is_none(),
            cramped: warn || lacks_seats || plan.stages.is_empty(),
            ..plan
        },
        why_wait,
        starved,
        context,
        layout,
        why_cpu: reason,
        warn,
    })
}

struct Account<'a> {
    subject: &'a Subject<'a>,
    machine: &'a Machine,
    plan: &'a Plan,
    stages: &'a [StageLayout],
    tokens: usize,
}

impl Account<'_> {
    fn footprint(&self, device: DeviceId) -> Option<gpu::Footprint> {
        let (_, cuts) = self.plan.stages.iter().find(|stage| stage.0 == device)?;
        let spec = self.plan.shape.spec(self.subject.program, cuts.clone());
        Some(gpu::footprint(&spec))
    }

    /// The cards that could take part.
    fn rooms(&self) -> impl Iterator<Item = (DeviceId, &Room)> {
        let gpus = self.machine.gpus.iter();
        gpus.filter_map(|gpu| Some((gpu.id, gpu.room.as_ref().ok()?)))
    }

    fn budget(&self, (id, room): (DeviceId, &Room)) -> u64 {
        self.machine.budget(self.subject, id, room)
    }

    /// What cards take of the host's memory because they have none of their own.
    fn shared(&self) -> impl Iterator<Item = (DeviceId, u64)> {
        let costs = self
            .rooms()
            .filter_map(|(id, room)| Some((id, room.cost_to_host(self.footprint(id)?.device()))));
        costs.filter(|(_, bytes)| *bytes > 0)
    }

    /// What a card takes of the host cannot be dropped as a cache can, so the host's own copy of the
    /// attention state must then fit beside it from the start.
    fn beside_shared(&self) -> u64 {
        match self.shared().map(|(_, bytes)| bytes).sum() {
            0 => 0,
            bytes => bytes + Sizes::of(self.subject.program).state_for(self.tokens),
        }
    }

    /// A card's weights pass through the page cache and need not stay; its pinned memory must,
    /// and so must the experts that it leaves to the CPU.
    fn host(&self) -> DeviceLayout {
        let (program, sizes) = (self.subject.program, Sizes::of(self.subject.program));
        let own = self.plan.stages.iter().filter(|stage| !stage.0.is_gpu());
        let ops = own.clone().flat_map(|(_, cuts)| program.ops_between(cuts));
        let split = self.stages.iter().filter(|stage| stage.cpu_experts > 0);
        let dealt = host_scratch(program, self.plan.shape.max_tokens) * split.count() as u64;
        let buffers = sizes.scratch * own.count() as u64;
        let cards = Vec::from_iter(self.rooms().filter_map(|(id, _)| self.footprint(id)));
        let experts: u64 = cards.iter().map(|card| card.host_experts).sum();
        let pinned: u64 = cards.iter().map(|card| card.host).sum();
        let shared = self.shared().map(|(_, bytes)| bytes).sum();
        DeviceLayout {
            id: DeviceId::Cpu,
            name: self.machine.cpu_name.clone(),
            free: Some(self.machine.host_memory.saturating_sub(shared)),
            weights: weight_bytes(program, ops) + experts,
            attention_state: sizes.state_for(self.tokens),
            scratch: buffers + dealt + pinned,
            reason: None,
        }
    }

    fn card(&self, gpu: &Gpu) -> DeviceLayout {
        let footprint = self.footprint(gpu.id);
        let (weights, attention_state, scratch) = footprint
            .as_ref()
            .map_or((0, 0, 0), |it| (it.weights, it.pages, it.scratch));
        DeviceLayout {
            id: gpu.id,
            name: gpu.name.clone(),
            free: gpu.room.as_ref().ok().map(|room| room.free),
            weights,
            attention_state,
            scratch,
            reason: footprint.is_none().then(|| self.why_idle(gpu)),
        }
    }

    fn why_idle(&self, gpu: &Gpu) -> String {
        let room = match &gpu.room {
            Ok(room) => room,
            Err(Absence::Unwanted(why) | Absence::Unusable(why) | Absence::Down(why)) => {
                return why.clone();
            }
        };
        let budget = Bytes(self.budget((gpu.id, room)));
        if let Some(why) = gpu::unsupported(self.subject.program) {
            why
        } else if room.layers == Some(0) {
            "devices.use gives it no layers".into()
        } else if self.exceeds_settings() {
            format!("it has {budget} to give, too little for a layer")
        } else {
            format!("it has {budget} to give, and the model does without it")
        }
    }

    /// The layers that the config itself leaves to the CPU.
    fn cpu_layers_asked(&self) -> usize {
        let layers = layers_in(self.subject.program, &self.subject.program.whole());
        let allowed = self.machine.gpus.iter().map(|gpu| match &gpu.room {
            Ok(room) => room.layers.unwrap_or(layers).min(layers),
            Err(Absence::Unwanted(_)) => 0,
            Err(_) => layers,
        });
        let left_over = layers.saturating_sub(allowed.sum());
        let asked = left_over.max(self.machine.arrangement.cpu_layers);
        // Layers that cannot be parted go with it.
        let mut cuts = self.subject.program.cuts.iter().map(|cut| cut.layers);
        cuts.find(|cut| *cut >= asked).unwrap_or(asked)
    }

    fn why_these_cards(&self) -> Option<String> {
        let Machine {
            gpus, arrangement, ..
        } = self.machine;
        Some(match &self.plan.stages[..] {
            _ if arrangement.cpu_stages.is_some() => {
                "devices.use names only the CPU, so no GPU was looked for.".into()
            }
            _ if gpus.is_empty() => "There is no GPU to use.".into(),
            _ if self.cpu_work().is_some() => return None,
            _ if arrangement.spread => "The layers go to the cards that devices.use names.".into(),
            [(device, _)] if self.rooms().count() > 1 => {
                format!("The whole model fits on {device}, the fastest card with room for it.")
            }
            [(device, _)] => format!("The whole model fits on {device}."),
            stages if self.shared().count() > 0 => format!(
                "The cards with memory of their own have no room for all of the {} that the model needs, so {} share it.",
                Bytes(self.needed_on_one_card(self.plan.shape.max_tokens)),
                stages.len()
            ),
            stages => format!(
                "No one card has room for the {} that the model needs, and {} do.",
                Bytes(self.needed_on_one_card(self.plan.shape.max_tokens)),
                stages.len()
            ),
        })
    }

    fn has_unasked_layers(&self) -> bool {
        layers_on(self.stages, DeviceId::Cpu) > self.cpu_layers_asked()
    }

    /// Whether the CPU has more to do than the config asks of it.
    fn exceeds_settings(&self) -> bool {
        let program = self.subject.program;
        self.has_unasked_layers()
            || self.plan.split_layers(program).end > self.machine.experts_asked(program)
    }

    /// What runs on the CPU although there is a GPU.
    fn cpu_work(&self) -> Option<String> {
        let program = self.subject.program;
        let (layers, split) = (
            layers_in(program, &program.whole()),
            self.plan.split_layers(program),
        );
        let experts = match split.len() {
            0 => None,
            1 => Some(format!("experts of layer {}", split.start)),
            _ => Some(format!(
                "experts of layers {} to {}",
                split.start,
                split.end - 1
            )),
        };
        Some(match (layers_on(self.stages, DeviceId::Cpu), experts) {
            _ if self.machine.gpus.is_empty() => return None,
            (0, None) => return None,
            (0, Some(experts)) => format!("The {experts} run on the CPU"),
            (count, Some(experts)) => {
                format!("{count} of the {layers} layers and the {experts} run on the CPU")
            }
            (count, None) if count == layers => "The model runs on the CPU".into(),
            (1, None) => format!("1 of the {layers} layers runs on the CPU"),
            (count, None) => format!("{count} of the {layers} layers run on the CPU"),
        })
    }

    /// With whether that goes beyond what the config asks for.
    fn why_cpu(&self) -> Option<(String, bool)> {
        let (program, what) = (self.subject.program, self.cpu_work()?);
        if !self.exceeds_settings() {
            return Some((format!("{what}, as the devices settings ask."), false));
        }
        let mut sentences = vec![format!("{what}, which is slower.")];
        for gpu in &self.machine.gpus {
            if let Err(Absence::Unusable(why) | Absence::Down(why)) = &gpu.room {
                sentences.push(format!("{} is unavailable: {why}.", gpu.id));
            } else if self.subject.ceilings.of(gpu.id).is_some() {
                sentences.push(format!(
                    "{} has less memory to give than it reports.",
                    gpu.id
                ));
            }
        }
        if let Some(why) = gpu::unsupported(program) {
            sentences.push(format!("No GPU can run it: {why}."));
        } else if self.rooms().count() > 0 {
            let needs = match self.cpu_layers_asked() + self.machine.experts_asked(program) {
                0 => "the model needs",
                _ => "the part that the devices settings give to GPUs needs",
            };
            sentences.push(format!(
                "With a context of {} tokens {needs} {} of GPU memory, and {} is to be had. Use a smaller quantization or context, or free some GPU memory.",
                Count(self.tokens),
                Bytes(self.needed_on_one_card(CPU_STEP_TOKENS)),
                Bytes(self.rooms().map(|card| self.budget(card)).sum())
            ));
        }
        if !self.has_unasked_layers() && self.machine.cpu_experts.is_none() {
            sentences.push("Or set devices.cpu_experts = 0 to accept this: the CPU still runs the experts that lack room, and replies do not say so.".into());
        }
        Some((sentences.join(" "), true))
    }

    fn starved(&self) -> Option<String> {
        let missed = self.machine.arrangement.spread
            || self.plan.stages.is_empty()
            || self.exceeds_settings();
        let refusing = self
            .rooms()
            .filter(|(id, _)| self.subject.ceilings.of(*id).is_some() && !self.plan.uses(*id));
        let sentences = Vec::from_iter(refusing.map(|(id, room)| {
            let tool = if matches!(id, DeviceId::Cuda(_)) {
                "nvidia-smi"
            } else {
                "nvtop"
            };
            format!(
                "{id} is out of memory, though it reports {} free; see with {tool} what holds it.",
                Bytes(room.free)
            )
        }));
        (missed && !sentences.is_empty()).then(|| sentences.join(" "))
    }

    fn why_wait(&self) -> Option<String> {
        let (needed, available) = (
            Sizes::of(self.subject.program).needed(),
            self.machine.host_memory,
        );
        if !self.machine.cpu_fallback {
            Some("devices.cpu_fallback is false".into())
        } else if needed > available || self.plan.stages.is_empty() {
            Some(format!(
                "on the CPU it needs {} of memory, and {} is available",
                Bytes(needed),
                Bytes(available)
            ))
        } else {
            None
        }
    }

    fn why_small_steps(&self) -> Option<String> {
        let step = self.plan.shape.max_tokens;
        (layers_on(self.stages, DeviceId::Cpu) == 0
            && self.plan.uses_gpu()
            && step < GPU_STEP_TOKENS)
            .then(|| {
                format!(
                    "Steps have {step} tokens, not {GPU_STEP_TOKENS}, to leave room for the layers."
                )
            })
    }

    fn seats(&self) -> Option<usize> {
        (self.plan.uses_gpu() && has_seats(self.subject.program)).then_some(self.plan.shape.seats)
    }

    fn why_few_seats(&self) -> Option<String> {
        let running = self.machine.running;
        let seats = self.seats().filter(|seats| *seats < running)?;
        let state = match self.subject.program.cells.is_empty() {
            true => "a sliding window",
            false => "a recurrent state",
        };
        let pace = match seats {
            1 => "Requests run one at a time".into(),
            _ => format!("Up to {seats} requests run at once"),
        };
        Some(format!(
            "{pace}, although limits.running is {running}, since each keeps {state} in GPU memory."
        ))
    }

    /// Layers that have no cut between them, if the model is divided or left to the CPU.
    fn unpartable_layers(&self) -> Option<String> {
        let mut units = self.subject.program.cuts.windows(2);
        let unit = units.find(|pair| pair[1].layers > pair[0].layers + 1)?;
        let (first, last) = (unit[0].layers, unit[1].layers - 1);
        let matters = self.cpu_work().is_some() || self.plan.stages.len() > 1;
        (matters && self.rooms().count() > 0).then(|| {
            format!("Layers {first} to {last} share attention state, so they stay on one device.")
        })
    }

    fn side_tables(&self) -> Option<String> {
        let (whole, counted) = side_table_bytes(self.subject.program);
        (whole > 0).then(|| {
            format!(
                "{} of lookup tables stay in the model's file and are read as tokens need them; {} of the host's memory is counted for that.",
                Bytes(whole),
                Bytes(counted)
            )
        })
    }

    /// What keeps a card's free memory from the model, beyond the usual margin.
    fn limits(&self) -> Vec<String> {
        let mut limits = Vec::from_iter(self.shared().map(|(id, bytes)| {
            format!(
                "{id} has the host's memory, so the plan takes {} of that for it.",
                Bytes(bytes)
            )
        }));
        for (id, room) in self.rooms() {
            if room.reserve > 0 {
                let reserve = Bytes(room.reserve);
                limits.push(format!("devices.reserve keeps {reserve} of {id} free."));
            }
            if let Some(ceiling) = self.subject.ceilings.of(id) {
                limits.push(format!(
                    "{id} refused memory that it had reported free, so the plan takes at most {} of it.",
                    Bytes(ceiling)
                ));
            }
            let layers = layers_on(self.stages, id);
            if let Some(asked) = room.layers.filter(|asked| *asked != layers) {
                let total = layers_in(self.subject.program, &self.subject.program.whole());
                let listed = self.rooms().filter_map(|(_, room)| room.layers);
                let why =
                    match listed.fold(self.machine.arrangement.cpu_layers, usize::saturating_add) {
                        listed if listed > total => {
                            format!("the list asks for {listed} layers, and the model has {total}")
                        }
                        _ if self.unpartable_layers().is_some() => {
                            "the next layers that stay together are too many or too large".into()
                        }
                        _ => "the card has no room for more".into(),
                    };
                limits.push(format!(
                    "devices.use gives {id} {asked} layers, and it has {layers}: {why}."
                ));
            }
        }
        limits
    }

    /// Without the layers and experts that the config leaves to the CPU.
    fn needed_on_one_card(&self, step: usize) -> u64 {
        let program = self.subject.program;
        let (asked, end) = (self.cpu_layers_asked(), program.whole().end);
        let start = (0..end).find(|cut| program.cuts[*cut].layers >= asked);
        let shape = Shape {
            host_experts: self.machine.experts_asked(program),
            ..shape_for(program, self.tokens, step)
        };
        gpu::footprint(&shape.spec(program, start.unwrap_or(0)..end)).device()
    }
}
