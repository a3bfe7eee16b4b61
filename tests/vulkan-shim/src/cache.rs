//! With `--plain`, mapped memory is not coherent: the host works in a cache that never writes back or
//! refills by itself.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use ash::vk::{self, Handle};

use crate::disguise::size_of_allocation;
use crate::real;
use crate::settings::is_plain;

struct Mapping {
    real: usize,
    /// Words, so that it is aligned as floats need.
    cached: Vec<u32>,
    /// As it was when last flushed or filled. Only what differs is written back.
    clean: Vec<u32>,
}

static MAPPINGS: Mutex<BTreeMap<u64, Mapping>> = Mutex::new(BTreeMap::new());

pub fn forget(memory: vk::DeviceMemory) {
    MAPPINGS.lock().expect("no panic").remove(&memory.as_raw());
}

pub unsafe extern "system" fn map(
    device: vk::Device,
    memory: vk::DeviceMemory,
    offset: u64,
    bytes: u64,
    flags: vk::MemoryMapFlags,
    start: *mut *mut c_void,
) -> vk::Result {
    unsafe {
        let result =
            real!(vkMapMemory: vk::PFN_vkMapMemory)(device, memory, offset, bytes, flags, start);
        if is_plain() && result == vk::Result::SUCCESS {
            let clean = vec![u32::MAX; size_of_allocation(memory) as usize / 4];
            let mut mapping = Mapping {
                real: (*start).expose_provenance(),
                cached: clean.clone(),
                clean,
            };
            *start = mapping.cached.as_mut_ptr().cast();
            MAPPINGS
                .lock()
                .expect("no panic")
                .insert(memory.as_raw(), mapping);
        }
        result
    }
}

/// Calls `each` with every word of the ranges: in memory, in the cache, and as it last was.
unsafe fn visit(
    (count, ranges): (u32, *const vk::MappedMemoryRange),
    each: fn(&mut u32, &mut u32, &mut u32),
) {
    let mut mappings = MAPPINGS.lock().expect("no panic");
    for range in unsafe { std::slice::from_raw_parts(ranges, count as usize) } {
        let mapping = mappings
            .get_mut(&range.memory.as_raw())
            .expect("it is mapped");
        let real = std::ptr::with_exposed_provenance_mut::<u32>(mapping.real);
        for word in range.offset as usize / 4..(range.offset + range.size) as usize / 4 {
            let real = unsafe { &mut *real.add(word) };
            each(real, &mut mapping.cached[word], &mut mapping.clean[word]);
        }
    }
}

pub unsafe extern "system" fn flush(
    device: vk::Device,
    count: u32,
    ranges: *const vk::MappedMemoryRange,
) -> vk::Result {
    unsafe {
        visit((count, ranges), |real, cached, clean| {
            if cached != clean {
                (*real, *clean) = (*cached, *cached);
            }
        });
        real!(vkFlushMappedMemoryRanges: vk::PFN_vkFlushMappedMemoryRanges)(device, count, ranges)
    }
}

pub unsafe extern "system" fn invalidate(
    device: vk::Device,
    count: u32,
    ranges: *const vk::MappedMemoryRange,
) -> vk::Result {
    unsafe {
        visit((count, ranges), |real, cached, clean| {
            (*cached, *clean) = (*real, *real)
        });
        real!(vkInvalidateMappedMemoryRanges: vk::PFN_vkInvalidateMappedMemoryRanges)(
            device, count, ranges,
        )
    }
}
