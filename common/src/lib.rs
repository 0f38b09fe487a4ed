//! The vocabulary that Remuda's controller and node agent share.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the
//! gRPC API in `remuda-proto`.

#![forbid(unsafe_code)]

pub mod binding;
#[doc(hidden)]
pub mod branch;
#[doc(hidden)]
pub mod checkout_paths;
pub mod config;
pub mod content;
pub mod duration;
pub mod failure;
#[doc(hidden)]
pub mod git;
#[doc(hidden)]
pub mod hosts;
pub mod limits;
#[doc(hidden)]
pub mod marks;
pub mod money;
#[doc(hidden)]
pub mod note;
pub mod prices;
#[doc(hidden)]
pub mod project;
#[doc(hidden)]
pub mod shell;
pub mod signal;
#[doc(hidden)]
pub mod spend_total;
#[doc(hidden)]
pub mod stored_key;
pub mod telemetry;
pub mod text;
pub mod transport;
pub mod usage;
#[doc(hidden)]
pub mod variables;
pub mod wire;
