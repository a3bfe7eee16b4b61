//! NVIDIA's cards, through their driver's own API. The driver is loaded at run time, and given PTX
//! from `kernels/cuda/`.

mod card;
mod driver;
mod error;
mod modules;

use std::rc::Rc;

pub(crate) use card::{discover, supported};
pub use error::Error;
use modules::Modules;

use crate::gpu::driver::{Opened, Report};
use crate::gpu::{self, Reach};

pub(crate) fn open(uuid: &str, report: Report) -> Result<Opened, gpu::Error> {
    let found = discover()?.into_iter().find_map(|card| match card.reach {
        Reach::Cuda { capability } if card.uuid == uuid => Some((card, capability)),
        _ => None,
    });
    let (card, capability) = found.ok_or_else(|| Error::Missing(uuid.to_owned()))?;
    supported(capability)?;
    let multiplier = modules::multiplier(&card.name, capability);
    let context = driver::Context::create(card.ordinal, Modules::new(multiplier, report))?;
    Ok((card, Rc::new(context), multiplier))
}
