//! The kernels that every driver has.

use crate::Format;

/// The instruction that a card multiplies bytes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplier {
    /// The Tesla P100 is the one Pascal without `dp4a`.
    Vmad,
    Dp4a,
    TuringMma,
    AmpereMma,
    /// Vulkan's integer dot product, and what stands in for it.
    Dot,
    Floats,
}

impl Multiplier {
    pub fn is_mma(self) -> bool {
        matches!(self, Self::TuringMma | Self::AmpereMma)
    }

    /// What the same card can use if this one cannot be trusted.
    pub fn plain(self) -> Self {
        match self {
            Self::TuringMma | Self::AmpereMma => Self::Dp4a,
            Self::Dot => Self::Floats,
            plain => plain,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Vmad => "vmad",
            Self::Dp4a => "dp4a",
            Self::TuringMma | Self::AmpereMma => "mma",
            Self::Dot => "dot",
            Self::Floats => "plain",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// For this many tokens at a time: 1 or 4.
    Vector(Format, usize, Multiplier),
    Tile(Format, Multiplier),
    PackRows,
    AddSlices,
    KeepRows,
    Route,
    ListPicks,
    ListShares,
    Mix,
    Combine,
    FinishLogits,
    Append,
    /// These two are for heads that are stored in this size.
    AttendSplit(usize),
    AttendLanes(usize),
    MergeSplits,
    /// For heads up to this size: 64, 128, 256 or 512. Only a card with `mma` has it.
    AttendMma(usize),
    Convolve,
    /// For heads of this size.
    Recur(usize),
}
