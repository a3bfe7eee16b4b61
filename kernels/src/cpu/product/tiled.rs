//! The kernel for many tokens, which waits for arithmetic.
//!
//! It unpacks eight groups of two vectors of rows onto shelves, and then runs every token past them.
//! Only the unpacking is compiled for each format.
//!
//! A *tile* of two to six tokens passes at a time. It loads each vector of weights once, and has
//! enough sums to keep the multipliers busy.

use super::ahead::Ahead;
use super::arithmetic::{add_floats, add_group};
use super::shelf::{SHELF_GROUPS, Shelf, Unpacked};
use super::{PANEL_ROWS, Panel, Rows, Sums};
use crate::cpu::input::{Packed, Quantized};
use crate::cpu::simd::{Simd, Twice};
use crate::cpu::unpack::{FLOAT_GROUP, Group, Scaling, Unpack};

const ONE_KIND: &str = "all groups of a format are of one kind";

pub fn sum<S: Simd, U: Unpack>(simd: S, panel: &Panel, rows: Rows, sums: &mut [Sums]) {
    let (blocks, blocks_a_shelf) = (rows.stride / U::BYTES, SHELF_GROUPS / U::GROUPS);
    let mut shelves = [const { Shelf::<S>::EMPTY }; 2];
    for first_lane in (0..PANEL_ROWS).step_by(2 * S::LANES) {
        let ahead = rows.after::<U>(first_lane..first_lane + 2 * S::LANES);
        for start in (0..blocks).step_by(blocks_a_shelf) {
            for (vector, shelf) in shelves.iter_mut().enumerate() {
                let bytes = &rows.bytes[(first_lane + vector * S::LANES) * rows.stride..];
                let blocks = start..blocks.min(start + blocks_a_shelf);
                shelf.fill::<U>(
                    simd,
                    bytes,
                    rows.stride,
                    blocks,
                    #[inline(always)]
                    move |group| {
                        rows.after::<U>(first_lane..first_lane + 2 * S::LANES)
                            .quarter(simd, group, vector)
                    },
                );
            }
            let pass = Pass {
                simd: Twice(simd),
                shelves: [shelves[0].contents(), shelves[1].contents()],
                first_group: start * U::GROUPS,
                input: panel.input,
                first_token: panel.tokens.start,
                first_lane,
                ahead,
            };
            pass.run(sums);
        }
    }
}

/// Tokens that are to pass two shelves.
#[derive(Clone, Copy)]
struct Pass<'a, S: Simd> {
    simd: Twice<S>,
    shelves: [&'a [Unpacked<S>]; 2],
    /// Counted along the row.
    first_group: usize,
    input: Packed<'a>,
    first_token: usize,
    first_lane: usize,
    ahead: Ahead,
}

impl<S: Simd> Pass<'_, S> {
    /// Gives each kind of scaling a loop of its own, in which the kind and its bits are constants.
    fn run(&self, sums: &mut [Sums]) {
        let Unpacked::Group(Group { scaling, .. }) = &self.shelves[0][0] else {
            return self.tiles(Floats, sums);
        };
        macro_rules! by_kind {
            ($($kind:ident { $($bits:literal,)? $($field:ident: $low:ident, $high:ident => $both:expr),* })*) => {
                match scaling {
                    $(Scaling::$kind { $(bits: $bits,)? .. } => self.tiles(
                        Scaled(|low: &Scaling<S>, high: &Scaling<S>| match (*low, *high) {
                            (
                                Scaling::$kind { $($field: $low,)* .. },
                                Scaling::$kind { $($field: $high,)* .. },
                            ) => Scaling::$kind { $(bits: $bits,)? $($field: $both),* },
                            _ => unreachable!("{ONE_KIND}"),
                        }),
                        sums,
                    ),)*
                    _ => unreachable!("a format has a scaling that no tile is compiled for"),
                }
            };
        }
        by_kind! {
            Signed { scale: a, b => [a, b] }
            Centred { 4, scale: a, b => [a, b] }
            Centred { 5, scale: a, b => [a, b] }
            CentredHalves { 3, scales: a, b => side_by_side(a, b) }
            CentredHalves { 6, scales: a, b => side_by_side(a, b) }
            Affine { 4, scale: a, b => [a, b], min: c, d => [c, d] }
            Affine { 5, scale: a, b => [a, b], min: c, d => [c, d] }
            AffineHalves { 2, scales: a, b => side_by_side(a, b), mins: c, d => side_by_side(c, d) }
        }
    }

    #[inline(never)]
    fn tiles<K: Kind<S>>(&self, kind: K, sums: &mut [Sums]) {
        self.simd.run(
            #[inline(always)]
            || {
                let (pass, mut done) = (*self, 0);
                if const { S::TILE_TOKENS >= 6 } {
                    done = pass.tiles_of::<K, 6>(kind, sums, done);
                }
                if const { S::TILE_TOKENS >= 4 } {
                    done = pass.tiles_of::<K, 4>(kind, sums, done);
                }
                done = pass.tiles_of::<K, 2>(kind, sums, done);
                pass.tiles_of::<K, 1>(kind, sums, done);
            },
        );
    }

    /// Takes whole tiles of `N` tokens from `token` on, and gives the first that is left.
    #[inline(always)]
    fn tiles_of<K: Kind<S>, const N: usize>(
        &self,
        kind: K,
        sums: &mut [Sums],
        mut token: usize,
    ) -> usize {
        // The limit spares each tile its bounds checks.
        let (simd, first_lane) = (self.simd, self.first_lane.min(PANEL_ROWS - 2 * S::LANES));
        let [low, high] = self.shelves;
        for sums in sums[token..].as_chunks_mut::<N>().0 {
            let mut totals = [simd.splat(0.0); N];
            for (total, Sums(sums)) in totals.iter_mut().zip(&*sums) {
                *total = simd.load(&sums[first_lane..]);
            }
            let mut first = self.first_group * self.input.tokens + self.first_token + token;
            for (group, (low, high)) in (self.first_group..).zip(low.iter().zip(high)) {
                if token == 0 {
                    self.ahead.quarter(simd, group, 2);
                    self.ahead.quarter(simd, group, 3);
                }
                let inputs = &K::inputs(self.input)[first..][..N].as_chunks::<N>().0[0];
                kind.add(simd, &mut totals, low, high, inputs);
                first += self.input.tokens;
            }
            for (total, Sums(sums)) in totals.into_iter().zip(sums) {
                simd.store(total, &mut sums[first_lane..]);
            }
            token += N;
        }
        token
    }
}

type Pair<S> = [<S as Simd>::Floats; 2];

/// What the shelves hold, as a type.
trait Kind<S: Simd>: Copy {
    type Input: 'static;

    fn inputs(input: Packed<'_>) -> &[Self::Input];
    fn add<const N: usize>(
        self,
        simd: Twice<S>,
        totals: &mut [Pair<S>; N],
        low: &Unpacked<S>,
        high: &Unpacked<S>,
        inputs: &[Self::Input; N],
    );
}

/// Quantized groups, with the function that joins two vectors' scalings.
#[derive(Clone, Copy)]
struct Scaled<Join>(Join);

impl<S: Simd, Join: Fn(&Scaling<S>, &Scaling<S>) -> Scaling<Twice<S>> + Copy> Kind<S>
    for Scaled<Join>
{
    type Input = Quantized;

    #[inline(always)]
    fn inputs(input: Packed<'_>) -> &[Quantized] {
        input.quantized
    }

    #[inline(always)]
    fn add<const N: usize>(
        self,
        simd: Twice<S>,
        totals: &mut [Pair<S>; N],
        low: &Unpacked<S>,
        high: &Unpacked<S>,
        inputs: &[Quantized; N],
    ) {
        let (Unpacked::Group(low), Unpacked::Group(high)) = (low, high) else {
            unreachable!("{ONE_KIND}");
        };
        let scaling = (self.0)(&low.scaling, &high.scaling);
        add_group(
            simd,
            totals,
            |word| [low.words[word], high.words[word]],
            scaling,
            inputs,
        );
    }
}

#[derive(Clone, Copy)]
struct Floats;

impl<S: Simd> Kind<S> for Floats {
    type Input = [f32; FLOAT_GROUP];

    #[inline(always)]
    fn inputs(input: Packed<'_>) -> &[Self::Input] {
        input.floats
    }

    #[inline(always)]
    fn add<const N: usize>(
        self,
        simd: Twice<S>,
        totals: &mut [Pair<S>; N],
        low: &Unpacked<S>,
        high: &Unpacked<S>,
        inputs: &[Self::Input; N],
    ) {
        let (Unpacked::Floats(low), Unpacked::Floats(high)) = (low, high) else {
            unreachable!("{ONE_KIND}");
        };
        add_floats(simd, totals, |column| [low[column], high[column]], inputs);
    }
}

#[inline(always)]
fn side_by_side<V: Copy>(low: [V; 2], high: [V; 2]) -> [[V; 2]; 2] {
    [[low[0], high[0]], [low[1], high[1]]]
}
