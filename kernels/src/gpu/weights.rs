//! A stage's weights on the card: where each lies, and their rearrangement into the bands and units
//! of `formats.cuh` and `formats.glsl`.

use std::collections::HashMap;
use std::rc::Rc;

use super::driver::{Address, Allocation, Context, joined};
use super::staging::Staging;
use super::{Activity, Error};
use crate::cpu::dequantize;
use crate::{Format, Memory, Op, Stack, StageSpec, Tensor};

/// Rows in a band.
pub const BAND: usize = 32;
const PIECE: usize = 16;
const ALIGNMENT: usize = 256;

/// How a format's blocks make a row of a unit.
pub struct Unit {
    pub columns: usize,
    blocks: usize,
    block_bytes: usize,
    /// Offsets and lengths within a block. The row has the first of every block, then the second.
    fields: Vec<(usize, usize)>,
}

impl Unit {
    pub fn of(format: Format) -> Self {
        let bytes = format.block_bytes();
        let (columns, fields) = match format {
            Format::F32 | Format::F16 | Format::BF16 => (32, vec![(0, 32 * bytes)]),
            Format::Q4_0 | Format::IQ4_NL => (128, vec![(2, 16), (0, 2)]),
            Format::Q4_1 => (128, vec![(4, 16), (0, 4)]),
            Format::Q5_0 => (128, vec![(6, 16), (2, 4), (0, 2)]),
            Format::Q5_1 => (128, vec![(8, 16), (4, 4), (0, 4)]),
            Format::Q8_0 => (128, vec![(2, 32), (0, 2)]),
            Format::MXFP4 => (128, vec![(1, 16), (0, 1)]),
            Format::Q2_K
            | Format::Q3_K
            | Format::Q4_K
            | Format::Q5_K
            | Format::Q6_K
            | Format::IQ4_XS => (256, vec![(0, bytes)]),
        };
        // Floats are taken 32 at a time, as if that were a block.
        let block_values = format.block_values().max(32);
        Self {
            columns,
            blocks: columns / block_values,
            block_bytes: format.row_bytes(block_values),
            fields,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.blocks * self.block_bytes
    }

    /// Rearranges up to 32 rows of `row_bytes` each into a band. What they leave empty is zero.
    fn fill_band(&self, rows: &[u8], row_bytes: usize, band: &mut [u8]) {
        if rows.len() < band.len() {
            band.fill(0);
        }
        let mut gathered = [0; 256];
        let gathered = &mut gathered[..self.row_bytes()];
        for (lane, row) in rows.chunks(row_bytes).enumerate() {
            let units = band.chunks_mut(BAND * self.row_bytes());
            for (blocks, unit) in row.chunks(self.row_bytes()).zip(units) {
                let (pieces, tail) = self.gather(blocks, gathered).as_chunks::<PIECE>();
                let (body, tails) = unit.split_at_mut(BAND * PIECE * pieces.len());
                let places = body.as_chunks_mut().0.iter_mut().skip(lane).step_by(BAND);
                places
                    .zip(pieces)
                    .for_each(|(place, piece)| *place = *piece);
                // What is left goes in smaller pieces, each of which is one aligned load.
                let mut done = 0;
                for size in [8, 4, 2].into_iter().filter(|size| tail.len() & size != 0) {
                    tails[BAND * done + lane * size..][..size]
                        .copy_from_slice(&tail[done..][..size]);
                    done += size;
                }
            }
        }
    }

    fn gather<'a>(&self, blocks: &'a [u8], gathered: &'a mut [u8]) -> &'a [u8] {
        if self.blocks == 1 {
            return blocks;
        }
        gathered.fill(0);
        let mut first = 0;
        for &(offset, length) in &self.fields {
            for (index, block) in blocks.chunks(self.block_bytes).enumerate() {
                gathered[first + index * length..][..length]
                    .copy_from_slice(&block[offset..][..length]);
            }
            first += self.blocks * length;
        }
        gathered
    }
}

/// What a matrix takes on the card, which is also how far apart those of a stack lie.
pub fn matrix_bytes(tensor: Tensor) -> usize {
    let (bands, bytes) = Item::Matrix(tensor).parts();
    bands * bytes
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Item {
    Matrix(Tensor),
    Stack(Stack),
    /// Stored as plain floats.
    Vector(Tensor),
}

impl Item {
    /// The number of parts that are uploaded whole, and the bytes of each.
    fn parts(self) -> (usize, usize) {
        match self {
            Self::Matrix(tensor) => {
                let unit = Unit::of(tensor.format);
                let units = tensor.columns.div_ceil(unit.columns);
                (tensor.rows.div_ceil(BAND), units * BAND * unit.row_bytes())
            }
            Self::Stack(stack) => {
                let (bands, bytes) = Self::Matrix(stack.first).parts();
                (stack.count * bands, bytes)
            }
            Self::Vector(tensor) => (1, tensor.rows * tensor.columns * size_of::<f32>()),
        }
    }

    fn fill(self, memory: &Memory, first_part: usize, to: &mut [u8]) {
        match self {
            Self::Matrix(tensor) => {
                let unit = Unit::of(tensor.format);
                let bands = memory.bytes(&tensor).chunks(BAND * tensor.row_bytes());
                for (rows, band) in bands.skip(first_part).zip(to.chunks_mut(self.parts().1)) {
                    unit.fill_band(rows, tensor.row_bytes(), band);
                }
            }
            Self::Stack(stack) => {
                let (bands, bytes) = Self::Matrix(stack.first).parts();
                for (band, to) in (first_part..).zip(to.chunks_mut(bytes)) {
                    Self::Matrix(stack.matrix(band / bands)).fill(memory, band % bands, to);
                }
            }
            Self::Vector(tensor) => {
                dequantize(
                    tensor.format,
                    memory.bytes(&tensor),
                    bytemuck::cast_slice_mut(to),
                );
            }
        }
    }
}

/// Where everything would go in one allocation. Each costs a call to the system, and is rounded up.
pub struct Layout {
    order: Vec<Item>,
    offsets: HashMap<Item, usize>,
    pub bytes: usize,
}

impl Layout {
    pub fn of(spec: &StageSpec) -> Self {
        let mut layout = Self {
            order: Vec::new(),
            offsets: HashMap::new(),
            bytes: 0,
        };
        for op in spec.ops().iter().filter(|op| !matches!(op, Op::Experts(_))) {
            let matrices = op.product_input().into_iter().flat_map(|it| it.matrices);
            layout.add(op.vectors().into_iter().map(Item::Vector));
            layout.add(matrices.map(Item::Matrix));
        }
        for layer in spec.experts().filter(|layer| !layer.on_host) {
            layout.add(
                spec.ops()[layer.index]
                    .vectors()
                    .into_iter()
                    .map(Item::Vector),
            );
            layout.add(layer.op.stacks().map(Item::Stack));
        }
        layout
    }

    fn add(&mut self, items: impl IntoIterator<Item = Item>) {
        for item in items {
            self.offsets.entry(item).or_insert_with(|| {
                let (offset, (parts, bytes)) =
                    (self.bytes.next_multiple_of(ALIGNMENT), item.parts());
                self.bytes = offset + parts * bytes;
                self.order.push(item);
                offset
            });
        }
    }

    /// The least that a staging buffer must hold.
    pub fn largest_part(&self) -> usize {
        self.order
            .iter()
            .map(|item| item.parts().1)
            .max()
            .unwrap_or(0)
    }
}

pub struct Weights {
    layout: Layout,
    /// Runs of whole items, each with its offset in the layout.
    pieces: Vec<(usize, Allocation)>,
}

impl Weights {
    pub fn allocate(context: &Rc<Context>, layout: Layout) -> Result<Self, Error> {
        let items = layout.order.iter().map(|item| {
            let (start, (parts, bytes)) = (layout.offsets[item], item.parts());
            start..start + parts * bytes
        });
        let pieces = joined(items, context.piece_bytes()).into_iter();
        let pieces = pieces.map(|piece| Ok((piece.start, Allocation::new(context, piece.len())?)));
        Ok(Self {
            pieces: pieces.collect::<Result<_, Error>>()?,
            layout,
        })
    }

    pub fn upload(
        &self,
        memory: &Memory,
        staging: &mut Staging,
        report: &dyn Fn(Activity),
    ) -> Result<(), Error> {
        for item in &self.layout.order {
            let (parts, part_bytes) = item.parts();
            let at_once = staging.capacity() / part_bytes;
            for first in (0..parts).step_by(at_once) {
                let offset = self.layout.offsets[item] + first * part_bytes;
                let bytes = at_once.min(parts - first) * part_bytes;
                staging.send(self.address(offset), bytes, |to| {
                    item.fill(memory, first, to)
                })?;
                report(Activity::Uploaded {
                    done: (offset + bytes) as u64,
                    total: self.layout.bytes as u64,
                });
            }
        }
        Ok(())
    }

    pub fn matrix(&self, tensor: Tensor) -> Address {
        self.address(self.layout.offsets[&Item::Matrix(tensor)])
    }

    /// Its first matrix.
    pub fn stack(&self, stack: Stack) -> Address {
        self.address(self.layout.offsets[&Item::Stack(stack)])
    }

    pub fn vector(&self, tensor: Tensor) -> Address {
        self.address(self.layout.offsets[&Item::Vector(tensor)])
    }

    fn address(&self, offset: usize) -> Address {
        let after = self.pieces.partition_point(|(start, _)| *start <= offset);
        let (start, allocation) = &self.pieces[after - 1];
        allocation.address + (offset - start) as u64
    }
}
