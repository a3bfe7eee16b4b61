//! Where a stage keeps its attention state on the card.
//!
//! Lasting slots and sliding slots lie on two *shelves*, each with frames of its own. The first has
//! a frame for every page of a context. The second has only enough for the windows of its seats.

use std::ops::Range;

use half::f16;

use super::outbox::ALARM_BYTES;
use crate::{Heads, Op, Run, Slot, StageSpec, StateSizes};

pub struct Slots {
    /// Only those that hold a slot.
    pub shelves: Vec<Shelf>,
    /// The slots that the stage writes, in order.
    pub stored: Vec<Stored>,
    pub sizes: StateSizes,
}

pub struct Shelf {
    /// The values of a page that a frame holds.
    pub part: Range<usize>,
    pub frames: usize,
    /// The most frames that one run can use.
    pub longest: usize,
    /// For the sliding shelf.
    windows: Option<StateSizes>,
}

pub struct Stored {
    pub slot: Slot,
    pub heads: Heads,
    /// An index into [`Slots::shelves`].
    pub shelf: usize,
    /// Its values within a page.
    pub part: Range<usize>,
    /// Its bytes in the outbox of one token, past the alarm.
    sent: Range<usize>,
}

impl Slots {
    pub fn of(spec: &StageSpec) -> Self {
        let layout = spec.program.page_layout();
        let written = spec.ops().iter().filter_map(Op::stores);
        let range = written
            .map(|slot| slot.0..slot.0 + 1)
            .reduce(|all, next| all.start..next.end);
        let (range, sizes) = (range.unwrap_or(0..0), layout.sizes());

        let mut shelves = Vec::from([false, true].map(|sliding| {
            let part = layout.slots(&range, sliding);
            Shelf::new(spec, part, sliding.then_some(sizes))
        }));
        shelves.retain(|shelf| !shelf.part.is_empty());
        let mut end = 0;
        let stored = range.map(|index| {
            let (heads, start) = (spec.program.slots[index], end);
            end += 2 * heads.count * heads.size * size_of::<f16>();
            Stored {
                slot: Slot(index),
                heads,
                shelf: if heads.slides() { shelves.len() - 1 } else { 0 },
                part: layout.slot(Slot(index)),
                sent: start..end,
            }
        });
        Self {
            stored: stored.collect(),
            shelves,
            sizes,
        }
    }

    /// No cut divides the uses of a slot, so a stage writes every slot that it reads.
    pub fn get(&self, slot: Slot) -> &Stored {
        &self.stored[slot.0 - self.stored[0].slot.0]
    }

    /// With the alarm.
    pub fn outbox_bytes(&self, tokens: usize) -> usize {
        let last = self.stored.last();
        last.map_or(ALARM_BYTES, |stored| stored.outbox(tokens).end)
    }
}

impl Shelf {
    fn new(spec: &StageSpec, part: Range<usize>, windows: Option<StateSizes>) -> Self {
        let (longest, others) = windows.map_or((usize::MAX, 0), |sizes| {
            let other_seats = spec.seats.saturating_sub(1);
            (
                sizes.window_pages(spec.max_tokens),
                other_seats.saturating_mul(sizes.window_pages(1)),
            )
        });
        Self {
            part,
            frames: longest.saturating_add(others).min(spec.max_pages),
            longest: longest.min(spec.max_pages),
            windows,
        }
    }

    pub fn frame_bytes(&self) -> usize {
        self.part.len() * size_of::<f16>()
    }

    pub fn bytes(&self) -> usize {
        self.frames * self.frame_bytes()
    }

    /// The first of a run's pages that it needs here. The host may have freed this part of the rest.
    pub fn first_page(&self, run: &Run) -> usize {
        self.windows
            .map_or(0, |sizes| sizes.first_in_window(run.start))
    }
}

impl Stored {
    /// Where it lies in the outbox of a step, in bytes.
    pub fn outbox(&self, tokens: usize) -> Range<usize> {
        ALARM_BYTES + self.sent.start * tokens..ALARM_BYTES + self.sent.end * tokens
    }
}
