//! What a device says of itself and of its memory.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use ash::vk::{self, Handle, TaggedStructure};
use ash::{ext, khr};

use crate::real;
use crate::settings::{Disguise, disguise, is_plain, trace};

/// Each physical device's place in the list of its instance.
static CARDS: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());
/// The bytes of each allocation, and whether shaders can reach it. Only this process's are known.
static HELD: Mutex<BTreeMap<u64, (u64, bool)>> = Mutex::new(BTreeMap::new());

pub fn size_of_allocation(memory: vk::DeviceMemory) -> u64 {
    HELD.lock().expect("no panic")[&memory.as_raw()].0
}

pub fn card_of(device: vk::PhysicalDevice) -> usize {
    CARDS.lock().expect("no panic")[&device.as_raw()]
}

/// The struct of this type in a chain.
unsafe fn find<'a, T: TaggedStructure>(chain: *const c_void) -> Option<&'a mut T> {
    let mut next = chain.cast_mut().cast::<vk::BaseOutStructure>();
    unsafe {
        while next.as_ref()?.s_type != T::STRUCTURE_TYPE {
            next = (*next).p_next;
        }
        next.cast::<T>().as_mut()
    }
}

/// A layer that is asked for here must be there, unlike one that the environment names.
pub unsafe extern "system" fn create_instance(
    info: *const vk::InstanceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    instance: *mut vk::Instance,
) -> vk::Result {
    let layer = std::env::var("VULKAN_SHIM_LAYER").map(|it| CString::new(it).expect("a name"));
    let layers = Vec::from_iter(layer.iter().map(|name| name.as_ptr()));
    let (mut devices, mut count) = ([vk::PhysicalDevice::null(); 8], 8);
    unsafe {
        let info = (*info).enabled_layer_names(&layers);
        let result = real!(vkCreateInstance: vk::PFN_vkCreateInstance)(&info, allocator, instance);
        if result == vk::Result::SUCCESS {
            let list = real!(vkEnumeratePhysicalDevices: vk::PFN_vkEnumeratePhysicalDevices);
            let _ = list(*instance, &mut count, null_mut());
            let _ = list(*instance, &mut count, devices.as_mut_ptr());
            let handles = devices.iter().take(count as usize).map(|it| it.as_raw());
            CARDS.lock().expect("no panic").extend(handles.zip(0..));
        }
        result
    }
}

pub unsafe extern "system" fn extensions(
    device: vk::PhysicalDevice,
    layer: *const c_char,
    count: *mut u32,
    to: *mut vk::ExtensionProperties,
) -> vk::Result {
    unsafe {
        let list = real!(vkEnumerateDeviceExtensionProperties: vk::PFN_vkEnumerateDeviceExtensionProperties);
        let mut offered = 0;
        let _ = list(device, layer, &mut offered, null_mut());
        let mut all = vec![vk::ExtensionProperties::default(); offered as usize];
        let result = list(device, layer, &mut offered, all.as_mut_ptr());

        let optional = [
            khr::shader_integer_dot_product::NAME,
            ext::memory_budget::NAME,
        ];
        all.retain(|it| {
            !(is_plain()
                && it
                    .extension_name_as_c_str()
                    .is_ok_and(|it| optional.contains(&it)))
        });
        if disguise(card_of(device)).is_some() {
            all.extend(vk::ExtensionProperties::default().extension_name(ext::pci_bus_info::NAME));
        }
        if !to.is_null() {
            all.truncate(*count as usize);
            to.copy_from(all.as_ptr(), all.len());
        }
        *count = all.len() as u32;
        result
    }
}

fn dress(properties: &mut vk::PhysicalDeviceProperties, disguise: &Disguise) {
    (properties.device_type, properties.vendor_id) = (disguise.kind, disguise.vendor);
}

pub unsafe extern "system" fn properties(
    device: vk::PhysicalDevice,
    to: *mut vk::PhysicalDeviceProperties,
) {
    unsafe {
        real!(vkGetPhysicalDeviceProperties: vk::PFN_vkGetPhysicalDeviceProperties)(device, to);
        if let Some(disguise) = disguise(card_of(device)) {
            dress(&mut *to, &disguise);
        }
    }
}

pub unsafe extern "system" fn properties2(
    device: vk::PhysicalDevice,
    to: *mut vk::PhysicalDeviceProperties2,
) {
    unsafe {
        real!(vkGetPhysicalDeviceProperties2: vk::PFN_vkGetPhysicalDeviceProperties2)(device, to);
        let chain = (*to).p_next;
        if let Some(of_1_1) = find::<vk::PhysicalDeviceVulkan11Properties>(chain) {
            trace(&format!("subgroups of {}", of_1_1.subgroup_size));
        }
        let Some(disguise) = disguise(card_of(device)) else {
            return;
        };
        dress(&mut (*to).properties, &disguise);
        if let Some(bus) = find::<vk::PhysicalDevicePCIBusInfoPropertiesEXT>(chain) {
            bus.pci_bus = disguise.bus;
        }
        if let Some(of_1_1) = find::<vk::PhysicalDeviceVulkan11Properties>(chain) {
            of_1_1.device_uuid = [disguise.bus as u8; 16];
        }
        if let Some(dot) = find::<vk::PhysicalDeviceShaderIntegerDotProductProperties>(chain) {
            dot.integer_dot_product4x8_bit_packed_signed_accelerated = vk::TRUE;
        }
    }
}

pub unsafe extern "system" fn memory(
    device: vk::PhysicalDevice,
    to: *mut vk::PhysicalDeviceMemoryProperties,
) {
    unsafe {
        real!(vkGetPhysicalDeviceMemoryProperties: vk::PFN_vkGetPhysicalDeviceMemoryProperties)(
            device, to,
        );
        if let Some(disguise) = disguise(card_of(device)) {
            (*to).memory_heaps[0].size = disguise.bytes;
        }
        if is_plain() {
            (*to).memory_types[0].property_flags &= !vk::MemoryPropertyFlags::HOST_COHERENT;
        }
    }
}

pub unsafe extern "system" fn memory2(
    device: vk::PhysicalDevice,
    to: *mut vk::PhysicalDeviceMemoryProperties2,
) {
    unsafe {
        real!(vkGetPhysicalDeviceMemoryProperties2: vk::PFN_vkGetPhysicalDeviceMemoryProperties2)(
            device, to,
        );
        let budget = find::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT>((*to).p_next);
        if let Some((budget, disguise)) = budget.zip(disguise(card_of(device))) {
            budget.heap_budget[0] = disguise.bytes;
            let held = HELD.lock().expect("no panic");
            budget.heap_usage[0] = held.values().filter(|it| it.1).map(|it| it.0).sum();
        }
    }
}

/// Fills fresh memory with NaN, where lavapipe would give zeros. Like amdgpu, it never refuses.
pub unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo,
    allocator: *const vk::AllocationCallbacks,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    unsafe {
        let result =
            real!(vkAllocateMemory: vk::PFN_vkAllocateMemory)(device, info, allocator, memory);
        if result != vk::Result::SUCCESS {
            return result;
        }
        let (bytes, mut start) = ((*info).allocation_size, null_mut());
        let flags = find::<vk::MemoryAllocateFlagsInfo>((*info).p_next);
        let on_card =
            flags.is_some_and(|it| it.flags.contains(vk::MemoryAllocateFlags::DEVICE_ADDRESS));
        HELD.lock()
            .expect("no panic")
            .insert((*memory).as_raw(), (bytes, on_card));
        if on_card {
            trace(&format!("allocation of {bytes}"));
        }
        let (map, none) = (
            real!(vkMapMemory: vk::PFN_vkMapMemory),
            vk::MemoryMapFlags::empty(),
        );
        assert_eq!(map(device, *memory, 0, bytes, none, &mut start), result);
        start.write_bytes(0xff, bytes as usize);
        real!(vkUnmapMemory: vk::PFN_vkUnmapMemory)(device, *memory);
        result
    }
}

pub unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    allocator: *const vk::AllocationCallbacks,
) {
    HELD.lock().expect("no panic").remove(&memory.as_raw());
    crate::cache::forget(memory);
    unsafe { real!(vkFreeMemory: vk::PFN_vkFreeMemory)(device, memory, allocator) }
}
