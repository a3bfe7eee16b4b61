//! What a plan gives up for room, and what a new plan may change.

use super::families::{CARD, RTX_3060, RTX_3090, assert_says, shown};
use super::released::*;
use super::*;

fn qwen() -> Model {
    Model::of(qwen36_35b_a3b(), TRAINED, None)
}

fn gemma() -> Model {
    Model::of(gemma4_26b_a4b(), TRAINED, None)
}

fn with_free(free: u64) -> Machine {
    machine(&[(free, 24_576, 1)])
}

fn again(model: &Model, current: &Placement, machine: &Machine) -> Placement {
    let subject = Subject {
        current: Some(current),
        ..model.subject()
    };
    place_among(&subject, machine, &[]).unwrap().0
}

#[test]
fn experts_on_the_cpu_leave_room_for_seats_and_long_steps() {
    for (name, model) in [("Qwen3.6-35B-A3B", qwen()), ("Gemma 4 26B-A4B", gemma())] {
        for card in [RTX_2070, RTX_3060] {
            let placement = shown(name, &model, &[card]);
            assert!(placement.cpu_experts() > 0 && placement.plan.shape.seats >= 4);
            assert_eq!(
                (placement.layout.step, placement.context.tokens),
                (512, 16_384)
            );
        }
        let alone = Machine {
            running: 1,
            ..machine(&[RTX_2070])
        };
        assert_eq!(model.on(&alone).layout.seats, Some(1));
    }
}

#[test]
fn seats_fall_to_two_and_then_one_before_a_layer_leaves() {
    let model = gemma();
    let plans = (2000..5000)
        .rev()
        .step_by(100)
        .map(|free| model.on(&with_free(free)));
    let on_card = plans.take_while(|it| it.layers_on(CPU) == 0);
    let mut seats = Vec::from_iter(on_card.map(|it| it.plan.shape.seats));
    seats.dedup();
    assert_eq!(seats, [4, 2, 1]);
}

#[test]
fn the_hosts_scratch_grows_with_the_step() {
    let placement = qwen().on(&machine(&[RTX_2070]));
    let spec = placement
        .plan
        .shape
        .spec(&qwen().program, qwen().program.whole());
    // Each of 512 tokens goes to 8 experts, which have 2,048 inputs and 512 neurons.
    let dealt = 512 * 8 * (2048 + 512) * 6;
    assert_eq!(
        placement.layout.devices[1].scratch,
        gpu::footprint(&spec).host + dealt
    );
}

#[test]
fn a_mixture_keeps_its_context_where_it_almost_fits() {
    let model = qwen();
    let plans = Vec::from_iter(
        (18_500..20_500)
            .step_by(100)
            .map(|free| model.on(&with_free(free))),
    );
    assert!(plans.iter().all(|it| it.context.tokens == 16_384));
    assert!(plans[0].cpu_experts() > 0 && plans[19].cpu_experts() == 0);
}

#[test]
fn a_plan_that_still_fits_keeps_its_context_unless_requests_forced_it() {
    // The card holds only the output matrix, whatever the context.
    let mut model = Model::new(LLAMA31_8B, Q4_K_M, None);
    let mut plans = (400..1000)
        .step_by(10)
        .map(|free| model.on(&with_free(free)));
    let current = plans
        .find(|it| it.plan.uses_gpu() && it.context.tokens == 16_384)
        .unwrap();
    let more = with_free(6000);
    assert!(model.on(&more).context.tokens < 16_384);
    let better = again(&model, &current, &more);
    assert!(better.context.tokens == 16_384 && better.layers_on(CARD) > current.layers_on(CARD));
    assert!(again(&model, &better, &with_free(5000)).context.tokens < 16_384);

    model.fixed = true;
    let forced = model.on(&more);
    model.fixed = false;
    assert!(again(&model, &forced, &more).context.tokens < 16_384);
}

#[test]
fn room_for_the_first_few_seats_replaces_a_plan_once() {
    let model = Model::of(qwen35_4b(), TRAINED, None);
    let tight = machine(&[(3000, 4096, 1)]);
    let lowest = Model::of(qwen35_4b(), TRAINED, Some(2048));
    assert!(model.on(&tight).plan.cramped);

    let mut plans = (2500..4500)
        .step_by(20)
        .map(|free| (free, lowest.on(&with_free(free))));
    let (free, one) = plans
        .find(|(_, it)| !it.warn && it.layout.step == 512)
        .unwrap();
    assert!(one.plan.shape.seats == 1 && one.plan.cramped);
    let gains = |free: u64| one.gains_from(CARD, free * MIB - one.holds(CARD));
    assert!(gains(free + 500) && !gains(free + 20));
    assert_eq!(again(&lowest, &one, &with_free(free + 20)).plan, one.plan);
    let four = again(&lowest, &one, &with_free(free + 500));
    assert!(four.plan.shape.seats >= 4 && !four.plan.cramped);
    for free in [free + 400, 20_000] {
        assert_eq!(again(&lowest, &four, &with_free(free)).plan, four.plan);
    }

    let neighbours = [Neighbour {
        placement: &one,
        idle: true,
    }];
    let leaving = |running| {
        let machine = Machine {
            running,
            ..with_free(free)
        };
        place_among(&lowest.subject(), &machine, &neighbours)
            .unwrap()
            .1
    };
    assert_eq!((leaving(16), leaving(1)), (vec![0], vec![]));
}

#[test]
fn any_number_of_cpu_experts_ends_the_note_in_replies_about_experts() {
    let plan = |cpu_experts, free| {
        qwen().on(&Machine {
            cpu_experts,
            ..with_free(free)
        })
    };
    assert!(plan(None, 8000).warn_in_replies);
    for count in [0, 5] {
        let accepted = plan(Some(count), 8000);
        assert!(!accepted.warn_in_replies && accepted.plan.cramped);
        assert_says(&accepted, "run on the CPU, which is slower");
    }
    assert!(plan(Some(0), 1200).warn_in_replies);
}

#[test]
fn a_shortage_counts_only_the_layers_that_the_card_is_to_have() {
    let model = Model::new(LLAMA31_8B, Q4_K_M, Some(2048));
    let plan = |card| {
        let mut machine = machine(&[card]);
        room(&mut machine, 0).layers = Some(20);
        model.on(&machine)
    };
    let least = search::shape_for(&model.program, 2048, 128);
    let needed = Bytes(model.bytes(least, &plan(RTX_3090).plan.stages[1].1));
    assert_says(
        &plan((2000, 2048, 1)),
        &format!("give to GPUs needs {needed} of"),
    );
}
