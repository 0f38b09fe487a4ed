//! Removing ended runs, their events and their blobs once they are older than the retention period.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use super::Shared;
use crate::engine::{Clock, Handle};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_hours(1);
/// A blob is stored before anything names it, so one that nothing names gets this long.
const BLOB_GRACE: Duration = Duration::from_hours(24);
/// Lets a command that only wants an answer be gone before any sweeping starts.
const FIRST_SWEEP: Duration = Duration::from_secs(5);

pub(super) async fn sweep(shared: Arc<Shared>, engine: Handle, clock: Clock) {
    let interval = (shared.options.config.controller.retention / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
    tokio::time::sleep(FIRST_SWEEP.min(interval)).await;
    loop {
        if let Err(error) = sweep_once(&shared, &engine, clock).await {
            tracing::warn!("cannot remove old runs: {}", error.message());
        }
        tokio::time::sleep(interval).await;
    }
}

async fn sweep_once(shared: &Shared, engine: &Handle, clock: Clock) -> Result<(), Status> {
    let cutoff = clock.now().before(shared.options.config.controller.retention);
    let delivered = crate::webhooks::delivered_through(shared).await?;
    // In small transactions, so that the scheduler is never kept waiting for long.
    loop {
        let deletions = shared.store.expired(cutoff, delivered).await?;
        if deletions.is_empty() {
            return Ok(shared.store.sweep_blobs(clock.now().before(BLOB_GRACE)).await?);
        }
        engine.call(|term| term.writes.extend(deletions)).await?;
    }
}
