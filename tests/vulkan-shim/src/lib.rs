//! A `libvulkan.so.1` that passes every call on to the real loader, and changes a few on the way.
//! All shaders still run on lavapipe. `run` sets it up, and `docs/vulkan.md` gives the options.

#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "every function here has the contract of the Vulkan call that it stands for"
)]

mod cache;
mod disguise;
mod faults;
mod settings;

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;

use ash::vk;

/// The loader's function of this name, which takes any instance or device.
macro_rules! real {
    ($name:ident: $type:ty) => {
        std::mem::transmute::<*mut std::ffi::c_void, $type>($crate::symbol(stringify!($name)))
    };
}
use real;

fn symbol(name: &str) -> *mut c_void {
    static LOADER: OnceLock<usize> = OnceLock::new();
    let text = |text: String| CString::new(text).expect("it has no zero");
    let loader = LOADER.get_or_init(|| {
        // Once this library was unloaded, its name would find the real loader.
        unsafe {
            libc::dlopen(
                c"libvulkan.so.1".as_ptr(),
                libc::RTLD_NOW | libc::RTLD_NODELETE,
            )
        };
        let path = text(std::env::var("VULKAN_SHIM_LOADER").expect("`run` sets this"));
        let loader = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_DEEPBIND) };
        assert!(!loader.is_null(), "{path:?} cannot be loaded");
        loader as usize
    });
    let function = unsafe { libc::dlsym(*loader as _, text(name.into()).as_ptr()) };
    assert!(!function.is_null(), "the loader has no {name}");
    function
}

fn own(name: &CStr) -> vk::PFN_vkVoidFunction {
    let function = match name.to_bytes() {
        b"vkGetDeviceProcAddr" => get_device_proc_addr as *const (),
        b"vkCreateInstance" => disguise::create_instance as _,
        b"vkEnumerateDeviceExtensionProperties" => disguise::extensions as _,
        b"vkGetPhysicalDeviceProperties" => disguise::properties as _,
        b"vkGetPhysicalDeviceProperties2" => disguise::properties2 as _,
        b"vkGetPhysicalDeviceMemoryProperties" => disguise::memory as _,
        b"vkGetPhysicalDeviceMemoryProperties2" => disguise::memory2 as _,
        b"vkAllocateMemory" => disguise::allocate as _,
        b"vkFreeMemory" => disguise::free as _,
        b"vkMapMemory" => cache::map as _,
        b"vkFlushMappedMemoryRanges" => cache::flush as _,
        b"vkInvalidateMappedMemoryRanges" => cache::invalidate as _,
        b"vkCreateDevice" => faults::create_device as _,
        b"vkCreateShaderModule" => faults::create_shader_module as _,
        b"vkCreatePipelineCache" => faults::create_pipeline_cache as _,
        b"vkBeginCommandBuffer" => faults::begin as _,
        b"vkCmdPipelineBarrier" => faults::barrier as _,
        b"vkQueueSubmit" => faults::submit as _,
        b"vkWaitSemaphores" => faults::wait as _,
        _ => return None,
    };
    unsafe { std::mem::transmute::<*const (), vk::PFN_vkVoidFunction>(function) }
}

#[unsafe(export_name = "vkGetInstanceProcAddr")]
unsafe extern "system" fn get_instance_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    unsafe {
        own(CStr::from_ptr(name))
            .or_else(|| real!(vkGetInstanceProcAddr: vk::PFN_vkGetInstanceProcAddr)(instance, name))
    }
}

unsafe extern "system" fn get_device_proc_addr(
    device: vk::Device,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    unsafe {
        own(CStr::from_ptr(name))
            .or_else(|| real!(vkGetDeviceProcAddr: vk::PFN_vkGetDeviceProcAddr)(device, name))
    }
}
