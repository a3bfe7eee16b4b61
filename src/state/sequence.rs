//! A request's hold on the state of its tokens.

use pilotlight_kernels::{PAGE_TOKENS, PageId, Save, SnapshotId};

use super::ModelId;
use super::checkpoints::Place;

/// It must be given back with [`Store::release`](super::Store::release).
pub struct Sequence {
    pub(super) model: ModelId,
    pub(super) pages: Vec<PageId>,
    pub(super) length: usize,
    pub(super) copy_from: Option<PageId>,
    /// The pages whose sliding slots it holds.
    pub(super) window: Vec<PageId>,
    /// The recurrent state after its last token. The layers that a card computed may be on that card.
    pub(super) snapshot: Option<SnapshotId>,
    /// The latest recurrent state that is all in the pool.
    pub(super) saved: Option<Save>,
    pub(super) last_checkpoint: Option<Place>,
    pub(super) coming: Coming,
}

/// What has been reserved for a step, beside pages.
#[derive(Default)]
pub(super) struct Coming {
    /// With guesses, the length that they would take the sequence to.
    pub guessed_end: Option<usize>,
    pub snapshot: Option<SnapshotId>,
    pub saves: Vec<Save>,
    pub checkpoints: Vec<usize>,
    pub on_card: bool,
}

/// What a step is to do for a sequence.
#[derive(Clone, Copy, Default)]
pub struct Stride<'a> {
    pub tokens: usize,
    /// How many of the last of them are guesses. The step may then commit up to any of those. It leaves
    /// no checkpoints, and no card has its recurrent state.
    pub guesses: usize,
    /// The lengths at which to leave a checkpoint if there is room, in order. The step reaches them all.
    pub checkpoints: &'a [usize],
    /// A card takes part, and keeps its recurrent state to itself but for checkpoints.
    pub on_card: bool,
    /// Have it save that state at the end of the step, too.
    pub save: bool,
}

impl Coming {
    /// Makes the snapshot at `length` the one that the step wrote, and gives the others.
    pub fn end_at(&mut self, length: usize) -> Vec<SnapshotId> {
        let mut unused = Vec::new();
        for save in self.saves.drain(..) {
            match save.length == length {
                true => unused.extend(self.snapshot.replace(save.to)),
                false => unused.push(save.to),
            }
        }
        unused
    }
}

impl Sequence {
    pub fn new(model: ModelId) -> Self {
        Self {
            model,
            pages: Vec::new(),
            length: 0,
            copy_from: None,
            window: Vec::new(),
            snapshot: None,
            saved: None,
            last_checkpoint: None,
            coming: Coming::default(),
        }
    }

    /// The tokens whose state is committed.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Those of them that it would keep if every card were lost.
    pub fn saved_length(&self) -> usize {
        match self.snapshot {
            Some(_) => self.saved.map_or(0, |saved| saved.length),
            None => self.length,
        }
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The page that the coming step must first copy into the one that it starts writing in.
    pub fn copy_from(&self) -> Option<PageId> {
        self.copy_from
    }

    /// For a recurrent model: the snapshots that the coming step reads, writes and saves.
    pub fn snapshots(&self) -> Option<(Option<SnapshotId>, SnapshotId, &[Save])> {
        Some((self.snapshot, self.coming.snapshot?, &self.coming.saves))
    }

    /// The end of its first `length` tokens.
    pub(super) fn place(&self, length: usize) -> Option<Place> {
        let last = length.checked_sub(1)?;
        Some((self.pages[last / PAGE_TOKENS], last % PAGE_TOKENS + 1))
    }
}
