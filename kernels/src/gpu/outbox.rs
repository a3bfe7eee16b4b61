//! A step's new attention state, on its way from the card to the host's pages.
//!
//! ```text
//! outbox = alarm, slot, slot, ...
//! slot   = keys[heads × size][tokens], values[tokens][heads × size]      F16
//! ```

use std::ops::Range;

use half::f16;

use super::Error;
use super::driver::Pinned;
use super::slots::{Shelf, Stored};
use crate::{Batch, Fault, PAGE_TOKENS, PageId, Pages};

/// A word that `append` sets if any state is not finite, and padding that the card clears.
pub const ALARM_BYTES: usize = 32;
const PREPARING_THREADS: usize = 4;

/// The tokens of a batch that go to one page.
pub struct Piece {
    page: PageId,
    place: usize,
    tokens: Range<usize>,
}

/// Before a step, whose last copy will overwrite this. A card that is reset drops its work, and RADV
/// may still end the wait for it with success. The last step's results would then pass for this one's.
pub fn arm(outbox: &mut Pinned) {
    outbox.bytes_mut()[..ALARM_BYTES].fill(u8::MAX);
}

/// After the wait for a step.
pub fn check(outbox: &Pinned) -> Result<(), Fault> {
    match outbox.part(0..ALARM_BYTES) {
        [.., 1..=u8::MAX] => Err(Error::Unfinished.into()),
        [0, 0, 0, 0, ..] => Ok(()),
        _ => Err(Fault::NotFinite),
    }
}

pub fn pieces(batch: &Batch) -> Vec<Piece> {
    let (mut pieces, mut token) = (Vec::new(), 0);
    for run in &batch.runs {
        let Range { mut start, end } = run.positions();
        while start < end {
            let place = start % PAGE_TOKENS;
            let count = (PAGE_TOKENS - place).min(end - start);
            pieces.push(Piece {
                page: run.pages[start / PAGE_TOKENS],
                place,
                tokens: token..token + count,
            });
            (start, token) = (start + count, token + count);
        }
    }
    pieces
}

/// Has Linux provide the pages that a batch starts, while the card computes. That takes several
/// times as long as filling them, and on one thread longer than a fast card needs for the step.
pub fn prepare(pieces: &[Piece], pages: &Pages, shelves: &[Shelf]) {
    let fresh: Vec<_> = pieces.iter().filter(|piece| piece.place == 0).collect();
    let touch = |pieces: &[&Piece]| {
        for piece in pieces {
            let parts = shelves
                .iter()
                .map(|shelf| pages.part(piece.page, shelf.part.clone()));
            let values = parts.flat_map(|part| part.iter().step_by(4096 / size_of::<f16>()));
            std::hint::black_box(values.fold(0, |all, value| all ^ value.to_bits()));
        }
    };
    let mut shares = fresh.chunks(fresh.len().div_ceil(PREPARING_THREADS).max(1));
    let own = shares.next().unwrap_or_default();
    std::thread::scope(|scope| {
        for share in shares {
            // Without a thread, those pages come as they are written.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || touch(share));
        }
        touch(own);
    });
}

/// Copies one slot's part of the outbox into its pages.
pub fn deliver(pieces: &[Piece], slot: &Stored, outbox: &Pinned, pages: &mut Pages) {
    let heads = slot.heads;
    let (size, padded, width) = (heads.size, heads.padded_size(), heads.count * heads.size);
    let tokens = pieces.last().map_or(0, |piece| piece.tokens.end);
    let part = outbox.part(slot.outbox(tokens));
    let (keys, values) = bytemuck::cast_slice::<u8, f16>(part).split_at(width * tokens);
    for piece in pieces {
        let stored = pages.part_mut(piece.page, slot.part.clone());
        for (head, stored) in stored.chunks_mut(2 * PAGE_TOKENS * padded).enumerate() {
            let (stored_keys, stored_values) = stored.split_at_mut(PAGE_TOKENS * padded);
            let lines = keys[head * size * tokens..][..size * tokens].chunks_exact(tokens);
            for (line, stored) in lines.zip(stored_keys.as_chunks_mut::<PAGE_TOKENS>().0) {
                match &line[piece.tokens.clone()] {
                    // Generation: a call to copy two bytes would cost more than all the rest.
                    [key] => stored[piece.place] = *key,
                    run => stored[piece.place..][..run.len()].copy_from_slice(run),
                }
            }
            let rows = stored_values.chunks_exact_mut(padded).skip(piece.place);
            for (token, stored) in piece.tokens.clone().zip(rows) {
                stored[..size].copy_from_slice(&values[token * width + head * size..][..size]);
            }
        }
    }
}
