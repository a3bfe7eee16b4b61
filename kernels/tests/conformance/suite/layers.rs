//! Windows, per-head steps, large heads and `Combine`.

use std::sync::Arc;

use pilotlight_kernels::{Fault, Format, PAGE_TOKENS, PageId, StageSpec, gpu};

use super::{
    BYTES, EXACT, Known, LONG, assert_close, check, check_nan_in_each_tensor, halves, step,
};
use crate::backends::{backends, cpus, on_cards};
use crate::bench::Bench;
use crate::bench::layers::Layer;
use crate::bench::layers::Style::{Biased, Borrowing, Normed};
use crate::naive;
use crate::pipeline::{Limits, Pipeline, Pool, Sequence};

const ODD: &[usize] = &[2, 3, 1, 37, 5, 16, 17, 1];

/// As one stage in long steps, and as a stage between each two cuts in odd ones.
#[track_caller]
fn check_layers(layers: &[Layer], format: Format, tokens: usize, tolerance: f64) {
    let bench = Bench::layered(layers, format);
    let sequence = Sequence::new(&bench, 0, tokens);
    let expected = naive::run(&bench, &sequence.tokens);
    let every_cut: Vec<_> = bench.program.whole().skip(1).collect();
    for (name, backend) in backends() {
        for (cuts, sizes) in [(&[][..], &[150, 1][..]), (&every_cut, ODD)] {
            let logits = sequence.in_steps(&bench, &*backend, cuts, sizes);
            let case = format!("{name}, {format:?}, {layers:?}, steps of {sizes:?}");
            assert_close(&logits, &expected, tolerance, &case);
        }
    }
}

#[test]
fn every_form_of_combine_matches_the_reference() {
    for (width, run) in [(32, 32), (96, 48), (160, 10), (384, 128), (2336, 2336)] {
        let (bench, case) = (
            Bench::combinations(width, run),
            format!("{width} in runs of {run}"),
        );
        check(&bench, 24, &[&[1, 2, 8, 13]], EXACT, &case);
    }
}

#[test]
fn windows_of_awkward_sizes_match_the_reference() {
    for (window, tokens) in [(2, 100), (16, 170), (32, 100), (33, 290), (300, LONG + 100)] {
        let layers = [Layer::new(Normed, [1, 2, 32], Some(window))];
        check_layers(&layers, Format::F32, tokens, halves());
    }
}

#[test]
fn lasting_sliding_and_borrowing_layers_of_different_shapes_share_a_stage() {
    let layers = [
        Layer::new(Biased, [2, 1, 48], Some(40)),
        Layer::new(Normed, [1, 3, 96], None),
        Layer::new(Borrowing, [1, 2, 96], None),
        Layer::new(Normed, [3, 2, 16], Some(7)),
        Layer::new(Borrowing, [3, 2, 16], Some(7)),
        Layer::new(Biased, [2, 2, 32], None),
    ];
    check_layers(&layers, Format::F32, 110, halves());
    check_layers(&layers[..3], Format::Q8_0, 30, BYTES);
}

#[test]
fn last_layers_that_only_borrow_give_the_few_outputs_that_are_wanted() {
    let layers = [
        Layer::new(Normed, [1, 2, 64], None),
        Layer::new(Normed, [2, 2, 32], Some(7)),
        Layer::new(Borrowing, [2, 2, 32], Some(7)),
        Layer::new(Borrowing, [2, 1, 32], Some(7)),
    ];
    let bench = Bench::layered(&layers, Format::F32);
    let (one, other) = (Known::new(&bench, 0, 64), Known::new(&bench, 1, 64));
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 51,
            pages: 4,
        };
        let pool = Pool::new(&bench);
        let pipeline =
            &mut Pipeline::adjusted(&bench, &*backend, &pool, limits, |spec| spec.seats = 2);
        step(pipeline, [other.run(0..11, 0), one.run(0..30, 0)], &name);
        step(pipeline, [other.run(11..20, 0), one.run(30..41, 1)], &name);
        step(pipeline, [other.run(20..45, 9), one.run(41..42, 1)], &name);
    }
}

#[test]
fn large_heads_and_groups_match_the_reference() {
    for (shape, window, tokens) in [
        ([1, 16, 512], None, 35),
        ([2, 1, 512], Some(33), 90),
        ([1, 1, 512], None, LONG),
        ([1, 3, 352], None, 66),
        ([1, 2, 256], Some(16), 70),
    ] {
        check_layers(
            &[Layer::new(Normed, shape, window)],
            Format::F32,
            tokens,
            halves(),
        );
    }
}

/// `simulated.rs` counts the work of these steps, which each start at the same place in a page.
#[test]
fn a_window_moves_on_page_by_page() {
    let bench = Bench::layered(&[Layer::new(Normed, [1, 2, 32], Some(40))], Format::F32);
    check(
        &bench,
        12 * PAGE_TOKENS,
        &[&[PAGE_TOKENS - 1, 1]],
        halves(),
        "a window of 40",
    );
}

fn both_kinds(window: usize) -> Bench {
    let layers = [
        Layer::new(Normed, [2, 2, 48], Some(window)),
        Layer::new(Biased, [1, 2, 32], None),
    ];
    Bench::layered(&layers, Format::F32)
}

#[test]
fn the_cpu_and_a_back_end_go_on_from_each_others_windows() {
    let bench = both_kinds(33);
    let known = Known::new(&bench, 0, 260);
    for (name, backend) in backends() {
        let (pool, limits) = (
            Pool::new(&bench),
            Limits {
                cuts: &[],
                tokens: 45,
                pages: 9,
            },
        );
        let mut both = [&backend, &cpus(1)[0].1]
            .map(|backend| Pipeline::new(&bench, &**backend, &pool, limits));
        let ends = [0, 45, 90, 91, 127, 128, 170, 210, 245, 248, 260];
        for (turn, ends) in ends.windows(2).enumerate() {
            pool.forget(&bench, &known.sequence, ends[0]);
            step(&mut both[turn % 2], [known.run(ends[0]..ends[1], 1)], &name);
        }
    }
}

#[test]
fn sequences_with_windows_share_steps_and_copy_pages() {
    let bench = both_kinds(34);
    let (one, other) = (Known::new(&bench, 0, 280), Known::new(&bench, 1, 280));
    for (name, backend) in backends() {
        let (pool, limits) = (
            Pool::new(&bench),
            Limits {
                cuts: &[],
                tokens: 50,
                pages: 19,
            },
        );
        let pipeline =
            &mut Pipeline::adjusted(&bench, &*backend, &pool, limits, |spec| spec.seats = 2);
        let mut starts = [0, 0];
        for sizes in [[49, 1], [20, 30], [1, 1], [47, 3], [2, 48]]
            .iter()
            .cycle()
            .take(10)
        {
            let runs = [(&one, 0), (&other, 1)].map(|(known, index)| {
                let start = starts[index];
                starts[index] += sizes[index];
                pool.forget(&bench, &known.sequence, start);
                known.run(start..starts[index], 1)
            });
            step(pipeline, runs, &name);
        }
        let mut moved = one.run(starts[0]..280, 2);
        let page = &mut moved.0.pages[starts[0] / PAGE_TOKENS];
        moved.0.copy_from = Some(std::mem::replace(page, PageId(63)));
        step(
            pipeline,
            [other.run(starts[1]..starts[1] + 1, 1), moved],
            &name,
        );
    }
}

#[test]
fn only_a_card_refuses_more_runs_than_it_has_seats() {
    let bench = both_kinds(16);
    let runs = [0, 1].map(|number| Sequence::new(&bench, number, 1).run(0..1, 1));
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 2,
            pages: 2,
        };
        let outcome =
            Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits).step(runs.clone());
        match on_cards() {
            true => assert!(matches!(outcome, Err(Fault::Invalid(_))), "{name}"),
            false => assert!(outcome.is_ok(), "{name}"),
        }
    }
}

#[test]
fn a_nan_in_any_tensor_of_a_layered_program_is_reported() {
    let layers = [
        Layer::new(Normed, [1, 1, 32], Some(4)),
        Layer::new(Biased, [1, 1, 32], None),
    ];
    check_nan_in_each_tensor(|| Bench::layered(&layers, Format::Q8_0), 17);
}

#[test]
fn a_card_holds_only_the_windows_of_a_sliding_layer_and_no_table() {
    let program = Arc::new(both_kinds(128).program);
    let footprint = |cuts, seats, max_pages| {
        let program = Arc::clone(&program);
        gpu::footprint(&StageSpec {
            program,
            cuts,
            max_tokens: 64,
            max_outputs: 8,
            max_pages,
            seats,
            host_experts: 0,
        })
    };
    // Two heads that are stored as 64 values, and one of 32: keys and values, in F16.
    let [sliding, lasting] = [2 * 64, 32].map(|width| width * 2 * 2 * PAGE_TOKENS as u64);
    assert_eq!(footprint(0..1, 1, 4096).weights, 0);
    assert_eq!(footprint(0..1, 1, 4096).pages, 0);
    assert_eq!(footprint(1..2, 1, 4096).pages, 8 * sliding);
    assert_eq!(footprint(1..2, 3, 4096).pages, (8 + 2 * 7) * sliding);
    assert_eq!(footprint(1..2, 3, 10).pages, 10 * sliding);
    assert_eq!(footprint(0..4, 1, 4096).pages, 8 * sliding + 4096 * lasting);
}
