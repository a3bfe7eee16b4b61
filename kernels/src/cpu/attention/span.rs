//! The kernel of attention: one span of positions, for a *tile* of rows.
//!
//! Both products keep a vector of sums for each row in registers, and convert each vector of state
//! once for the whole tile. Pages lie megabytes apart, so the hardware cannot guess the next. The first
//! tile therefore prefetches the span's values while it reads the keys, and the next span's keys while
//! it reads the values, a line for a line.

use std::ops::Range;

use half::f16;

use super::rows::{Row, Rows};
use crate::PAGE_TOKENS;
use crate::cpu::elementwise::exp;
use crate::cpu::simd::Simd;

const SPAN_PAGES: usize = 8;
pub const SPAN: usize = SPAN_PAGES * PAGE_TOKENS;
pub const WIDEST_TILE: usize = 12;

/// Divides rows into tiles. A quarter of the registers is left for the state and the factors.
pub fn tiles<S: Simd>(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let room = (rows - end).min(S::REGISTERS * 3 / 4);
        let length = [WIDEST_TILE, 8, 6, 4, 3, 2, 1]
            .into_iter()
            .find(|it| *it <= room)?;
        end += length;
        Some(end - length..end)
    })
}

pub struct Span<'a> {
    pub start: usize,
    /// One head of each page from `start` on. Those behind every window may have no memory.
    pub pages: &'a [&'a [f16]],
}

struct Tile<'a> {
    /// Scaled, and with the rows side by side.
    queries: &'a [f32],
    rows: &'a mut [Row],
    values: &'a mut [f32],
    /// The positions of the span that any of the rows sees.
    seen: Range<usize>,
    /// No tile has read this span yet.
    cold: bool,
}

#[repr(align(64))]
struct Scores<const ROWS: usize>([[f32; SPAN]; ROWS]);

impl Span<'_> {
    /// Merges this span into each row that sees some of it. `queries` are packed tile by tile.
    pub fn attend<S: Simd>(&self, simd: S, queries: &[f32], rows: &mut Rows) {
        let (query_size, mut cold) = (queries.len() / rows.rows.len(), true);
        for own in tiles::<S>(rows.rows.len()) {
            let [first, last] = [own.start, own.end - 1].map(|row| self.seen_by(&rows.rows[row]));
            let tile = Tile {
                queries: &queries[own.start * query_size..own.end * query_size],
                rows: &mut rows.rows[own.clone()],
                values: &mut rows.values[own.start * rows.size..own.end * rows.size],
                seen: first.start..last.end,
                cold,
            };
            if tile.seen.is_empty() {
                continue;
            }
            cold = false;
            match own.len() {
                1 => self.attend_tile::<S, 1>(simd, tile),
                2 => self.attend_tile::<S, 2>(simd, tile),
                3 => self.attend_tile::<S, 3>(simd, tile),
                4 => self.attend_tile::<S, 4>(simd, tile),
                8 if const { S::REGISTERS > 8 } => self.attend_tile::<S, 8>(simd, tile),
                WIDEST_TILE if const { S::REGISTERS > 8 } => {
                    self.attend_tile::<S, WIDEST_TILE>(simd, tile)
                }
                _ => self.attend_tile::<S, 6>(simd, tile),
            }
        }
    }

    #[inline(never)]
    fn attend_tile<S: Simd, const ROWS: usize>(&self, simd: S, tile: Tile) {
        simd.run(
            #[inline(always)]
            || {
                let size = tile.values.len() / ROWS;
                let pages = tile.seen.start / PAGE_TOKENS..tile.seen.end.div_ceil(PAGE_TOKENS);
                let mut scores = Scores([[0.0; SPAN]; ROWS]);
                for index in pages.clone() {
                    let (keys, values) = self.pages[index].split_at(PAGE_TOKENS * size);
                    let ahead = if tile.cold { values } else { keys };
                    scores.fill_page(simd, index, tile.queries, keys, ahead.as_ptr());
                }

                let mut shares = [None; ROWS];
                for ((row, scores), shares) in
                    tile.rows.iter_mut().zip(&mut scores.0).zip(&mut shares)
                {
                    let seen = self.seen_by(row);
                    if !seen.is_empty() {
                        let (largest, total) = softmax(simd, scores, seen);
                        *shares = Some(row.merge(largest, total));
                    }
                }

                for lane in (0..size).step_by(S::LANES) {
                    let mut sums = [simd.splat(0.0); ROWS];
                    for index in pages.clone() {
                        let (page, start) = (self.pages[index], index * PAGE_TOKENS);
                        let next = self.pages.get(index + SPAN_PAGES).filter(|_| tile.cold);
                        let mut ahead = next.unwrap_or(&page)[lane * PAGE_TOKENS..].as_ptr();
                        let positions =
                            tile.seen.start.max(start)..tile.seen.end.min(start + PAGE_TOKENS);
                        let values = page[(PAGE_TOKENS + positions.start - start) * size..]
                            .chunks_exact(size);
                        for (position, values) in positions.zip(values) {
                            simd.prefetch(ahead.cast());
                            ahead = ahead.wrapping_add(S::LANES);
                            let vector = simd.load_f16(&values[lane..]);
                            for (sum, weights) in sums.iter_mut().zip(&scores.0) {
                                *sum = simd.mul_add(
                                    simd.splat(weights[position % SPAN]),
                                    vector,
                                    *sum,
                                );
                            }
                        }
                    }
                    for (row, (sum, shares)) in sums.into_iter().zip(shares).enumerate() {
                        if let Some(shares) = shares {
                            shares.blend(simd, &mut tile.values[row * size + lane..], sum);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn seen_by(&self, row: &Row) -> Range<usize> {
        let within = |position: usize| position.saturating_sub(self.start).min(SPAN);
        within(row.visible.start)..within(row.visible.end)
    }
}

impl<const ROWS: usize> Scores<ROWS> {
    /// Scores page `index` of the span, and prefetches as much at `ahead` as it reads.
    #[inline(always)]
    fn fill_page<S: Simd>(
        &mut self,
        simd: S,
        index: usize,
        queries: &[f32],
        keys: &[f16],
        mut ahead: *const f16,
    ) {
        let (queries, keys) = (
            queries.as_chunks::<ROWS>().0,
            keys.as_chunks::<PAGE_TOKENS>().0,
        );
        for lane in (0..PAGE_TOKENS).step_by(S::LANES) {
            let mut sums = [simd.splat(0.0); ROWS];
            for (factors, keys) in queries.iter().zip(keys) {
                simd.prefetch(ahead.cast());
                ahead = ahead.wrapping_add(S::LANES);
                let vector = simd.load_f16(&keys[lane..]);
                for (sum, factor) in sums.iter_mut().zip(factors) {
                    *sum = simd.mul_add(simd.splat(*factor), vector, *sum);
                }
            }
            for (scores, sum) in self.0.iter_mut().zip(sums) {
                simd.store(sum, &mut scores[index * PAGE_TOKENS + lane..]);
            }
        }
    }
}

/// Turns the `visible` scores into weights relative to the largest, and the rest into zeros.
/// Gives that largest score, and the total weight.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32; SPAN], visible: Range<usize>) -> (f32, f32) {
    let (end, is_partial) = (visible.end.next_multiple_of(S::LANES), visible.len() < SPAN);
    if is_partial {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..end].fill(f32::NEG_INFINITY);
    }
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for part in scores[..end].chunks_exact(S::LANES) {
        largest = simd.max(largest, simd.load(part));
    }
    let largest = simd.max_lane(largest);
    for part in scores[..end].chunks_exact_mut(S::LANES) {
        simd.store(
            exp(simd, simd.add(simd.load(part), simd.splat(-largest))),
            part,
        );
    }
    if is_partial {
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
    }
    let mut total = simd.splat(0.0);
    for part in scores[..end].chunks_exact(S::LANES) {
        total = simd.add(total, simd.load(part));
    }
    (largest, simd.sum_lanes(total))
}
