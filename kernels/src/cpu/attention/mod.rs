//! Attention over pages.
//!
//! A *row* is one query head of one token. The rows that share a key head are computed together, so
//! each page is read once for all of them. Positions are taken in spans that start at multiples of
//! [`SPAN`]: each span has a softmax of its own, and spans merge in order. Keys and values are always
//! read as stored, and what a row does not see has a weight of exactly zero. So a row's bytes do not
//! depend on which rows it is computed with, nor on whether its spans went to different threads.

mod rows;
mod span;

use std::ops::Range;
use std::sync::OnceLock;

use rows::Rows;
use span::{SPAN, Span, WIDEST_TILE};

use super::append::State;
use super::disjoint::Disjoint;
use super::pool::Pool;
use super::simd::{Simd, Twice};
use crate::{PAGE_TOKENS, Run};

/// The most rows that a thread takes at a time, which reuse a span while it is in the cache.
const ITEM_ROWS: usize = 4 * WIDEST_TILE;
/// With fewer items for each thread, some would wait long for the last.
const ITEMS_A_THREAD: usize = 4;

/// Some rows of one run and one key head.
struct Item<'a> {
    run: &'a Run,
    /// The run's first token, counted through the batch.
    first_token: usize,
    head: usize,
    /// Counted through the run: `token × group + query head within the group`.
    rows: Range<usize>,
}

struct Attention<'a, S> {
    simd: Twice<S>,
    state: State<'a>,
    /// The query heads that share a key head.
    group: usize,
    scale: f32,
    queries: &'a [f32],
    output: Disjoint<'a, f32>,
}

/// `queries` and `output` have a row of all query heads for every token.
pub fn attend<S: Simd>(
    simd: S,
    pool: &Pool,
    state: State,
    scale: f32,
    queries: &[f32],
    output: &mut [f32],
) {
    let attention = Attention {
        simd: Twice(simd),
        state,
        group: queries.len() / state.batch.tokens() / (state.heads.count * state.heads.size),
        scale,
        queries,
        output: Disjoint::new(output),
    };
    let wanted = ITEMS_A_THREAD * pool.threads();
    let items = attention.items(wanted);
    let is_long = |item: &Item| attention.spans(item).len() > 1;
    let is_narrow = |item: &Item| item.rows.len() <= WIDEST_TILE;
    if pool.threads() > 1
        && items.len() < wanted
        && items.iter().any(is_long)
        && items.iter().all(is_narrow)
    {
        return attention.span_by_span(pool, &items);
    }
    pool.run(items.len(), &|index| {
        let item = &items[index];
        let rows = attention.rows_over(item, attention.spans(item));
        // SAFETY: each item is finished once.
        unsafe { attention.finish(item, &rows) };
    });
}

impl<'a, S: Simd> Attention<'a, S> {
    /// As large as they may be, while there are still so many.
    fn items(&self, wanted: usize) -> Vec<Item<'a>> {
        let State { batch, heads, .. } = self.state;
        let share = batch.tokens() * self.group * heads.count / wanted;
        let most = (share / WIDEST_TILE * WIDEST_TILE).clamp(WIDEST_TILE, ITEM_ROWS);
        let mut items = Vec::new();
        for head in 0..heads.count {
            let mut first_token = 0;
            for run in &batch.runs {
                let rows = run.tokens.len() * self.group;
                items.extend((0..rows).step_by(most).map(|start| Item {
                    run,
                    first_token,
                    head,
                    rows: start..rows.min(start + most),
                }));
                first_token += run.tokens.len();
            }
        }
        items
    }

    /// An answer's token has fewer heads than a large machine has threads, so they share its spans.
    fn span_by_span(&self, pool: &Pool, items: &[Item]) {
        let parts = items.iter().enumerate().flat_map(|(index, item)| {
            let spans = self.spans(item);
            spans.map(move |span| (index, span, OnceLock::new()))
        });
        let parts: Vec<_> = parts.collect();
        pool.run(parts.len(), &|index| {
            let (item, span, result) = &parts[index];
            result.get_or_init(|| self.rows_over(&items[*item], *span..span + 1));
        });
        pool.run(items.len(), &|index| {
            let own = &parts[parts.partition_point(|part| part.0 < index)..];
            let own = own.iter().take_while(|part| part.0 == index);
            let mut rows = self.new_rows(&items[index]);
            for part in own.filter_map(|part| part.2.get()) {
                rows.absorb(self.simd, part);
            }
            // SAFETY: each item is finished once.
            unsafe { self.finish(&items[index], &rows) };
        });
    }

    fn new_rows(&self, item: &Item) -> Rows {
        let visible = item.rows.clone().map(|row| self.visible(item, row));
        Rows::new(visible, self.state.heads.padded_size())
    }

    fn rows_over(&self, item: &Item, spans: Range<usize>) -> Rows {
        let (size, mut rows) = (self.state.heads.size, self.new_rows(item));
        let mut queries = vec![0.0; item.rows.len() * size];
        for tile in span::tiles::<Twice<S>>(item.rows.len()) {
            let packed = &mut queries[tile.start * size..tile.end * size];
            for (index, row) in item
                .rows
                .clone()
                .skip(tile.start)
                .take(tile.len())
                .enumerate()
            {
                let places = packed.chunks_exact_mut(tile.len());
                for (place, value) in places.zip(&self.queries[self.place(item, row)]) {
                    place[index] = value * self.scale;
                }
            }
        }

        // One span more, whose keys are prefetched.
        let end = self.seen(item).end.min((spans.end + 1) * SPAN);
        let pages = &item.run.pages[spans.start * SPAN / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)];
        let head = |page| self.state.pages.head(page, self.state.slot, item.head);
        let pages: Vec<_> = pages.iter().copied().map(head).collect();
        for (index, number) in spans.enumerate() {
            let span = Span {
                start: number * SPAN,
                pages: &pages[index * SPAN / PAGE_TOKENS..],
            };
            span.attend(self.simd, &queries, &mut rows);
        }
        rows
    }

    /// # Safety
    /// No other thread may be finishing this item.
    unsafe fn finish(&self, item: &Item, rows: &Rows) {
        for (row, (total, values)) in item.rows.clone().zip(rows.totals_and_values()) {
            // SAFETY: each row belongs to one item, and has a place of its own.
            let output = unsafe { self.output.part(self.place(item, row)) };
            for (to, value) in output.iter_mut().zip(values) {
                *to = value / total;
            }
        }
    }

    /// Where a row lies among the queries, and in the output.
    fn place(&self, item: &Item, row: usize) -> Range<usize> {
        let (heads, group) = (self.state.heads, self.group);
        let head =
            ((item.first_token + row / group) * heads.count + item.head) * group + row % group;
        head * heads.size..(head + 1) * heads.size
    }

    fn visible(&self, item: &Item, row: usize) -> Range<usize> {
        let end = item.run.start + row / self.group + 1;
        end.saturating_sub(self.state.heads.window.unwrap_or(usize::MAX))..end
    }

    /// The positions that any of an item's rows sees.
    fn seen(&self, item: &Item) -> Range<usize> {
        self.visible(item, item.rows.start).start..self.visible(item, item.rows.end - 1).end
    }

    fn spans(&self, item: &Item) -> Range<usize> {
        let seen = self.seen(item);
        seen.start / SPAN..seen.end.div_ceil(SPAN)
    }
}
