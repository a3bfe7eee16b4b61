//! The loop that both tokenizers share: join the best pair of neighbours until none can be joined.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// A run of bytes in a word, and its token if the vocabulary has one.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub start: usize,
    pub end: usize,
    pub token: Option<u32>,
}

impl Symbol {
    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// What two neighbours would become. The lowest rank goes first, and of equal ranks the leftmost.
#[derive(Clone, Copy)]
pub struct Merge {
    pub rank: u32,
    pub token: u32,
}

struct Link {
    symbol: Symbol,
    previous: Option<usize>,
    /// Past the end of the list for the last symbol.
    next: usize,
    /// With the next symbol. A queue entry that disagrees with this is out of date.
    merge: Option<Merge>,
}

/// A linked list and a priority queue, so a word of n symbols takes n log n. It is kept from word
/// to word for its allocations.
#[derive(Default)]
pub struct Merger {
    links: Vec<Link>,
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Merger {
    pub fn run(
        &mut self,
        symbols: impl Iterator<Item = Symbol>,
        rule: impl Fn(Symbol, Symbol) -> Option<Merge>,
        mut emit: impl FnMut(Symbol),
    ) {
        self.links.clear();
        self.links
            .extend(symbols.enumerate().map(|(index, symbol)| Link {
                symbol,
                previous: index.checked_sub(1),
                next: index + 1,
                merge: None,
            }));
        for left in 0..self.links.len() {
            self.offer(left, &rule);
        }
        while let Some(Reverse((rank, left))) = self.queue.pop() {
            if let Some(merge) = self.links[left].merge.filter(|merge| merge.rank == rank) {
                self.join(left, merge.token);
                self.offer(left, &rule);
                if let Some(previous) = self.links[left].previous {
                    self.offer(previous, &rule);
                }
            }
        }
        let mut at = 0;
        while let Some(link) = self.links.get(at) {
            emit(link.symbol);
            at = link.next;
        }
    }

    fn offer(&mut self, left: usize, rule: impl Fn(Symbol, Symbol) -> Option<Merge>) {
        let link = &self.links[left];
        let merge = self
            .links
            .get(link.next)
            .and_then(|right| rule(link.symbol, right.symbol));
        self.links[left].merge = merge;
        self.queue
            .extend(merge.map(|merge| Reverse((merge.rank, left))));
    }

    fn join(&mut self, left: usize, token: u32) {
        let right = self.links[left].next;
        self.links[right].merge = None;
        let Link { symbol, next, .. } = self.links[right];
        let link = &mut self.links[left];
        (link.symbol.end, link.symbol.token, link.next) = (symbol.end, Some(token), next);
        if let Some(after) = self.links.get_mut(next) {
            after.previous = Some(left);
        }
    }
}
