//! The kernel for one token, which waits for memory. It multiplies each group of a vector of rows as
//! it is unpacked, and keeps the sums in a register.

use std::array::{from_mut, from_ref};

use super::ahead::Ahead;
use super::arithmetic::{add_floats, add_group};
use super::{PANEL_ROWS, Rows, Sums};
use crate::cpu::input::Packed;
use crate::cpu::simd::Simd;
use crate::cpu::unpack::{Block, FLOAT_GROUP, Group, Sink, Unpack};

/// `input` has just the one token.
#[inline(never)]
pub fn sum<S: Simd, U: Unpack>(simd: S, input: Packed, rows: Rows, Sums(sums): &mut Sums) {
    simd.run(
        #[inline(always)]
        || {
            for first in (0..PANEL_ROWS).step_by(S::LANES) {
                let bytes = &rows.bytes[first * rows.stride..];
                let ahead = rows.after::<U>(first..first + S::LANES);
                let mut total = simd.load(&sums[first..]);
                for block in 0..rows.stride / U::BYTES {
                    let mut input = input;
                    if U::FORMAT.is_quantized() {
                        input.quantized = &input.quantized[block * U::GROUPS..][..U::GROUPS];
                    } else {
                        input.floats = &input.floats[block * U::GROUPS..][..U::GROUPS];
                    }
                    let mut summer = Summer {
                        simd,
                        input,
                        ahead,
                        first_group: block * U::GROUPS,
                        done: 0,
                        total,
                    };
                    let block = Block::new(simd, &bytes[block * U::BYTES..], rows.stride);
                    U::unpack(block, &mut summer);
                    total = summer.total;
                }
                simd.store(total, &mut sums[first..]);
            }
        },
    );
}

/// Takes one block.
struct Summer<'a, S: Simd> {
    simd: S,
    input: Packed<'a>,
    ahead: Ahead,
    /// Counted along the row.
    first_group: usize,
    done: usize,
    total: S::Floats,
}

impl<S: Simd> Summer<'_, S> {
    #[inline(always)]
    fn next_group(&mut self) -> usize {
        self.ahead.whole(self.simd, self.first_group + self.done);
        self.done += 1;
        self.done - 1
    }
}

impl<S: Simd> Sink<S> for Summer<'_, S> {
    #[inline(always)]
    fn group(&mut self, group: Group<S>) {
        let (simd, input) = (self.simd, &self.input.quantized[self.next_group()]);
        add_group(
            simd,
            from_mut(&mut self.total),
            |word| group.words[word],
            group.scaling,
            from_ref(input),
        );
    }

    #[inline(always)]
    fn floats(&mut self, columns: [S::Floats; FLOAT_GROUP]) {
        let (simd, input) = (self.simd, &self.input.floats[self.next_group()]);
        add_floats(
            simd,
            from_mut(&mut self.total),
            |column| columns[column],
            from_ref(input),
        );
    }
}
