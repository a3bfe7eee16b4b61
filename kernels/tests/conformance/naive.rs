//! The reference: each value by itself, in `f64`, sharing no code with the kernels.

use std::collections::HashMap;

use half::{bf16, f16};
use pilotlight_kernels::{Format, Norm, Op, Tensor};

use crate::bench::Bench;

/// Value `i` of a block.
fn value(format: Format, block: &[u8], i: usize) -> f64 {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64();
    let nibble = |at: usize| f64::from(block[at + i % 16] >> (i / 16 * 4) & 15);
    let fifth = |at: usize| f64::from(block[at + i / 8] >> (i % 8) & 1) * 16.0;
    match format {
        Format::F32 => f32::from_le_bytes(block.try_into().unwrap()).into(),
        Format::F16 => half(0),
        Format::BF16 => bf16::from_le_bytes([block[0], block[1]]).to_f64(),
        Format::Q4_0 => half(0) * (nibble(2) - 8.0),
        Format::Q4_1 => half(0) * nibble(4) + half(2),
        Format::Q5_0 => half(0) * (nibble(6) + fifth(2) - 16.0),
        Format::Q5_1 => half(0) * (nibble(8) + fifth(4)) + half(2),
        Format::Q8_0 => half(0) * f64::from(block[2 + i] as i8),
        Format::Q4_K | Format::Q5_K => {
            let (group, packed) = (i / 32, &block[4..16]);
            let (scale, min) = if group < 4 {
                (packed[group] & 63, packed[group + 4] & 63)
            } else {
                (
                    packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
                    packed[group + 4] >> 4 | packed[group] >> 6 << 4,
                )
            };
            let mut q = block[block.len() - 128 + i / 64 * 32 + i % 32] >> (group % 2 * 4) & 15;
            if format == Format::Q5_K {
                q += (block[16 + i % 32] >> group & 1) * 16;
            }
            half(0) * f64::from(scale) * f64::from(q) - half(2) * f64::from(min)
        }
        Format::Q6_K => {
            let low = block[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4) & 15;
            let high = block[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
            half(208) * f64::from(block[192 + i / 16] as i8) * (f64::from(low + high * 16) - 32.0)
        }
        _ => panic!("the reference lacks {format:?}"),
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The logits of every token.
pub fn run(bench: &Bench, tokens: &[u32]) -> Vec<f64> {
    let program = &bench.program;
    let dequantize = |tensor: Tensor| {
        let blocks = bench.weights[tensor.range()].chunks(tensor.format.block_bytes());
        let values = blocks.flat_map(|block| {
            (0..tensor.format.block_values()).map(move |i| value(tensor.format, block, i))
        });
        (tensor.offset, values.collect::<Vec<_>>())
    };
    let tensors: HashMap<_, _> = program
        .ops
        .iter()
        .flat_map(Op::tensors)
        .map(dequantize)
        .collect();
    let times = |matrix: &Tensor, x: &[f64]| -> Vec<f64> {
        tensors[&matrix.offset]
            .chunks(x.len())
            .map(|row| dot(row, x))
            .collect()
    };
    let normed = |norm: &Norm, x: &[f64]| -> Vec<f64> {
        let size = (dot(x, x) / x.len() as f64 + f64::from(norm.epsilon)).sqrt();
        x.iter()
            .zip(&tensors[&norm.gain.offset])
            .map(|(x, gain)| x / size * gain)
            .collect()
    };

    let mut b = vec![Vec::new(); program.buffers.len()];
    let mut state = vec![Vec::<[Vec<f64>; 2]>::new(); program.slots.len()];
    let mut logits = Vec::new();
    for (position, token) in tokens.iter().enumerate() {
        for op in &program.ops {
            match op {
                Op::Embed { table, to } => {
                    b[to.0] = tensors[&table.offset][*token as usize * table.columns..]
                        [..table.columns]
                        .to_vec()
                }
                Op::Project { from, norm, to } => {
                    for (matrix, to) in to {
                        b[to.0] = times(matrix, &normed(norm, &b[from.0]));
                    }
                }
                Op::Append {
                    queries,
                    keys,
                    values,
                    rope,
                    slot,
                } => {
                    for buffer in [queries, keys] {
                        for head in b[buffer.0].chunks_mut(program.slots[slot.0].size) {
                            for (pair, speed) in head.chunks_mut(2).zip(&program.ropes[rope.0]) {
                                let (length, angle) = (
                                    pair[0].hypot(pair[1]),
                                    pair[1].atan2(pair[0]) + speed * position as f64,
                                );
                                pair.copy_from_slice(&[length * angle.cos(), length * angle.sin()]);
                            }
                        }
                    }
                    state[slot.0].push([keys, values].map(|buffer| {
                        b[buffer.0]
                            .iter()
                            .map(|x| f16::from_f64(*x).to_f64())
                            .collect()
                    }));
                }
                Op::Attend {
                    queries,
                    slot,
                    scale,
                    to,
                } => {
                    let (heads, past) = (program.slots[slot.0], &state[slot.0]);
                    let group = b[queries.0].len() / heads.size / heads.count;
                    let mut attended = Vec::new();
                    for (head, query) in b[queries.0].chunks(heads.size).enumerate() {
                        let first = head / group * heads.size;
                        let weights: Vec<_> = past
                            .iter()
                            .map(|[key, _]| (dot(query, &key[first..]) * f64::from(*scale)).exp())
                            .collect();
                        let total: f64 = weights.iter().sum();
                        attended.extend((first..first + heads.size).map(|i| {
                            past.iter()
                                .zip(&weights)
                                .map(|([_, value], weight)| value[i] * weight / total)
                                .sum::<f64>()
                        }));
                    }
                    b[to.0] = attended;
                }
                Op::ProjectAdd { from, matrix, to } => {
                    b[to.0] = times(matrix, &b[from.0])
                        .iter()
                        .zip(&b[to.0])
                        .map(|(a, b)| a + b)
                        .collect()
                }
                Op::Gate {
                    from,
                    norm,
                    gate,
                    up,
                    to,
                } => {
                    let x = normed(norm, &b[from.0]);
                    b[to.0] = times(gate, &x)
                        .iter()
                        .zip(times(up, &x))
                        .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
                        .collect();
                }
                Op::KeepOutputs { .. } => {}
                Op::Logits { from, norm, matrix } => {
                    logits.extend(times(matrix, &normed(norm, &b[from.0])))
                }
            }
        }
    }
    logits
}
