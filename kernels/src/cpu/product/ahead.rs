//! Prefetches the rows that a thread will read next, while it works on these.
//!
//! A kernel reads 8 to 32 rows side by side, which the hardware does not follow well. The next rows
//! are one run of bytes, and are asked for as a few streams, each in address order. A burst of
//! prefetches stalls the core, so they are spread over all the work.

use crate::cpu::simd::Simd;

const STREAMS: usize = 4;
const CACHE_LINE: usize = 64;

/// Bytes that need not be readable.
#[derive(Clone, Copy)]
pub struct Ahead {
    first: *const u8,
    stream_bytes: usize,
    group_bytes: usize,
}

impl Ahead {
    /// Of `bytes` at `first`, so many are `done`, and `group_bytes` go with each group of columns.
    #[inline(always)]
    pub fn new(first: *const u8, bytes: usize, done: usize, group_bytes: usize) -> Self {
        Self {
            first: first.wrapping_add(done / STREAMS),
            stream_bytes: bytes / STREAMS,
            group_bytes,
        }
    }

    /// All that goes with a group. The streams take turns.
    #[inline(always)]
    pub fn whole<S: Simd>(self, simd: S, group: usize) {
        self.lines(simd, group % STREAMS, group / STREAMS, self.group_bytes);
    }

    /// One stream's share of that, for a kernel that meets each group four times.
    #[inline(always)]
    pub fn quarter<S: Simd>(self, simd: S, group: usize, stream: usize) {
        self.lines(simd, stream, group, self.group_bytes / STREAMS);
    }

    #[inline(always)]
    fn lines<S: Simd>(self, simd: S, stream: usize, turn: usize, bytes: usize) {
        let start = self
            .first
            .wrapping_add(stream * self.stream_bytes + turn * bytes);
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            simd.prefetch(start.wrapping_add(line * CACHE_LINE));
        }
    }
}
