//! What every back end must do.

mod layers;

use std::ops::Range;

use pilotlight_kernels::trial::{Batches, Family, Trial};
use pilotlight_kernels::{Fault, Format, PageId, Run, gpu};

use crate::backends::{backends, cpus, on_cards, portable};
use crate::bench::{Bench, FORMATS, Shape};
use crate::naive;
use crate::pipeline::{Limits, Pipeline, Pool, Sequence};

/// Past two spans of attention, and no multiple of anything.
pub const LONG: usize = 531;

// Tolerances, as shares of the root mean square of the expected values.
/// The rounding of floats.
pub const EXACT: f64 = 2e-5;
/// Activations pass through nine roundings to 8 bits, which the reference does not make.
const BYTES: f64 = 0.1;

/// A key on the edge between two F16 values may round the other way. Tensor cores round every query
/// and every attention weight to F16 as well.
pub fn halves() -> f64 {
    if on_cards() { 5e-3 } else { 3e-3 }
}

#[track_caller]
pub fn assert_close(ours: &[f32], naive: &[f64], tolerance: f64, case: &str) {
    assert_eq!(ours.len(), naive.len(), "{case}");
    let size = (naive.iter().map(|value| value * value).sum::<f64>() / naive.len() as f64).sqrt();
    for (index, (ours, naive)) in ours.iter().zip(naive).enumerate() {
        let error = (f64::from(*ours) - naive).abs();
        assert!(
            error < tolerance * size,
            "{case}: value {index} is {ours}, not {naive}"
        );
    }
}

/// Compares every token's logits with the reference, once for each list of step sizes.
#[track_caller]
pub fn check(bench: &Bench, tokens: usize, steps: &[&[usize]], tolerance: f64, case: &str) {
    let sequence = Sequence::new(bench, 0, tokens);
    let expected = naive::run(bench, &sequence.tokens);
    for (name, backend) in backends() {
        for (index, sizes) in steps.iter().enumerate() {
            let cuts = if index % 2 == 1 && bench.program.cuts.len() > 2 {
                &[1][..]
            } else {
                &[]
            };
            let logits = sequence.in_steps(bench, &*backend, cuts, sizes);
            assert_close(
                &logits,
                &expected,
                tolerance,
                &format!("{name}, {case}, steps of {sizes:?}"),
            );
        }
    }
}

#[test]
fn products_match_the_dequantized_product() {
    for format in FORMATS {
        let block = format.block_values().max(32);
        for (rows, columns, tokens) in [
            (1, block, 1),
            (33, 3 * block, 2),
            (70, 2 * block, 7),
            (47, block, 131),
            (129, 5 * block, 9),
            (40, 2304 + block, 1),
            (40, 2304 + block, 5),
            (37, 2304 + block, 33),
        ] {
            let bench = Bench::product(format, rows, columns);
            check(
                &bench,
                tokens,
                &[&[tokens]],
                EXACT,
                &format!("{format:?}, {rows} × {columns}"),
            );
        }
    }
}

#[test]
fn a_product_is_as_exact_when_another_makes_its_input() {
    for format in FORMATS {
        let bench =
            Bench::product(format, 35, 1024 + format.block_values().max(32)).after_another();
        check(
            &bench,
            24,
            &[&[1, 2, 4, 8, 9]],
            EXACT,
            &format!("{format:?}"),
        );
    }
}

/// As wide as the largest models are, and a group more.
#[test]
fn a_product_finishes_the_norm_of_a_very_wide_input() {
    for format in [Format::Q4_0, Format::F32] {
        let bench = Bench::product(format, 33, 8192 + 32).after_another();
        check(&bench, 4, &[&[1, 3]], EXACT, &format!("{format:?}"));
    }
}

#[test]
fn every_batch_size_from_1_to_512_gives_the_same_product() {
    let bench = Bench::product(Format::Q4_0, 9, 32);
    let sequence = Sequence::new(&bench, 0, 512);
    let expected = naive::run(&bench, &sequence.tokens);
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 512,
            pages: 16,
        };
        let mut pipeline = Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits);
        for size in 1..=512 {
            // Each token moves from step to step, so that nothing left over can pass for a result.
            let logits = pipeline
                .step([sequence.run(512 - size..512, size)])
                .unwrap();
            assert_close(
                &logits,
                &expected[(512 - size) * 9..],
                EXACT,
                &format!("{name}, {size} tokens"),
            );
        }
    }
}

#[test]
fn tables_of_every_format_are_looked_up() {
    for format in FORMATS {
        check(
            &Bench::lookup(format),
            9,
            &[&[9]],
            EXACT,
            &format!("{format:?}"),
        );
    }
}

fn floats(heads: usize, group: usize, head_size: usize) -> Bench {
    Bench::transformer(&Shape {
        width: 96,
        heads,
        group,
        head_size,
        formats: &[Format::F32],
    })
}

#[test]
fn transformers_of_awkward_shapes_match_the_reference() {
    let odd: &[usize] = &[2, 3, 1, 37, 5, 16, 17];
    check(
        &floats(2, 1, 48),
        LONG,
        &[&[512, 1], &[100, 1, 7]],
        halves(),
        "2 heads of 48",
    );
    for (heads, group, head_size, tokens) in [
        (1, 7, 32, 70),
        (2, 3, 80, 40),
        (1, 5, 128, 135),
        (2, 4, 100, 34),
        (1, 2, 256, 67),
    ] {
        let case = format!("{heads} × {group} heads of {head_size}");
        check(
            &floats(heads, group, head_size),
            tokens,
            &[&[100], odd],
            halves(),
            &case,
        );
    }
}

#[test]
fn a_transformer_of_all_formats_matches_the_reference() {
    check(
        &Bench::mixed(),
        70,
        &[&[70], &[1, 3, 8, 9, 20]],
        BYTES,
        "mixed",
    );
    for format in [Format::Q4_K, Format::Q8_0] {
        let shape = Shape {
            width: 256,
            heads: 2,
            group: 2,
            head_size: 64,
            formats: &[format],
        };
        check(
            &Bench::transformer(&shape),
            40,
            &[&[1, 2, 5, 32]],
            BYTES,
            &format!("{format:?}"),
        );
    }
}

/// `--nocapture` shows the figures.
#[test]
fn trials_are_small_and_pass_with_a_wide_margin() {
    let portable = portable();
    let heads = (1..=8)
        .chain([9, 16])
        .flat_map(|size| [Family::Attention(32 * size), Family::Window(32 * size)]);
    let families = FORMATS
        .map(Family::Products)
        .into_iter()
        .chain(FORMATS.map(Family::Experts))
        .chain([Family::ManyExperts, Family::HostExperts])
        .chain(heads)
        .chain([Family::HeadSteps, Family::Combine])
        .chain([Family::Logits, Family::CappedLogits]);
    for (name, backend) in backends() {
        let check = |case: String, mut trial: Trial, most_bytes: u64| {
            let share = trial
                .run()
                .unwrap_or_else(|miss| panic!("{name}, {case} {miss}"));
            let bytes = gpu::footprint(trial.spec()).device();
            println!("{name}, {case}: {share:.4} of the tolerance, {bytes} bytes");
            assert!(share < 0.2 && bytes < most_bytes);
        };
        for family in families.clone() {
            for batches in [Batches::Small, Batches::Large] {
                let trial = Trial::new(family, batches, &*backend, &*portable).unwrap();
                let most_bytes = match family {
                    Family::Attention(257..) | Family::Window(257..) => 500_000,
                    _ => 300_000,
                };
                check(format!("{family}, {batches:?}"), trial, most_bytes);
            }
        }
        check(
            "the probe".into(),
            Trial::probe(&*backend, &*portable).unwrap(),
            50_000,
        );
    }
}

/// A sequence with the logits that it should give.
struct Known {
    sequence: Sequence,
    logits: Vec<f64>,
}

impl Known {
    fn new(bench: &Bench, number: u32, length: usize) -> Self {
        let sequence = Sequence::new(bench, number, length);
        Self {
            logits: naive::run(bench, &sequence.tokens),
            sequence,
        }
    }

    fn run(&self, positions: Range<usize>, outputs: usize) -> (Run, &[f64]) {
        let row = self.logits.len() / self.sequence.tokens.len();
        let logits = &self.logits[(positions.end - outputs) * row..positions.end * row];
        (self.sequence.run(positions, outputs), logits)
    }
}

#[track_caller]
fn step<'a>(pipeline: &mut Pipeline, runs: impl IntoIterator<Item = (Run, &'a [f64])>, name: &str) {
    let (runs, expected): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
    assert_close(
        &pipeline.step(runs).unwrap(),
        &expected.concat(),
        halves(),
        name,
    );
}

#[test]
fn sequences_share_steps_and_copy_pages() {
    let bench = floats(2, 2, 32);
    let (one, other) = (Known::new(&bench, 0, 64), Known::new(&bench, 1, 64));
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[1],
            tokens: 51,
            pages: 4,
        };
        let pipeline = &mut Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits);
        step(pipeline, [other.run(0..11, 0), one.run(0..40, 0)], &name);
        step(pipeline, [other.run(11..12, 1), one.run(40..41, 0)], &name);
        step(pipeline, [other.run(12..13, 1), one.run(41..42, 1)], &name);

        let mut moved = one.run(35..60, 2);
        moved.0.copy_from = Some(std::mem::replace(&mut moved.0.pages[1], PageId(63)));
        step(pipeline, [moved, other.run(13..39, 9)], &name);
        step(pipeline, [other.run(39..60, 1), one.run(42..45, 3)], &name);
    }
}

#[test]
fn many_sequences_generate_together() {
    let bench = floats(1, 2, 32);
    let mut all: Vec<_> = (0..60)
        .map(|number| Known::new(&bench, number, 4))
        .collect();
    for (known, page) in all.iter_mut().zip(0..) {
        known.sequence.pages = vec![PageId(page)];
    }
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 120,
            pages: 60,
        };
        let pipeline = &mut Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits);
        for positions in [0..2, 2..3, 3..4] {
            step(
                pipeline,
                all.iter().map(|known| known.run(positions.clone(), 1)),
                &name,
            );
        }
    }
}

#[test]
fn the_cpu_and_a_back_end_go_on_from_each_others_pages() {
    let bench = floats(2, 2, 48);
    let known = Known::new(&bench, 0, 140);
    for (name, backend) in backends() {
        let (pool, limits) = (
            Pool::new(&bench),
            Limits {
                cuts: &[],
                tokens: 45,
                pages: 5,
            },
        );
        let mut both = [&backend, &cpus(1)[0].1]
            .map(|backend| Pipeline::new(&bench, &**backend, &pool, limits));
        for (turn, ends) in [0, 45, 50, 51, 52, 55, 100, 139, 140]
            .windows(2)
            .enumerate()
        {
            step(&mut both[turn % 2], [known.run(ends[0]..ends[1], 1)], &name);
        }
    }
}

#[test]
fn pages_that_were_given_up_or_given_out_anew_are_read_again() {
    let bench = floats(1, 2, 32);
    let (one, mut other) = (Known::new(&bench, 0, 50), Known::new(&bench, 1, 50));
    for (name, backend) in backends() {
        let (pool, limits) = (
            Pool::new(&bench),
            Limits {
                cuts: &[],
                tokens: 40,
                pages: 2,
            },
        );
        let pipeline = &mut Pipeline::new(&bench, &*backend, &pool, limits);
        other.sequence = Sequence::new(&bench, 1, 50);
        for positions in [0..40, 40..41] {
            step(pipeline, [other.run(positions.clone(), 1)], &name);
            step(pipeline, [one.run(positions, 1)], &name);
        }

        (other.sequence.pages, other.sequence.version) = (one.sequence.pages.clone(), 2);
        let cpu = &mut Pipeline::new(&bench, &*cpus(1)[0].1, &pool, limits);
        step(cpu, [other.run(0..40, 1)], &name);
        step(pipeline, [other.run(40..41, 1)], &name);
    }
}

#[test]
fn a_nan_in_any_tensor_is_reported() {
    let shape = Shape {
        width: 64,
        heads: 1,
        group: 2,
        head_size: 32,
        formats: &[Format::Q8_0],
    };
    check_nan_in_each_tensor(|| Bench::transformer(&shape), 20);
}

/// In a step of one token, and in one of `many`.
fn check_nan_in_each_tensor(make: impl Fn() -> Bench, many: usize) {
    let backends = backends();
    for tensor in make().program.ops.iter().flat_map(|op| op.tensors()) {
        let mut bench = make();
        bench.weights[tensor.range()].fill(0xff);
        for (name, backend) in &backends {
            let limits = Limits {
                cuts: &[],
                tokens: many,
                pages: 1,
            };
            let mut pipeline = Pipeline::new(&bench, &**backend, &Pool::new(&bench), limits);
            for tokens in [1, many] {
                let outcome = pipeline.step([Sequence::new(&bench, 0, tokens).run(0..tokens, 1)]);
                assert_eq!(
                    outcome,
                    Err(Fault::NotFinite),
                    "{name}, {tokens} tokens, {tensor:?}"
                );
            }
        }
    }
}

#[test]
fn a_nan_in_state_is_reported_though_no_logits_are_wanted() {
    let mut bench = floats(1, 2, 32);
    let table = bench.program.ops[0].tensors()[0];
    bench.weights[table.range()].fill(0xff);
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 3,
            pages: 1,
        };
        let mut pipeline = Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits);
        let outcome = pipeline.step([Sequence::new(&bench, 0, 3).run(0..3, 0)]);
        assert_eq!(outcome, Err(Fault::NotFinite), "{name}");
    }
}

#[test]
fn a_batch_that_breaks_the_contract_is_refused() {
    let bench = floats(1, 2, 32);
    let sequence = Sequence::new(&bench, 0, 11);
    let good = sequence.run(0..5, 1);
    let mut runs = [
        good.clone(),
        good.clone(),
        good.clone(),
        good.clone(),
        sequence.run(0..11, 1),
    ];
    runs[0].tokens[0] = u32::MAX;
    runs[1].pages[0] = PageId(1 << 20);
    runs[2].start = 32;
    runs[3].versions.clear();
    for (name, backend) in backends() {
        let limits = Limits {
            cuts: &[],
            tokens: 10,
            pages: 2,
        };
        let mut pipeline = Pipeline::new(&bench, &*backend, &Pool::new(&bench), limits);
        let batches = runs.iter().map(|run| vec![run.clone()]);
        for runs in batches.chain([vec![good.clone(), good.clone()]]) {
            let outcome = pipeline.step(runs.clone());
            assert!(matches!(outcome, Err(Fault::Invalid(_))), "{name} {runs:?}");
        }
    }
}
