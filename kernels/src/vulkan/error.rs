//! What can go wrong with a Vulkan driver or card, in words that a user can act on.

use ash::vk;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error(
        "the Vulkan loader, libvulkan.so.1, is not installed; install it and Mesa's drivers (on Debian and Ubuntu: sudo apt install libvulkan1 mesa-vulkan-drivers)"
    )]
    NoLoader,
    #[error(
        "the Vulkan loader finds no driver; install Mesa's (on Debian and Ubuntu: sudo apt install mesa-vulkan-drivers)"
    )]
    NoDriver,
    #[error("{call} gave Vulkan error {code} ({}){}", meaning(*code).0, meaning(*code).1)]
    Call { call: String, code: i32 },
    #[error(
        "the Vulkan driver no longer lists the card {0}; look for it with `vulkaninfo --summary`, and for its driver's messages in dmesg"
    )]
    Missing(String),
    #[error(
        "its Vulkan driver lacks {0}, which the shaders need; a later Mesa may have it, unless the card is older than 2015"
    )]
    Lacks(String),
    /// Nothing that follows on this device can be trusted, even if the cause was only a lack of memory.
    #[error("queued work was lost, since {0}")]
    Dropped(Box<Error>),
}

impl Error {
    pub(super) fn of(call: &str, result: vk::Result) -> Self {
        Self::Call {
            call: call.to_owned(),
            code: result.as_raw(),
        }
    }

    /// The driver's `VkResult`, if it gave one.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Call { code, .. } => Some(*code),
            Self::Dropped(cause) => cause.code(),
            _ => None,
        }
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Call { code: -2..=-1, .. })
    }
}

/// Names the function in a call's error.
pub trait Named<T> {
    fn named(self, call: &str) -> Result<T, Error>;
}

impl<T> Named<T> for Result<T, vk::Result> {
    fn named(self, call: &str) -> Result<T, Error> {
        self.map_err(|result| Error::of(call, result))
    }
}

/// A code's name, and its remedy.
fn meaning(code: i32) -> (&'static str, &'static str) {
    match vk::Result::from_raw(code) {
        vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            ("out of host memory", "; free some of the machine's memory")
        }
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => (
            "out of device memory",
            "; see with nvtop what holds the card's memory",
        ),
        vk::Result::ERROR_INITIALIZATION_FAILED => (
            "initialization failed",
            "; check that this user may open /dev/dri/renderD*, and look for the card's driver in dmesg",
        ),
        vk::Result::ERROR_DEVICE_LOST => (
            "device lost",
            "; the kernel reset the card or lost it, so if this recurs look for \"ring timeout\", \"GPU reset\" or \"GPU HANG\" in dmesg, and check the card's power, heat and riser",
        ),
        vk::Result::ERROR_MEMORY_MAP_FAILED => ("memory could not be mapped", ""),
        vk::Result::ERROR_EXTENSION_NOT_PRESENT | vk::Result::ERROR_FEATURE_NOT_PRESENT => {
            ("a feature is missing", "; try a later driver")
        }
        vk::Result::ERROR_TOO_MANY_OBJECTS => ("too many objects", ""),
        _ => ("unknown", ""),
    }
}
