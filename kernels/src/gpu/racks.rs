//! The memory of a shelf's frames. A *rack* is one allocation, and holds some of the shelf's slots
//! for every frame. There is only one unless the driver wants its memory in smaller pieces.

use std::ops::Range;
use std::rc::Rc;

use half::f16;

use super::Error;
use super::driver::{Address, Allocation, Context, joined};
use super::slots::Slots;
use super::staging::Staging;
use crate::{PageId, Pages};

/// Each with the values of a page that it holds.
pub struct Racks(Vec<(Range<usize>, Allocation)>);

impl Racks {
    pub fn allocate(context: &Rc<Context>, slots: &Slots, shelf: usize) -> Result<Self, Error> {
        let value_bytes = slots.shelves[shelf].frames * size_of::<f16>();
        let stored = slots.stored.iter().filter(|stored| stored.shelf == shelf);
        let parts = stored.map(|stored| stored.part.clone());
        let racks = joined(parts, context.piece_bytes() / value_bytes.max(1));
        let racks = racks.into_iter().map(|part| {
            Allocation::new(context, part.len() * value_bytes).map(|memory| (part, memory))
        });
        racks.collect::<Result<_, _>>().map(Self)
    }

    /// Where a slot's part of a page lies in the first frame, and the values from there to the next.
    pub fn find(&self, part: &Range<usize>) -> (Address, usize) {
        let (held, memory) = &self.0[self.0.partition_point(|(held, _)| held.end < part.end)];
        let before = (part.start - held.start) * size_of::<f16>();
        (memory.address + before as u64, held.len())
    }

    pub fn upload(
        &self,
        (pages, page): (&Pages, PageId),
        frame: u32,
        staging: &mut Staging,
    ) -> Result<(), Error> {
        for (held, memory) in &self.0 {
            let bytes: &[u8] = bytemuck::cast_slice(pages.part(page, held.clone()));
            let to = memory.address + u64::from(frame) * bytes.len() as u64;
            staging.send(to, bytes.len(), |to| to.copy_from_slice(bytes))?;
        }
        Ok(())
    }
}
