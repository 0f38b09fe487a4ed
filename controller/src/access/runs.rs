//! Finds a run on behalf of a caller.

use remuda_common::text::excerpt;

use super::Caller;
use crate::store::{RunSummary, Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("there is no run {0:?}; `remuda status` lists them")]
    NoSuchRun(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Caller {
    /// A run of a project that the caller may not see looks the same as one that does not exist.
    pub(crate) async fn visible_run(&self, store: &Store, id: &str) -> Result<RunSummary, LookupError> {
        let found = store.run(id).await?.filter(|run| self.sees(&run.spec.project));
        found.ok_or_else(|| LookupError::NoSuchRun(excerpt(id).to_string()))
    }
}
