//! How fast a back end is, so that an integrated GPU can be held against the CPU.

use std::time::{Duration, Instant};

use super::samples::{FLOATS, cuts, sample};
use super::seeded::Seeded;
use super::{Sample, run_at};
use crate::gpu::TILE_TOKENS;
use crate::{Activation, Backend, Buffer, Fault, Format, Op, Program};

/// Two layers of these are 57 MB, which is more than the caches of such machines hold.
const WIDTH: usize = 2048;
const NEURONS: usize = 8192;
const LAYERS: usize = 2;
/// The tokens of a usual request, and of its answer.
const PROMPT: f64 = 500.0;
const ANSWER: f64 = 100.0;
/// A GPU that was idle takes some tens of milliseconds to reach its full clock.
const TIMING: Duration = Duration::from_millis(150);

/// The seconds that the feed-forward layers of a usual request take, on a small Q4_K model. Once they
/// are known to be more than `most`, it gives a figure that is only a lower bound.
pub fn seconds_for_answer(backend: &dyn Backend, most: f64) -> Result<f64, Fault> {
    let sample = layers();
    let (mut stage, mut seconds) = (sample.compile(backend)?, 0.0);
    for (step, tokens) in sample.steps.iter().zip([ANSWER, PROMPT]) {
        let (start, mut fastest, mut rounds) = (Instant::now(), Duration::MAX, 0);
        // The first round may record commands, and the driver may compile in it.
        while rounds < 2 || start.elapsed() < TIMING {
            let before = Instant::now();
            sample.run(&mut *stage, step)?;
            (fastest, rounds) = (fastest.min(before.elapsed()), rounds + 1);
        }
        seconds += fastest.as_secs_f64() * tokens / step.batch.tokens() as f64;
        if seconds > most {
            break;
        }
    }
    Ok(seconds)
}

fn layers() -> Sample {
    let [stream, neurons] = [0, 1].map(Buffer);
    let (mut seeded, mut ops) = (Seeded::new(), Vec::new());
    for _ in 0..LAYERS {
        ops.push(Op::Gate {
            from: stream,
            norm: seeded.norm(WIDTH),
            gate: seeded.matrix(Format::Q4_K, NEURONS, WIDTH),
            up: seeded.matrix(Format::Q4_K, NEURONS, WIDTH),
            activation: Activation::Silu,
            to: neurons,
        });
        ops.push(Op::ProjectAdd {
            from: neurons,
            matrix: seeded.matrix(Format::Q4_K, WIDTH, NEURONS),
            to: stream,
        });
    }
    let program = Program {
        cuts: cuts(&ops, &[stream], &[stream]),
        ops,
        buffers: vec![WIDTH, NEURONS],
        ..Program::default()
    };
    let runs = vec![run_at(0..1, 0), run_at(0..TILE_TOKENS, 0)];
    sample(program, seeded, runs, FLOATS)
}
