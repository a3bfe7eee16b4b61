//! Packing a program's layers into a given set of cards.

use std::ops::Range;
use std::sync::Arc;

use pilotlight_kernels::{Program, gpu};

use super::{Shape, layers_in};
use crate::api::DeviceId;

/// From the first layer to the last.
pub type Stages = Vec<(DeviceId, Range<usize>)>;

/// A card, as a space to fill.
#[derive(Clone, Copy)]
pub struct Bin {
    pub id: DeviceId,
    pub budget: u64,
    pub bandwidth: u64,
    pub most_layers: Option<usize>,
    /// Its memory is the host's.
    pub shared: bool,
}

#[derive(Clone)]
pub struct Packer<'a> {
    pub program: &'a Arc<Program>,
    /// The part of the program that may go to cards.
    pub cuts: Range<usize>,
}

impl Packer<'_> {
    pub fn bytes(&self, cuts: Range<usize>, shape: Shape) -> u64 {
        gpu::footprint(&shape.spec(self.program, cuts)).device()
    }

    pub fn layers(&self, stages: &Stages) -> usize {
        let each = stages.iter().map(|(_, cuts)| layers_in(self.program, cuts));
        each.sum()
    }

    /// Gives each card all that it can hold, from the end of the program and the end of `bins`
    /// backwards. What is left over is therefore the first layers. A card that is too small for the
    /// output matrix gets another turn.
    pub fn fill(&self, bins: &[Bin], shape: Shape) -> Stages {
        let (mut waiting, mut stages, mut end) = (bins.to_vec(), Vec::new(), self.cuts.end);
        while let Some((index, start)) = (0..waiting.len())
            .rev()
            .find_map(|index| Some((index, self.earliest_start(&waiting[index], end, shape)?)))
        {
            stages.insert(0, (waiting.remove(index).id, start..end));
            end = start;
        }
        stages
    }

    /// Places as many layers as [`Self::fill`] does, but as near as may be in proportion to the
    /// cards' memory, so that each has some, and room for more attention state.
    pub fn spread(&self, bins: &[Bin], shape: Shape) -> Stages {
        let full = self.fill(bins, shape);
        let layers = self.layers(&full);
        let fixed: usize = bins.iter().filter_map(|bin| bin.most_layers).sum();
        let mut shares = vec![0; bins.len()];
        for _ in fixed..layers {
            let open = (0..bins.len()).filter(|index| bins[*index].most_layers.is_none());
            let emptiest = open.max_by_key(|&index| {
                let per_layer = bins[index].budget / (shares[index] as u64 + 1);
                (shares[index] == 0, per_layer, bins.len() - index)
            });
            emptiest.into_iter().for_each(|index| shares[index] += 1);
        }
        let attempts = (0..layers).map(|slack| {
            let limited = bins.iter().zip(&shares).map(|(bin, share)| Bin {
                most_layers: bin.most_layers.or(Some(share + slack)),
                ..*bin
            });
            self.fill(&limited.collect::<Vec<_>>(), shape)
        });
        { attempts }
            .find(|stages| self.layers(stages) >= layers)
            .unwrap_or(full)
    }

    /// The start of the longest stage that ends at `end` and fits.
    fn earliest_start(&self, bin: &Bin, end: usize, shape: Shape) -> Option<usize> {
        let longest = largest(1..end - self.cuts.start + 1, |length| {
            let cuts = end - length..end;
            layers_in(self.program, &cuts) <= bin.most_layers.unwrap_or(usize::MAX)
                && self.bytes(cuts, shape) <= bin.budget
        });
        longest.map(|length| end - length)
    }
}

/// The largest number that passes a test which all smaller ones pass too.
pub fn largest(mut range: Range<usize>, passes: impl Fn(usize) -> bool) -> Option<usize> {
    let mut found = None;
    while !range.is_empty() {
        let middle = range.start + range.len() / 2;
        if passes(middle) {
            (found, range.start) = (Some(middle), middle + 1);
        } else {
            range.end = middle;
        }
    }
    found
}
