//! A stage on a card: its memory, and the course of one step.

use std::ops::Range;
use std::rc::Rc;

use super::driver::{Event, Pinned, Waiting};
use super::encoder::{Encoder, Resident, kernels_of};
use super::frames::{Frames, Placement};
use super::graphs::{Recording, Recordings};
use super::host_experts::HostExperts;
use super::kernel::Multiplier;
use super::outbox::Piece;
use super::racks::Racks;
use super::recur_seats::RecurSeats;
use super::scratch::{self, Area, Scratch, Sizes};
use super::slots::Slots;
use super::staging::Staging;
use super::tables::{Shape, Tables};
use super::weights::{Layout, Weights};
use super::{Activity, Error, OpenCard, outbox};
use crate::cpu::{Cpu, all_finite, dequantize};
use crate::{Batch, Buffer, Fault, Memory, Op, PAGE_TOKENS, Stage, StageSpec};

pub struct GpuStage {
    recordings: Recordings,
    gpu: Rc<OpenCard>,
    multiplier: Multiplier,
    spec: StageSpec,
    memory: Memory,
    /// For each shelf.
    frames: Vec<Frames>,
    resident: Resident,
    staging: Staging,
    host: Host,
    host_experts: Option<HostExperts>,
    /// One for each operation, so that a long prompt on a slow card shows progress.
    marks: Vec<Box<dyn Event>>,
}

/// What is copied in every step. The host touches none of it while a copy of it is queued.
struct Host {
    tables: Pinned,
    input: Pinned,
    output: Pinned,
    outbox: Pinned,
}

impl GpuStage {
    /// Allocates on the card before it uploads, so that a lack of memory there shows at once.
    pub fn new(
        gpu: Rc<OpenCard>,
        multiplier: Multiplier,
        cpu: Option<Rc<Cpu>>,
        spec: StageSpec,
        memory: Memory,
    ) -> Result<Self, Error> {
        let context = &gpu.context;
        context.bind()?;
        for kernel in kernels_of(&spec, multiplier) {
            context.load(kernel)?;
        }
        let layout = Layout::of(&spec);
        let slots = Slots::of(&spec);
        let sizes = Sizes::of(&spec, &layout, &slots);
        let frames = slots
            .shelves
            .iter()
            .map(|it| Frames::new(it.frames))
            .collect();
        let resident = Resident {
            weights: Weights::allocate(context, layout)?,
            scratch: Scratch::allocate(context, &sizes)?,
            seats: RecurSeats::allocate(context, &spec)?,
            racks: (0..slots.shelves.len())
                .map(|shelf| Racks::allocate(context, &slots, shelf))
                .collect::<Result<_, _>>()?,
            slots,
        };
        let host = Host {
            tables: Pinned::new(context, sizes.tables)?,
            input: Pinned::new(context, sizes.input)?,
            output: Pinned::new(context, sizes.output)?,
            outbox: Pinned::new(context, sizes.outbox)?,
        };
        let marks = spec
            .ops()
            .iter()
            .map(|_| Rc::clone(context).event(Waiting::Asleep))
            .collect::<Result<_, _>>()?;
        let mut staging = Staging::new(context, sizes.staging)?;
        resident
            .weights
            .upload(&memory, &mut staging, &*gpu.report)?;
        context.wait()?;
        staging.drained();
        // Last, since the upload reads through the page cache and could push these weights out.
        let host_experts = cpu.map(|cpu| HostExperts::new(context, cpu, &spec, &memory));
        let host_experts = host_experts.transpose()?;
        Ok(Self {
            recordings: Recordings::default(),
            frames,
            gpu,
            multiplier,
            spec,
            memory,
            resident,
            staging,
            host,
            host_experts,
            marks,
        })
    }

    /// Brings the pages that a batch needs to their frames, and says where those are on each shelf.
    fn place_pages(&mut self, batch: &Batch) -> Result<Vec<Placement>, Fault> {
        let (pages, mut placements) = (&mut self.memory.pages, Vec::new());
        for (index, shelf) in self.resident.slots.shelves.iter().enumerate() {
            let placement = self.frames[index].place(batch, |run| shelf.first_page(run))?;
            for run in &batch.runs {
                if let Some(source) = run.copy_from {
                    pages.copy_part(source, run.pages[run.start / PAGE_TOKENS], &shelf.part);
                }
            }
            for (page, frame) in &placement.uploads {
                self.resident.racks[index].upload((pages, *page), *frame, &mut self.staging)?;
                (self.gpu.report)(Activity::Worked);
            }
            placements.push(placement);
        }
        Ok(placements)
    }

    fn fill_input(&mut self, batch: &Batch, input: &[f32]) {
        let to: &mut [f32] = bytemuck::cast_slice_mut(self.host.input.bytes_mut());
        let (crossing, mut rest) = to.split_at_mut(input.len());
        crossing.copy_from_slice(input);
        for op in self.spec.ops() {
            let Op::Embed { table, scale, .. } = op else {
                break;
            };
            let (rows, row_bytes) = (self.memory.bytes(table), table.row_bytes());
            for token in batch.runs.iter().flat_map(|run| &run.tokens) {
                let row = &rows[*token as usize * row_bytes..][..row_bytes];
                let to;
                (to, rest) = rest.split_at_mut(table.columns);
                dequantize(table.format, row, to);
                to.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }

    /// Queues a whole step, from its copies up to its copies down. With `marked`, each operation is
    /// followed by its mark, and by the state that it made.
    fn queue(&self, shape: Shape, tables: &Tables, marked: bool) -> Result<(), Error> {
        let (context, spec, host) = (&self.gpu.context, &self.spec, &self.host);
        let at = |area| self.resident.scratch.at(area);
        let bytes = |rows: usize, width: usize| rows * width * size_of::<f32>();
        let whole = |buffer: &Buffer| {
            (
                Area::Buffer(*buffer),
                bytes(shape.tokens, spec.program.buffers[buffer.0]),
            )
        };

        context.upload(at(Area::Tables), &host.tables, 0..tables.end)?;
        for (area, range) in end_to_end(scratch::inputs(spec).iter().map(whole)) {
            context.upload(at(area), &host.input, range)?;
        }
        context.clear(at(Area::Outbox), outbox::ALARM_BYTES)?;
        let encoder = Encoder {
            gpu: &self.gpu,
            multiplier: self.multiplier,
            spec,
            resident: &self.resident,
            host_experts: self.host_experts.as_ref(),
            tables,
            shape,
            tokens: shape.tokens,
            ready: None,
        };
        // SAFETY: `run` looks at a part only once it has waited for it.
        let send_state = |part: Range<usize>| unsafe {
            context.download(
                &host.outbox,
                part.clone(),
                at(Area::Outbox) + part.start as u64,
            )
        };
        encoder.encode(|index| {
            if let (true, Some(slot)) = (marked, spec.ops()[index].stores()) {
                send_state(self.resident.slots.get(slot).outbox(shape.tokens))?;
            }
            if let Op::Recur(op) = &spec.ops()[index] {
                let (seats, saves) = (&self.resident.seats, (op.cell, at(Area::Saves)));
                seats.send_saves(saves, &self.memory.pages, &self.gpu)?;
            }
            if marked {
                self.marks[index].record()
            } else {
                Ok(())
            }
        })?;

        let mut outputs: Vec<_> = spec.program.cuts[spec.cuts.end]
            .crossing
            .iter()
            .map(whole)
            .collect();
        if spec.cuts.end == spec.program.whole().end && shape.outputs > 0 {
            outputs.push((Area::Logits, bytes(shape.outputs, spec.program.vocabulary)));
        }
        for (area, range) in end_to_end(outputs.into_iter()) {
            // SAFETY: `run` looks at it only once it has waited for the whole step.
            unsafe { context.download(&host.output, range, at(area)) }?;
        }
        let unsent = if marked { 0 } else { shape.tokens };
        send_state(0..self.resident.slots.outbox_bytes(unsent))
    }

    /// Waits for a marked step, and delivers each layer's state while the card is at the next.
    fn follow_marks(&mut self, pieces: &[Piece]) -> Result<(), Error> {
        for index in 0..self.marks.len() {
            self.marks[index].wait()?;
            (self.gpu.report)(Activity::Worked);
            if let Some(slot) = self.spec.ops()[index].stores() {
                let stored = self.resident.slots.get(slot);
                outbox::deliver(pieces, stored, &self.host.outbox, &mut self.memory.pages);
            }
        }
        self.gpu.context.wait()
    }

    /// The same as `queue`, as graphs from the second time on: one, unless experts are on the host.
    fn queue_graph(&mut self, shape: Shape, tables: &Tables) -> Result<(), Error> {
        let mut recordings = std::mem::take(&mut self.recordings);
        let (host, work) = (self.host_experts.as_ref(), || {
            self.queue(shape, tables, false)
        });
        let record = || Recording::of(&self.gpu.context, host, work);
        let queued = match recordings.get_or_record(shape, record) {
            // SAFETY: it names only this stage's memory, and its downloads are those of `queue`.
            Ok(Some(recording)) => unsafe { recording.launch(host) },
            // Recording runs nothing, so one that failed has left the step still to do.
            Ok(None) => work().and_then(|()| self.gpu.context.submit()),
            Err(error) => Err(error),
        };
        self.recordings = recordings;
        queued
    }
}

impl Stage for GpuStage {
    fn run(&mut self, batch: &Batch, input: &[f32], output: &mut [f32]) -> Result<(), Fault> {
        batch.check(&self.spec, &self.memory.pages)?;
        self.spec.check_lengths(batch, input, output)?;
        if self.resident.slots.sizes.window > 0 && batch.runs.len() > self.spec.seats {
            return Err(Fault::Invalid("more runs than it has seats".into()));
        }
        if batch.runs.is_empty() {
            return Ok(());
        }
        self.gpu.context.bind()?;
        let (seats, report) = (&mut self.resident.seats, &*self.gpu.report);
        seats.take(batch, &self.memory.pages, &mut self.staging, report)?;
        let placements = self.place_pages(batch)?;
        self.fill_input(batch, input);
        let tables = Tables::new(&self.spec, &self.resident.slots, batch.tokens());
        let shape = tables.fill(&self.spec, batch, &placements, self.host.tables.bytes_mut());

        let pieces = outbox::pieces(batch);
        outbox::arm(&mut self.host.outbox);

        // Prompts seldom repeat a shape, and their kernels take far longer to run than to launch.
        if shape.tokens == shape.runs && !self.resident.seats.saving() {
            self.queue_graph(shape, &tables)?;
            outbox::prepare(&pieces, &self.memory.pages, &self.resident.slots.shelves);
            self.gpu.context.wait()?;
            for stored in &self.resident.slots.stored {
                outbox::deliver(&pieces, stored, &self.host.outbox, &mut self.memory.pages);
            }
        } else {
            self.queue(shape, &tables, true)?;
            self.gpu.context.submit()?;
            outbox::prepare(&pieces, &self.memory.pages, &self.resident.slots.shelves);
            self.follow_marks(&pieces)?;
            self.resident.seats.deliver_saves(&self.memory.pages)?;
        }
        self.staging.drained();
        (self.gpu.report)(Activity::Worked);

        output.copy_from_slice(bytemuck::cast_slice(
            self.host.output.part(0..size_of_val(output)),
        ));
        outbox::check(&self.host.outbox)?;
        if !all_finite(output) {
            return Err(Fault::NotFinite);
        }
        self.resident.seats.written(batch);
        for (frames, placement) in self.frames.iter_mut().zip(&placements) {
            frames.written(batch, placement);
        }
        Ok(())
    }
}

/// Lays pieces of these sizes one after another.
fn end_to_end<T>(
    sizes: impl Iterator<Item = (T, usize)>,
) -> impl Iterator<Item = (T, Range<usize>)> {
    sizes.scan(0, |end, (piece, bytes)| {
        *end += bytes;
        Some((piece, *end - bytes..*end))
    })
}
