//! The hashes that tie saved state to a model and to tokens.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use pilotlight_kernels::{PAGE_TOKENS, Program, StateSizes};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::policy::ledger::{Maker, Name};
use crate::state::{Piece, Prefix};

/// Raise it when a page or a snapshot is laid out anew, or when the same program and tokens give state
/// that differs by more than rounding. Other rounding is no reason: state belongs to no kernel set.
const STATE_VERSION: u32 = 1;

/// The program has every shape, every constant, and the RoPE scaling that the context has chosen.
pub fn recipe(program: &Program, sizes: StateSizes) -> io::Result<u128> {
    let layout = [PAGE_TOKENS, sizes.lasting, sizes.sliding, sizes.snapshot];
    let all = postcard::to_stdvec(&(STATE_VERSION, layout, program));
    Ok(xxh3_128(&all.map_err(io::Error::other)?))
}

/// Changes with any write to the files, since no program can set `ctime`. The device is left out,
/// because its number may change at a reboot.
pub fn stamp(files: &[Arc<File>]) -> io::Result<u128> {
    let mut hash = Xxh3::new();
    for file in files {
        let it = file.metadata()?;
        let times = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        hash.update(bytemuck::bytes_of(&[it.ino(), it.len()]));
        hash.update(bytemuck::bytes_of(&times));
    }
    Ok(hash.digest128())
}

/// Reads the whole model.
pub fn contents(files: &[Arc<File>]) -> io::Result<u128> {
    let (mut hash, mut buffer) = (Xxh3::new(), vec![0; 1 << 20]);
    for file in files {
        let mut offset = 0;
        while let count @ 1.. = file.read_at(&mut buffer, offset)? {
            hash.update(&buffer[..count]);
            offset += count as u64;
        }
    }
    Ok(hash.digest128())
}

/// Names the files of one prefix. Prefixes that start alike get the same names for those pages.
pub struct Names<'a> {
    prefix: &'a Prefix,
    /// A hash of the maker and of so many whole pages.
    chain: Vec<u128>,
}

fn link(before: u128, words: &[u32]) -> u128 {
    xxh3_128(&[&before.to_le_bytes(), bytemuck::cast_slice(words)].concat())
}

impl<'a> Names<'a> {
    pub fn new(maker: Maker, prefix: &'a Prefix) -> Self {
        let mut chain = vec![xxh3_128(bytemuck::bytes_of(&[
            maker.recipe,
            maker.contents,
        ]))];
        for page in prefix.tokens.chunks_exact(PAGE_TOKENS) {
            chain.push(link(chain[chain.len() - 1], page));
        }
        Self { prefix, chain }
    }

    fn up_to(&self, end: usize) -> u128 {
        let whole = end / PAGE_TOKENS;
        link(
            self.chain[whole],
            &self.prefix.tokens[whole * PAGE_TOKENS..end],
        )
    }

    pub fn piece(&self, piece: &Piece) -> Name {
        link(self.up_to(piece.end), &[piece.kind as u32])
    }

    pub fn record(&self) -> Name {
        self.up_to(self.prefix.tokens.len())
    }
}
