//! Tasks that guess, and take their time over the verdict.

use super::super::*;
use super::checkpoints::{SECOND_GPU, plan_across};
use super::recall::{PLAIN, RECURRENT, SLIDING};
use super::world::*;
use crate::policy::Doubt;

/// Whether a task had anything to say.
fn hear_one(world: &mut World) -> bool {
    let notice = world.thinking.pop_front();
    notice.map(|notice| world.tell(notice)).is_some()
}

fn finish(world: &mut World) {
    while hear_one(world) || world.finish_step() {}
}

#[test]
fn answers_survive_wrong_guesses_late_verdicts_losses_and_a_full_store() {
    let layouts: [&[_]; 4] = [&[CPU], &[GPU], &[CPU, GPU], &[GPU, SECOND_GPU]];
    let cases = [PLAIN, SLIDING, RECURRENT].map(|sizes| layouts.map(|devices| (sizes, devices)));
    for (sizes, devices) in cases.into_iter().flatten() {
        let (mut accepted, mut rejected) = (0, 0);
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let least = Store::new(0).extent(sizes).needed(340, 128);
            let cap = least + [0, random.u64(..30), 1000][random.usize(..3)];
            let plan = plan_across(devices, random.usize(1..4));
            let mut world = World::with_state(sizes, cap, random.usize(1..7), plan);
            world.guessing = Some(random.fork());
            let mut prompts = Vec::new();
            while prompts.len() < 6 || world.schedule.load().0 > 0 || !world.strays.is_empty() {
                let device = devices[random.usize(..devices.len())];
                let after_step = world.schedule.steps_started;
                match random.u32(..80) {
                    0..4 if prompts.len() < 6 => {
                        let tail = prompt(random.u32(..3), random.usize(1..50));
                        prompts.push([prompt(0, random.usize(150..240)), tail].concat());
                        world.ask(prompts.len() as u64, prompts[prompts.len() - 1].clone(), 50);
                    }
                    4 if world.strays.len() < 2 => {
                        world.lose(device, false, Doubt::None);
                        (0..random.usize(..8))
                            .for_each(|_| _ = hear_one(&mut world) || world.finish_step());
                        world.start(device);
                        (0..12).for_each(|_| _ = hear_one(&mut world) || world.finish_step());
                    }
                    5..10 => world.reap(),
                    10..14 => world.tell(Notice::GraceOver { after_step }),
                    14..60 => drop(hear_one(&mut world)),
                    _ => drop(world.finish_step()),
                }
                assert!(!world.strays.is_empty() || world.memory() <= cap);
            }
            for (number, prompt) in (1..).zip(&prompts) {
                assert_eq!(
                    world.answers[&number],
                    Ok(expected(prompt, 50)),
                    "seed {seed}"
                );
            }
            // Nothing is still held, if another model can have all of the memory.
            world.make_room_for(cap);
            assert_eq!(world.memory(), 0, "seed {seed}");
            (accepted, rejected) = (accepted + world.accepted, rejected + world.rejected);
        }
        assert!(accepted > 100 && rejected > 100 || sizes == RECURRENT && devices != [CPU]);
    }
}

#[test]
fn the_cache_has_the_whole_answer_and_a_card_uploads_nothing_for_wrong_guesses() {
    for (sizes, device) in [(PLAIN, GPU), (SLIDING, GPU), (RECURRENT, CPU)] {
        let mut world = World::with_state(sizes, 10_000, 4, plan_across(&[device], 2));
        world.guessing = Some(fastrand::Rng::with_seed(1));
        world.ask(0, prompt(0, 20), 200);
        finish(&mut world);
        assert!(world.accepted > 50 && world.rejected > 50 && world.uploads == 0);

        let next = [prompt(0, 20), expected(&prompt(0, 20), 200), prompt(7, 5)].concat();
        world.ask(1, next.clone(), 9);
        finish(&mut world);
        assert_eq!(world.answers[&1], Ok(expected(&next, 9)));
        assert_eq!(world.reports[&1].cached, 219);
    }
}

#[test]
fn a_recurrent_model_on_a_card_takes_no_guesses() {
    let mut world = World::with_state(RECURRENT, 10_000, 4, plan_across(&[GPU], 2));
    world.guessing = Some(fastrand::Rng::with_seed(1));
    world.ask(0, prompt(0, 20), 50);
    finish(&mut world);
    assert_eq!(world.answers[&0], Ok(expected(&prompt(0, 20), 50)));
    assert_eq!(world.accepted + world.rejected, 0);
}

#[test]
fn a_card_stops_trusting_a_page_with_its_wrong_guesses_once_another_device_appends() {
    let (mut store, mut sequence) = (Store::new(100), Sequence::new(MODEL));
    store.open(MODEL, PLAIN);
    let mut step = |guesses, length, cards: &[DeviceId]| {
        let stride = crate::state::Stride {
            tokens: 1 + guesses,
            guesses,
            ..Default::default()
        };
        assert!(store.reserve(&mut sequence, stride));
        store.commit(&mut sequence, &prompt(0, length), cards);
        store.versions(&sequence)
    };
    let first = step(5, 2, &[GPU]);
    assert_eq!(step(5, 3, &[GPU]), first);
    assert_ne!(step(0, 4, &[]), first);
}
