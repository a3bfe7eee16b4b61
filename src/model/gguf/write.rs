//! Writes a GGUF file, version 3, in one pass and without holding any tensor in memory.

use std::collections::VecDeque;
use std::io::{self, Write};

use pilotlight_kernels::Format;

use super::tensor_type::number_of;
use super::{Metadata, Value};

/// The alignment that readers assume when a file names none.
const ALIGNMENT: u64 = 32;

// The numbers of value types.
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const LIST: u32 = 9;
const I64: u32 = 11;

/// A tensor that is yet to be written.
pub struct NewTensor {
    pub name: String,
    pub format: Format,
    /// Sizes, the fastest-varying first. That one is a whole number of blocks.
    pub shape: Vec<u64>,
}

impl NewTensor {
    pub fn bytes(&self) -> u64 {
        let blocks = self.shape.iter().product::<u64>() / self.format.block_values() as u64;
        blocks * self.format.block_bytes() as u64
    }
}

/// A file whose header is written, and which now takes the tensors' bytes in order.
pub struct Writer<W> {
    output: W,
    position: u64,
    /// Bytes still due for each tensor that is not complete.
    due: VecDeque<u64>,
}

impl<W: Write> Writer<W> {
    pub fn start(output: W, metadata: &Metadata, tensors: &[&NewTensor]) -> io::Result<Self> {
        let mut writer = Self {
            output,
            position: 0,
            due: tensors.iter().map(|tensor| tensor.bytes()).collect(),
        };
        writer.put(b"GGUF")?;
        writer.u32(3)?;
        writer.u64(tensors.len() as u64)?;
        writer.u64(metadata.iter().count() as u64)?;
        for (key, value) in metadata.iter() {
            writer.text(key)?;
            writer.value(value)?;
        }
        let mut offset = 0;
        for tensor in tensors {
            writer.text(&tensor.name)?;
            writer.u32(tensor.shape.len() as u32)?;
            tensor.shape.iter().try_for_each(|size| writer.u64(*size))?;
            let number = number_of(tensor.format);
            writer.u32(number.ok_or_else(|| misuse("a format has no number in GGUF"))?)?;
            writer.u64(offset)?;
            offset += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        writer.pad()?;
        Ok(writer)
    }

    /// Adds to the first tensor that is not complete.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let left = self
            .due
            .pop_front()
            .and_then(|due| due.checked_sub(bytes.len() as u64))
            .ok_or_else(|| misuse("a tensor got more bytes than its shape holds"))?;
        self.put(bytes)?;
        if left == 0 {
            return self.pad();
        }
        self.due.push_front(left);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.due.is_empty() {
            return Err(misuse("a tensor got fewer bytes than its shape holds"));
        }
        self.output.flush()
    }

    /// Numbers get the widths that llama.cpp insists on: `u32` alone, and `i32` in a list.
    fn value(&mut self, value: &Value) -> io::Result<()> {
        match value {
            Value::Integer(number) => match u32::try_from(*number) {
                Ok(number) => self.typed(U32, &number.to_le_bytes()),
                Err(_) => self.typed(I64, &number.to_le_bytes()),
            },
            Value::Float(number) => self.typed(F32, &number.to_le_bytes()),
            Value::Bool(flag) => self.typed(BOOL, &[u8::from(*flag)]),
            Value::Text(text) => {
                self.u32(TEXT)?;
                self.text(text)
            }
            Value::Integers(list) => self.list(I32, list, |writer, number| {
                let number = i32::try_from(*number).map_err(io::Error::other)?;
                writer.put(&number.to_le_bytes())
            }),
            Value::Floats(list) => self.list(F32, list, |writer, number| {
                writer.put(&number.to_le_bytes())
            }),
            Value::Texts(list) => self.list(TEXT, list, |writer, text| writer.text(text)),
        }
    }

    fn typed(&mut self, kind: u32, bytes: &[u8]) -> io::Result<()> {
        self.u32(kind)?;
        self.put(bytes)
    }

    fn list<T>(
        &mut self,
        kind: u32,
        items: &[T],
        write_item: impl Fn(&mut Self, &T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.u32(LIST)?;
        self.u32(kind)?;
        self.u64(items.len() as u64)?;
        items.iter().try_for_each(|item| write_item(self, item))
    }

    fn text(&mut self, text: &str) -> io::Result<()> {
        self.u64(text.len() as u64)?;
        self.put(text.as_bytes())
    }

    fn u32(&mut self, number: u32) -> io::Result<()> {
        self.put(&number.to_le_bytes())
    }

    fn u64(&mut self, number: u64) -> io::Result<()> {
        self.put(&number.to_le_bytes())
    }

    fn pad(&mut self) -> io::Result<()> {
        let padding = self.position.next_multiple_of(ALIGNMENT) - self.position;
        self.put(&[0; ALIGNMENT as usize][..padding as usize])
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len() as u64;
        self.output.write_all(bytes)
    }
}

fn misuse(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::model::gguf::Gguf;

    fn tensor(name: &str, format: Format, shape: &[u64]) -> NewTensor {
        NewTensor {
            name: name.to_owned(),
            format,
            shape: shape.to_vec(),
        }
    }

    #[test]
    fn the_reader_finds_every_value_and_tensor() {
        let values = [
            Value::Integer(7),
            Value::Integer(-1),
            Value::Float(0.5),
            Value::Bool(true),
            Value::Text("größe".into()),
            Value::Integers(vec![1, -2]),
            Value::Floats(vec![1.5]),
            Value::Texts(vec!["a".into(), String::new()]),
        ];
        let mut metadata = Metadata::default();
        for (index, value) in values.iter().enumerate() {
            metadata.insert(format!("key{index}"), value.clone());
        }
        let odd = tensor("odd", Format::F16, &[3]);
        let blocks = tensor("blocks", Format::Q8_0, &[32, 2]);
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::start(file.as_file(), &metadata, &[&odd, &blocks]).unwrap();
        for bytes in [&[1; 6][..], &[2; 34], &[3; 34]] {
            writer.append(bytes).unwrap();
        }
        writer.finish().unwrap();

        let model = Gguf::open(file.path()).unwrap();
        assert!(model.metadata.iter().map(|(_, value)| value).eq(&values));
        let blocks = &model.tensors["blocks"];
        assert_eq!(blocks.shape, [32, 2]);
        assert_eq!(blocks.offset, model.tensors["odd"].offset + 32);
        let mut bytes = [0; 68];
        model.files[0]
            .read_exact_at(&mut bytes, blocks.offset)
            .unwrap();
        assert_eq!(bytes[..], [[2; 34], [3; 34]].concat());
    }

    #[test]
    fn a_tensor_takes_exactly_its_size() {
        let norm = tensor("norm", Format::F32, &[2]);
        let start = || Writer::start(io::sink(), &Metadata::default(), &[&norm]).unwrap();
        assert!(start().append(&[0; 9]).is_err());
        let mut short = start();
        short.append(&[0; 7]).unwrap();
        assert!(short.finish().is_err());
    }
}
