//! The kernel for a few tokens, which waits for memory. It multiplies each group of a vector of rows
//! as it is unpacked, and keeps the sums in registers.

use super::ahead::Ahead;
use super::arithmetic::{add_floats, add_group};
use super::{PANEL_ROWS, Rows, Sums};
use crate::cpu::input::Packed;
use crate::cpu::simd::Simd;
use crate::cpu::unpack::{Block, FLOAT_GROUP, Group, Sink, Unpack};

/// `input` has up to `N` tokens. In place of those that it lacks, whatever follows is multiplied, and
/// the results are dropped.
#[inline(never)]
pub fn sum<S: Simd, U: Unpack, const N: usize>(
    simd: S,
    input: Packed,
    rows: Rows,
    sums: &mut [Sums],
) {
    simd.run(
        #[inline(always)]
        || {
            let tokens = if N == 1 { 1 } else { input.tokens.min(N) };
            for first in (0..PANEL_ROWS).step_by(S::LANES) {
                let bytes = &rows.bytes[first * rows.stride..];
                let ahead = rows.after::<U>(first..first + S::LANES);
                let mut totals = [simd.splat(0.0); N];
                for (index, total) in totals.iter_mut().enumerate() {
                    *total = simd.load(&sums[index.min(tokens - 1)].0[first..]);
                }
                for block in 0..rows.stride / U::BYTES {
                    let mut input = input;
                    input.tokens = tokens;
                    let (start, length) =
                        (block * U::GROUPS * tokens, (U::GROUPS - 1) * tokens + N);
                    if U::FORMAT.is_quantized() {
                        input.quantized = &input.quantized[start..][..length];
                    } else {
                        input.floats = &input.floats[start..][..length];
                    }
                    let mut summer = Summer {
                        simd,
                        input,
                        ahead,
                        first_group: block * U::GROUPS,
                        done: 0,
                        totals,
                    };
                    let block = Block::new(simd, &bytes[block * U::BYTES..], rows.stride);
                    U::unpack(block, &mut summer);
                    totals = summer.totals;
                }
                for (index, total) in totals.into_iter().enumerate() {
                    if index < tokens {
                        simd.store(total, &mut sums[index].0[first..]);
                    }
                }
            }
        },
    );
}

/// Takes one block.
struct Summer<'a, S: Simd, const N: usize> {
    simd: S,
    input: Packed<'a>,
    ahead: Ahead,
    /// Counted along the row.
    first_group: usize,
    done: usize,
    totals: [S::Floats; N],
}

impl<S: Simd, const N: usize> Summer<'_, S, N> {
    #[inline(always)]
    fn next_group<'a, T>(&mut self, inputs: &'a [T]) -> &'a [T; N] {
        self.ahead.whole(self.simd, self.first_group + self.done);
        self.done += 1;
        &inputs[(self.done - 1) * self.input.tokens..][..N]
            .as_chunks()
            .0[0]
    }
}

impl<S: Simd, const N: usize> Sink<S> for Summer<'_, S, N> {
    #[inline(always)]
    fn group(&mut self, group: Group<S>) {
        let inputs = self.next_group(self.input.quantized);
        let words = |word| group.words[word];
        add_group(self.simd, &mut self.totals, words, group.scaling, inputs);
    }

    #[inline(always)]
    fn floats(&mut self, columns: [S::Floats; FLOAT_GROUP]) {
        let inputs = self.next_group(self.input.floats);
        add_floats(
            self.simd,
            &mut self.totals,
            |column| columns[column],
            inputs,
        );
    }
}
