//! The numbers that GGUF gives to tensor types.

use pilotlight_kernels::Format;

const SUPPORTED: [(u32, Format); 11] = [
    (0, Format::F32),
    (1, Format::F16),
    (2, Format::Q4_0),
    (3, Format::Q4_1),
    (6, Format::Q5_0),
    (7, Format::Q5_1),
    (8, Format::Q8_0),
    (12, Format::Q4_K),
    (13, Format::Q5_K),
    (14, Format::Q6_K),
    (30, Format::BF16),
];

/// Every format that the engine computes.
pub fn formats() -> impl Iterator<Item = Format> {
    SUPPORTED.iter().map(|(_, format)| *format)
}

pub fn number_of(format: Format) -> Option<u32> {
    let (number, _) = SUPPORTED.iter().find(|(_, known)| *known == format)?;
    Some(*number)
}

/// The format with this number, or else the name to refuse it by.
pub fn format_of(number: u32) -> Result<Format, String> {
    if let Some((_, format)) = SUPPORTED.iter().find(|(known, _)| *known == number) {
        return Ok(*format);
    }
    let name = match number {
        9 => "Q8_1",
        10 => "Q2_K",
        11 => "Q3_K",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        20 => "IQ4_NL",
        21 => "IQ3_S",
        22 => "IQ2_S",
        23 => "IQ4_XS",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        _ => return Err(format!("type {number}")),
    };
    Err(name.to_owned())
}
