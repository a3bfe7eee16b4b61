//! What kernels are told about a step. It all goes up in one copy, and none of it is a launch
//! argument, so one graph serves every step of a shape.

use bytemuck::Pod;

use super::arguments::{Passage, Span};
use super::frames::Placement;
use super::recur;
use super::slots::Slots;
use crate::turns::Turns;
use crate::{Batch, PAGE_TOKENS, StageSpec};

/// The tokens of a step that may get attention of their own, split along the context.
pub const MAX_SINGLES: usize = 64;
/// Up to this length, a run has too few rows to fill a card with tiles.
pub const SHORT_RUN: usize = 16;

/// All that launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub outputs: usize,
    pub runs: usize,
    /// Spans of one token. They come first.
    pub singles: usize,
    /// The other spans, and the tokens of the longest.
    pub spans: usize,
    pub longest: usize,
    /// No token of those has more positions to look at. A power of two, so that it seldom changes.
    pub furthest: usize,
}

/// Where each table starts, in bytes.
pub struct Tables {
    pub shelves: Vec<ShelfTables>,
    /// One for each run, if the program has recurrent layers.
    pub passages: usize,
    pub turns: Vec<usize>,
    /// The tokens that need logits.
    pub kept: usize,
    pub end: usize,
}

/// Those that name frames.
pub struct ShelfTables {
    pub spans: usize,
    pub places: usize,
    pub frames: usize,
}

impl Tables {
    pub fn new(spec: &StageSpec, slots: &Slots, tokens: usize) -> Self {
        const WORD: usize = size_of::<u32>();
        let mut end = 0_usize;
        let mut take = |bytes: usize| {
            let start = end.next_multiple_of(size_of::<Span>());
            end = start + bytes;
            start
        };
        let recurrent = usize::from(!spec.program.cells.is_empty());
        let passages = take(recurrent * tokens.min(spec.max_outputs) * size_of::<Passage>());
        let ropes = spec.program.ropes.iter();
        let turns = ropes
            .map(|rope| take(tokens * rope.speeds.len() * size_of::<[f32; 2]>()))
            .collect();
        let kept = take(tokens * WORD);
        let runs = tokens.min(spec.max_outputs);
        let shelves = slots.shelves.iter().map(|shelf| ShelfTables {
            spans: take(tokens * size_of::<Span>()),
            places: take(tokens * WORD),
            frames: take(runs * shelf.longest * WORD),
        });
        Self {
            shelves: shelves.collect(),
            passages,
            turns,
            kept,
            end,
        }
    }

    /// There is a placement for each shelf.
    pub fn fill(
        &self,
        spec: &StageSpec,
        batch: &Batch,
        placements: &[Placement],
        to: &mut [u8],
    ) -> Shape {
        let (mut singles, mut spans) = (Vec::new(), Vec::new());
        let (mut tokens, mut kept) = (0, Vec::new());
        for (index, run) in batch.runs.iter().enumerate() {
            let count = run.tokens.len();
            let span = |skipped: usize, count: usize| {
                let span = Span {
                    first_token: (tokens + skipped) as u32,
                    tokens: count as u32,
                    start: (run.start + skipped) as u32,
                    frames: 0,
                };
                (index, span)
            };
            if count <= SHORT_RUN && singles.len() + count <= MAX_SINGLES {
                singles.extend((0..count).map(|token| span(token, 1)));
            } else {
                spans.push(span(0, count));
            }
            tokens += count;
            kept.extend((tokens - run.outputs) as u32..tokens as u32);
        }
        for (tables, placement) in self.shelves.iter().zip(placements) {
            tables.fill(batch, placement, singles.iter().chain(&spans), to);
        }
        let mut turns = Turns::default();
        for (rope, offset) in spec.program.ropes.iter().zip(&self.turns) {
            turns.fill(rope, batch);
            put(to, *offset, &turns.table);
        }
        put(to, self.passages, &recur::passages(batch));
        put(to, self.kept, &kept);
        let ends = spans.iter().map(|(_, it)| (it.start + it.tokens) as usize);
        Shape {
            tokens,
            outputs: kept.len(),
            runs: batch.runs.len(),
            singles: singles.len(),
            spans: spans.len(),
            longest: spans
                .iter()
                .map(|(_, span)| span.tokens as usize)
                .max()
                .unwrap_or(0),
            furthest: ends.max().map_or(0, usize::next_power_of_two),
        }
    }
}

impl ShelfTables {
    /// Each span comes with the index of its run.
    fn fill<'a>(
        &self,
        batch: &Batch,
        placement: &Placement,
        spans: impl Iterator<Item = &'a (usize, Span)>,
        to: &mut [u8],
    ) {
        let (mut places, mut all_frames, mut origins) = (Vec::new(), Vec::new(), Vec::new());
        for (run, (first, frames)) in batch.runs.iter().zip(&placement.runs) {
            places.extend(run.positions().map(|position| {
                frames[position / PAGE_TOKENS - first] * PAGE_TOKENS as u32
                    + (position % PAGE_TOKENS) as u32
            }));
            origins.push(all_frames.len() as i32 - *first as i32);
            all_frames.extend_from_slice(frames);
        }
        let spans = spans.map(|(run, span)| Span {
            frames: origins[*run],
            ..*span
        });
        put(to, self.spans, &spans.collect::<Vec<_>>());
        put(to, self.places, &places);
        put(to, self.frames, &all_frames);
    }
}

fn put(to: &mut [u8], offset: usize, table: &[impl Pod]) {
    to[offset..][..size_of_val(table)].copy_from_slice(bytemuck::cast_slice(table));
}
