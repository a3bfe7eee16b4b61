//! Compiled kernels. The driver compiles only those that a model needs.

use std::collections::HashMap;
use std::rc::Rc;

use ash::vk;

use super::Error;
use super::device::Device;
use super::error::Named;
use super::shaders::source_of;
use crate::gpu::kernel::Kernel;

/// The push constants of `block.glsl`: the first block of a dispatch and the whole launch's grid, each
/// with half of the address of its arguments. There are no descriptors, since RADV would keep one with
/// an offset on the far side of a slow bus.
pub type Launch = [[u32; 4]; 2];

pub struct Pipelines {
    device: Rc<Device>,
    /// All pipelines share it.
    pub layout: vk::PipelineLayout,
    cache: vk::PipelineCache,
    /// Its size when it was last restored or taken.
    known_bytes: usize,
    /// Whether anything has been compiled since.
    compiled: bool,
    by_kernel: HashMap<Kernel, vk::Pipeline>,
}

impl Pipelines {
    pub fn new(device: &Rc<Device>) -> Result<Self, Error> {
        let mut made = Self {
            device: Rc::clone(device),
            layout: vk::PipelineLayout::null(),
            cache: vk::PipelineCache::null(),
            known_bytes: 0,
            compiled: false,
            by_kernel: HashMap::new(),
        };
        let pushed = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(size_of::<Launch>() as u32)];
        // SAFETY: all that the infos point to is live.
        unsafe {
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
            made.layout =
                (device.create_pipeline_layout(&info, None)).named("vkCreatePipelineLayout")?;
            let info = vk::PipelineCacheCreateInfo::default();
            made.cache =
                (device.create_pipeline_cache(&info, None)).named("vkCreatePipelineCache")?;
        }
        Ok(made)
    }

    pub fn get(&self, kernel: Kernel) -> Option<vk::Pipeline> {
        self.by_kernel.get(&kernel).copied()
    }

    pub fn compile(&mut self, kernel: Kernel) -> Result<(), Error> {
        let (code, constants) = source_of(kernel);
        let words = code.as_chunks().0.iter();
        let words: Vec<_> = words.map(|word| u32::from_le_bytes(*word)).collect();
        let entries = (0..constants.len() as u32).map(|id| vk::SpecializationMapEntry {
            constant_id: id,
            offset: 4 * id,
            size: 4,
        });
        let entries: Vec<_> = entries.collect();
        let specialization = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&constants));
        let info = vk::ShaderModuleCreateInfo::default().code(&words);
        // SAFETY: the SPIR-V has been validated, and uses only features that the device was made with.
        let made = unsafe {
            let module =
                (self.device.create_shader_module(&info, None)).named("vkCreateShaderModule")?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(module)
                .name(c"main")
                .specialization_info(&specialization);
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage)
                .layout(self.layout);
            let made = (self.device).create_compute_pipelines(self.cache, &[info], None);
            self.device.destroy_shader_module(module, None);
            made
        };
        let made = made.map_err(|(_, result)| Error::of("vkCreateComputePipelines", result))?;
        self.by_kernel.insert(kernel, made[0]);
        self.compiled = true;
        Ok(())
    }

    /// The cache, if it has grown.
    pub fn take_cache(&mut self) -> Option<Vec<u8>> {
        std::mem::take(&mut self.compiled).then_some(())?;
        // SAFETY: the cache is live.
        let bytes = unsafe { self.device.get_pipeline_cache_data(self.cache) }.ok()?;
        (std::mem::replace(&mut self.known_bytes, bytes.len()) != bytes.len()).then_some(bytes)
    }

    /// # Safety
    /// `bytes` must be what [`Self::take_cache`] once gave.
    pub unsafe fn restore_cache(&mut self, bytes: &[u8]) {
        let info = vk::PipelineCacheCreateInfo::default().initial_data(bytes);
        // SAFETY: the caller vouches for the bytes, and no pipeline needs the cache that it came from.
        unsafe {
            if let Ok(cache) = self.device.create_pipeline_cache(&info, None) {
                let old = std::mem::replace(&mut self.cache, cache);
                self.device.destroy_pipeline_cache(old, None);
                self.known_bytes = bytes.len();
            }
        }
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: the queue has been waited for. Any handle may be null.
        unsafe {
            for pipeline in self.by_kernel.values() {
                self.device.destroy_pipeline(*pipeline, None);
            }
            self.device.destroy_pipeline_cache(self.cache, None);
            self.device.destroy_pipeline_layout(self.layout, None);
        }
    }
}
