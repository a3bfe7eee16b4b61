//! The start of a prompt, as it is kept across restarts, and the pieces that its state comes in.

use std::collections::BTreeSet;
use std::ops::Range;

use pilotlight_kernels::{Heads, PAGE_TOKENS, StateSizes};
use serde::{Deserialize, Serialize};

/// Shorter prompts are computed about as fast as they are read.
pub const SHORTEST_PREFIX: usize = 256;
/// The tokens at the end of a prefix that may differ from one use to the next, as a time of day does.
pub const LOOSE_END: usize = 96;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prefix {
    pub tokens: Vec<u32>,
    /// The lengths that have a checkpoint, in order. None, for state that can rewind.
    pub starts: Vec<usize>,
}

/// State that is written and read as one. It depends only on the first `end` tokens.
#[derive(Clone, Debug)]
pub struct Piece {
    pub kind: Kind,
    pub end: usize,
    /// Where it lies in the model's file of state.
    pub bytes: Range<u64>,
}

/// The numbers go into the names of files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Lasting = 0,
    Sliding = 1,
    Snapshot = 2,
}

pub fn common_length(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

impl Prefix {
    /// How many of a prompt's tokens it would spare.
    pub fn spares(&self, prompt: &[u32]) -> usize {
        let common = common_length(&self.tokens, prompt);
        if self.starts.is_empty() {
            return common;
        }
        let reached = self.starts.iter().rfind(|start| **start <= common);
        reached.copied().unwrap_or(0)
    }

    /// Whether the store could have made it, for a model of these sizes.
    pub fn suits(&self, sizes: StateSizes) -> bool {
        let length = self.tokens.len();
        length > 0
            && self.starts.last() == sizes.forgets().then_some(&length)
            && self.starts.first() != Some(&0)
            && self.starts.is_sorted_by(|a, b| a < b)
    }

    /// Which of its pages need their sliding slots.
    pub(super) fn windows(&self, sizes: StateSizes) -> BTreeSet<usize> {
        let starts = self.starts.iter();
        starts.flat_map(|start| window(sizes, *start)).collect()
    }
}

/// The pages whose sliding slots a checkpoint at this length holds.
pub(super) fn window(sizes: StateSizes, length: usize) -> Range<usize> {
    match sizes.sliding {
        0 => 0..0,
        _ => sizes.first_in_window(length)..length.div_ceil(PAGE_TOKENS),
    }
}

impl Piece {
    /// Zeroes the positions of a page that lie past the end. They hold whatever followed the prefix,
    /// such as someone's question. `kernels/src/pages.rs` shows the layout.
    pub fn blank_rest(&self, bytes: &mut [u8], slots: &[Heads]) {
        const VALUE: usize = size_of::<half::f16>();
        let filled = self.end % PAGE_TOKENS;
        if filled == 0 || self.kind == Kind::Snapshot {
            return;
        }
        let slides = self.kind == Kind::Sliding;
        let mut rest = bytes;
        for heads in slots.iter().filter(|heads| heads.slides() == slides) {
            let row = heads.size.next_multiple_of(32) * VALUE;
            for _ in 0..heads.count {
                let (head, after) = rest.split_at_mut(2 * PAGE_TOKENS * row);
                let (keys, values) = head.split_at_mut(PAGE_TOKENS * row);
                for positions in keys.chunks_mut(PAGE_TOKENS * VALUE) {
                    positions[filled * VALUE..].fill(0);
                }
                values[filled * row..].fill(0);
                rest = after;
            }
        }
    }
}
