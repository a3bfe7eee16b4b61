//! Plans from true sizes. `--nocapture` shows those of the reference machines.

mod families;
mod mixtures;
mod models;
mod released;
mod vulkan;

use pilotlight_kernels::{PAGE_TOKENS, gpu};

use super::*;
use crate::api::Bytes;
use crate::policy::Arrangement;
use models::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const CPU: DeviceId = DeviceId::Cpu;

/// Free and total MiB, and GB/s. A context of our own takes some hundreds of MiB.
type Card = (u64, u64, u64);
const GTX_1080_TI: Card = (11_000, 11_264, 484);
const RTX_2070: Card = (7800, 8192, 448);
const BUSY_V100: Card = (13_000, 16_384, 900);

fn machine(cards: &[Card]) -> Machine {
    let gpu = |(ordinal, (free, total, bandwidth)): (u32, &Card)| Gpu {
        id: DeviceId::Cuda(ordinal),
        name: "card".into(),
        room: Ok(Room {
            free: free * MIB,
            total: total * MIB,
            bandwidth: *bandwidth,
            reserve: 0,
            layers: None,
            own_memory: None,
        }),
    };
    Machine {
        gpus: (0..).zip(cards).map(gpu).collect(),
        arrangement: Arrangement::default(),
        cpu_name: "cpu".into(),
        host_memory: 64 * GIB,
        cache_cap: 16 * GIB,
        cpu_fallback: true,
        cpu_experts: None,
        running: 16,
    }
}

fn room(machine: &mut Machine, index: usize) -> &mut Room {
    machine.gpus[index].room.as_mut().unwrap()
}

impl Placement {
    fn layers_on(&self, device: DeviceId) -> usize {
        layers_on(&self.layout.stages, device)
    }
}

struct Model {
    program: Arc<Program>,
    context: Context,
    fixed: bool,
    ceilings: Ceilings,
}

impl Model {
    fn new(shape: Llama, mix: Mix, context: Option<usize>) -> Self {
        Self::of(shape.program(mix), shape.trained, context)
    }

    fn of(program: Arc<Program>, trained: usize, context: Option<usize>) -> Self {
        let sizes = Sizes::of(&program);
        Self {
            context: sizes.context(context, trained, 16 * GIB).unwrap(),
            program,
            fixed: context.is_some(),
            ceilings: Ceilings::default(),
        }
    }

    fn subject(&self) -> Subject<'_> {
        Subject {
            name: "model",
            program: &self.program,
            context: &self.context,
            context_is_fixed: self.fixed,
            ceilings: &self.ceilings,
            current: None,
        }
    }

    /// Checks what must hold of every plan.
    #[track_caller]
    fn on(&self, machine: &Machine) -> Placement {
        let placement = place(&self.subject(), machine).unwrap();
        let Plan { stages, shape, .. } = &placement.plan;
        let covered = stages.iter().flat_map(|(_, cuts)| cuts.clone());
        assert!(covered.eq(self.program.whole()));
        for (gpu, budget) in self.budgets(machine) {
            let own = stages.iter().filter(|stage| stage.0 == gpu);
            let bytes: Vec<_> = own.map(|stage| self.bytes(*shape, &stage.1)).collect();
            assert!(bytes.len() <= 1 && bytes.iter().all(|bytes| *bytes <= budget));
            assert_eq!(placement.holds(gpu), bytes.iter().sum::<u64>());
        }
        let on_cpu = placement.layers_on(CPU) + placement.cpu_experts() > 0;
        assert!(placement.layers_on(CPU) == 0 || shape.max_tokens == 128);
        assert_eq!(placement.why_cpu.is_some(), on_cpu);
        if placement.plan.uses_gpu() {
            let page = Sizes::of(&self.program).state.lasting as u64;
            assert!(shape.max_pages > placement.context.tokens.div_ceil(PAGE_TOKENS));
            assert!(shape.max_pages as u64 * page <= machine.cache_cap);
        }
        if placement.context.tokens != self.context.tokens {
            assert!(!self.fixed && placement.context.tokens >= 8192);
            assert!(
                placement
                    .context
                    .notes
                    .concat()
                    .contains("to keep more layers")
            );
        }
        placement
    }

    fn bytes(&self, shape: Shape, cuts: &Range<usize>) -> u64 {
        gpu::footprint(&shape.spec(&self.program, cuts.clone())).device()
    }

    fn budgets(&self, machine: &Machine) -> Vec<(DeviceId, u64)> {
        let budget = |gpu: &Gpu| {
            let room = gpu.room.as_ref().ok()?;
            Some((gpu.id, machine.budget(&self.subject(), gpu.id, room)))
        };
        machine.gpus.iter().filter_map(budget).collect()
    }

    /// While layers are on the CPU, no card could take one more.
    #[track_caller]
    fn assert_cards_are_full(&self, machine: &Machine, placement: &Placement) {
        let stages = &placement.plan.stages;
        let (CPU, left_over) = &stages[0] else {
            return;
        };
        let least = search::shape_for(&self.program, placement.context.tokens, 128);
        for (gpu, budget) in self.budgets(machine) {
            let more = match stages.iter().find(|stage| stage.0 == gpu) {
                Some((_, cuts)) => cuts.start - 1..cuts.end,
                None => left_over.end - 1..left_over.end,
            };
            assert!(self.bytes(least, &more) > budget, "{gpu} in {stages:?}");
        }
    }
}

fn layers(placement: &Placement) -> String {
    let stages = placement.layout.stages.iter();
    let stages = stages.map(|stage| format!("{}={}", stage.device, stage.layers));
    Vec::from_iter(stages).join(",")
}

fn order(placement: &Placement) -> String {
    let stages = placement.layout.stages.iter();
    Vec::from_iter(stages.map(|stage| stage.device.to_string())).join(",")
}

/// `gigabytes` is the size of the published file.
fn reference_plan(shape: Llama, mix: Mix, gigabytes: f64, cards: &[Card]) -> Placement {
    let (model, machine) = (Model::new(shape, mix, None), machine(cards));
    let weights = Sizes::of(&model.program).weights;
    assert!((weights as f64 / 1e9 - gigabytes).abs() < 0.02, "{weights}");
    shown(&model, &machine)
}

fn shown(model: &Model, machine: &Machine) -> Placement {
    let placement = model.on(machine);
    model.assert_cards_are_full(machine, &placement);
    let held = machine
        .gpus
        .iter()
        .map(|gpu| Bytes(placement.holds(gpu.id)).to_string());
    println!(
        "{} of weights: {}, context {}, {:?}, on the cards {:?}",
        Bytes(Sizes::of(&model.program).weights),
        layers(&placement),
        placement.context.tokens,
        placement.plan.shape,
        Vec::from_iter(held)
    );
    placement
}

#[test]
fn llama_2_13b_fills_a_1080_ti_and_leaves_its_first_layers_to_the_cpu() {
    for (mix, gigabytes, least_on_card) in [
        (Q4_K_M, 7.87, 39),
        (Q5_K_M, 9.23, 34),
        (Q6_K, 10.68, 30),
        (Q8_0, 13.83, 24),
    ] {
        let placement = reference_plan(LLAMA2_13B, mix, gigabytes, &[GTX_1080_TI]);
        assert_eq!(order(&placement), "cpu,cuda:0");
        assert!(placement.layers_on(DeviceId::Cuda(0)) >= least_on_card);
        assert!(placement.warn && placement.context.tokens == 4096);
    }
}

#[test]
fn solar_is_shared_evenly_by_two_2070s() {
    let placement = reference_plan(SOLAR, Q5_K_M, 7.60, &[RTX_2070; 2]);
    assert_eq!(layers(&placement), "cuda:0=24,cuda:1=24");
    assert_eq!(placement.plan.shape.max_tokens, 512);
    assert!(placement.plan.shape.max_pages >= 4 * 4096 / PAGE_TOKENS);
}

#[test]
fn llama_3_1_8b_takes_one_of_two_busy_v100s_with_its_whole_context() {
    let placement = reference_plan(LLAMA31_8B, Q4_K_L, 5.31, &[BUSY_V100; 2]);
    assert_eq!(
        (&*layers(&placement), placement.context.tokens),
        ("cuda:0=32", 16_384)
    );
}

#[test]
fn random_machines_get_plans_that_fit_on_the_fewest_cards_and_leave_none_idle() {
    let (mut partial, mut shared) = (0, 0);
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = Llama {
            layers: random.usize(1..24),
            ..[LLAMA2_13B, SOLAR, LLAMA31_8B][random.usize(..3)]
        };
        let context = random.bool().then(|| random.usize(1..20_000));
        let model = Model::new(shape, [Q4_K_M, Q8_0][random.usize(..2)], context);
        let card = |_| {
            let free = random.u64(..400) << random.u32(..5);
            (free, free + random.u64(..2000), random.u64(1..5) * 200)
        };
        let cards: Vec<_> = (0..1 + seed % 4).map(card).collect();
        let whole = machine(&cards);
        let placement = model.on(&whole);
        model.assert_cards_are_full(&whole, &placement);

        let used = placement.plan.stages.len();
        if placement.layers_on(CPU) > 0 {
            partial += usize::from(used > 1);
        } else if used > 1 {
            shared += 1;
            for (_, budget) in model.budgets(&whole) {
                let least = search::shape_for(
                    &model.program,
                    placement.context.tokens,
                    placement.layout.step,
                );
                assert!(
                    model.bytes(least, &model.program.whole()) > budget,
                    "{seed}"
                );
            }
        }
    }
    assert!(partial > 20 && shared > 10, "{partial} {shared}");
}

#[test]
fn the_fastest_cards_that_will_do_are_chosen_and_filled_first() {
    let model = Model::new(SOLAR, Q5_K_M, None);
    let plan = |cards: &[Card]| layers(&model.on(&machine(cards)));
    let (p40, fast_small) = ((24_000, 24_576, 346), (6000, 6144, 900));
    assert_eq!(plan(&[p40, GTX_1080_TI, fast_small]), "cuda:1=48");
    assert_eq!(plan(&[fast_small, p40, fast_small]), "cuda:1=48");
    let unlike = model.on(&machine(&[RTX_2070, RTX_2070, fast_small]));
    assert_eq!(order(&unlike), "cuda:0,cuda:2");
    assert!(unlike.layers_on(DeviceId::Cuda(2)) > 30);
}

#[test]
fn the_step_shrinks_then_a_default_context_and_only_then_do_layers_leave() {
    let model = Model::new(LLAMA31_8B, Q4_K_M, None);
    let mut seen = Vec::new();
    for free in (5500..7500).rev().step_by(25) {
        let placement = model.on(&machine(&[(free, 8192, 1)]));
        seen.push(match (placement.context.tokens, placement.layout.step) {
            (context, _) if placement.warn => format!("cpu at {context}"),
            (16_384, 512) => "whole".into(),
            (16_384, _) => "smaller step".into(),
            _ => "shorter context".into(),
        });
    }
    seen.dedup();
    assert_eq!(
        seen,
        ["whole", "smaller step", "shorter context", "cpu at 8192"]
    );

    let insisted = Model::new(LLAMA31_8B, Q4_K_M, Some(16_384)).on(&machine(&[(6500, 8192, 1)]));
    assert!(insisted.context.tokens == 16_384 && insisted.warn);
    let no_room = model.on(&machine(&[(50, 8192, 1)]));
    assert_eq!(
        (&*layers(&no_room), no_room.context.tokens),
        ("cpu=32", 16_384)
    );
}

#[test]
fn a_card_too_small_for_the_output_matrix_still_gets_layers() {
    let model = Model::new(LLAMA31_8B, Q4_K_L, None);
    let small = (600, 2048, 900);
    let plan = |cards: &[Card]| order(&model.on(&machine(cards)));
    assert_eq!(plan(&[small]), "cpu,cuda:0,cpu");
    assert_eq!(plan(&[small, (2000, 2048, 100)]), "cpu,cuda:0,cuda:1");
}

#[test]
fn named_cards_all_get_layers_and_fixed_counts_are_kept_while_they_fit() {
    let model = Model::new(LLAMA31_8B, Q4_K_M, None);
    let plan = |first: Option<usize>, cpu_layers, cards: &[Card]| {
        let mut machine = machine(cards);
        (machine.arrangement.spread, machine.arrangement.cpu_layers) = (true, cpu_layers);
        room(&mut machine, 0).layers = first;
        let placement = model.on(&machine);
        (layers(&placement), placement.warn)
    };
    let asked = |layers: &str| (layers.to_owned(), false);
    assert_eq!(plan(None, 0, &[BUSY_V100; 2]), asked("cuda:0=16,cuda:1=16"));
    assert_eq!(
        plan(None, 0, &[(400, 400, 1), BUSY_V100]),
        asked("cuda:0=1,cuda:1=31")
    );
    assert_eq!(
        plan(Some(25), 0, &[BUSY_V100; 2]),
        asked("cuda:0=25,cuda:1=7")
    );
    assert_eq!(plan(Some(20), 0, &[BUSY_V100]), asked("cpu=12,cuda:0=20"));
    assert_eq!(plan(Some(99), 0, &[BUSY_V100]), asked("cuda:0=32"));
    assert_eq!(plan(None, 8, &[BUSY_V100]), asked("cpu=8,cuda:0=24"));
    assert_eq!(plan(None, 99, &[BUSY_V100]), asked("cpu=32"));
    assert!(plan(Some(30), 0, &[(3000, 3000, 1)]).1);
}

#[test]
fn a_reserve_and_each_refusal_take_layers_off_a_card() {
    let (mut model, mut machine) = (Model::new(SOLAR, Q5_K_M, None), machine(&[GTX_1080_TI]));
    room(&mut machine, 0).reserve = 4 * GIB;
    let card = DeviceId::Cuda(0);
    let mut held = model.on(&machine).holds(card);
    assert!(held + 4 * GIB < 11_000 * MIB);
    for refusals in 0.. {
        assert!(refusals < 12);
        model.ceilings.refused(card, held);
        match model.on(&machine).holds(card) {
            0 => break,
            less => assert!(std::mem::replace(&mut held, less) > less),
        }
    }
}

#[test]
fn only_the_cpus_own_layers_must_fit_in_host_memory() {
    let model = Model::new(LLAMA31_8B, Q8_0, None);
    let small_host = |card| Machine {
        host_memory: 2 * GIB,
        ..machine(&[card])
    };
    assert!(!model.on(&small_host(BUSY_V100)).layout.cpu_fallback.fits);
    let refusal = place(&model.subject(), &small_host((4000, 4096, 1))).unwrap_err();
    let refusal = refusal.to_string();
    assert!(refusal.contains("2.0 GiB is available") && refusal.contains("run on the CPU"));
}

#[test]
fn idle_models_give_way_only_where_that_helps_and_busy_ones_never() {
    let model = Model::new(LLAMA31_8B, Q4_K_M, Some(2048));
    let on_card = model.on(&machine(&[(5500, 24_576, 1)]));
    let on_cpu = model.on(&machine(&[(0, 24_576, 1)]));
    let among = |free, idle: [bool; 3]| {
        let placements = [&on_cpu, &on_card, &on_card].into_iter().zip(idle);
        let neighbours = placements.map(|(placement, idle)| Neighbour { placement, idle });
        let machine = machine(&[(free, 24_576, 1)]);
        let (placement, leaving) =
            place_among(&model.subject(), &machine, &Vec::from_iter(neighbours)).unwrap();
        (placement.warn, leaving)
    };
    assert_eq!(among(9000, [true; 3]), (false, vec![]));
    assert_eq!(among(2000, [true; 3]), (false, vec![1]));
    assert_eq!(among(2000, [true, false, true]), (false, vec![2]));
    assert_eq!(among(2000, [true, false, false]), (true, vec![]));
}

#[test]
fn a_model_waits_for_a_missing_card_where_the_cpu_cannot_or_may_not_do_its_work() {
    let model = Model::new(LLAMA31_8B, Q8_0, None);
    for (host_memory, cpu_fallback, why) in [
        (2 * GIB, true, "2.0 GiB is available"),
        (64 * GIB, false, "devices.cpu_fallback"),
    ] {
        let mut machine = Machine {
            host_memory,
            cpu_fallback,
            ..machine(&[BUSY_V100; 2])
        };
        machine.gpus[0].room = Err(Absence::Down("lost".into()));
        let on_other = model.on(&machine);
        assert_eq!(
            (&*layers(&on_other), on_other.plan.cpu_stands_in),
            ("cuda:1=32", false)
        );

        machine.gpus[1].room = Err(Absence::Down("lost".into()));
        let waiting = place(&model.subject(), &machine).unwrap();
        assert!(waiting.plan.stages.is_empty() && waiting.why_wait.unwrap().contains(why));
    }
}

#[test]
fn a_plan_that_is_loaded_stays_unless_another_is_better() {
    let model = Model::new(LLAMA31_8B, Q8_0, None);
    let current = model.on(&machine(&[RTX_2070; 2]));
    let again = |cards: &[Card]| {
        let subject = Subject {
            current: Some(&current),
            ..model.subject()
        };
        place(&subject, &machine(cards)).unwrap().plan
    };
    let roomier = [(9000, 16_384, 448), RTX_2070];
    assert_ne!(model.on(&machine(&roomier)).plan, current.plan);
    assert_eq!(again(&roomier), current.plan);
    assert_eq!(again(&[BUSY_V100, RTX_2070]).stages.len(), 1);
    assert_ne!(again(&[(5000, 8192, 448), RTX_2070]), current.plan);
}
