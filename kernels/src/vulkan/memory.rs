//! Buffers, each with memory of its own. Shaders reach them by address, so the limit on the range of
//! a storage buffer, which may be 128 MiB, is no limit on a tensor.

use std::collections::BTreeMap;
use std::rc::Rc;

use ash::vk;
use vk::MemoryPropertyFlags as Flags;

use super::Error;
use super::device::Device;
use super::error::Named;
use crate::gpu::driver::Address;

struct Buffer {
    device: Rc<Device>,
    handle: vk::Buffer,
    memory: vk::DeviceMemory,
    bytes: u64,
    /// None for one on the host.
    heap: Option<usize>,
    /// It is on the host, and the card does not look in the host's cache.
    incoherent: bool,
}

/// A byte of a buffer.
#[derive(Clone, Copy)]
pub struct Place {
    pub buffer: vk::Buffer,
    pub offset: u64,
    /// The buffer's memory, if the host has to flush and invalidate it.
    pub incoherent: Option<vk::DeviceMemory>,
}

impl Buffer {
    fn new(device: &Rc<Device>, bytes: u64, heap: Option<usize>) -> Result<Self, Error> {
        use vk::BufferUsageFlags as Usage;
        let mut usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let mut addressed = vk::MemoryAllocateFlagsInfo::default();
        let bytes = match heap {
            Some(_) => {
                usage |= Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
                addressed.flags = vk::MemoryAllocateFlags::DEVICE_ADDRESS;
                bytes
            }
            None => bytes.next_multiple_of(device.physical.atom),
        };
        if bytes > device.physical.largest_allocation {
            return Err(out_of_memory());
        }
        let info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
        let mut buffer = Self {
            // SAFETY: `info` points to nothing.
            handle: unsafe { device.create_buffer(&info, None) }.named("vkCreateBuffer")?,
            device: Rc::clone(device),
            memory: vk::DeviceMemory::null(),
            bytes,
            heap,
            incoherent: false,
        };
        // SAFETY: the buffer is live.
        let needs = unsafe { device.get_buffer_memory_requirements(buffer.handle) };
        let (index, flags) = memory_type(device, needs.memory_type_bits, heap)?;
        buffer.incoherent = heap.is_none() && !flags.contains(Flags::HOST_COHERENT);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(index)
            .push_next(&mut addressed);
        // SAFETY: the memory has a size and a type that the buffer accepts.
        unsafe {
            buffer.memory = (device.allocate_memory(&info, None)).named("vkAllocateMemory")?;
            (device.bind_buffer_memory(buffer.handle, buffer.memory, 0))
                .named("vkBindBufferMemory")?;
        }
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for the queue. Either handle may be null.
        unsafe {
            self.device.destroy_buffer(self.handle, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

fn out_of_memory() -> Error {
    Error::of("vkAllocateMemory", vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
}

/// The best of those whose bits are set in `allowed`: in a heap of the card's, or for the host.
fn memory_type(device: &Device, allowed: u32, heap: Option<usize>) -> Result<(u32, Flags), Error> {
    let ordinary =
        Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED | Flags::DEVICE_LOCAL;
    let types = device.physical.memory.memory_types_as_slice().iter();
    let types = types.zip(0..).filter(|(kind, index)| {
        allowed & 1 << index != 0 && ordinary.contains(kind.property_flags)
    });
    let ranked = types.filter_map(|(kind, index)| {
        let has = |flags| kind.property_flags.contains(flags);
        let drawbacks = match heap {
            Some(heap) if heap == kind.heap_index as usize => [
                !has(Flags::DEVICE_LOCAL),
                has(Flags::HOST_VISIBLE),
                has(Flags::HOST_CACHED),
            ],
            // The host reads it too, which without a cache is a hundred times slower. Some of Intel's
            // GPUs offer a cache or coherence, and not both.
            None if has(Flags::HOST_VISIBLE) => [
                !has(Flags::HOST_CACHED),
                !has(Flags::HOST_COHERENT),
                has(Flags::DEVICE_LOCAL),
            ],
            _ => return None,
        };
        Some((drawbacks, index, kind.property_flags))
    });
    let best = ranked.min().map(|(_, index, flags)| (index, flags));
    best.ok_or_else(|| Error::Lacks("a suitable kind of memory".into()))
}

/// All buffers, by where they start: on the card, and on the host.
pub struct Buffers {
    device: Rc<Device>,
    on_card: BTreeMap<u64, Buffer>,
    pinned: BTreeMap<u64, Buffer>,
}

impl Buffers {
    pub fn new(device: &Rc<Device>) -> Self {
        Self {
            device: Rc::clone(device),
            on_card: BTreeMap::new(),
            pinned: BTreeMap::new(),
        }
    }

    /// Each of the card's heaps, with its free bytes. Only a budget knows what other programs hold.
    pub fn free_bytes(&self) -> impl Iterator<Item = (usize, u64)> {
        let Device {
            physical, instance, ..
        } = &*self.device;
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        if physical.has_budget {
            let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the card has the extension.
            unsafe { instance.get_physical_device_memory_properties2(physical.handle, &mut all) };
        } else {
            budget.heap_budget = physical.memory.memory_heaps.map(|heap| heap.size);
            for buffer in self.on_card.values() {
                buffer
                    .heap
                    .into_iter()
                    .for_each(|heap| budget.heap_usage[heap] += buffer.bytes);
            }
        }
        let free =
            move |heap: usize| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]);
        physical.heaps.iter().map(move |heap| (*heap, free(*heap)))
    }

    /// Past the budget, amdgpu would put it in the host's memory and say nothing, and every token
    /// would then cross the bus.
    pub fn allocate(&mut self, bytes: u64) -> Result<Address, Error> {
        let roomy = self.free_bytes().find(|(_, free)| *free >= bytes);
        self.allocate_in(roomy.ok_or_else(out_of_memory)?.0, bytes)
    }

    /// For the little that a card needs even to say that it is full.
    pub fn allocate_regardless(&mut self, bytes: u64) -> Result<Address, Error> {
        let heap = self.device.physical.heaps.first();
        self.allocate_in(*heap.ok_or_else(out_of_memory)?, bytes)
    }

    fn allocate_in(&mut self, heap: usize, bytes: u64) -> Result<Address, Error> {
        let buffer = Buffer::new(&self.device, bytes, Some(heap))?;
        let info = vk::BufferDeviceAddressInfo::default().buffer(buffer.handle);
        // SAFETY: the buffer and its memory were made to have an address.
        let address = unsafe { self.device.get_buffer_device_address(&info) };
        self.on_card.insert(address, buffer);
        Ok(address)
    }

    pub fn free(&mut self, address: Address) {
        self.on_card.remove(&address);
    }

    pub fn pin(&mut self, bytes: u64) -> Result<*mut u8, Error> {
        let buffer = Buffer::new(&self.device, bytes, None)?;
        let flags = vk::MemoryMapFlags::empty();
        // SAFETY: the memory is visible to the host, and not yet mapped.
        let start = unsafe { (self.device).map_memory(buffer.memory, 0, vk::WHOLE_SIZE, flags) };
        let start = start.named("vkMapMemory")?;
        self.pinned.insert(start.addr() as u64, buffer);
        Ok(start.cast())
    }

    pub fn unpin(&mut self, start: *mut u8) {
        self.pinned.remove(&(start.addr() as u64));
    }

    pub fn on_card(&self, address: Address, bytes: u64) -> Place {
        place(&self.on_card, address, bytes)
    }

    pub fn on_host(&self, start: *mut u8, bytes: u64) -> Place {
        place(&self.pinned, start.addr() as u64, bytes)
    }
}

fn place(buffers: &BTreeMap<u64, Buffer>, at: u64, bytes: u64) -> Place {
    let last = buffers.range(..=at).next_back();
    let found = last.filter(|(start, buffer)| at - **start + bytes <= buffer.bytes);
    let (start, buffer) = found.expect("a copy stays within one allocation");
    Place {
        buffer: buffer.handle,
        offset: at - start,
        incoherent: buffer.incoherent.then_some(buffer.memory),
    }
}
