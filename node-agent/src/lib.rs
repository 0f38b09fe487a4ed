//! Remuda's node agent: workspaces and supervised provider turns.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the gRPC API
//! in `remuda-proto`.

mod access;
mod activity;
mod agent;
mod attempt;
mod dialect;
mod disk;
mod exec;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gateway;
mod lines;
mod link;
mod notes;
pub mod provider;
mod random;
mod spend;
mod spool;
#[cfg(test)]
mod testing;
mod transfer;
mod turn;
mod vendor;
mod workspace;

pub use self::agent::{Node, NodeError, NodeOptions};
pub use self::exec::UnsupportedPlatform;

/// The process that stands between the agent and each turn, and cleans up after it.
pub mod shim {
    pub use crate::exec::enter_shim as enter;
}

/// The node's pure parts, for the workspace's own simulation. They are no promise to anyone else.
#[doc(hidden)]
pub mod simulation {
    pub use crate::link::{Action, Input, Link, Recovered, failed};
    pub use crate::spend::{
        Answer, Charge, Decision, Decisions, Demand, Extras, Guard, Permit, Reading, RequestSize,
        Reservations, Stage, Tariff, Ticket, Tier, Verdict, wanted,
    };
}
