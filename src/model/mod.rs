//! Model files, and the architectures that turn one into a `Program`.

mod builder;
mod error;
pub mod gguf;
mod llama;

use pilotlight_kernels::Program;

use crate::api::excerpt;
use builder::Builder;
pub use error::{ModelError, Problem};
use gguf::{Gguf, Metadata};

/// What a file's architecture makes of it.
pub struct Network {
    pub program: Program,
    /// The context that it was trained for.
    pub trained_context: usize,
}

impl Network {
    pub fn build(file: &Gguf) -> Result<Self, Problem> {
        let architecture = file
            .metadata
            .require("general.architecture", Metadata::text)?;
        let mut builder = Builder::new(file, architecture);
        match architecture {
            "llama" => llama::build(&mut builder)?,
            other => {
                return Err(Problem::Unsupported {
                    what: format!("the architecture \"{}\"", excerpt(other)),
                    remedy: "Use a model of the llama architecture, such as Llama, Mistral 7B or SmolLM2.".into(),
                });
            }
        }
        Ok(Self {
            trained_context: builder.size("context_length")?,
            program: builder.finish()?,
        })
    }
}
