//! Reads safetensors files: eight bytes of length, a JSON table of tensors, and their values.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use serde::Deserialize;

use super::ImportError;
use crate::api::excerpt;
use crate::library::error::{PullError, StoreError};
use crate::library::listing::RemoteFile;

const MAX_TABLE_BYTES: u64 = 16 << 20;
const MAX_TENSORS: usize = 1 << 16;

type Decode = fn(&[u8], &mut Vec<f32>);

/// The tensors in all of a model's files.
pub struct Weights<'a> {
    repo: &'a str,
    files: Vec<(PathBuf, File)>,
    tensors: BTreeMap<String, Stored>,
}

#[derive(Deserialize)]
struct Stored {
    dtype: String,
    /// The slowest-varying size first.
    shape: Vec<u64>,
    /// From the end of the table, until [`Weights::add`] makes them from the start of the file.
    data_offsets: [u64; 2],
    #[serde(skip)]
    file: usize,
}

/// One tensor, read a row at a time.
pub struct Rows<'a> {
    path: &'a Path,
    file: &'a File,
    start: u64,
    decode: Decode,
    bytes: Vec<u8>,
    values: Vec<f32>,
}

impl<'a> Weights<'a> {
    pub fn open(repo: &'a str, folder: &Path, files: &[RemoteFile]) -> Result<Self, PullError> {
        let mut weights = Self {
            repo,
            files: Vec::new(),
            tensors: BTreeMap::new(),
        };
        files
            .iter()
            .try_for_each(|file| weights.add(folder, file))?;
        Ok(weights)
    }

    fn add(&mut self, folder: &Path, remote: &RemoteFile) -> Result<(), PullError> {
        let malformed = |why: &str| ImportError::malformed(&remote.path, why).of(self.repo);
        let path = folder.join(&remote.path);
        let failed = StoreError::at(&path);
        let file = File::open(&path).map_err(failed)?;
        let after_length = (remote.bytes.checked_sub(8)).ok_or_else(|| malformed("it is empty"))?;
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0).map_err(failed)?;
        let length = u64::from_le_bytes(length);
        if length > after_length.min(MAX_TABLE_BYTES) {
            return Err(malformed("it does not start with a table of tensors"));
        }
        let mut table = vec![0; length as usize];
        file.read_exact_at(&mut table, 8).map_err(failed)?;
        let table: BTreeMap<String, serde_json::Value> =
            serde_json::from_slice(&table).map_err(|error| malformed(&error.to_string()))?;
        if self.tensors.len() + table.len() > MAX_TENSORS {
            return Err(malformed("it has too many tensors"));
        }
        for (name, entry) in table.into_iter().filter(|(name, _)| name != "__metadata__") {
            let mut stored = Stored::deserialize(entry)
                .map_err(|error| malformed(&format!("{name}: {error}")))?;
            let [start, end] = stored.data_offsets;
            if start > end || end > after_length - length {
                return Err(malformed(&format!("{name} lies outside it")));
            }
            stored.data_offsets = [start, end].map(|offset| 8 + length + offset);
            stored.file = self.files.len();
            if self.tensors.insert(name.clone(), stored).is_some() {
                return Err(malformed(&format!("{name} is in another file too")));
            }
        }
        self.files.push((path.clone(), file));
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Opens a tensor that must have this shape, the fastest-varying size first.
    pub fn rows(&self, name: &str, shape: &[u64]) -> Result<Rows<'_>, PullError> {
        let stored = (self.tensors.get(name)).ok_or_else(|| self.fault(name, "is missing"))?;
        let (value_bytes, decode): (u64, Decode) = match stored.dtype.as_str() {
            "F32" => (4, |bytes, values| decode(bytes, values, f32::from_le_bytes)),
            "F16" => (2, |bytes, values| {
                decode(bytes, values, |value| f16::from_le_bytes(value).to_f32());
            }),
            "BF16" => (2, |bytes, values| {
                decode(bytes, values, |value| bf16::from_le_bytes(value).to_f32());
            }),
            other => {
                let why = format!("is stored as {}, not BF16, F16 or F32", excerpt(other));
                return Err(self.fault(name, &why));
            }
        };
        let wanted: Vec<u64> = shape.iter().rev().copied().collect();
        if stored.shape != wanted {
            let found = excerpt(&format!("{:?}", stored.shape));
            let why = format!("has the shape {found}, where config.json implies {wanted:?}");
            return Err(self.fault(name, &why));
        }
        let [start, end] = stored.data_offsets;
        if end - start != shape.iter().product::<u64>() * value_bytes {
            return Err(self.fault(name, "has more or fewer bytes than its shape holds"));
        }
        let (path, file) = &self.files[stored.file];
        Ok(Rows {
            path,
            file,
            start,
            decode,
            bytes: vec![0; (shape[0] * value_bytes) as usize],
            values: Vec::new(),
        })
    }

    pub fn fault(&self, tensor: &str, why: &str) -> PullError {
        let (tensor, why) = (tensor.to_owned(), why.to_owned());
        ImportError::Tensor { tensor, why }.of(self.repo)
    }
}

impl Rows<'_> {
    pub fn read(&mut self, row: u64) -> Result<&[f32], StoreError> {
        let offset = self.start + row * self.bytes.len() as u64;
        let read = self.file.read_exact_at(&mut self.bytes, offset);
        read.map_err(StoreError::at(self.path))?;
        (self.decode)(&self.bytes, &mut self.values);
        Ok(&self.values)
    }
}

fn decode<const N: usize>(bytes: &[u8], values: &mut Vec<f32>, one: impl Fn([u8; N]) -> f32) {
    values.clear();
    values.extend(bytes.as_chunks().0.iter().map(|value| one(*value)));
}
