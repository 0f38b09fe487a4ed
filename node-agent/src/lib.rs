//! Remuda's node agent: workspaces and supervised provider turns.

mod dialect;
pub mod platform;
pub mod provider;
pub mod shim;
pub mod turn;
