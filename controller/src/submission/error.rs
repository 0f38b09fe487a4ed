//! Why a request does not become a run.

use remuda_common::wire::Malformed;

use crate::access::LookupError;
use crate::engine::EngineError;
use crate::scheduler::Refusal;
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SubmitError {
    /// The request itself is wrong, at `field`.
    #[error("{message}")]
    Invalid { field: String, message: String },
    #[error("{0}")]
    NotFound(String),
    /// Its idempotency key belongs to another request.
    #[error("{0}")]
    KeyReused(String),
    /// Another run stands in its way, or the step that it names is finished.
    #[error("{0}")]
    WrongState(String),
    #[error("the plan's earlier run keeps changing; try again")]
    Contended,
    #[error("{0}")]
    Internal(&'static str),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Lookup(#[from] LookupError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// `problem` reads on from the field's name, as in "`name` is empty".
pub(super) fn invalid(field: &str, problem: impl Into<String>) -> SubmitError {
    malformed(Malformed::new(field, problem))
}

pub(super) fn malformed(error: Malformed) -> SubmitError {
    violation(&error.field, error.to_string())
}

/// For a message that names its place in the user's words rather than by its field.
pub(super) fn violation(field: &str, message: String) -> SubmitError {
    SubmitError::Invalid { field: field.to_owned(), message }
}
