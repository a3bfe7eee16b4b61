//! The conformance suite: every back end against a naive reference, and against itself.

#![cfg(test)]

mod bench;
mod naive;

use bench::{Bench, Sequence, Shape, backends};
use pilotlight_kernels::{Batch, Fault, Format, PageId};

const FORMATS: [Format; 11] = {
    use Format::*;
    [
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K,
    ]
};

/// Past two spans of attention, and no multiple of anything.
const LONG: usize = 531;

#[track_caller]
fn assert_close(ours: &[f32], naive: &[f64], tolerance: f64, case: &str) {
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

fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

#[test]
fn products_match_the_dequantized_product() {
    for format in FORMATS {
        for (rows, blocks, tokens) in [(1, 1, 1), (33, 3, 2), (70, 2, 7), (47, 1, 131)] {
            let bench = Bench::product(format, rows, blocks * format.block_values().max(32));
            let sequence = bench.sequence(0, tokens);
            let expected = naive::run(&bench, &sequence.tokens);
            for (name, backend) in backends(2) {
                let logits = bench.compile(&*backend, &[]).in_steps(&sequence, &[tokens]);
                assert_close(
                    &logits,
                    &expected,
                    2e-5,
                    &format!("{name} {format:?} {rows} rows, {tokens} tokens"),
                );
            }
        }
    }
}

#[test]
fn tables_of_every_format_are_looked_up() {
    for format in FORMATS {
        let bench = Bench::lookup(format);
        let sequence = bench.sequence(0, 9);
        let expected = naive::run(&bench, &sequence.tokens);
        for (name, backend) in backends(2) {
            let logits = bench.compile(&*backend, &[]).in_steps(&sequence, &[9]);
            assert_close(&logits, &expected, 2e-5, &format!("{name} {format:?}"));
        }
    }
}

#[test]
fn transformers_of_awkward_shapes_match_the_reference() {
    for (heads, group, head_size, tokens) in [
        (2, 1, 48, LONG),
        (1, 7, 32, 70),
        (2, 3, 80, 40),
        (1, 5, 128, 33),
    ] {
        let bench = Bench::transformer(&Shape {
            width: 96,
            heads,
            group,
            head_size,
            formats: &[Format::F32],
        });
        let sequence = bench.sequence(0, tokens);
        let expected = naive::run(&bench, &sequence.tokens);
        for (name, backend) in backends(2) {
            let logits = bench.compile(&*backend, &[]).in_steps(&sequence, &[100]);
            // A key on the edge between two F16 values may round the other way.
            assert_close(
                &logits,
                &expected,
                3e-3,
                &format!("{name}, {heads} × {group} heads of {head_size}"),
            );
        }
    }
}

fn mixed() -> Bench {
    Bench::transformer(&Shape {
        width: 256,
        heads: 2,
        group: 4,
        head_size: 32,
        formats: &FORMATS,
    })
}

#[test]
fn bytes_depend_on_neither_batches_threads_nor_stages() {
    let bench = mixed();
    let sequence = bench.sequence(0, LONG);
    for (set, (name, backend)) in backends(1).into_iter().enumerate() {
        let one_by_one = bench.compile(&*backend, &[]).in_steps(&sequence, &[1]);
        for (threads, cuts, steps) in [
            (1, &[][..], &[140][..]),
            (2, &[], &[2, 3, 1, 37, 5]),
            (3, &[1], &[128, 1, 6]),
        ] {
            let logits = bench
                .compile(&*backends(threads)[set].1, cuts)
                .in_steps(&sequence, steps);
            assert!(
                bits(&logits) == bits(&one_by_one),
                "{name}, {threads} threads, cut at {cuts:?}, steps of {steps:?}"
            );
        }
    }
}

#[test]
fn bytes_depend_on_neither_company_nor_copied_pages() {
    let bench = mixed();
    let (sequence, other) = (bench.sequence(0, 60), bench.sequence(1, 60));
    for (name, backend) in backends(2) {
        let alone = bench.compile(&*backend, &[]).in_steps(&sequence, &[60]);

        let mut pipeline = bench.compile(&*backend, &[1]);
        pipeline
            .run(&Batch {
                runs: vec![other.run(0..11, 0), sequence.run(0..40, 0)],
            })
            .unwrap();
        let moved = Sequence {
            pages: vec![sequence.pages[0], PageId(63)],
            tokens: sequence.tokens.clone(),
        };
        let mut rest = moved.run(40..60, 2);
        rest.copy_from = Some(sequence.pages[1]);
        let logits = pipeline
            .run(&Batch {
                runs: vec![other.run(11..60, 1), rest],
            })
            .unwrap();

        let row = bench.program.vocabulary;
        assert!(bits(&logits[row..]) == bits(&alone[58 * row..]), "{name}");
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
    for tensor in Bench::transformer(&shape)
        .program
        .ops
        .iter()
        .flat_map(|op| op.tensors())
    {
        let mut bench = Bench::transformer(&shape);
        bench.weights[tensor.range()].fill(0xff);
        let batch = Batch {
            runs: vec![bench.sequence(0, 5).run(0..5, 1)],
        };
        for (name, backend) in backends(1) {
            assert_eq!(
                bench.compile(&*backend, &[]).run(&batch),
                Err(Fault::NotFinite),
                "{name} {tensor:?}"
            );
        }
    }
}

#[test]
fn a_batch_that_breaks_the_contract_is_refused() {
    let bench = mixed();
    let good = bench.sequence(0, 5).run(0..5, 1);
    let mut runs = [good.clone(), good.clone(), good.clone()];
    runs[0].tokens[0] = u32::MAX;
    runs[1].pages[0] = PageId(1 << 20);
    runs[2].start = 32;
    let batches = runs
        .map(|run| vec![run])
        .into_iter()
        .chain([vec![good.clone(), good]]);
    for runs in batches {
        let batch = Batch { runs };
        for (name, backend) in backends(1) {
            assert!(
                matches!(
                    bench.compile(&*backend, &[]).run(&batch),
                    Err(Fault::Invalid(_))
                ),
                "{name} {batch:?}"
            );
        }
    }
}
