//! The softmax and the weighed values of some rows, over the spans that they have met.

use std::ops::Range;

use crate::cpu::simd::Simd;

pub struct Rows {
    pub rows: Vec<Row>,
    /// `size` for each row, relative to its largest score.
    pub values: Vec<f32>,
    pub size: usize,
}

pub struct Row {
    /// The positions that it attends to.
    pub visible: Range<usize>,
    largest: f32,
    /// Relative to the largest score. Zero until the row has seen a position.
    total: f32,
}

/// The factors for a row's values so far, and for those of the span that it merges.
#[derive(Clone, Copy)]
pub struct Shares {
    old: f32,
    new: f32,
}

impl Rows {
    pub fn new(visible: impl Iterator<Item = Range<usize>>, size: usize) -> Self {
        let rows = visible.map(|visible| Row {
            visible,
            largest: f32::NEG_INFINITY,
            total: 0.0,
        });
        let rows: Vec<_> = rows.collect();
        let values = vec![0.0; rows.len() * size];
        Self { rows, values, size }
    }

    /// Merges what the same rows made of just the next span, as if these had met it.
    pub fn absorb<S: Simd>(&mut self, simd: S, next: &Self) {
        simd.run(
            #[inline(always)]
            || {
                let own = self
                    .rows
                    .iter_mut()
                    .zip(self.values.chunks_exact_mut(self.size));
                let other = next.rows.iter().zip(next.values.chunks_exact(self.size));
                for ((row, values), (next, sums)) in own.zip(other) {
                    if next.total == 0.0 {
                        continue;
                    }
                    let shares = row.merge(next.largest, next.total);
                    let sums = sums.chunks_exact(S::LANES);
                    for (values, sums) in values.chunks_exact_mut(S::LANES).zip(sums) {
                        shares.blend(simd, values, simd.load(sums));
                    }
                }
            },
        );
    }

    pub fn totals_and_values(&self) -> impl Iterator<Item = (f32, &[f32])> {
        let totals = self.rows.iter().map(|row| row.total);
        totals.zip(self.values.chunks_exact(self.size))
    }
}

impl Row {
    /// Takes in a span's largest score and total.
    #[inline(always)]
    pub fn merge(&mut self, largest: f32, total: f32) -> Shares {
        let gap = (-(largest - self.largest).abs()).exp();
        let (old, new) = if largest > self.largest {
            (gap, 1.0)
        } else {
            (1.0, gap)
        };
        self.largest = self.largest.max(largest);
        self.total = self.total * old + total * new;
        Shares { old, new }
    }
}

impl Shares {
    #[inline(always)]
    pub fn blend<S: Simd>(self, simd: S, values: &mut [f32], sums: S::Floats) {
        let kept = simd.mul(simd.load(values), simd.splat(self.old));
        simd.store(simd.mul_add(sums, simd.splat(self.new), kept), values);
    }
}
