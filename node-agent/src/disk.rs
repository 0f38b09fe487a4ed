//! File operations as an attempt meets them: off the runtime's threads, and failing by category.

use std::io;

use remuda_common::failure::{Category, Cause, Failure};

pub(crate) fn disk_failure(error: io::Error) -> Failure {
    tracing::warn!(%error, "a file operation failed");
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Failure::because(Category::Workspace, Cause::DiskFull)
        }
        _ => Category::Workspace.into(),
    }
}

/// Runs file operations that can be slow away from the runtime's threads.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)))
        .map_err(disk_failure)
}
