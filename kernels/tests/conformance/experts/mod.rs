//! Mixtures of experts.

mod benches;
mod counts;
pub mod reference;
mod suite;

use benches::{Mixture, experts_of};
use pilotlight_kernels::{Op, gpu};

use crate::backends::cpus;
use crate::pipeline::Sequence;

#[test]
fn bytes_depend_on_neither_batches_threads_nor_stages() {
    let bench = Mixture::QUANTIZED.bench();
    let sequence = Sequence::new(&bench, 0, 150);
    for (set, (name, backend)) in cpus(1).into_iter().enumerate() {
        let one_by_one = sequence.in_steps(&bench, &*backend, &[], &[1]);
        for (threads, cuts, steps) in [
            (1, &[][..], &[140][..]),
            (2, &[], &[2, 3, 1, 37, 5]),
            (3, &[1], &[65, 1, 6]),
        ] {
            let logits = sequence.in_steps(&bench, &*cpus(threads)[set].1, cuts, steps);
            assert!(
                logits
                    .iter()
                    .zip(&one_by_one)
                    .all(|(a, b)| a.to_bits() == b.to_bits()),
                "{name}, {threads} threads, cut at {cuts:?}, steps of {steps:?}"
            );
        }
    }
}

#[test]
fn an_operations_tensors_hold_each_byte_of_its_experts_once() {
    let [apart, fused] = experts_of(&Mixture::QUANTIZED.bench())[..] else {
        panic!("there are two layers");
    };
    let mut gapped = fused;
    gapped.up = apart.up;
    for (op, count) in [(apart, 3), (fused, 2), (gapped, 11)] {
        let each = op.stacks().into_iter().flat_map(|stack| stack.matrices());
        let mut expected: Vec<_> = each.flat_map(|matrix| matrix.range()).collect();
        expected.extend(
            [Some(op.norm.gain), op.gains]
                .iter()
                .flatten()
                .flat_map(|it| it.range()),
        );
        let mut bytes: Vec<_> = Op::Experts(op)
            .tensors()
            .iter()
            .flat_map(|it| it.range())
            .collect();
        expected.sort_unstable();
        bytes.sort_unstable();
        assert!(bytes == expected);
        assert_eq!(op.matrices().len(), count);
    }
}

#[test]
fn cards_refuse_more_experts_than_they_can_route() {
    for (experts, chosen, taken) in [(1024, 32, true), (1025, 8, false), (64, 33, false)] {
        let mixture = Mixture {
            width: 32,
            neurons: 32,
            experts,
            chosen,
            ..Mixture::FLOATS
        };
        let why = gpu::unsupported(&mixture.bench().program);
        assert_eq!(why.is_none(), taken);
        assert!(why.is_none_or(|why| why.contains(&format!("{chosen} of {experts} experts"))));
    }
}
