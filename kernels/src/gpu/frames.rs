//! Which pages the card has a copy of. A *frame* is the room for one, and the least recently used is
//! given up first. The host's pages are always complete, so giving one up loses nothing.

use std::collections::HashMap;

use crate::{Batch, Fault, PAGE_TOKENS, PageId, Run};

pub struct Frames {
    frames: Vec<Frame>,
    by_page: HashMap<PageId, u32>,
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct Frame {
    page: Option<PageId>,
    version: u64,
    /// The positions that are known to match the host's.
    filled: usize,
    last_use: u64,
}

/// Where a batch's pages are.
#[derive(Debug, PartialEq)]
pub struct Placement {
    /// For each run, the first of its pages that has a frame, and the frames from there on.
    pub runs: Vec<(usize, Vec<u32>)>,
    /// The pages that must be sent to their frames first.
    pub uploads: Vec<(PageId, u32)>,
}

impl Frames {
    pub fn new(count: usize) -> Self {
        Self {
            frames: vec![Frame::default(); count],
            by_page: HashMap::new(),
            clock: 0,
        }
    }

    /// Takes the uploads that it asks for as done. A run needs its pages from `first_page` on.
    pub fn place(
        &mut self,
        batch: &Batch,
        first_page: impl Fn(&Run) -> usize,
    ) -> Result<Placement, Fault> {
        self.clock += 1;
        for run in &batch.runs {
            self.retire(&run.pages[..first_page(run)]);
        }
        self.admit(batch.runs.iter().map(|run| &run.pages[first_page(run)..]))?;
        let mut placement = Placement {
            runs: Vec::new(),
            uploads: Vec::new(),
        };
        for run in &batch.runs {
            let (first, first_written) = (first_page(run), run.start / PAGE_TOKENS);
            let pages = run.pages.iter().zip(&run.versions).enumerate();
            let frames = pages.skip(first).map(|(index, (page, version))| {
                let number = self.by_page[page];
                let frame = &mut self.frames[number as usize];
                if frame.version != *version || (index == first_written && run.copy_from.is_some())
                {
                    (frame.version, frame.filled) = (*version, 0);
                }
                let needed = filled_by(run.start, index);
                if frame.filled < needed {
                    placement.uploads.push((*page, number));
                }
                // What this step writes counts only once the host has it too.
                if frame.filled < needed || index >= first_written {
                    frame.filled = needed;
                }
                number
            });
            let frames = frames.collect();
            placement.runs.push((first, frames));
        }
        Ok(placement)
    }

    /// The batch has been computed, and its state written to the host's pages.
    pub fn written(&mut self, batch: &Batch, placement: &Placement) {
        for (run, (first, frames)) in batch.runs.iter().zip(&placement.runs) {
            for (index, frame) in (*first..).zip(frames).skip(run.start / PAGE_TOKENS - first) {
                self.frames[*frame as usize].filled = filled_by(run.positions().end, index);
            }
        }
    }

    /// Makes the pages that a window has just left the first to give way. Else a long answer would
    /// push out the window of a sequence that waits.
    fn retire(&mut self, behind: &[PageId]) {
        for page in behind.iter().rev() {
            match self
                .by_page
                .get(page)
                .map(|it| &mut self.frames[*it as usize])
            {
                Some(frame) if frame.last_use > 0 => frame.last_use = 0,
                _ => break,
            }
        }
    }

    /// Gives every page of these runs a frame.
    fn admit<'a>(&mut self, runs: impl Iterator<Item = &'a [PageId]> + Clone) -> Result<(), Fault> {
        let too_many = || Fault::Invalid("more pages than it was compiled for".into());
        // A run that names a page twice needs few frames, but a place for each in their table.
        if runs.clone().any(|pages| pages.len() > self.frames.len()) {
            return Err(too_many());
        }
        let mut lacking = Vec::new();
        for page in runs.flatten() {
            match self.by_page.get(page) {
                Some(frame) => self.frames[*frame as usize].last_use = self.clock,
                None => lacking.push(*page),
            }
        }
        if lacking.is_empty() {
            return Ok(());
        }
        lacking.sort_unstable();
        lacking.dedup();
        let frames = self.frames.iter().zip(0..);
        let mut spare: Vec<(u64, u32)> = frames
            .filter(|(frame, _)| frame.last_use < self.clock)
            .map(|(frame, number)| (frame.last_use, number))
            .collect();
        if spare.len() < lacking.len() {
            return Err(too_many());
        }
        spare.select_nth_unstable(lacking.len() - 1);
        for (page, (_, number)) in lacking.into_iter().zip(spare) {
            let taken = Frame {
                page: Some(page),
                last_use: self.clock,
                ..Frame::default()
            };
            if let Some(old) = std::mem::replace(&mut self.frames[number as usize], taken).page {
                self.by_page.remove(&old);
            }
            self.by_page.insert(page, number);
        }
        Ok(())
    }
}

/// The positions of a sequence's `index`th page that lie before `end`.
fn filled_by(end: usize, index: usize) -> usize {
    end.saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Runs a step, and gives the pages that it had to upload.
    fn step(
        frames: &mut Frames,
        pages: &[u32],
        version: u64,
        positions: Range<usize>,
    ) -> Result<Vec<u32>, Fault> {
        step_from(0, frames, pages, version, positions)
    }

    fn step_from(
        first_page: usize,
        frames: &mut Frames,
        pages: &[u32],
        version: u64,
        positions: Range<usize>,
    ) -> Result<Vec<u32>, Fault> {
        let run = Run {
            tokens: vec![0; positions.len()],
            start: positions.start,
            pages: pages.iter().copied().map(PageId).collect(),
            versions: vec![version; pages.len()],
            copy_from: None,
            outputs: 0,
            recurrence: None,
        };
        let batch = Batch { runs: vec![run] };
        let placement = frames.place(&batch, |_| first_page)?;
        frames.written(&batch, &placement);
        Ok(placement.uploads.iter().map(|(page, _)| page.0).collect())
    }

    #[test]
    fn only_what_the_card_did_not_make_is_uploaded() {
        let frames = &mut Frames::new(4);
        assert_eq!(step(frames, &[7, 8], 1, 0..40), Ok(vec![]));
        assert_eq!(step(frames, &[7, 8], 1, 40..41), Ok(vec![]));
        // Another device has added to the second page, and begun a third.
        assert_eq!(step(frames, &[7, 8, 9], 1, 70..71), Ok(vec![8, 9]));
        assert_eq!(step(frames, &[7, 8, 9], 2, 71..72), Ok(vec![7, 8, 9]));
    }

    #[test]
    fn a_window_that_moves_on_reuses_its_own_frames() {
        let (frames, pages) = (&mut Frames::new(3), [1, 2, 3, 4, 5, 6]);
        assert_eq!(step(frames, &[9], 1, 0..5), Ok(vec![]));
        assert_eq!(step_from(1, frames, &pages[..3], 1, 64..96), Ok(vec![2]));
        for page in 3..6 {
            let positions = page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS;
            assert_eq!(
                step_from(page - 1, frames, &pages[..=page], 1, positions),
                Ok(vec![])
            );
        }
        assert_eq!(step(frames, &[9], 1, 5..6), Ok(vec![]));
    }

    #[test]
    fn the_least_recently_used_page_gives_way() {
        let frames = &mut Frames::new(2);
        for (page, positions) in [(1, 0..5), (2, 0..5), (1, 5..6), (3, 0..5), (1, 6..7)] {
            assert_eq!(step(frames, &[page], 1, positions), Ok(vec![]));
        }
        assert_eq!(step(frames, &[2], 1, 5..6), Ok(vec![2]));
        assert!(matches!(
            step(frames, &[4, 5, 6], 1, 0..70),
            Err(Fault::Invalid(_))
        ));
    }
}
