//! Model files, and the architectures that turn one into a `Program`.

mod error;
pub mod gguf;

pub use error::{ModelError, Problem};
