//! State that is lent out while it is written to disk or read back. None of it is evicted meanwhile.

use std::sync::Arc;

use pilotlight_kernels::{PAGE_TOKENS, PageId, SnapshotId};

use super::checkpoints::Checkpoint;
use super::pool::Pool;
use super::prefix::{Kind, LOOSE_END, Piece, Prefix, window};
use super::{ModelId, Part, Store};

/// It must be given back with [`Store::take_back`].
pub struct Loan {
    model: ModelId,
    pub prefix: Arc<Prefix>,
    pages: Vec<PageId>,
    /// The first pages, which were in the tree already and need not be read.
    known: usize,
    windows: Vec<PageId>,
    /// One for each of the prefix's starts, in a recurrent model.
    snapshots: Vec<SnapshotId>,
    /// What is read into it may be evicted before anything that has been used.
    humble: bool,
}

impl Store {
    /// The state of as many of `tokens` as are cached and can be started from. Nothing that a card
    /// has made since its last known-answer test is lent.
    pub fn lend(&mut self, model: ModelId, tokens: &[u32]) -> Option<Loan> {
        self.pool(model).lend(model, tokens)
    }

    /// Empty state to read a prefix into, if there is room. Only an `urgent` one evicts to make room.
    pub fn lend_room(&mut self, model: ModelId, prefix: Arc<Prefix>, urgent: bool) -> Option<Loan> {
        let whole = self.pools[&model].charge(&prefix, 0);
        if urgent && whole <= self.cap {
            self.make_room(|_| whole);
        }
        let free = self.cap.saturating_sub(self.used());
        let mut loan = self.pool(model).lend_room(model, prefix, free)?;
        loan.humble = !urgent;
        Some(loan)
    }

    /// What is to be written from a loan, or read into it.
    pub fn pieces(&self, loan: &Loan) -> Vec<Piece> {
        let (extent, prefix) = (self.pools[&loan.model].extent, &loan.prefix);
        let end_of = |index: usize| prefix.tokens.len().min((index + 1) * PAGE_TOKENS);
        let lasting = (loan.known..loan.pages.len()).map(|index| {
            let start = extent.bytes_of(Part::Page(loan.pages[index])).start;
            let bytes = start..start + extent.sizes.lasting as u64;
            (Kind::Lasting, end_of(index), bytes)
        });
        let sliding = prefix.windows(extent.sizes).into_iter().map(|index| {
            let bytes = extent.bytes_of(Part::Window(loan.pages[index]));
            (Kind::Sliding, end_of(index), bytes)
        });
        let snapshots = loan.snapshots.iter().zip(&prefix.starts);
        let snapshots =
            snapshots.map(|(id, end)| (Kind::Snapshot, *end, extent.bytes_of(Part::Snapshot(*id))));
        let all = lasting.chain(sliding).chain(snapshots);
        all.map(|(kind, end, bytes)| Piece { kind, end, bytes })
            .collect()
    }

    /// With `filled`, what [`Self::lend_room`] gave now holds its prefix, and joins the cache.
    pub fn take_back(&mut self, loan: Loan, filled: bool) {
        let pool = self.pool(loan.model);
        if loan.humble {
            pool.now = 1;
        }
        if filled {
            pool.adopt(&loan);
        }
        pool.take_back(loan);
    }
}

impl Pool {
    fn lend(&mut self, model: ModelId, tokens: &[u32]) -> Option<Loan> {
        let sizes = self.extent.sizes;
        let matches = self.tree.vouched_matches(tokens);
        let starts = matches
            .iter()
            .filter_map(|&(page, end)| self.start_in(page, end));
        let (last, length, snapshot) = starts.max_by_key(|(_, length, _)| *length)?;
        let mut pages = Vec::from_iter(self.tree.upwards(last));
        pages.reverse();

        // The last checkpoint may lie behind a time of day, so an earlier one goes along.
        let loose = length.saturating_sub(LOOSE_END).max(1)..length;
        let earlier = if sizes.snapshot > 0 {
            let places = matches
                .iter()
                .map(|(page, end)| (*page, (end - 1) % PAGE_TOKENS + 1));
            let found = places.flat_map(|place| self.checkpoints.up_to(place));
            let found = found.map(|(_, it)| (it.length, it.snapshot));
            let found = found.filter(|it| it.0 < length);
            let near = found.clone().filter(|it| loose.contains(&it.0)).min();
            near.or_else(|| found.max())
        } else {
            let is_whole =
                |start: &usize| window(sizes, *start).all(|index| self.windows.has(pages[index]));
            loose.into_iter().find(is_whole).map(|start| (start, None))
        };
        let starts = earlier.into_iter().chain([(length, snapshot)]);
        let (starts, snapshots): (Vec<_>, Vec<_>) = starts.filter(|_| sizes.forgets()).unzip();
        let tokens = tokens[..length].to_vec();
        let prefix = Arc::new(Prefix { tokens, starts });

        let snapshots = snapshots.into_iter().flatten();
        pages.iter().for_each(|page| self.tree.hold(*page));
        Some(Loan {
            model,
            windows: self.hold_windows(&prefix, &pages),
            snapshots: snapshots.map(|id| self.snapshots.hold(id)).collect(),
            prefix,
            pages,
            known: 0,
            humble: false,
        })
    }

    fn lend_room(&mut self, model: ModelId, prefix: Arc<Prefix>, free: u64) -> Option<Loan> {
        let sizes = self.extent.sizes;
        // Sliding slots never come back to a page, so those that need them are made anew.
        let first_window = prefix
            .windows(sizes)
            .first()
            .map(|index| index * PAGE_TOKENS);
        let shareable = &prefix.tokens[..first_window.unwrap_or(prefix.tokens.len())];
        let matches = self.tree.vouched_matches(shareable).into_iter();
        let whole = matches.filter(|(_, end)| end.is_multiple_of(PAGE_TOKENS));
        let last = whole.max_by_key(|(_, end)| *end);
        let mut pages = Vec::from_iter(last.iter().flat_map(|it| self.tree.upwards(it.0)));
        pages.reverse();
        let (known, count) = (pages.len(), prefix.tokens.len().div_ceil(PAGE_TOKENS));
        if self.charge(&prefix, known) > free {
            return None;
        }

        pages.iter().for_each(|page| self.tree.hold(*page));
        while pages.len() < count
            && let Some(page) = self.tree.grow(pages.last().copied())
        {
            pages.push(page);
        }
        let wanted = if sizes.snapshot > 0 {
            prefix.starts.len()
        } else {
            0
        };
        let mut loan = Loan {
            model,
            windows: Vec::new(),
            snapshots: (0..wanted).map_while(|_| self.snapshots.take()).collect(),
            prefix,
            pages,
            known,
            humble: false,
        };
        if (loan.pages.len(), loan.snapshots.len()) != (count, wanted) {
            self.take_back(loan);
            return None;
        }
        loan.windows = self.hold_windows(&loan.prefix, &loan.pages);
        Some(loan)
    }

    /// The memory that a prefix takes, without its first `known` pages.
    fn charge(&self, prefix: &Prefix, known: usize) -> u64 {
        let sizes = self.extent.sizes;
        let pages = prefix.tokens.len().div_ceil(PAGE_TOKENS) - known;
        let rest =
            prefix.windows(sizes).len() * sizes.sliding + prefix.starts.len() * sizes.snapshot;
        pages as u64 * self.extent.page_charge() + rest as u64
    }

    fn hold_windows(&mut self, prefix: &Prefix, pages: &[PageId]) -> Vec<PageId> {
        let indices = prefix.windows(self.extent.sizes).into_iter();
        let windows = Vec::from_iter(indices.map(|index| pages[index]));
        self.windows.hold(&windows);
        windows
    }

    fn adopt(&mut self, loan: &Loan) {
        let pages = loan
            .pages
            .iter()
            .zip(loan.prefix.tokens.chunks(PAGE_TOKENS));
        for (page, tokens) in pages.skip(loan.known) {
            self.tree.fill(*page, tokens, 0, &[]);
        }
        for (index, &length) in loan.prefix.starts.iter().enumerate() {
            let last = length - 1;
            let place = (loan.pages[last / PAGE_TOKENS], last % PAGE_TOKENS + 1);
            if self
                .checkpoints
                .up_to(place)
                .any(|(other, _)| other == place)
            {
                continue;
            }
            let window = loan.pages[window(self.extent.sizes, length)].to_vec();
            self.windows.hold(&window);
            let checkpoint = Checkpoint {
                length,
                snapshot: loan.snapshots.get(index).map(|id| self.snapshots.hold(*id)),
                window,
                stays: true,
            };
            self.checkpoints.insert(place, checkpoint, self.now);
        }
    }

    fn take_back(&mut self, loan: Loan) {
        self.windows.let_go(&loan.windows);
        for page in loan.pages.into_iter().rev() {
            self.tree.let_go(page, self.now);
        }
        for snapshot in loan.snapshots {
            self.snapshots.let_go(snapshot);
        }
        while self.snapshots.has_surplus() {
            self.snapshots.free_warm();
        }
    }
}
