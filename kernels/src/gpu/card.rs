//! What is known of a card before it is opened.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::{cuda, vulkan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Cuda,
    Vulkan,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Among those of its API.
    pub ordinal: u32,
    pub name: String,
    /// For CUDA as `nvidia-smi -L` prints it. A card that both APIs see has one for each.
    pub uuid: String,
    /// As in `/sys/bus/pci/devices`; empty if the driver does not say.
    pub pci: String,
    /// All of it, in bytes.
    pub memory: u64,
    /// The peak of its memory, in bytes a second; 0 if the driver does not say.
    pub bandwidth: u64,
    /// Or whatever else runs blocks side by side. Some Vulkan drivers leave it to be guessed.
    pub multiprocessors: u32,
    pub reach: Reach,
}

/// How a card is reached, and what only that API knows of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    Cuda { capability: (u32, u32) },
    Vulkan(vulkan::Traits),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Discrete,
    /// Its memory is the host's.
    Integrated,
    /// So is its processor.
    Software,
}

/// The cards that an API sees, without making a context on any.
pub fn discover(api: Api) -> Result<Vec<Card>, Error> {
    Ok(match api {
        Api::Cuda => cuda::discover()?,
        Api::Vulkan => vulkan::discover()?,
    })
}

/// In the usual five groups.
pub fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = |bytes: &[u8]| -> String { bytes.iter().map(|byte| format!("{byte:02x}")).collect() };
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16];
    groups.map(|group| hex(&uuid[group])).join("-")
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Vulkan];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Vulkan => "Vulkan",
        })
    }
}

impl Card {
    pub fn api(&self) -> Api {
        match self.reach {
            Reach::Cuda { .. } => Api::Cuda,
            Reach::Vulkan(_) => Api::Vulkan,
        }
    }

    pub fn kind(&self) -> Kind {
        match &self.reach {
            Reach::Cuda { .. } => Kind::Discrete,
            Reach::Vulkan(traits) => traits.kind,
        }
    }

    pub fn supported(&self) -> Result<(), Error> {
        match &self.reach {
            Reach::Cuda { capability } => cuda::supported(*capability)?,
            Reach::Vulkan(traits) => traits.supported()?,
        }
        Ok(())
    }
}
