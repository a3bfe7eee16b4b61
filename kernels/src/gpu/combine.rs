//! Launches for the operations that take each token's row by itself.

use super::Error;
use super::arguments::{self, CombineArguments, LogitsArguments, Packing};
use super::driver::Grid;
use super::encoder::{Encoder, THREADS};
use super::kernel::Kernel;
use super::products::VECTOR_TOKENS;
use super::scratch::Area;
use crate::{Combine, Factor, Op, View};

/// In generation a block may read a whole row for its norm, and the rest of the card waits for that.
const MOST_THREADS: usize = 1024;

impl Encoder<'_> {
    pub fn combine(&mut self, op: &Combine, next: Option<&Op>) -> Result<(), Error> {
        let width = self.spec.program.buffers[op.to.0];
        let run = op
            .norm
            .map_or(THREADS, |norm| norm.gain.rows * norm.gain.columns);
        let next = match run % 32 {
            0 => self.pack_ahead(op.to, next, 0),
            _ => Packing::default(),
        };
        let activation = match op.factor {
            Some(Factor::Activated(activation, _)) => Some(activation.into()),
            _ => None,
        };
        let factor = op.factor.map(|factor| self.view(factor.view()));
        let gain = op.norm.map(|norm| self.resident.weights.vector(norm.gain));
        let arguments = CombineArguments {
            from: self.view(op.from),
            factor: factor.unwrap_or_default(),
            gain: gain.unwrap_or(0),
            to: self.buffer(op.to),
            next,
            activation: activation.unwrap_or_default(),
            activated: activation.is_some().into(),
            width: width as u32,
            run: run as u32,
            epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
            scale: op.scale,
            kept: op.kept,
        };
        let few = self.tokens <= VECTOR_TOKENS;
        let threads = run
            .next_multiple_of(32)
            .min(if few { MOST_THREADS } else { THREADS });
        let sharing = match few && op.from.buffer != op.to {
            true => run.div_ceil(threads),
            false => 1,
        };
        let grid = Grid::new([width.div_ceil(run), self.tokens, sharing], threads);
        self.launch(Kernel::Combine, grid, &arguments)
    }

    pub fn finish_logits(&self, scale: f32, cap: Option<f32>) -> Result<(), Error> {
        let values = self.tokens * self.spec.program.vocabulary;
        let arguments = LogitsArguments {
            logits: self.at(Area::Logits),
            values: values as u32,
            scale,
            cap: cap.unwrap_or(0.0),
            unused: 0,
        };
        let grid = Grid::new([values.div_ceil(THREADS), 1, 1], THREADS);
        self.launch(Kernel::FinishLogits, grid, &arguments)
    }

    fn view(&self, view: View) -> arguments::View {
        arguments::View {
            first: self.buffer(view.buffer) + (view.first * size_of::<f32>()) as u64,
            width: self.spec.program.buffers[view.buffer.0] as u32,
            run: view.run as u32,
            stride: view.stride as u32,
            unused: 0,
        }
    }
}
