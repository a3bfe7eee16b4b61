//! The names of devices.

use std::fmt;
use std::str::FromStr;

use pilotlight_kernels::gpu::{Api, Card};
use serde::{Deserialize, Serialize};

use super::excerpt;

/// A device, by the name that users give it. Lists have the GPUs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DeviceId {
    /// By the number that the driver gives it.
    Cuda(u32),
    /// Cards of their own first, then integrated ones, then software; each kind by PCI address.
    Vulkan(u32),
    Cpu,
}

impl DeviceId {
    pub fn new(api: Api, ordinal: u32) -> Self {
        match api {
            Api::Cuda => Self::Cuda(ordinal),
            Api::Vulkan => Self::Vulkan(ordinal),
        }
    }

    pub fn of(card: &Card) -> Self {
        Self::new(card.api(), card.ordinal)
    }

    pub fn api(self) -> Option<Api> {
        match self {
            Self::Cuda(_) => Some(Api::Cuda),
            Self::Vulkan(_) => Some(Api::Vulkan),
            Self::Cpu => None,
        }
    }

    pub fn is_gpu(self) -> bool {
        self != Self::Cpu
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Vulkan(ordinal) => f.pad(&format!("vulkan:{ordinal}")),
            Self::Cpu => f.pad("cpu"),
        }
    }
}

impl FromStr for DeviceId {
    type Err = String;

    /// Also takes the spellings of other programs: `Vulkan0` and `CUDA0`, and for CUDA `gpu:0` and `0`.
    fn from_str(name: &str) -> Result<Self, String> {
        let lower = name.trim().to_lowercase();
        if lower == "cpu" {
            return Ok(Self::Cpu);
        }
        let prefixes = [
            ("cuda", Api::Cuda),
            ("gpu", Api::Cuda),
            ("vulkan", Api::Vulkan),
        ];
        let (api, number) = prefixes
            .iter()
            .find_map(|(prefix, api)| Some((*api, lower.strip_prefix(prefix)?)))
            .map_or((Api::Cuda, &*lower), |(api, rest)| {
                (api, rest.trim_start_matches([':', ' ']))
            });
        let ordinal: u16 = number
            .parse()
            .map_err(|_| format!("there is no device \"{}\"", excerpt(name.trim())))?;
        Ok(Self::new(api, ordinal.into()))
    }
}

impl From<DeviceId> for String {
    fn from(id: DeviceId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for DeviceId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}
