//! An open card, with the features that the shaders use and no others.

use std::ops::Deref;

use ash::{ext, khr, vk};

use super::Error;
use super::card::Physical;
use super::error::Named;
use super::instance::Instance;

pub struct Device {
    handle: ash::Device,
    pub physical: Physical,
    pub instance: Instance,
}

impl Device {
    pub fn new(instance: Instance, physical: Physical) -> Result<Self, Error> {
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(physical.queue_family)
            .queue_priorities(&[0.5])];
        let mut features_1_1 =
            vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut features_1_2 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true);
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default()
            .shader_integer_dot_product(true);
        let extensions = [
            (physical.has_dot, khr::shader_integer_dot_product::NAME),
            (physical.has_budget, ext::memory_budget::NAME),
        ];
        let extensions = extensions.iter().filter(|(wanted, _)| *wanted);
        let extensions: Vec<_> = extensions.map(|(_, name)| name.as_ptr()).collect();
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut features_1_1)
            .push_next(&mut features_1_2);
        if physical.has_dot {
            info = info.push_next(&mut dot);
        }
        // SAFETY: the card offers all that is asked for, and all that `info` points to is live.
        let handle = unsafe { instance.create_device(physical.handle, &info, None) };
        Ok(Self {
            handle: handle.named("vkCreateDevice")?,
            physical,
            instance,
        })
    }
}

impl Deref for Device {
    type Target = ash::Device;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made on it held a reference to it, and so has gone.
        unsafe { self.handle.destroy_device(None) }
    }
}
