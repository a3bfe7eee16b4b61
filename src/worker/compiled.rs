//! Keeping a card's compiled kernels on disk, so that its next worker starts at once.

use std::env;
use std::path::{Path, PathBuf};

use pilotlight_kernels::gpu::{Api, Gpu};
use pilotlight_kernels::vulkan::shader_code;

use super::protocol::{MESA_CACHE, Setup};
use crate::host::VulkanCache;

/// Where this worker and its driver keep them. The daemon cannot tell, since `worker.wrapper` may
/// change the environment.
pub fn folders(setup: &Setup) -> Vec<PathBuf> {
    let Setup::Gpu { card, cache, .. } = setup else {
        return Vec::new();
    };
    let path_in = |variable| {
        let value = env::var_os(variable).filter(|it| !it.is_empty());
        value.map(PathBuf::from)
    };
    let drivers_own = match card.api() {
        Api::Cuda => path_in("CUDA_CACHE_PATH").or_else(|| Some(path_in("HOME")?.join(".nv"))),
        Api::Vulkan => path_in(MESA_CACHE),
    };
    cache.iter().cloned().chain(drivers_own).collect()
}

pub struct Compiled(VulkanCache);

impl Compiled {
    /// Gives the card what an earlier worker left in the folder.
    pub fn restore(folder: &Path, gpu: &Gpu) -> Self {
        let name = format!("{}.pipelines", gpu.card().uuid);
        let file = VulkanCache::new(folder, &name, shader_code());
        if let Some(compiled) = file.read() {
            // SAFETY: the checksum shows that it is what `save` wrote.
            unsafe { gpu.restore_compiled(&compiled) }
        }
        Self(file)
    }

    /// If that fails, the next worker only takes some seconds longer.
    pub fn save(&self, gpu: &Gpu) {
        if let Some(compiled) = gpu.take_compiled() {
            let _ = self.0.write(&compiled);
        }
    }
}
