//! The package on a Debian 12 with a real systemd. Each test boots a container of its own.

mod faults;
mod lifecycle;
mod machine;
mod sandbox;
mod settings;
