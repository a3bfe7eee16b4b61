//! The angles of rotary embedding. Every back end takes them from here, where they are made in `f64`:
//! late in a long context, `f32` is off by a thousandth of a radian.

use crate::{Batch, Rope};

/// The cosine and sine of each pair's angle, times its gain, for each token of a step.
#[derive(Default)]
pub struct Turns {
    pairs: usize,
    halves: bool,
    pub table: Vec<[f32; 2]>,
}

impl Turns {
    pub fn fill(&mut self, rope: &Rope, batch: &Batch) {
        (self.pairs, self.halves) = (rope.speeds.len(), rope.halves);
        self.table.clear();
        for position in batch.runs.iter().flat_map(|run| run.positions()) {
            let grown = rope.growth.map_or(0.0, |growth| {
                growth.rate * ((position / growth.every) as f64).ln_1p()
            });
            let gain = rope.gain * (1.0 + grown);
            self.table.extend(rope.speeds.iter().map(|speed| {
                let (sin, cos) = (position as f64 * speed).sin_cos();
                [(gain * cos) as f32, (gain * sin) as f32]
            }));
        }
    }

    #[inline(always)]
    pub fn turn(&self, token: usize, head: &mut [f32]) {
        let turns = &self.table[token * self.pairs..][..self.pairs];
        let turn = |[x, y]: [f32; 2], [cos, sin]: [f32; 2]| [x * cos - y * sin, x * sin + y * cos];
        if self.halves {
            let (first, second) = head.split_at_mut(self.pairs);
            for ((x, y), angle) in first.iter_mut().zip(second).zip(turns) {
                [*x, *y] = turn([*x, *y], *angle);
            }
        } else {
            for (pair, angle) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                *pair = turn(*pair, *angle);
            }
        }
    }
}
