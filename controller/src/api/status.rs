//! Gives each error of the layers below the API its gRPC status.

use tonic::{Code, Status};

use crate::access::LookupError;
use crate::bad_request::violation;
use crate::engine::EngineError;
use crate::scheduler::Refusal;
use crate::store::StoreError;
use crate::submission::SubmitError;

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

impl From<EngineError> for Status {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::TermOver => Self::unavailable(error.to_string()),
            EngineError::Store(error) => error.into(),
        }
    }
}

impl From<LookupError> for Status {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::NoSuchRun(_) => Self::not_found(error.to_string()),
            LookupError::Store(error) => error.into(),
        }
    }
}

impl From<SubmitError> for Status {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Invalid { field, message } => violation(&field, message),
            SubmitError::NotFound(message) => Self::not_found(message),
            SubmitError::KeyReused(message) => Self::already_exists(message),
            SubmitError::WrongState(message) => Self::failed_precondition(message),
            SubmitError::Contended => Self::unavailable(error.to_string()),
            SubmitError::Internal(message) => Self::internal(message),
            SubmitError::Refused(refusal) => refusal.into(),
            SubmitError::Lookup(error) => error.into(),
            SubmitError::Engine(error) => error.into(),
            SubmitError::Store(error) => error.into(),
        }
    }
}
