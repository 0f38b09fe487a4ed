//! Remuda's node agent: workspaces and supervised provider turns.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the gRPC API
//! in `remuda-proto`.

mod agent;
mod attempt;
mod dialect;
mod disk;
mod link;
mod notes;
mod platform;
pub mod provider;
pub mod shim;
mod spool;
mod turn;
mod workspace;

pub use self::agent::{Node, NodeError, NodeOptions};
pub use self::platform::UnsupportedPlatform;

/// The node's pure parts, for the workspace's own simulation. They are no promise to anyone else.
#[doc(hidden)]
pub mod simulation {
    pub use crate::link::{Action, Input, Link, Recovered, failed};
    pub use crate::turn::allowance::may_go_on;
}
