//! Remuda's node agent: workspaces and supervised provider turns.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the gRPC API
//! in `remuda-proto`.

mod agent;
mod attempt;
mod dialect;
mod disk;
#[doc(hidden)]
pub mod link;
#[doc(hidden)]
pub mod platform;
pub mod provider;
pub mod shim;
mod spool;
#[doc(hidden)]
pub mod turn;
mod workspace;

pub use self::agent::{Node, NodeError, NodeOptions};
