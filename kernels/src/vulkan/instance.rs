//! The loader, and with it every driver that is installed.

use std::ops::Deref;

use ash::vk;

use super::Error;

pub struct Instance {
    handle: ash::Instance,
    /// Keeps the loader's library open.
    _entry: ash::Entry,
}

impl Instance {
    pub fn new() -> Result<Self, Error> {
        // SAFETY: loading the loader runs its initialisers, which ask nothing of us.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| Error::NoLoader)?;
        let application = vk::ApplicationInfo::default()
            .application_name(c"Pilotlight")
            .api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: all that `info` points to is live.
        match unsafe { entry.create_instance(&info, None) } {
            Ok(handle) => Ok(Self {
                handle,
                _entry: entry,
            }),
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => Err(Error::NoDriver),
            Err(result) => Err(Error::of("vkCreateInstance", result)),
        }
    }

    pub fn physical_devices(&self) -> Result<Vec<vk::PhysicalDevice>, Error> {
        // SAFETY: the instance is live.
        match unsafe { self.enumerate_physical_devices() } {
            // So the loader says that none of its drivers has a device.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Ok(Vec::new()),
            found => found.map_err(|result| Error::of("vkEnumeratePhysicalDevices", result)),
        }
    }
}

impl Deref for Instance {
    type Target = ash::Instance;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a device owns the instance that it was made from, and has been destroyed by now.
        unsafe { self.handle.destroy_instance(None) }
    }
}
