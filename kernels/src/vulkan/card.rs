//! Finding the cards, and what each can do, without making a device on any.

use std::cmp::Reverse;
use std::ffi::CStr;

use ash::{amd, ext, khr, nv, vk};
use serde::{Deserialize, Serialize};

use super::Error;
use super::error::Named;
use super::instance::Instance;
use crate::gpu::kernel::Multiplier;
use crate::gpu::{Card, Kind, Reach, uuid_text};

/// What the shaders take.
const THREADS: u32 = 256;
const SHARED_BYTES: u32 = 32 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub kind: Kind,
    /// The maker's number, as on the PCI bus.
    pub vendor: u32,
    /// Its name and version, such as `radv Mesa 22.3.6`.
    pub driver: String,
    /// The first thing that the shaders need and it does not have.
    pub lacks: Option<String>,
}

impl Traits {
    pub(crate) fn supported(&self) -> Result<(), Error> {
        (self.lacks.clone()).map_or(Ok(()), |what| Err(Error::Lacks(what)))
    }
}

/// A card, with what it takes to open it.
pub struct Physical {
    pub handle: vk::PhysicalDevice,
    pub card: Card,
    pub queue_family: u32,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    /// The heaps that are the card's memory, the best first.
    pub heaps: Vec<usize>,
    pub largest_allocation: u64,
    /// The host's cache is flushed in runs of this many bytes.
    pub atom: u64,
    /// Integer dot products that are worth using, and `VK_EXT_memory_budget`.
    pub has_dot: bool,
    pub has_budget: bool,
}

impl Physical {
    pub fn multiplier(&self) -> Multiplier {
        match self.has_dot {
            true => Multiplier::Dot,
            false => Multiplier::Floats,
        }
    }
}

/// The loader's order changes with the desktop and the environment, so cards are numbered by their
/// kind and their place on the bus.
pub fn list(instance: &Instance) -> Result<Vec<Physical>, Error> {
    let handles = instance.physical_devices()?.into_iter();
    let found = handles.map(|handle| describe(instance, handle));
    let mut found = found.collect::<Result<Vec<_>, _>>()?;
    found.sort_by_cached_key(|Physical { card, .. }| {
        let mesa = matches!(&card.reach, Reach::Vulkan(traits) if traits.driver.contains("Mesa"));
        let unfit = card.supported().is_err();
        (card.kind(), card.pci.clone(), unfit, !mesa)
    });
    // A card with two drivers, such as RADV and AMDVLK, is listed by both.
    found.dedup_by(|later, first| !later.card.pci.is_empty() && later.card.pci == first.card.pci);

    // Some drivers give all their devices one UUID.
    let uuids: Vec<_> = found.iter().map(|it| it.card.uuid.clone()).collect();
    for (index, Physical { card, .. }) in found.iter_mut().enumerate() {
        card.ordinal = index as u32;
        let twins = uuids[..index].iter().filter(|it| **it == card.uuid).count();
        if twins > 0 {
            card.uuid = format!("{}-{twins}", card.uuid);
        }
    }
    Ok(found)
}

/// A driver leaves alone the structs that it is not asked for, and they then say no and nothing.
#[derive(Default)]
struct Facts {
    basic: vk::PhysicalDeviceProperties,
    of_1_1: vk::PhysicalDeviceVulkan11Properties<'static>,
    of_1_2: vk::PhysicalDeviceVulkan12Properties<'static>,
    bus: vk::PhysicalDevicePCIBusInfoPropertiesEXT<'static>,
    amd: vk::PhysicalDeviceShaderCoreProperties2AMD<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    dot_speed: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    features_1_1: vk::PhysicalDeviceVulkan11Features<'static>,
    features_1_2: vk::PhysicalDeviceVulkan12Features<'static>,
    dot: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
}

impl Facts {
    fn of(instance: &Instance, handle: vk::PhysicalDevice, offers: impl Fn(&CStr) -> bool) -> Self {
        let mut facts = Self {
            // SAFETY: the handle is the instance's.
            basic: unsafe { instance.get_physical_device_properties(handle) },
            ..Self::default()
        };
        if facts.basic.api_version < vk::API_VERSION_1_2 {
            return facts;
        }
        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut facts.of_1_1)
            .push_next(&mut facts.of_1_2);
        let mut features = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut facts.features_1_1)
            .push_next(&mut facts.features_1_2);
        if offers(ext::pci_bus_info::NAME) {
            properties = properties.push_next(&mut facts.bus);
        }
        if offers(amd::shader_core_properties2::NAME) {
            properties = properties.push_next(&mut facts.amd);
        }
        if offers(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut facts.nvidia);
        }
        if offers(khr::shader_integer_dot_product::NAME) {
            properties = properties.push_next(&mut facts.dot_speed);
            features = features.push_next(&mut facts.dot);
        }
        // SAFETY: each chain has only structs that the device knows.
        unsafe {
            instance.get_physical_device_properties2(handle, &mut properties);
            instance.get_physical_device_features2(handle, &mut features);
        }
        facts
    }

    fn kind(&self) -> Kind {
        match self.basic.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
            vk::PhysicalDeviceType::CPU => Kind::Software,
            // A virtual machine's may be anything, and so has to show that it is fast.
            _ => Kind::Integrated,
        }
    }

    fn lacks(&self) -> Option<&'static str> {
        let (limits, features) = (&self.basic.limits, &self.features_1_2);
        let threads = limits.max_compute_work_group_invocations;
        let needs = [
            (self.basic.api_version >= vk::API_VERSION_1_2, "Vulkan 1.2"),
            (features.buffer_device_address != 0, "buffer addresses"),
            (features.timeline_semaphore != 0, "timeline semaphores"),
            (
                self.features_1_1.storage_buffer16_bit_access != 0,
                "16-bit storage",
            ),
            (
                threads.min(limits.max_compute_work_group_size[0]) >= THREADS,
                "workgroups of 256",
            ),
            (
                limits.max_compute_shared_memory_size >= SHARED_BYTES,
                "32 KiB of shared memory",
            ),
        ];
        needs.iter().find(|(has, _)| !has).map(|(_, what)| *what)
    }

    /// A card that only emulates them is faster with floats. For software they are as good.
    fn has_dot(&self) -> bool {
        let fast = self
            .dot_speed
            .integer_dot_product4x8_bit_packed_signed_accelerated
            != 0;
        self.dot.shader_integer_dot_product != 0 && (fast || self.kind() == Kind::Software)
    }

    fn multiprocessors(&self) -> u32 {
        match self
            .amd
            .active_compute_unit_count
            .max(self.nvidia.shader_sm_count)
        {
            0 if self.kind() == Kind::Discrete => 32,
            0 => 8,
            count => count,
        }
    }

    fn pci(&self) -> String {
        let vk::PhysicalDevicePCIBusInfoPropertiesEXT {
            pci_domain: domain,
            pci_bus: bus,
            pci_device: device,
            pci_function: function,
            ..
        } = self.bus;
        match domain | bus | device | function {
            0 => String::new(),
            _ => format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"),
        }
    }
}

/// A card of its own has one. RADV deals an integrated GPU's memory to two, and both are as fast.
fn own_heaps(heaps: &[vk::MemoryHeap], kind: Kind) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..heaps.len());
    indices.sort_by_key(|index| {
        let vk::MemoryHeap { size, flags } = heaps[*index];
        Reverse((flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), size))
    });
    indices.truncate(if kind == Kind::Discrete {
        1
    } else {
        heaps.len()
    });
    indices
}

fn describe(instance: &Instance, handle: vk::PhysicalDevice) -> Result<Physical, Error> {
    // SAFETY: the handle is the instance's.
    let (extensions, families, memory) = unsafe {
        (
            instance.enumerate_device_extension_properties(handle),
            instance.get_physical_device_queue_family_properties(handle),
            instance.get_physical_device_memory_properties(handle),
        )
    };
    let extensions = extensions.named("vkEnumerateDeviceExtensionProperties")?;
    let offers = |name: &CStr| {
        let mut names = extensions.iter().map(|it| it.extension_name_as_c_str());
        names.any(|offered| offered.is_ok_and(|offered| offered == name))
    };
    let facts = Facts::of(instance, handle, offers);

    // Work on a queue that cannot draw does not hold up the desktop.
    let queue_family = (families.iter().zip(0..))
        .filter(|(family, _)| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
        .min_by_key(|(family, _)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS))
        .map(|(_, index)| index);
    let heaps = own_heaps(memory.memory_heaps_as_slice(), facts.kind());
    let bytes = heaps
        .iter()
        .map(|heap| memory.memory_heaps[*heap].size)
        .sum();

    let text = |text: Result<&CStr, _>| text.unwrap_or_default().to_string_lossy().into_owned();
    let driver = [
        text(facts.of_1_2.driver_name_as_c_str()),
        text(facts.of_1_2.driver_info_as_c_str()),
    ];
    let no_queue = queue_family.is_none().then_some("a compute queue");
    let card = Card {
        ordinal: 0,
        name: text(facts.basic.device_name_as_c_str()),
        uuid: format!("VK-{}", uuid_text(facts.of_1_1.device_uuid)),
        pci: facts.pci(),
        memory: bytes,
        bandwidth: 0,
        multiprocessors: facts.multiprocessors(),
        reach: Reach::Vulkan(Traits {
            kind: facts.kind(),
            vendor: facts.basic.vendor_id,
            driver: driver.join(" ").trim().to_owned(),
            lacks: facts.lacks().or(no_queue).map(str::to_owned),
        }),
    };
    Ok(Physical {
        handle,
        card,
        queue_family: queue_family.unwrap_or(0),
        memory,
        heaps,
        largest_allocation: facts.of_1_1.max_memory_allocation_size,
        atom: facts.basic.limits.non_coherent_atom_size,
        has_dot: facts.has_dot(),
        has_budget: offers(ext::memory_budget::NAME),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cards_memory_is_its_largest_own_heap_and_an_integrated_gpus_is_all_of_them() {
        // As RADV has them without resizable BAR: the card's, the host's, and the window between.
        let heaps =
            [(16_112, true), (32_000, false), (256, true)].map(|(mib, own)| vk::MemoryHeap {
                size: mib << 20,
                flags: vk::MemoryHeapFlags::from_raw(own.into()),
            });
        assert_eq!(own_heaps(&heaps, Kind::Discrete), [0]);
        assert_eq!(own_heaps(&[heaps[1], heaps[0]], Kind::Integrated), [1, 0]);
    }
}
