//! AMD's and Intel's cards, and any other with a Vulkan driver. The loader is opened at run time, and
//! the driver is given SPIR-V from `kernels/vulkan/`.

mod card;
mod commands;
mod device;
mod driver;
mod error;
mod instance;
mod memory;
mod pipelines;
mod queue;
mod shaders;
#[cfg(test)]
mod with_radv;

use std::rc::Rc;

pub use card::Traits;
use device::Device;
pub use error::Error;
use instance::Instance;
pub use shaders::shader_code;

use crate::gpu::driver::{Opened, Report};
use crate::gpu::{self, Card};

pub(crate) fn discover() -> Result<Vec<Card>, Error> {
    let found = card::list(&Instance::new()?)?;
    Ok(found.into_iter().map(|physical| physical.card).collect())
}

pub(crate) fn open(uuid: &str, report: Report) -> Result<Opened, gpu::Error> {
    let instance = Instance::new()?;
    let mut found = card::list(&instance)?.into_iter();
    let physical = found.find(|physical| physical.card.uuid == uuid);
    let physical = physical.ok_or_else(|| Error::Missing(uuid.to_owned()))?;
    physical.card.supported()?;
    let (card, multiplier) = (physical.card.clone(), physical.multiplier());
    let context = driver::Context::new(Device::new(instance, physical)?, report)?;
    Ok((card, Rc::new(context), multiplier))
}
