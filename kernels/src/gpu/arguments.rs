//! The structs that kernels take, field for field as in `kernels/cuda/` and `kernels/vulkan/`, which
//! say what each means.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

macro_rules! plain {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Store,
    Add,
    /// Multiplies the product by the activation of what is there.
    Gate,
}

impl From<crate::Activation> for Activation {
    fn from(activation: crate::Activation) -> Self {
        let [a, b] = activation.coefficients();
        Self { a, b }
    }
}

impl Part {
    /// No band is its own.
    pub const ABSENT: Self = Self {
        weights: 0,
        to: 0,
        rows: 0,
        first_band: u32::MAX,
    };
}

plain! {
    Activation { a: f32, b: f32 }
    Packed { values: Address, scales: Address, groups: u32, tokens: u32 }
    Packing { bytes: Address, scales: Address, floats: Address, gain: Address, squares: Address }
    Part { weights: Address, to: Address, rows: u32, first_band: u32 }
    Routing { table: Address, stride: u64, picks_per_row: u32, unused: u32 }
    VectorArguments {
        parts: [Part; 3], gate: Address, input: Packed, squares: Address, next: Packing,
        routing: Routing, epsilon: f32, outcome: u32, activation: Activation,
    }
    TileArguments {
        weights: Address, to: Address, input: Packed, routing: Routing, shares: Address, rows: u32,
        units_per_slice: u32, outcome: u32, activation: Activation, unused: u32,
    }
    PackArguments { from: Address, to: Packing, columns: u32, epsilon: f32 }
    SlicesArguments {
        slices: Address, to: Address, count: u32, values: u32, outcome: u32,
        activation: Activation, unused: u32,
    }
    KeepArguments { buffer: Address, kept: Address, count: u32, columns: u32 }

    Share { expert: u32, first: u32, picks: u32, unused: u32 }
    RouteArguments {
        input: PackArguments, scores: Address, gains: Address, experts: Address, weights: Address,
        count: u32, chosen: u32, scale: f32, unused: u32,
    }
    ListArguments {
        experts: Address, lists: Address, lengths: Address, shares: Address, count: u32,
        tokens: u32, picks: u32, most_shares: u32,
    }
    MixArguments {
        results: Address, weights: Address, to: Address, next: Packing, width: u32, chosen: u32,
        outcome: u32, unused: u32,
    }

    View { first: Address, width: u32, run: u32, stride: u32, unused: u32 }
    CombineArguments {
        from: View, factor: View, gain: Address, to: Address, next: Packing,
        activation: Activation, activated: u32, width: u32, run: u32, epsilon: f32, scale: f32,
        kept: f32,
    }
    LogitsArguments { logits: Address, values: u32, scale: f32, cap: f32, unused: u32 }

    Passage { first_token: u32, tokens: u32, seat: u32, unused: u32, saves: [u32; 4] }
    RecurArguments {
        seats: Address, saves: Address, passages: Address, mixed: Address, alpha: Address,
        beta: Address, weights: Address, decay: Address, bias: Address, convolved: Address,
        gates: Address, to: Address, alarm: Address, seat_values: u32, cell_values: u32,
        key_heads: u32, value_heads: u32, size: u32, taps: u32, epsilon: f32, unused: u32,
    }

    State {
        first_frame: Address, frame_values: u32, heads: u32, size: u32, group: u32, window: u32,
        unused: u32,
    }
    Span { first_token: u32, tokens: u32, start: u32, frames: i32 }
    Projection {
        rows: Address, bias: Address, gain: Address, turns: Address, turned_pairs: u32,
        halves: u32, normalised: u32, epsilon: f32,
    }
    AppendArguments {
        state: State, queries: Projection, stored: [Projection; 2], places: Address,
        outbox: Address, alarm: Address,
    }
    AttendArguments {
        state: State, queries: Address, to: Address, spans: Address, frames: Address,
        scale: f32, unused: u32,
    }
    SplitArguments {
        attend: AttendArguments, sums: Address, weights: Address, next: Packing,
        splits: u32, unused: u32,
    }
}
