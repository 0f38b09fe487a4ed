//! Makes the `INVALID_ARGUMENT` status that names the field at fault.

use remuda_common::wire::Malformed;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// `problem` reads on from the field's name, as in "`name` is empty".
pub(crate) fn invalid(field: &str, problem: impl Into<String>) -> Status {
    malformed(Malformed::new(field, problem))
}

pub(crate) fn malformed(error: Malformed) -> Status {
    violation(&error.field, error.to_string())
}

/// For a message that names its place in the user's words rather than by its field.
pub(crate) fn violation(field: &str, message: String) -> Status {
    Status::with_error_details(
        Code::InvalidArgument,
        &message,
        ErrorDetails::with_bad_request_violation(field, &message),
    )
}
