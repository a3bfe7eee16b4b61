//! Unpacked columns of one vector of rows, kept in the first-level cache for many tokens.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::IterMut;

use crate::cpu::simd::Simd;
use crate::cpu::unpack::{Block, FLOAT_GROUP, Group, Sink, Unpack};

/// As many as the largest block has.
pub const SHELF_GROUPS: usize = 8;

#[repr(u8)]
pub enum Unpacked<S: Simd> {
    Group(Group<S>),
    Floats([S::Floats; FLOAT_GROUP]),
}

pub struct Shelf<S: Simd> {
    /// Not cleared, since that would cost a small product as much as to fill them.
    places: [MaybeUninit<Unpacked<S>>; SHELF_GROUPS],
    filled: usize,
}

impl<S: Simd> Shelf<S> {
    pub const EMPTY: Self = Self {
        places: [const { MaybeUninit::uninit() }; SHELF_GROUPS],
        filled: 0,
    };

    /// Replaces the contents with these `blocks` of rows that are `stride` bytes apart. Calls
    /// `beside` with each group's number along the row.
    #[inline(never)]
    pub fn fill<U: Unpack>(
        &mut self,
        simd: S,
        rows: &[u8],
        stride: usize,
        blocks: Range<usize>,
        beside: impl Fn(usize) + Copy,
    ) {
        simd.run(
            #[inline(always)]
            || {
                for (index, block) in blocks.clone().enumerate() {
                    let mut filler = Filler {
                        places: self.places[index * U::GROUPS..][..U::GROUPS].iter_mut(),
                        group: block * U::GROUPS,
                        beside,
                    };
                    let block = Block::new(simd, &rows[block * U::BYTES..], stride);
                    U::unpack(block, &mut filler);
                    assert!(filler.places.len() == 0);
                }
            },
        );
        self.filled = blocks.len() * U::GROUPS;
    }

    #[inline(always)]
    pub fn contents(&self) -> &[Unpacked<S>] {
        // SAFETY: only `fill` raises `filled`, when its sink has written each of these places.
        unsafe { self.places[..self.filled].assume_init_ref() }
    }
}

/// Takes one block.
struct Filler<'a, S: Simd, Beside> {
    places: IterMut<'a, MaybeUninit<Unpacked<S>>>,
    group: usize,
    beside: Beside,
}

impl<S: Simd, Beside: Fn(usize)> Filler<'_, S, Beside> {
    #[inline(always)]
    fn push(&mut self, unpacked: Unpacked<S>) {
        (self.beside)(self.group);
        self.group += 1;
        if let Some(place) = self.places.next() {
            place.write(unpacked);
        }
    }
}

impl<S: Simd, Beside: Fn(usize)> Sink<S> for Filler<'_, S, Beside> {
    #[inline(always)]
    fn group(&mut self, group: Group<S>) {
        self.push(Unpacked::Group(group));
    }

    #[inline(always)]
    fn floats(&mut self, columns: [S::Floats; FLOAT_GROUP]) {
        self.push(Unpacked::Floats(columns));
    }
}
