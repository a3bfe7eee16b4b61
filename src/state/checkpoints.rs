//! The places in a model's tree that a sequence can start from, where its state cannot be rewound.

use std::collections::{BTreeMap, BTreeSet};

use pilotlight_kernels::{PAGE_TOKENS, PageId, SnapshotId};

use super::Extent;

/// After so many tokens of a page, which is at least one.
pub(super) type Place = (PageId, usize);

/// What the token after a place needs, beside the lasting slots of the pages before it.
pub(super) struct Checkpoint {
    /// The tokens before it.
    pub length: usize,
    pub snapshot: Option<SnapshotId>,
    pub window: Vec<PageId>,
    /// It is more than the point that some sequence has got to.
    pub stays: bool,
}

pub(super) struct Checkpoints {
    by_place: BTreeMap<Place, (u64, Checkpoint)>,
    by_last_use: BTreeSet<(u64, Place)>,
    /// Those with fewer tokens before them than `worth`, which are large for what they spare. Past
    /// `most_slight` they go first, so that short requests cannot crowd a long prompt out.
    slight: BTreeSet<(u64, Place)>,
    most_slight: usize,
    worth: usize,
}

impl Checkpoints {
    pub fn new(extent: Extent) -> Self {
        let quarter = (extent.cap / 4).checked_div(extent.sizes.checkpoint() as u64);
        Self {
            by_place: BTreeMap::new(),
            by_last_use: BTreeSet::new(),
            slight: BTreeSet::new(),
            // A request leaves about three.
            most_slight: quarter.map_or(0, |count| count.max(3) as usize),
            worth: extent.sizes.tokens_like_checkpoint() / 4,
        }
    }

    pub fn insert(&mut self, place: Place, checkpoint: Checkpoint, now: u64) {
        self.by_last_use.insert((now, place));
        if checkpoint.length < self.worth {
            self.slight.insert((now, place));
        }
        self.by_place.insert(place, (now, checkpoint));
    }

    pub fn remove(&mut self, place: Place) -> Option<Checkpoint> {
        let (last_use, checkpoint) = self.by_place.remove(&place)?;
        self.by_last_use.remove(&(last_use, place));
        self.slight.remove(&(last_use, place));
        Some(checkpoint)
    }

    /// Those of its page that are no further than `place`, in order.
    pub fn up_to(
        &self,
        place: Place,
    ) -> impl DoubleEndedIterator<Item = (Place, &Checkpoint)> + Clone {
        let found = self.by_place.range((place.0, 0)..=place);
        found.map(|(place, (_, checkpoint))| (*place, checkpoint))
    }

    pub fn any_in(&self, page: PageId) -> Option<Place> {
        self.up_to((page, PAGE_TOKENS)).next().map(|it| it.0)
    }

    pub fn is_passing(&self, place: Place) -> bool {
        self.by_place.get(&place).is_some_and(|it| !it.1.stays)
    }

    /// Counts a prompt that matches up to these `ends` as a use of the checkpoints that the next one
    /// may need if it parts earlier: the last few, and of the rest those that are far enough apart.
    pub fn renew(&mut self, ends: impl Iterator<Item = Place>, now: u64) {
        const LAST_FEW: usize = 4;
        let found = ends.flat_map(|end| self.up_to(end));
        let mut found = Vec::from_iter(found.map(|(place, it)| (it.length, place)));
        found.sort_unstable();
        let mut before = 0;
        for (index, &(length, place)) in found.iter().enumerate() {
            if length >= before + self.worth || index + LAST_FEW >= found.len() {
                before = length;
                if let Some(checkpoint) = self.remove(place) {
                    self.insert(place, checkpoint, now);
                }
            }
        }
    }

    /// The one to evict next, with the last use that it counts as having.
    pub fn stalest(&self) -> Option<(u64, Place)> {
        let surplus = self
            .slight
            .first()
            .filter(|_| self.slight.len() > self.most_slight);
        let surplus = surplus.map(|(_, place)| (0, *place));
        surplus.or(self.by_last_use.first().copied())
    }
}
