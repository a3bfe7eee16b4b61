//! What can go wrong with a driver or a card, whichever API it is reached by.

use serde::{Deserialize, Serialize};

use crate::{Fault, cuda, vulkan};

/// Each reads as what happened, a semicolon, and what to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cuda(#[from] cuda::Error),
    #[error(transparent)]
    Vulkan(#[from] vulkan::Error),
    #[error(
        "its driver reported a step as done that was not, as when the kernel has reset the card; if this recurs, look in dmesg, and check the card's power, heat and riser"
    )]
    Unfinished,
}

impl Error {
    /// The driver's `CUresult`, which is above zero, or its `VkResult`, which is below.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Cuda(error) => error.code().map(|code| code as i32),
            Self::Vulkan(error) => error.code(),
            Self::Unfinished => None,
        }
    }

    /// What happened, without the remedy, for a caller that knows a better one.
    pub fn symptom(&self) -> String {
        if let Self::Cuda(cuda::Error::Call { call, code, .. }) = self {
            return format!("{call} gave CUDA error {code}");
        }
        let text = self.to_string();
        text.split(';').next().unwrap_or_default().to_owned()
    }

    pub fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Cuda(error) => error.is_out_of_memory(),
            Self::Vulkan(error) => error.is_out_of_memory(),
            Self::Unfinished => false,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}
