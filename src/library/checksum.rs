//! The two checksums that the Hub publishes.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// A checksum, in lower-case hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Checksum {
    /// Of a large file's contents.
    Sha256(String),
    /// The id that git gives a small file.
    GitBlob(String),
}

impl Checksum {
    /// False for the asterisks that a gated repo shows to those without access.
    pub fn is_known(&self) -> bool {
        let (Self::Sha256(hex) | Self::GitBlob(hex)) = self;
        matches!(hex.len(), 40 | 64) && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// Starts a checksum of the same kind, for a file of this size.
    pub fn hasher(&self, bytes: u64) -> Hasher {
        match self {
            Self::Sha256(_) => Hasher::sha256(),
            Self::GitBlob(_) => Hasher::GitBlob(Sha1::new_with_prefix(format!("blob {bytes}\0"))),
        }
    }
}

pub enum Hasher {
    Sha256(Sha256),
    GitBlob(Sha1),
}

impl Hasher {
    pub fn sha256() -> Self {
        Self::Sha256(Sha256::new())
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::GitBlob(hasher) => hasher.update(bytes),
        }
    }

    /// Takes in all of `input`, telling `progress` the count so far, and returns the count.
    pub fn read(&mut self, mut input: impl Read, mut progress: impl FnMut(u64)) -> io::Result<u64> {
        let mut buffer = vec![0; 1 << 20];
        let mut done = 0;
        loop {
            let count = input.read(&mut buffer)?;
            if count == 0 {
                return Ok(done);
            }
            self.update(&buffer[..count]);
            done += count as u64;
            progress(done);
        }
    }

    pub fn finish(self) -> Checksum {
        match self {
            Self::Sha256(hasher) => Checksum::Sha256(hex(&hasher.finalize())),
            Self::GitBlob(hasher) => Checksum::GitBlob(hex(&hasher.finalize())),
        }
    }
}

/// Sixteen hexadecimal digits that stand for these parts.
pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part);
        hasher.update([0]);
    }
    hex(&hasher.finalize()[..8])
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_are_those_of_sha256sum_and_git_hash_object() {
        let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let blob = "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f";
        for expected in [
            Checksum::Sha256(sha256.into()),
            Checksum::GitBlob(blob.into()),
        ] {
            let mut hasher = expected.hasher(3);
            assert_eq!(hasher.read(&b"abc"[..], |_| {}).unwrap(), 3);
            assert_eq!(hasher.finish(), expected);
        }
    }
}
