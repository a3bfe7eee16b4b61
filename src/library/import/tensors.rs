//! How each tensor of the GGUF file is made, one row at a time so that memory stays small.

use std::collections::BTreeSet;

use half::f16;
use pilotlight_kernels::Format;

use super::ImportError;
use super::safetensors::Weights;
use crate::api::excerpt;
use crate::library::error::PullError;
use crate::model::gguf::NewTensor;

const Q8_BLOCK: usize = Format::Q8_0.block_values();

pub struct Recipe {
    pub tensor: NewTensor,
    pub origin: Origin,
    /// Whether the model is complete without it.
    pub optional: bool,
}

pub enum Origin {
    /// A tensor of the safetensors, and the size of its heads if their rows are to be interleaved.
    Stored(String, Option<u64>),
    Given(Vec<f32>),
}

impl Recipe {
    /// Names lack their `.weight`. A matrix takes `format`; a vector stays F32.
    pub fn new(name: &str, source: &str, shape: &[u64], format: Format) -> Self {
        let format = match shape {
            [_, _] => format,
            _ => Format::F32,
        };
        Self {
            tensor: NewTensor {
                name: format!("{name}.weight"),
                format,
                shape: shape.to_vec(),
            },
            origin: Origin::Stored(format!("{source}.weight"), None),
            optional: false,
        }
    }

    /// A vector that is computed, not stored.
    pub fn given(name: &str, values: Vec<f32>) -> Self {
        let recipe = Self::new(name, name, &[values.len() as u64], Format::F32);
        Self {
            origin: Origin::Given(values),
            ..recipe
        }
    }

    /// RoPE in transformers pairs value `i` of a head with `i + size / 2`, and in GGUF's `llama`
    /// with its neighbour. Reordering the rows of Q and K turns the one into the other.
    pub fn interleaved(mut self, head_size: u64) -> Self {
        if let Origin::Stored(_, heads) = &mut self.origin {
            *heads = Some(head_size);
        }
        self
    }

    /// Gives `write` the bytes of each row.
    pub fn convert(
        &self,
        weights: &Weights,
        mut write: impl FnMut(&[u8]) -> Result<(), PullError>,
    ) -> Result<(), PullError> {
        let NewTensor {
            name,
            format,
            shape,
        } = &self.tensor;
        let mut bytes = Vec::new();
        let mut put = |source: &str, values: &[f32]| {
            if !encode(values, *format, &mut bytes) {
                let why = format!("has values that are not finite, or too large for {format:?}");
                return Err(weights.fault(source, &why));
            }
            write(&bytes)
        };
        match &self.origin {
            Origin::Given(values) => put(name, values),
            Origin::Stored(source, head_size) => {
                let mut rows = weights.rows(source, shape)?;
                (0..shape[1..].iter().product()).try_for_each(|row| {
                    let row = head_size.map_or(row, |size| source_row(row, size));
                    put(source, rows.read(row)?)
                })
            }
        }
    }
}

/// The recipes to follow for a model with these tensors. A tensor that no recipe uses is an
/// error, since a model without it would compute something else.
pub fn present<'a, 'b>(
    recipes: &'a [Recipe],
    names: impl Iterator<Item = &'b str>,
) -> Result<Vec<&'a Recipe>, ImportError> {
    // Old checkpoints store the RoPE frequencies, which follow from the config.
    let mut unused: BTreeSet<&str> = names.filter(|name| !name.ends_with(".inv_freq")).collect();
    let (found, absent): (Vec<_>, Vec<_>) =
        recipes.iter().partition(|recipe| match &recipe.origin {
            Origin::Stored(source, _) => unused.remove(source.as_str()),
            Origin::Given(_) => true,
        });
    if let Some(name) = unused.first() {
        return Err(ImportError::Unsupported(format!(
            "the tensor {}",
            excerpt(name)
        )));
    }
    match absent
        .iter()
        .find(|recipe| !recipe.optional)
        .map(|recipe| &recipe.origin)
    {
        Some(Origin::Stored(source, _)) => {
            Err(ImportError::Missing(format!("the tensor {source}")))
        }
        _ => Ok(found),
    }
}

fn source_row(row: u64, head_size: u64) -> u64 {
    let within = row % head_size;
    row - within + within / 2 + within % 2 * (head_size / 2)
}

/// Fills `bytes` with a row in `format`. False if that cannot hold the values.
fn encode(values: &[f32], format: Format, bytes: &mut Vec<u8>) -> bool {
    bytes.clear();
    let mut fits = values.iter().all(|value| value.is_finite());
    let mut narrow = |value: f32| {
        let narrow = f16::from_f32(value);
        fits &= narrow.is_finite();
        narrow.to_le_bytes()
    };
    match format {
        Format::Q8_0 => {
            for block in values.as_chunks::<Q8_BLOCK>().0 {
                let scale = block.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
                // Multiplying by the inverse, not dividing, is what gives llama.cpp's very bytes.
                let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
                bytes.extend(narrow(scale));
                bytes.extend(block.map(|value| (value * inverse).round() as i8 as u8));
            }
        }
        Format::F16 => bytes.extend(values.iter().flat_map(|value| narrow(*value))),
        _ => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
    }
    fits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_halves_of_each_head_are_interleaved() {
        let rows: Vec<u64> = (0..12).map(|row| source_row(row, 6)).collect();
        assert_eq!(rows, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
    }

    #[test]
    fn a_q8_block_is_its_scale_and_values_rounded_away_from_zero() {
        let mut values = [0.0; 64];
        values[..4].copy_from_slice(&[-254.0, 1.0, -5.0, 100.0]);
        let mut bytes = Vec::new();
        assert!(encode(&values, Format::Q8_0, &mut bytes));
        // The scale is 2.0, which is 0x4000 in F16.
        assert_eq!(bytes[..6], [0x00, 0x40, -127_i8 as u8, 1, -3_i8 as u8, 50]);
        assert_eq!(bytes[6..], [0; 62]);
    }

    #[test]
    fn values_that_a_format_cannot_hold_are_noticed() {
        let fits = |value, format| encode(&[value; 32], format, &mut Vec::new());
        assert!(!fits(f32::NAN, Format::Q8_0));
        assert!(!fits(1e5, Format::F16));
        assert!(fits(1e5, Format::Q8_0));
    }
}
