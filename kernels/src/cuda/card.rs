//! Finding the cards, without making a context on any.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::Error;
use super::driver::call;
use crate::gpu::{Card, Reach, uuid_text};

/// The first that accepts PTX 8.2.
const OLDEST_DRIVER: u32 = 12_020;
const OLDEST_CARD: (u32, u32) = (6, 0);

pub fn supported(capability: (u32, u32)) -> Result<(), Error> {
    match capability < OLDEST_CARD {
        true => Err(Error::OldCard { capability }),
        false => Ok(()),
    }
}

pub fn discover() -> Result<Vec<Card>, Error> {
    // SAFETY: loading the driver runs its initialisers, which ask nothing of us.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDriver);
    }
    // cudarc panics on a missing function, so the version is asked for before any recent one.
    let (mut version, mut count) = (0, 0);
    // SAFETY: each pointer is to a live integer.
    unsafe {
        call!(cuDriverGetVersion(&mut version))?;
        let version = version as u32;
        if version < OLDEST_DRIVER {
            return Err(Error::OldDriver { version });
        }
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    (0..count).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<Card, Error> {
    let (mut device, mut memory) = (0, 0);
    let (mut name, mut pci, mut uuid) = ([0_u8; 256], [0_u8; 32], [0_u8; 16]);
    // SAFETY: each pointer is to a live value, of the length given or that the function expects.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDeviceGetPCIBusId(pci.as_mut_ptr().cast(), 31, device))?;
        call!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device))?;
        call!(cuDeviceTotalMem_v2(&mut memory, device))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    };
    let text = |bytes: &[u8]| {
        let text = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
        text.to_string_lossy().into_owned()
    };
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
    let bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
    Ok(Card {
        ordinal: ordinal as u32,
        name: text(&name),
        uuid: format!("GPU-{}", uuid_text(uuid)),
        pci: text(&pci).to_lowercase(),
        reach: Reach::Cuda {
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
        },
        memory: memory as u64,
        // Data moves on both edges of the clock.
        bandwidth: u64::from(kilohertz) * 1000 * 2 * u64::from(bits) / 8,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
    })
}
