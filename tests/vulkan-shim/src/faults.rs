//! The calls that fail on request, or are traced.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use ash::vk;

use crate::disguise::card_of;
use crate::real;
use crate::settings::{has_fault, trace};

/// The last that was opened. A worker opens only one.
static CARD: AtomicUsize = AtomicUsize::new(0);

fn is(fault: &str) -> bool {
    has_fault(CARD.load(Ordering::Relaxed), fault)
}

pub unsafe extern "system" fn create_device(
    physical: vk::PhysicalDevice,
    info: *const vk::DeviceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    device: *mut vk::Device,
) -> vk::Result {
    CARD.store(card_of(physical), Ordering::Relaxed);
    if is("lost") {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    unsafe { real!(vkCreateDevice: vk::PFN_vkCreateDevice)(physical, info, allocator, device) }
}

/// With `wrong-dot`, dot products take one side for unsigned.
pub unsafe extern "system" fn create_shader_module(
    device: vk::Device,
    info: *const vk::ShaderModuleCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    module: *mut vk::ShaderModule,
) -> vk::Result {
    const HEADER_WORDS: usize = 5;
    const SIGNED_DOT: u32 = 4450;
    const MIXED_DOT: u32 = 4452;
    let mut code =
        unsafe { std::slice::from_raw_parts((*info).p_code, (*info).code_size / 4) }.to_vec();
    let (mut at, wrong) = (HEADER_WORDS, is("wrong-dot"));
    while let Some(word) = code.get_mut(at) {
        if *word & 0xffff == SIGNED_DOT {
            trace("dot product");
            *word += if wrong { MIXED_DOT - SIGNED_DOT } else { 0 };
        }
        at += (*word >> 16) as usize;
    }
    let info = vk::ShaderModuleCreateInfo::default().code(&code);
    unsafe {
        real!(vkCreateShaderModule: vk::PFN_vkCreateShaderModule)(device, &info, allocator, module)
    }
}

pub unsafe extern "system" fn create_pipeline_cache(
    device: vk::Device,
    info: *const vk::PipelineCacheCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    cache: *mut vk::PipelineCache,
) -> vk::Result {
    unsafe {
        if (*info).initial_data_size > 0 {
            trace("restored cache");
        }
        real!(vkCreatePipelineCache: vk::PFN_vkCreatePipelineCache)(device, info, allocator, cache)
    }
}

pub unsafe extern "system" fn begin(
    buffer: vk::CommandBuffer,
    info: *const vk::CommandBufferBeginInfo,
) -> vk::Result {
    trace("recording");
    unsafe { real!(vkBeginCommandBuffer: vk::PFN_vkBeginCommandBuffer)(buffer, info) }
}

/// With `unfenced`, barriers are dropped, which shows that the validation layer would notice.
pub unsafe extern "system" fn barrier(
    buffer: vk::CommandBuffer,
    before: vk::PipelineStageFlags,
    after: vk::PipelineStageFlags,
    flags: vk::DependencyFlags,
    count: u32,
    barriers: *const vk::MemoryBarrier,
    buffer_count: u32,
    of_buffers: *const vk::BufferMemoryBarrier,
    image_count: u32,
    of_images: *const vk::ImageMemoryBarrier,
) {
    if is("unfenced") {
        return;
    }
    unsafe {
        real!(vkCmdPipelineBarrier: vk::PFN_vkCmdPipelineBarrier)(
            buffer,
            before,
            after,
            flags,
            count,
            barriers,
            buffer_count,
            of_buffers,
            image_count,
            of_images,
        );
    }
}

pub unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::SubmitInfo,
    fence: vk::Fence,
) -> vk::Result {
    trace("submission");
    let mut infos = unsafe { std::slice::from_raw_parts(infos, count as usize) }.to_vec();
    // As after a reset under RADV: the work is not done, and its semaphore is signalled all the same.
    if is("dropped") {
        infos
            .iter_mut()
            .for_each(|info| info.command_buffer_count = 0);
    }
    unsafe { real!(vkQueueSubmit: vk::PFN_vkQueueSubmit)(queue, count, infos.as_ptr(), fence) }
}

pub unsafe extern "system" fn wait(
    device: vk::Device,
    info: *const vk::SemaphoreWaitInfo,
    timeout: u64,
) -> vk::Result {
    if is("slow") {
        sleep(Duration::from_millis(200));
    }
    while is("hang") {
        sleep(Duration::from_millis(20));
    }
    let result =
        unsafe { real!(vkWaitSemaphores: vk::PFN_vkWaitSemaphores)(device, info, timeout) };
    if is("lost") {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    result
}
