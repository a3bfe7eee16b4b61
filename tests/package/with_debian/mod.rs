//! What can be checked of the units, the package and the crates without booting anything.

mod contents;
mod crates;
mod with_arm;
