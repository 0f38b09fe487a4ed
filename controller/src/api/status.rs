//! Errors as gRPC statuses.

use remuda_common::wire::Malformed;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::scheduler::Refusal;
use crate::store::StoreError;

/// `problem` reads on from the field's name, as in "`name` is empty".
pub(crate) fn invalid(field: &str, problem: impl Into<String>) -> Status {
    malformed(Malformed::new(field, problem))
}

pub(super) fn malformed(error: Malformed) -> Status {
    violation(&error.field, error.to_string())
}

/// For a message that names its place in the user's terms rather than by its field.
pub(super) fn violation(field: &str, message: String) -> Status {
    Status::with_error_details(
        Code::InvalidArgument,
        &message,
        ErrorDetails::with_bad_request_violation(field, &message),
    )
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Ended | Refusal::WrongState(_) => Code::FailedPrecondition,
            Refusal::NotFound(_) => Code::NotFound,
            Refusal::Taken(_) => Code::AlreadyExists,
            Refusal::Full(_) => Code::ResourceExhausted,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::Full => Code::ResourceExhausted,
            StoreError::Unavailable(_) => Code::Unavailable,
            StoreError::Newer { .. } | StoreError::InUse(_) | StoreError::Unusable(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
