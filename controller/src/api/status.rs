//! Gives each error of the layers below the API its gRPC status.

use tonic::{Code, Status};

use crate::engine::EngineError;
use crate::scheduler::Refusal;
use crate::store::StoreError;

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
