//! The files that a step changed. An agent chooses their names, so only callers who may read content see
//! them.

use serde::{Deserialize, Serialize};

use super::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Changes {
    /// Existing tests first, since the list is cut short.
    pub listed: Vec<FileChange>,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileChange {
    pub path: String,
    pub kind: ChangeKind,
    /// It was there before, and is a test or configures the tests.
    #[serde(default, skip_serializing_if = "is_default")]
    pub existing_test: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

impl ChangeKind {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Modified => "edited",
            Self::Deleted => "deleted",
        }
    }
}
