//! How shaders are given their arguments.
//!
//! Those are longer than the 128 bytes of push constants that every card has. So each command buffer
//! starts by writing the arguments of its launches into one uniform buffer on the card, where a shader
//! reads them without crossing the bus.

use std::rc::Rc;

use ash::vk;

use super::Error;
use super::device::Device;
use super::error::Named;
use super::memory::{Buffer, Use};
use super::pipelines::{ARGUMENTS, Pipelines};

/// As much as `vkCmdUpdateBuffer` takes.
pub const ALL_ARGUMENT_BYTES: usize = 65_536;
/// No kernel's struct is longer.
pub const ARGUMENT_BYTES: usize = 256;

pub struct Bindings {
    device: Rc<Device>,
    pub arguments: Buffer,
    pool: vk::DescriptorPool,
    pub set: vk::DescriptorSet,
    /// It belongs to the pipelines.
    pub layout: vk::PipelineLayout,
}

impl Bindings {
    pub fn new(device: &Rc<Device>, pipelines: &Pipelines) -> Result<Self, Error> {
        let mut made = Self {
            device: Rc::clone(device),
            arguments: Buffer::new(device, ALL_ARGUMENT_BYTES as u64, Use::Arguments)?,
            pool: vk::DescriptorPool::null(),
            set: vk::DescriptorSet::null(),
            layout: pipelines.layout,
        };
        let sizes = [vk::DescriptorPoolSize::default()
            .ty(ARGUMENTS)
            .descriptor_count(1)];
        let buffers = [vk::DescriptorBufferInfo::default()
            .buffer(made.arguments.handle)
            .range(ARGUMENT_BYTES as u64)];
        let set_layouts = [pipelines.set_layout];
        // SAFETY: each info points only to the arrays above, and to handles that are live.
        unsafe {
            let info = vk::DescriptorPoolCreateInfo::default()
                .max_sets(1)
                .pool_sizes(&sizes);
            made.pool =
                (device.create_descriptor_pool(&info, None)).named("vkCreateDescriptorPool")?;
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(made.pool)
                .set_layouts(&set_layouts);
            made.set =
                (device.allocate_descriptor_sets(&info)).named("vkAllocateDescriptorSets")?[0];
            let write = vk::WriteDescriptorSet::default()
                .dst_set(made.set)
                .descriptor_type(ARGUMENTS)
                .buffer_info(&buffers);
            device.update_descriptor_sets(&[write], &[]);
        }
        Ok(made)
    }
}

impl Drop for Bindings {
    fn drop(&mut self) {
        // SAFETY: the queue has been waited for. The handle may be null.
        unsafe { self.device.destroy_descriptor_pool(self.pool, None) }
    }
}
