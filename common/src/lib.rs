//! The vocabulary that Remuda's controller and node agent share.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the
//! gRPC API in `remuda-proto`.

#![forbid(unsafe_code)]

pub mod binding;
pub mod config;
pub mod content;
pub mod duration;
pub mod failure;
pub mod limits;
pub mod money;
pub mod prices;
pub mod signal;
#[doc(hidden)]
pub mod stored_key;
pub mod telemetry;
pub mod text;
pub mod transport;
pub mod usage;
pub mod wire;
