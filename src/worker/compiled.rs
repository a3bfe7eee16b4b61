//! Keeping a card's compiled kernels on disk, so that its next worker starts at once.

use std::path::Path;

use pilotlight_kernels::gpu::Gpu;
use pilotlight_kernels::vulkan::shader_code;

use crate::host::VulkanCache;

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
