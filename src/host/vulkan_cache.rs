//! What is slow to find out about a Vulkan card, kept for the next start. Any of it may be deleted,
//! and none of it is missed if it cannot be written.
//!
//! A file is a checksum of 16 bytes and then its contents. The checksum also covers the format and a
//! key, which names all that the contents depend on. So what is stale reads as what is damaged does.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use xxhash_rust::xxh3::Xxh3;

const FORMAT: u8 = 1;
/// All kernels together compile to a few megabytes.
const MAX_BYTES: u64 = 256 << 20;

/// One file.
pub struct VulkanCache {
    path: PathBuf,
    key: Xxh3,
}

impl VulkanCache {
    /// The folder of all such files, given the user's for caches.
    pub fn folder_in(caches: &Path) -> PathBuf {
        caches.join("vulkan")
    }

    pub fn new<'a>(folder: &Path, name: &str, key: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Xxh3::new();
        hasher.update(&[FORMAT]);
        key.into_iter().for_each(|part| hasher.update(part));
        Self {
            path: folder.join(name),
            key: hasher,
        }
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let (file, mut bytes) = (File::open(&self.path).ok()?, Vec::new());
        file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        let (checksum, contents) = bytes.split_first_chunk()?;
        (*checksum == self.checksum(contents)).then(|| contents.to_vec())
    }

    pub fn age(&self) -> Option<Duration> {
        self.path.metadata().ok()?.modified().ok()?.elapsed().ok()
    }

    /// Two writers at once may spoil it, and the checksum then shows that.
    pub fn write(&self, contents: &[u8]) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = self.path.with_added_extension("new");
        fs::write(&draft, [&self.checksum(contents), contents].concat())?;
        fs::rename(draft, &self.path)
    }

    fn checksum(&self, contents: &[u8]) -> [u8; 16] {
        let mut hasher = self.key.clone();
        hasher.update(contents);
        hasher.digest128().to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_whole_and_of_the_same_key_is_read() {
        let caches = tempfile::tempdir().unwrap();
        let folder = VulkanCache::folder_in(caches.path());
        let file = |key: &str| VulkanCache::new(&folder, "card", [key.as_bytes()]);
        assert_eq!(file("a").read(), None);
        file("a").write(b"kernels").unwrap();
        assert_eq!(file("a").read().unwrap(), b"kernels");
        assert_eq!(file("b").read(), None);

        let whole = fs::read(folder.join("card")).unwrap();
        for length in 0..whole.len() {
            fs::write(folder.join("card"), &whole[..length]).unwrap();
            assert_eq!(file("a").read(), None);
        }
    }
}
