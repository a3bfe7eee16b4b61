//! Experts that stay in the host's memory, where the CPU's kernels run them in the middle of a step.
//!
//! ```text
//! card:   … scores, copy down | work that the experts do not need |       | copy up, mix …
//! host:                       | the chosen experts                        |
//! ```
//!
//! The host waits once for each such layer. A graph cannot wait for the host, so a recorded step is
//! cut into graphs at those places.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::Error;
use super::driver::{Context, Event, Graph, Pinned, Waiting};
use super::encoder::Encoder;
use super::experts::Room;
use crate::cpu::{Cpu, DetachedExperts};
use crate::{Buffer, Experts, Memory, Op, StageSpec};

pub struct HostExperts {
    context: Rc<Context>,
    layers: Vec<Layer>,
    /// Follows the copy down.
    sent: Box<dyn Event>,
    /// A layer's input, and then its scores.
    rows: Pinned,
    sums: RefCell<Pinned>,
    kernels: RefCell<Box<dyn DetachedExperts>>,
    /// The graphs so far, while a step is being recorded.
    recorded: RefCell<Option<Vec<Piece>>>,
    /// Its threads end with the last stage that has it.
    _cpu: Rc<Cpu>,
}

struct Layer {
    op: Experts,
    /// The operations that run on the card meanwhile. The experts' own is the next.
    meanwhile: Range<usize>,
}

/// What the host does between two pieces of a step.
#[derive(Clone, Copy)]
pub struct Pause {
    marks: bool,
    /// The layer to compute once the last mark is reached, and its tokens.
    computes: Option<(usize, usize)>,
}

/// A part of a recorded step, and what follows it.
pub type Piece = (Box<dyn Graph>, Pause);

/// The bytes of the two pinned buffers.
pub fn pinned_bytes(spec: &StageSpec) -> [usize; 2] {
    let layers = spec.experts().filter(|layer| layer.on_host);
    layers.fold([0, 0], |[rows, sums], layer| {
        let parts = Parts::of(layer.op, spec.max_tokens);
        [rows.max(parts.scores.end), sums.max(parts.sums.end)]
    })
}

/// Where a step's values lie in the pinned buffers, in bytes.
struct Parts {
    input: Range<usize>,
    scores: Range<usize>,
    sums: Range<usize>,
}

impl Parts {
    fn of(op: &Experts, tokens: usize) -> Self {
        let bytes = |width: usize| tokens * width * size_of::<f32>();
        let input = bytes(op.up.first.columns);
        Self {
            input: 0..input,
            scores: input..input + bytes(op.up.count),
            sums: 0..bytes(op.down.first.rows),
        }
    }
}

/// Whether an earlier operation leaves the experts' input and scores as they are.
fn leaves_alone(earlier: &Op, op: &Experts) -> bool {
    let other = |to: &Buffer| ![op.from, op.scores].contains(to);
    match earlier {
        Op::Project { to, .. } => to.iter().all(|(_, to)| other(to)),
        Op::ProjectAdd { to, .. } | Op::Gate { to, .. } => other(to),
        Op::Combine(combine) => other(&combine.to),
        _ => false,
    }
}

impl HostExperts {
    /// Pages the weights in.
    pub fn new(
        context: &Rc<Context>,
        cpu: Rc<Cpu>,
        spec: &StageSpec,
        memory: &Memory,
    ) -> Result<Self, Error> {
        let (mut layers, mut ops) = (Vec::new(), Vec::new());
        for layer in spec.experts().filter(|layer| layer.on_host) {
            let earlier = spec.ops()[..layer.index].iter().rev();
            let skipped = earlier.take_while(|it| leaves_alone(it, layer.op)).count();
            layers.push(Layer {
                op: *layer.op,
                meanwhile: layer.index - skipped..layer.index,
            });
            ops.push(Op::Experts(*layer.op));
        }
        let [rows, sums] = pinned_bytes(spec);
        Ok(Self {
            context: Rc::clone(context),
            layers,
            sent: Rc::clone(context).event(Waiting::Spinning)?,
            rows: Pinned::new(context, rows)?,
            sums: RefCell::new(Pinned::new(context, sums)?),
            kernels: RefCell::new(cpu.detach_experts(&ops, spec.max_tokens, memory)),
            recorded: RefCell::default(),
            _cpu: cpu,
        })
    }

    /// The graphs that pauses cut off while `capture` runs, and what it gives.
    pub fn cutting<T>(&self, capture: impl FnOnce() -> T) -> (Vec<Piece>, T) {
        self.recorded.replace(Some(Vec::new()));
        let captured = capture();
        (self.recorded.take().unwrap_or_default(), captured)
    }

    pub fn pause(&self, pause: Pause) -> Result<(), Error> {
        if let Some(pieces) = &mut *self.recorded.borrow_mut() {
            pieces.push((self.context.cut_capture()?, pause));
            return Ok(());
        }
        if pause.marks {
            self.sent.record()?;
            self.context.submit()?;
        }
        let Some((layer, tokens)) = pause.computes else {
            return Ok(());
        };
        // The last layer's sums have gone up by then too.
        self.sent.wait()?;
        let op = &self.layers[layer].op;
        let (parts, mut sums) = (Parts::of(op, tokens), self.sums.borrow_mut());
        let [input, scores] =
            [parts.input, parts.scores].map(|part| bytemuck::cast_slice(self.rows.part(part)));
        let sums = bytemuck::cast_slice_mut(&mut sums.bytes_mut()[parts.sums]);
        self.kernels.borrow_mut().sum(op, input, scores, sums);
        Ok(())
    }
}

impl Encoder<'_> {
    /// Comes before each operation. If experts on the host have all they need by now, sends it.
    pub fn send_to_host(&self, index: usize) -> Result<(), Error> {
        let Some(host) = self.host_experts else {
            return Ok(());
        };
        let Ok(layer) = (host.layers).binary_search_by_key(&index, |it| it.meanwhile.start) else {
            return Ok(());
        };
        let Layer { op, meanwhile } = &host.layers[layer];
        let Parts { input, scores, .. } = Parts::of(op, self.tokens);
        for (part, buffer) in [(input, op.from), (scores, op.scores)] {
            // SAFETY: `pause` looks at it only once it has waited for the mark that follows.
            unsafe { host.context.download(&host.rows, part, self.buffer(buffer)) }?;
        }
        match meanwhile.is_empty() {
            true => Ok(()),
            false => host.pause(Pause {
                marks: true,
                computes: None,
            }),
        }
    }

    /// The operation at `index`, wherever its experts are.
    pub fn experts(&mut self, index: usize, op: &Experts, next: Option<&Op>) -> Result<(), Error> {
        let found = self.host_experts.and_then(|host| {
            let layer = (host.layers).binary_search_by_key(&index, |it| it.meanwhile.end);
            Some((host, layer.ok()?))
        });
        let Some((host, layer)) = found else {
            return self.experts_on_card(op, next);
        };
        host.pause(Pause {
            marks: host.layers[layer].meanwhile.is_empty(),
            computes: Some((layer, self.tokens)),
        })?;
        let (to, part) = (self.room(Room::Results), Parts::of(op, self.tokens).sums);
        host.context.upload(to, &host.sums.borrow(), part)?;
        self.mix(op, None, next)
    }
}
