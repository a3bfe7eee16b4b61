//! Dropping the tokens whose logits nobody wants.
//!
//! A program does that after its last use of state. But the last layers of some models only read the
//! state of earlier ones, so a prompt's other tokens need not pass through them at all.

use crate::{Append, Batch, Buffer, Op, Run};

/// A place in a stage after which no state is written, though some is still read.
#[derive(Clone, Copy)]
pub struct Narrowing {
    /// The operations before it.
    pub ops: usize,
    /// The last of them fills this from the last state, and so shows a NaN in any of it.
    pub witness: Buffer,
}

impl Narrowing {
    pub fn find(ops: &[Op]) -> Option<Self> {
        let writes = |op: &Op| match op {
            Op::Append(Append { stored, .. }) => stored.is_some(),
            other => matches!(other, Op::Recur(_)),
        };
        let later = ops.iter().enumerate().skip(ops.iter().rposition(writes)?);
        let mut reads = later.filter_map(|(index, op)| match op {
            Op::Attend { to, .. } => Some(Self {
                ops: index + 1,
                witness: *to,
            }),
            _ => None,
        });
        let ends = ops.iter().any(|op| matches!(op, Op::KeepOutputs { .. }));
        reads.next().filter(|_| ends && reads.next().is_some())
    }
}

/// The same runs with only the tokens that have outputs, for operations that write no state.
pub fn outputs_of(batch: &Batch) -> Batch {
    let runs = batch.runs.iter().filter(|run| run.outputs > 0).map(|run| {
        let dropped = run.tokens.len() - run.outputs;
        Run {
            tokens: run.tokens[dropped..].to_vec(),
            start: run.start + dropped,
            ..run.clone()
        }
    });
    Batch {
        runs: runs.collect(),
    }
}

/// Moves the rows of those tokens to the front.
pub fn keep_output_rows(batch: &Batch, values: &mut [f32], width: usize) {
    let (mut end, mut filled) = (0, 0);
    for run in &batch.runs {
        end += run.tokens.len();
        values.copy_within((end - run.outputs) * width..end * width, filled * width);
        filled += run.outputs;
    }
}
