//! Finds the directory and the repository that the command was started in.

use std::env;
use std::path::PathBuf;

use super::Repository;
use crate::exit::{Failure, Result};

pub(crate) fn current_dir() -> Result<PathBuf> {
    env::current_dir().map_err(|cause| Failure::usage(format!("cannot use the current directory: {cause}")))
}

/// The repository of the current directory, if there is one, and git to read it with.
pub(crate) fn current_repository() -> Option<Repository> {
    Repository::around(&current_dir().ok()?).ok().flatten()
}

/// The folder whose `.remuda.toml` applies when no repository is named.
pub(crate) fn current_root() -> Option<PathBuf> {
    current_repository().map(|repository| repository.root).or_else(|| current_dir().ok())
}
