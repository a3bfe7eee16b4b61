//! Every format, tile and kind of attention, in the least arithmetic that reaches them. It stands in
//! for the suite's large shapes on an emulated CPU.

use pilotlight_kernels::Format;

use crate::backends::cpus;
use crate::bench::layers::Layer;
use crate::bench::layers::Style::{Biased, Normed};
use crate::bench::{Bench, FORMATS};
use crate::naive;
use crate::pipeline::Sequence;
use crate::suite::{EXACT, assert_close, halves};

/// The kernels for one token and for a few, and tiles of 1, 2, 4 and 6 on every set that has them.
const EVERY_TILE: &[usize] = &[1, 3, 8, 11];

/// Steps of these sizes must match the reference, and have the bytes of steps of one token.
#[track_caller]
fn check(bench: &Bench, steps: &[usize], tolerance: f64, case: &str) {
    let sequence = Sequence::new(bench, 0, steps.iter().sum());
    let expected = naive::run(bench, &sequence.tokens);
    for (name, backend) in cpus(2) {
        let case = format!("{name}, {case}");
        let [logits, one_by_one] =
            [steps, &[1]].map(|steps| sequence.in_steps(bench, &*backend, &[], steps));
        assert_close(&logits, &expected, tolerance, &case);
        let [ours, theirs] = [&logits, &one_by_one].map(|it| bytemuck::cast_slice::<_, u32>(it));
        assert!(ours == theirs, "{case}: the bytes depend on the steps");
    }
}

/// The rows fill more than a panel, and the columns more than a shelf.
#[test]
fn every_format_passes_every_tile() {
    for format in FORMATS {
        let bench = Bench::product(format, 33, 256 + format.block_values().max(32));
        check(&bench, EVERY_TILE, EXACT, &format!("{format:?}"));
    }
}

/// For one token, a tile has a row for each head of the group. The tokens fill more than a page.
#[test]
fn attention_passes_every_tile_and_size_of_head() {
    for (group, size) in [
        (1, 512),
        (2, 256),
        (3, 64),
        (4, 128),
        (6, 48),
        (8, 100),
        (12, 16),
    ] {
        let bench = Bench::layered(&[Layer::new(Normed, [1, group, size], None)], Format::F32);
        check(
            &bench,
            &[29, 5],
            halves(),
            &format!("{group} heads of {size}"),
        );
    }
}

#[test]
fn attention_merges_spans_with_and_without_a_window() {
    let layers = [
        Layer::new(Biased, [2, 1, 16], Some(33)),
        Layer::new(Normed, [1, 2, 16], None),
    ];
    let bench = Bench::layered(&layers, Format::F32);
    check(&bench, &[131, 120, 9, 1], halves(), "two spans");
}
