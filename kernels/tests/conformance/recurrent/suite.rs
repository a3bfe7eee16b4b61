//! What every back end must do with recurrent layers.

use pilotlight_kernels::trial::{Batches, Family, Trial};

use super::*;
use crate::backends::{backends, on_cards, portable};
use crate::naive;
use crate::suite::{assert_close, halves};

/// The rounding of floats, over three layers and many tokens.
const FLOATS: f64 = 2e-4;

#[test]
fn cells_of_awkward_shapes_match_the_reference() {
    for ([key_heads, value_heads, size, taps], length, steps) in [
        ([2, 4, 32, 4], 75, &[70, 1][..]),
        ([1, 3, 64, 2], 21, &[1, 2, 9]),
        ([3, 3, 96, 1], 5, &[3, 1]),
        ([1, 2, 128, 4], 19, &[1, 2, 13]),
    ] {
        let shape = CellShape {
            key_heads,
            value_heads,
            size,
            taps,
        };
        let bench = Bench::recurrent(shape);
        let start = Follower::new(&bench, 0, length);
        let expected = naive::run(&bench, &start.sequence.tokens);
        let largest = *steps.iter().max().unwrap();
        for (name, backend) in backends() {
            let mut pipeline = pipeline(&bench, &*backend, &Pool::new(&bench), &[1], largest);
            let logits = start.clone().finish(&mut pipeline, steps);
            assert_close(&logits, &expected, FLOATS, &format!("{name}, {shape:?}"));
        }
    }
}

#[test]
fn sequences_share_steps_in_either_order_beside_attention() {
    let bench = Bench::hybrid(SMALL);
    let starts = [0, 1].map(|number| Follower::new(&bench, number, 45));
    let expected = (starts.each_ref()).map(|it| naive::run(&bench, &it.sequence.tokens));
    for (name, backend) in backends() {
        for cuts in [&[][..], &[1]] {
            let mut pipeline = pipeline(&bench, &*backend, &Pool::new(&bench), cuts, 40);
            let mut followers = starts.clone();
            for step in [
                &[(0, 35), (1, 2)][..],
                &[(1, 30), (0, 1)],
                &[(0, 1), (1, 1)],
                &[(1, 1), (0, 1)],
                &[(1, 1)],
                &[(0, 1)],
                &[(1, 3), (0, 4)],
            ] {
                let (mut runs, mut wanted) = (Vec::new(), Vec::new());
                for &(number, tokens) in step {
                    runs.push(followers[number].next(tokens, &[]));
                    let positions = runs[runs.len() - 1].positions();
                    wanted.extend(rows(&bench, &expected[number], positions));
                }
                let logits = pipeline.step(runs).unwrap();
                assert_close(&logits, &wanted, halves(), &format!("{name}, {step:?}"));
            }
        }
    }
}

#[test]
fn a_save_resumes_on_any_back_end_and_is_left_as_it_was() {
    let bench = Bench::recurrent(SMALL);
    let starts = [0, 1].map(|number| Follower::new(&bench, number, 30));
    let expected = (starts.each_ref()).map(|it| naive::run(&bench, &it.sequence.tokens));
    let (_, cpu) = cpus(1).remove(0);
    for (name, backend) in backends() {
        for (writer, reader) in [(&backend, &cpu), (&cpu, &backend), (&backend, &backend)] {
            let pool = Pool::new(&bench);
            let [mut a, mut b] = starts.clone();
            let mut writer = pipeline(&bench, &**writer, &pool, &[1], 26);
            writer.step([a.next(5, &[])]).unwrap();
            // The first save still holds input from the step before.
            let runs = [
                b.next(6, &[(2, 7)]),
                a.next(20, &[(6, 4), (22, 5), (25, 6)]),
            ];
            writer.step(runs).unwrap();
            writer.step([a.next(1, &[]), b.next(1, &[(7, 8)])]).unwrap();
            let logits = a.finish(&mut writer, &[1]);
            assert_close(&logits, rows(&bench, &expected[0], 26..30), FLOATS, &name);

            let mut reader = pipeline(&bench, &**reader, &pool, &[], 9);
            for (number, length, id) in [(0, 6, 4), (0, 22, 5), (0, 25, 6), (1, 2, 7), (1, 7, 8)] {
                let saved = pool.snapshot(&bench, id);
                let mut follower = starts[number].clone();
                // Each takes over a seat that another has left.
                follower.resume(length, id, id as usize % 2);
                let logits = follower.finish(&mut reader, &[1, 9]);
                let wanted = rows(&bench, &expected[number], length..30);
                assert_close(&logits, wanted, FLOATS, &format!("{name}, save {id}"));
                assert!(pool.snapshot(&bench, id) == saved, "{name}, save {id}");
            }
            let logits = starts[0].clone().finish(&mut reader, &[9]);
            assert_close(&logits, &expected[0], FLOATS, &format!("{name}, afresh"));
        }
    }
}

#[test]
fn state_that_is_not_finite_is_a_fault() {
    let bench = Bench::recurrent(SMALL);
    let last_cell = 2 * SMALL.values();
    for (name, backend) in backends() {
        for place in [77, last_cell + 4000, last_cell + SMALL.matrix_values() + 5] {
            for (value, tokens) in [(f32::NAN, 1), (f32::NEG_INFINITY, 9)] {
                let pool = Pool::new(&bench);
                let mut pipeline = pipeline(&bench, &*backend, &pool, &[], 9);
                let mut follower = Follower::new(&bench, 0, 14);
                pipeline.step([follower.next(5, &[(5, 4)])]).unwrap();
                pool.spoil_snapshot(&bench, 4, place, value);
                follower.resume(5, 4, 0);
                let outcome = pipeline.step([follower.next(tokens, &[])]);
                assert_eq!(outcome, Err(Fault::NotFinite), "{name}, {value} at {place}");
            }
        }
    }
}

/// The CPU has no seats, and so takes any.
#[test]
fn a_card_refuses_seats_that_cannot_hold_the_state() {
    let bench = Bench::recurrent(SMALL);
    let expected = naive::run(&bench, &Follower::new(&bench, 0, 9).sequence.tokens);
    for (name, backend) in backends() {
        let mut pipeline = pipeline(&bench, &*backend, &Pool::new(&bench), &[], 9);
        let [mut a, b] = [0, 1].map(|number| Follower::new(&bench, number, 9));
        pipeline.step([a.next(4, &[])]).unwrap();
        let in_seat = |follower: &Follower, seat| {
            let mut moved = follower.clone();
            moved.seat = seat;
            moved.next(1, &[])
        };
        for (case, runs) in [
            ("a third seat", vec![in_seat(&b, 2)]),
            ("a shared seat", vec![in_seat(&a, 0), in_seat(&b, 0)]),
            ("an empty seat", vec![in_seat(&a, 1)]),
        ] {
            let refused = matches!(pipeline.step(runs), Err(Fault::Invalid(_)));
            assert_eq!(refused, on_cards(), "{name}, {case}");
        }
        let logits = a.finish(&mut pipeline, &[1]);
        assert_close(&logits, rows(&bench, &expected, 4..9), FLOATS, &name);
    }
}

/// `--nocapture` shows the figures.
#[test]
fn trials_of_recurrence_pass_with_a_wide_margin() {
    let portable = portable();
    for (name, backend) in backends() {
        for family in [32, 64, 96, 128].map(Family::Recurrence) {
            for batches in [Batches::Small, Batches::Large] {
                let mut trial = Trial::new(family, batches, &*backend, &*portable).unwrap();
                let (share, bytes) = (trial.run().unwrap(), gpu::footprint(trial.spec()).device());
                println!(
                    "{name}, {family}, {batches:?}: {share:.4} of the tolerance, {bytes} bytes"
                );
                assert!(share < 0.2 && bytes < 1_000_000);
            }
        }
    }
}

/// `simulated::recurrent_generation_is_one_graph_launch_a_token` counts what this does.
#[test]
fn generation_goes_from_seat_to_seat() {
    let bench = Bench::recurrent(SMALL);
    let starts = [0, 1].map(|number| Follower::new(&bench, number, 3));
    let expected = (starts.each_ref()).map(|it| naive::run(&bench, &it.sequence.tokens));
    for (name, backend) in backends() {
        let mut pipeline = pipeline(&bench, &*backend, &Pool::new(&bench), &[], 1);
        let mut followers = starts.clone();
        for step in 0..6 {
            let (number, token) = (step % 2, step / 2);
            let logits = pipeline.step([followers[number].next(1, &[])]).unwrap();
            let wanted = rows(&bench, &expected[number], token..token + 1);
            assert_close(&logits, wanted, FLOATS, &name);
        }
    }
}
