//! The last touches to queries, keys and values, and the writing of attention state.

use half::f16;

use super::disjoint::Disjoint;
use super::elementwise::normalise;
use super::halves::narrow;
use super::pool::Pool;
use super::simd::Simd;
use super::vectors::Vectors;
use crate::turns::Turns;
use crate::{Batch, Heads, PAGE_TOKENS, Pages, Projection, Slot};

/// One layer's attention state, for the sequences of a batch that has been checked.
#[derive(Clone, Copy)]
pub struct State<'a> {
    pub batch: &'a Batch,
    pub pages: &'a Pages,
    pub slot: Slot,
    pub heads: Heads,
}

/// What is done to each head of a projection.
pub struct Treatment<'a> {
    bias: Option<&'a [f32]>,
    epsilon: Option<f32>,
    gain: Option<&'a [f32]>,
    turns: Option<&'a Turns>,
}

impl<'a> Treatment<'a> {
    pub fn of(projection: &Projection, vectors: &'a Vectors, turns: &'a [Turns]) -> Self {
        Self {
            bias: projection.bias.map(|bias| vectors.get(&bias)),
            epsilon: projection.epsilon,
            gain: projection.gain.map(|gain| vectors.get(&gain)),
            turns: projection.rope.map(|rope| &turns[rope.0]),
        }
    }

    #[inline(always)]
    fn apply(&self, token: usize, head: usize, values: &mut [f32]) {
        if let Some(bias) = self.bias {
            let bias = &bias[head * values.len()..];
            values.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
        if let Some(epsilon) = self.epsilon {
            normalise(values, epsilon);
        }
        if let Some(gain) = self.gain {
            values.iter_mut().zip(gain).for_each(|(x, gain)| *x *= gain);
        }
        if let Some(turns) = self.turns {
            turns.turn(token, values);
        }
    }
}

/// `queries` has a row for every token, and so have the keys and the values.
///
/// An item is a key head: the tokens of a page share cache lines, and heads do not.
pub fn append<S: Simd>(
    simd: S,
    pool: &Pool,
    state: State,
    (treatment, queries): (Treatment, &mut [f32]),
    stored: Option<[(Treatment, &[f32]); 2]>,
) {
    let (heads, tokens) = (state.heads, state.batch.tokens());
    let group = queries.len() / tokens / (heads.count * heads.size);
    let queries = Disjoint::new(queries);
    pool.run(heads.count, &|head| {
        simd.run(
            #[inline(always)]
            || {
                for token in 0..tokens {
                    let first = (token * heads.count + head) * group * heads.size;
                    // SAFETY: only this item uses this head's part of each token's row.
                    let own = unsafe { queries.part(first..first + group * heads.size) };
                    for (index, query) in own.chunks_exact_mut(heads.size).enumerate() {
                        treatment.apply(token, head * group + index, query);
                    }
                }
                if let Some(stored) = &stored {
                    // SAFETY: only this item uses this head.
                    unsafe { append_head(state, head, stored) };
                }
            },
        )
    });
}

/// # Safety
/// Nothing else may use this head of the batch's pages meanwhile.
#[inline(always)]
unsafe fn append_head(state: State, head: usize, sources: &[(Treatment, &[f32]); 2]) {
    let State {
        batch,
        pages,
        slot,
        heads,
    } = state;
    let mut treated = [(); 2].map(|()| vec![0.0; heads.size]);
    let (mut token, mut key) = (0, vec![f16::ZERO; heads.size]);
    for run in &batch.runs {
        let first_page = run.pages[run.start / PAGE_TOKENS];
        if let Some(source) = run.copy_from.filter(|source| *source != first_page) {
            // SAFETY: the caller's promise, and the two pages differ.
            let copy = unsafe { pages.head_mut(first_page, slot, head) };
            copy.copy_from_slice(pages.head(source, slot, head));
        }
        for position in run.positions() {
            for ((treatment, rows), to) in sources.iter().zip(&mut treated) {
                to.copy_from_slice(
                    &rows[(token * heads.count + head) * heads.size..][..heads.size],
                );
                treatment.apply(token, head, to);
            }
            for (half, value) in key.iter_mut().zip(&treated[0]) {
                *half = narrow(*value);
            }
            // SAFETY: the caller's promise.
            let stored = unsafe { pages.head_mut(run.pages[position / PAGE_TOKENS], slot, head) };
            store(stored, position % PAGE_TOKENS, &key, &treated[1]);
            token += 1;
        }
    }
}

#[inline(always)]
fn store(head: &mut [f16], place: usize, key: &[f16], value: &[f32]) {
    let (keys, values) = head.split_at_mut(head.len() / 2);
    for (stored, key) in keys.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(key) {
        stored[place] = *key;
    }
    let padded_size = values.len() / PAGE_TOKENS;
    for (stored, value) in values[place * padded_size..].iter_mut().zip(value) {
        *stored = narrow(*value);
    }
}
