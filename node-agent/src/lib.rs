//! Remuda's node agent: workspaces and supervised provider turns.

mod agent;
mod attempt;
mod dialect;
#[doc(hidden)]
pub mod link;
pub mod platform;
pub mod provider;
pub mod shim;
mod spool;
pub mod turn;
mod workspace;

pub use self::agent::{Node, NodeError, NodeOptions};
