//! Recurrent state on the card. A *seat* holds the stage's cells for one sequence, one after another.
//!
//! All of a state changes with every token, so it does not follow each step to the host as attention
//! state does. Only saves do, a layer at a time through two pinned buffers: the host empties one while
//! the card computes the layer that will fill the other.

use std::cell::RefCell;
use std::rc::Rc;

use super::driver::{Address, Allocation, Context, Event, Pinned, Waiting};
use super::staging::Staging;
use super::{Activity, Error, OpenCard};
use crate::{Batch, Cell, CellShape, Fault, MAX_SAVES, Op, Pages, SnapshotId, StageSpec};

const FLOAT: usize = size_of::<f32>();

pub fn cells_of(spec: &StageSpec) -> impl Iterator<Item = (Cell, CellShape)> {
    spec.ops().iter().filter_map(|op| match op {
        Op::Recur(op) => Some((op.cell, spec.program.cells[op.cell.0])),
        _ => None,
    })
}

/// No two saves follow the same token.
pub fn saves_at_most(spec: &StageSpec) -> usize {
    MAX_SAVES.min(spec.max_tokens)
}

/// What the seats take on the card, and what saves pass through on the host.
pub fn bytes(spec: &StageSpec) -> (usize, usize) {
    let seat: usize = cells_of(spec).map(|(_, shape)| shape.values()).sum();
    (spec.seats * seat * FLOAT, 2 * tray_bytes(spec))
}

fn tray_bytes(spec: &StageSpec) -> usize {
    let largest = cells_of(spec).map(|(_, shape)| shape.values()).max();
    saves_at_most(spec) * largest.unwrap_or(0) * FLOAT
}

pub struct RecurSeats {
    context: Rc<Context>,
    memory: Allocation,
    /// Each with its values.
    cells: Vec<(Cell, usize)>,
    /// The tokens that each seat's state has seen, if its last step succeeded.
    lengths: Vec<Option<usize>>,
    /// Those of the current step.
    saves: Vec<SnapshotId>,
    /// The next to be filled is first. A stage with no cells has none.
    trays: RefCell<Vec<Tray>>,
}

struct Tray {
    memory: Pinned,
    filled: Box<dyn Event>,
    /// The layer that is on its way here, and its values.
    awaited: Option<(Cell, usize)>,
}

impl RecurSeats {
    pub fn allocate(context: &Rc<Context>, spec: &StageSpec) -> Result<Self, Error> {
        let cells: Vec<_> = cells_of(spec).map(|it| (it.0, it.1.values())).collect();
        let (seats, trays) = match cells.len() {
            0 => (0, 0),
            _ => (spec.seats, 2),
        };
        let tray = |_| {
            Ok(Tray {
                memory: Pinned::new(context, tray_bytes(spec))?,
                filled: Rc::clone(context).event(Waiting::Asleep)?,
                awaited: None,
            })
        };
        Ok(Self {
            context: Rc::clone(context),
            memory: Allocation::new(context, bytes(spec).0)?,
            cells,
            lengths: vec![None; seats],
            saves: Vec::new(),
            trays: RefCell::new((0..trays).map(tray).collect::<Result<_, Error>>()?),
        })
    }

    /// Of one seat.
    pub fn values(&self) -> usize {
        self.cells.iter().map(|(_, values)| values).sum()
    }

    pub fn address(&self, seat: usize, cell: Cell) -> Address {
        let earlier = self.cells.iter().take_while(|(other, _)| *other != cell);
        let values = seat * self.values() + earlier.map(|(_, values)| values).sum::<usize>();
        self.memory.address + (values * FLOAT) as u64
    }

    /// Whether the current step has saves, and so cannot be a graph.
    pub fn saving(&self) -> bool {
        !self.saves.is_empty()
    }

    /// Begins a step: queues the state of each run that is not in its seat.
    pub fn take(
        &mut self,
        batch: &Batch,
        pages: &Pages,
        staging: &mut Staging,
        report: &dyn Fn(Activity),
    ) -> Result<(), Fault> {
        if self.cells.is_empty() {
            return Ok(());
        }
        self.check(batch)?;
        self.saves.clear();
        for recurrence in batch.runs.iter().flat_map(|run| &run.recurrence) {
            let seat = recurrence.seat;
            self.lengths[seat] = None;
            self.saves.extend(recurrence.saves.iter().map(|it| it.to));
            match recurrence.from {
                _ if recurrence.seated => {}
                Some(from) => self.upload(seat, (pages, from), staging, report)?,
                None => {
                    let start = self.address(seat, self.cells[0].0);
                    self.context.clear(start, self.values() * FLOAT)?;
                }
            }
        }
        Ok(())
    }

    /// Follows a layer's kernels, which leave its saves at `from`.
    pub fn send_saves(
        &self,
        (cell, from): (Cell, Address),
        pages: &Pages,
        gpu: &OpenCard,
    ) -> Result<(), Error> {
        let layer = self.cells.iter().find(|(other, _)| *other == cell);
        let (Some(&(_, values)), true) = (layer, self.saving()) else {
            return Ok(());
        };
        let mut trays = self.trays.borrow_mut();
        let tray = &mut trays[0];
        tray.empty(&self.saves, pages)?;
        (gpu.report)(Activity::Worked);
        let bytes = self.saves.len() * values * FLOAT;
        // SAFETY: only `empty` looks at it, once it has waited.
        unsafe { self.context.download(&tray.memory, 0..bytes, from) }?;
        tray.filled.record()?;
        tray.awaited = Some((cell, values));
        trays.swap(0, 1);
        Ok(())
    }

    /// Writes the last layers' saves to the pool.
    pub fn deliver_saves(&self, pages: &Pages) -> Result<(), Error> {
        let mut trays = self.trays.borrow_mut();
        (trays.iter_mut()).try_for_each(|tray| tray.empty(&self.saves, pages))
    }

    /// The step has succeeded.
    pub fn written(&mut self, batch: &Batch) {
        for run in batch.runs.iter().filter(|_| !self.cells.is_empty()) {
            if let Some(recurrence) = &run.recurrence {
                self.lengths[recurrence.seat] = Some(run.positions().end);
            }
        }
    }

    fn check(&self, batch: &Batch) -> Result<(), Fault> {
        let invalid = |what: &str| Err(Fault::Invalid(what.to_owned()));
        let mut taken = Vec::new();
        for run in &batch.runs {
            let Some(recurrence) = &run.recurrence else {
                continue;
            };
            let Some(length) = self.lengths.get(recurrence.seat) else {
                return invalid("a seat that it was not compiled for");
            };
            if taken.contains(&recurrence.seat) {
                return invalid("one seat for two runs");
            }
            if recurrence.seated && *length != Some(run.start) {
                return invalid("a seated run that does not start where its seat's last ended");
            }
            taken.push(recurrence.seat);
        }
        Ok(())
    }

    fn upload(
        &self,
        seat: usize,
        (pages, from): (&Pages, SnapshotId),
        staging: &mut Staging,
        report: &dyn Fn(Activity),
    ) -> Result<(), Error> {
        for (cell, _) in &self.cells {
            let mut to = self.address(seat, *cell);
            let bytes: &[u8] = bytemuck::cast_slice(pages.cell(from, *cell));
            for part in bytes.chunks(staging.capacity()) {
                staging.send(to, part.len(), |to| to.copy_from_slice(part))?;
                to += part.len() as u64;
            }
            report(Activity::Worked);
        }
        Ok(())
    }
}

impl Tray {
    fn empty(&mut self, saves: &[SnapshotId], pages: &Pages) -> Result<(), Error> {
        let Some((cell, values)) = self.awaited.take() else {
            return Ok(());
        };
        self.filled.wait()?;
        let saved = bytemuck::cast_slice(self.memory.part(0..saves.len() * values * FLOAT));
        for (to, saved) in saves.iter().zip(saved.chunks_exact(values)) {
            // SAFETY: a stage has one thread, which holds no other reference to a snapshot here.
            unsafe { pages.cell_mut(*to, cell) }.copy_from_slice(saved);
        }
        Ok(())
    }
}
