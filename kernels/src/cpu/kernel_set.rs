//! The names of the CPU's kernel sets.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The kernels for one instruction set. Within an architecture, a later one is faster where the CPU
/// has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum KernelSet {
    Portable,
    Sse,
    Avx,
    Avx2,
    AvxVnni,
    Avx512,
    Neon,
    NeonDot,
}

impl KernelSet {
    /// Those of this architecture, in order.
    pub const ALL: &[Self] = if cfg!(target_arch = "x86_64") {
        &[
            Self::Portable,
            Self::Sse,
            Self::Avx,
            Self::Avx2,
            Self::AvxVnni,
            Self::Avx512,
        ]
    } else if cfg!(target_arch = "aarch64") {
        &[Self::Portable, Self::Neon, Self::NeonDot]
    } else {
        &[Self::Portable]
    };

    /// The most to try when this one raises SIGILL.
    pub fn lower(self) -> Option<Self> {
        Self::ALL.iter().copied().rfind(|set| *set < self)
    }
}

impl fmt::Display for KernelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Sse => "sse",
            Self::Avx => "avx",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
        })
    }
}

impl FromStr for KernelSet {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let plain = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found = names.iter().position(|it| plain(it) == plain(name.trim()));
        found.map(|index| Self::ALL[index]).ok_or_else(|| {
            let architecture = std::env::consts::ARCH;
            format!(
                "the kernel sets for {architecture} are {}",
                names.join(", ")
            )
        })
    }
}
