//! Each way to install Pilotlight, and the installed service under a real systemd.

#![cfg(test)]

#[path = "../arm/mod.rs"]
mod arm;
mod pages;
mod run;
mod with_debian;
mod with_systemd;

// These belong to other suites, which use more of them.
#[allow(dead_code)]
#[path = "../pull/hub.rs"]
mod hub;
#[allow(dead_code)]
#[path = "../daemon/quantize.rs"]
mod quantize;
#[allow(dead_code)]
#[path = "../daemon/tiny.rs"]
mod tiny;
