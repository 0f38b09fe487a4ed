//! Remuda's controller: plans, scheduling, budgets and the API.
//!
//! This crate serves the `remuda` binary and is versioned with it. Programs should use the gRPC API
//! in `remuda-proto`.

#![forbid(unsafe_code)]

mod accept;
mod access;
mod api;
mod bad_request;
mod clock;
mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod http;
mod link;
mod metrics;
mod model;
mod overview;
mod plan;
mod prompt;
mod role;
mod scheduler;
mod server;
#[doc(hidden)]
pub mod simulation;
mod store;
mod submission;
mod succession;
mod templates;
mod view;
mod webhooks;

pub use self::access::TlsOptions;
pub use self::server::{Controller, Credentials, Error, Listen, Options};
pub use self::store::{BackupSummary, Database, StoreError};
pub use self::templates::check_override;
