//! What each API's drivers need of the process that loads them.

use std::env;
use std::path::PathBuf;

use pilotlight_kernels::gpu::Api;

use crate::config;
use crate::host::VulkanCache;
use crate::worker::protocol::MESA_CACHE;

pub fn vulkan_cache() -> Option<PathBuf> {
    config::cache_folder().map(|caches| VulkanCache::folder_in(&caches))
}

/// The variables to set for a worker. But for the last, the user's own settings stand.
pub fn environment(api: Api) -> Vec<(&'static str, &'static str)> {
    if api == Api::Cuda {
        return Vec::new();
    }
    let mut variables = vec![
        // Layers that load themselves are for games and desktops. Mesa's own, which orders the cards,
        // looks for a display, and older loaders know only its own switch.
        ("VK_LOADER_LAYERS_DISABLE", "~implicit~"),
        ("NODEVICE_SELECT", "1"),
        // The pipeline cache holds all that the drivers' own would, and a confined worker could not
        // write those.
        ("__GL_SHADER_DISK_CACHE", "0"),
    ];
    if env::var_os(MESA_CACHE).is_none_or(|it| it.is_empty()) {
        variables.push(("MESA_SHADER_CACHE_DISABLE", "true"));
    }
    variables.retain(|(name, _)| env::var_os(name).is_none());
    // A Mesa that was built without memfd makes its unnamed files here, and crashes if it cannot.
    variables.push(("XDG_RUNTIME_DIR", "/dev/shm"));
    variables
}
