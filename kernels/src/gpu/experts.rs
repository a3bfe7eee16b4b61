//! Launches for a mixture of experts, as `experts.cu` and `route.comp` lay them out.

use super::Error;
use super::arguments::{
    ListArguments, MixArguments, Outcome, PackArguments, Packing, Part, RouteArguments, Routing,
    Share, TileArguments, VectorArguments,
};
use super::driver::{Address, Grid};
use super::encoder::{Encoder, THREADS};
use super::kernel::{Kernel, Multiplier};
use super::products::{
    PACKED_RUN, TILE_ROWS, TILE_TOKENS, VECTOR_TOKENS, tile_work, vector_warps, vector_work,
};
use super::scratch::Area;
use super::weights::{self, BAND};
use crate::{Experts, Op, Program, Stack, StageSpec};

/// What `route` has room for.
const MAX_EXPERTS: usize = 1024;
const MAX_CHOSEN: usize = 32;

/// The sets of packed activations that are the experts' own: a row for each token, and for each pick.
const INPUTS: usize = 2;
const NEURONS: usize = 3;

/// A piece of scratch memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    /// These have an entry or a row for each pick.
    Experts,
    Weights,
    Neurons,
    Results,
    /// These two for each expert.
    Lists,
    Lengths,
    Shares,
}

/// A product of every pick with its expert's matrix.
#[derive(Clone, Copy)]
struct Product {
    stack: Stack,
    /// The set of packed activations.
    from: usize,
    to: Room,
    outcome: Outcome,
}

pub fn unsupported(program: &Program, most_values: usize) -> Option<String> {
    program.ops.iter().find_map(|op| {
        let Op::Experts(op) = op else { return None };
        let (count, chosen) = (op.up.count, op.chosen);
        let size = op.down.first.rows.max(op.down.first.columns);
        let most = MAX_CHOSEN.min(most_values / size);
        (count > MAX_EXPERTS || chosen > most).then(|| {
            format!(
                "a token takes {chosen} of {count} experts, and the GPU kernels take up to {most} of {MAX_EXPERTS}"
            )
        })
    })
}

pub fn kernels_of(spec: &StageSpec, multiplier: Multiplier) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for layer in spec.experts() {
        kernels.push(Kernel::Mix);
        if layer.on_host {
            continue;
        }
        let formats = layer.op.stacks().map(|stack| stack.first.format);
        kernels.push(Kernel::Route);
        kernels.extend(formats.map(|format| Kernel::Vector(format, 1, multiplier)));
        if spec.max_tokens > VECTOR_TOKENS {
            kernels.extend([Kernel::ListPicks, Kernel::ListShares]);
            kernels.extend(formats.map(|format| Kernel::Tile(format, multiplier)));
        }
    }
    kernels
}

/// The scratch memory of a stage's experts, in bytes.
pub fn areas(spec: &StageSpec) -> Vec<(Area, usize)> {
    let layers = spec.experts();
    let each = layers.map(|layer| needs(layer.op, layer.on_host, spec.max_tokens));
    let largest = each.reduce(|a, b| std::array::from_fn(|i| (a[i].0, a[i].1.max(b[i].1))));
    largest.into_iter().flatten().collect()
}

fn needs(op: &Experts, on_host: bool, tokens: usize) -> [(Area, usize); 13] {
    const WORD: usize = size_of::<f32>();
    let (width, neurons) = (op.down.first.rows, op.down.first.columns);
    let sums = tokens * width;
    let tokens = if on_host { 0 } else { tokens };
    let (picks, lists) = (
        tokens * op.chosen,
        usize::from(tokens > VECTOR_TOKENS) * op.up.count,
    );
    let packed = |stacks: &[Stack], rows: usize| {
        [true, false].map(|quantized| {
            let mut matrices = stacks.iter().map(|stack| stack.first);
            let matrix = matrices.find(|matrix| matrix.format.is_quantized() == quantized);
            matrix.map_or(0, |matrix| rows * matrix.columns)
        })
    };
    let [input_bytes, input_floats] = packed(&[op.gate, op.up], tokens);
    let [neuron_bytes, neuron_floats] = packed(&[op.down], picks);
    let room = |room, bytes| (Area::Experts(room), bytes);
    [
        room(Room::Experts, picks * WORD),
        room(Room::Weights, picks * WORD),
        room(Room::Neurons, picks * neurons * WORD),
        room(Room::Results, sums.max(picks * width) * WORD),
        room(Room::Lists, lists * tokens * WORD),
        room(Room::Lengths, lists * WORD),
        room(Room::Shares, most_shares(op, tokens) * size_of::<Share>()),
        (Area::Bytes(INPUTS), input_bytes),
        (Area::Scales(INPUTS), input_bytes / 32 * 2 * WORD),
        (Area::Floats(INPUTS), input_floats * WORD),
        (Area::Bytes(NEURONS), neuron_bytes),
        (Area::Scales(NEURONS), neuron_bytes / 32 * 2 * WORD),
        (Area::Floats(NEURONS), neuron_floats * WORD),
    ]
}

/// An expert's first pick starts a share, and each further one takes a whole tile of picks.
fn most_shares(op: &Experts, tokens: usize) -> usize {
    let picks = tokens * op.chosen;
    let used = picks.min(op.up.count);
    used + (picks - used) / TILE_TOKENS
}

impl Encoder<'_> {
    pub fn experts_on_card(&mut self, op: &Experts, next: Option<&Op>) -> Result<(), Error> {
        self.route(op)?;
        let gate = Product {
            stack: op.gate,
            from: INPUTS,
            to: Room::Neurons,
            outcome: Outcome::Store,
        };
        let up = Product {
            stack: op.up,
            outcome: Outcome::Gate,
            ..gate
        };
        let down = Product {
            stack: op.down,
            from: NEURONS,
            to: Room::Results,
            ..gate
        };
        let neurons = self.packing(&[op.down.first], None, NEURONS);

        if self.tokens <= VECTOR_TOKENS {
            if op.gate.first.format == op.up.first.format {
                let both = Product {
                    stack: op.up,
                    ..gate
                };
                self.by_pick(op, both, Some(op.gate), neurons)?;
            } else {
                self.by_pick(op, gate, None, Packing::default())?;
                self.by_pick(op, up, None, neurons)?;
            }
            self.by_pick(op, down, None, Packing::default())?;
        } else {
            self.list(op)?;
            self.by_share(op, gate)?;
            self.by_share(op, up)?;
            self.pack_neurons(op, neurons)?;
            self.by_share(op, down)?;
        }
        self.mix(op, Some(self.room(Room::Weights)), next)
    }

    /// Ends the operation. The results have a row for each pick, or with no weights for each token.
    pub fn mix(
        &mut self,
        op: &Experts,
        weights: Option<Address>,
        next: Option<&Op>,
    ) -> Result<(), Error> {
        let width = op.down.first.rows;
        let arguments = MixArguments {
            results: self.room(Room::Results),
            weights: weights.unwrap_or(0),
            to: self.buffer(op.to),
            next: self.pack_ahead(op.to, next, 0),
            width: width as u32,
            chosen: weights.map_or(1, |_| op.chosen as u32),
            outcome: if op.add { Outcome::Add } else { Outcome::Store } as u32,
            unused: 0,
        };
        let grid = Grid::new([self.tokens, width.div_ceil(THREADS), 1], THREADS);
        self.launch(Kernel::Mix, grid, &arguments)
    }

    pub fn room(&self, room: Room) -> Address {
        self.at(Area::Experts(room))
    }

    fn route(&self, op: &Experts) -> Result<(), Error> {
        let columns = op.up.first.columns;
        let gains = op.gains.map(|gains| self.resident.weights.vector(gains));
        let arguments = RouteArguments {
            input: PackArguments {
                from: self.buffer(op.from),
                to: self.packing(&[op.gate.first, op.up.first], Some(op.norm), INPUTS),
                columns: columns as u32,
                epsilon: op.norm.epsilon,
            },
            scores: self.buffer(op.scores),
            gains: gains.unwrap_or(0),
            experts: self.room(Room::Experts),
            weights: self.room(Room::Weights),
            count: op.up.count as u32,
            chosen: op.chosen as u32,
            scale: op.score_scale,
            unused: 0,
        };
        let blocks = [self.tokens, columns.div_ceil(PACKED_RUN) + 1, 1];
        self.launch(Kernel::Route, Grid::new(blocks, THREADS), &arguments)
    }

    fn list(&self, op: &Experts) -> Result<(), Error> {
        let arguments = ListArguments {
            experts: self.room(Room::Experts),
            lists: self.room(Room::Lists),
            lengths: self.room(Room::Lengths),
            shares: self.room(Room::Shares),
            count: op.up.count as u32,
            tokens: self.tokens as u32,
            picks: (self.tokens * op.chosen) as u32,
            most_shares: most_shares(op, self.tokens) as u32,
        };
        let warps = |count| Grid::new([count, 1, 1], 32);
        self.launch(Kernel::ListPicks, warps(op.up.count), &arguments)?;
        self.launch(Kernel::ListShares, warps(1), &arguments)
    }

    fn pack_neurons(&self, op: &Experts, to: Packing) -> Result<(), Error> {
        let columns = op.down.first.columns;
        let arguments = PackArguments {
            from: self.room(Room::Neurons),
            to,
            columns: columns as u32,
            epsilon: 0.0,
        };
        let blocks = [self.tokens * op.chosen, columns.div_ceil(PACKED_RUN), 1];
        self.launch(Kernel::PackRows, Grid::new(blocks, THREADS), &arguments)
    }

    /// With the number of rows in the product's input.
    fn routing(&self, op: &Experts, product: Product, table: Room) -> (Routing, usize) {
        let picks_per_row = if product.from == INPUTS { op.chosen } else { 1 };
        let routing = Routing {
            table: self.room(table),
            stride: weights::matrix_bytes(product.stack.first) as u64,
            picks_per_row: picks_per_row as u32,
            unused: 0,
        };
        (routing, self.tokens * op.chosen / picks_per_row)
    }

    fn by_pick(
        &self,
        op: &Experts,
        product: Product,
        gate: Option<Stack>,
        next: Packing,
    ) -> Result<(), Error> {
        let (matrix, weights) = (&product.stack.first, &self.resident.weights);
        let (routing, rows) = self.routing(op, product, Room::Experts);
        let part = Part {
            weights: weights.stack(product.stack),
            to: self.room(product.to),
            rows: matrix.rows as u32,
            first_band: 0,
        };
        let arguments = VectorArguments {
            parts: [part, Part::ABSENT, Part::ABSENT],
            gate: gate.map_or(0, |gate| weights.stack(gate)),
            input: self.packed(product.from, matrix, rows),
            next,
            routing,
            outcome: product.outcome as u32,
            activation: op.activation.into(),
            ..VectorArguments::default()
        };
        let blocks = [self.tokens * op.chosen, matrix.rows.div_ceil(BAND), 1];
        let grid = Grid::new(blocks, vector_warps(matrix, 1, gate.is_some()) * 32);
        let grid =
            grid.working(blocks[0] * (1 + usize::from(gate.is_some())) * vector_work(matrix));
        self.launch(
            Kernel::Vector(matrix.format, 1, self.multiplier),
            grid,
            &arguments,
        )
    }

    fn by_share(&self, op: &Experts, product: Product) -> Result<(), Error> {
        let matrix = &product.stack.first;
        let (routing, rows) = self.routing(op, product, Room::Lists);
        let arguments = TileArguments {
            weights: self.resident.weights.stack(product.stack),
            to: self.room(product.to),
            input: self.packed(product.from, matrix, rows),
            routing,
            shares: self.room(Room::Shares),
            rows: matrix.rows as u32,
            units_per_slice: u32::MAX,
            outcome: product.outcome as u32,
            activation: op.activation.into(),
            unused: 0,
        };
        let shares = most_shares(op, self.tokens);
        let grid = Grid::new([1, matrix.rows.div_ceil(TILE_ROWS), shares], TILE_ROWS);
        let grid = grid.working(shares * tile_work(matrix));
        self.launch(
            Kernel::Tile(matrix.format, self.multiplier),
            grid,
            &arguments,
        )
    }
}
