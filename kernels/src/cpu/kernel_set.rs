//! The names of the CPU's kernel sets.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The kernels for one instruction set. A later one is faster, where the CPU has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum KernelSet {
    Portable,
    Avx2,
    Avx512,
}

impl KernelSet {
    pub(crate) const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The set to try when this one raises SIGILL.
    pub fn lower(self) -> Option<Self> {
        Self::ALL.into_iter().rfind(|set| *set < self)
    }
}

impl fmt::Display for KernelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

impl FromStr for KernelSet {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let name = name.trim().to_lowercase().replace("avx-512", "avx512");
        let found = Self::ALL.into_iter().find(|set| set.to_string() == name);
        found.ok_or_else(|| {
            format!(
                "the kernel sets are {}",
                Self::ALL.map(|set| set.to_string()).join(", ")
            )
        })
    }
}
