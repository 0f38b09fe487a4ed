//! Removing ended runs, their events and their blobs once they are older than the retention period.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::engine::{EngineError, Handle};
use crate::store::Store;
use crate::webhooks::Webhooks;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_hours(1);
/// A blob is stored before anything names it, so one that nothing names gets this long.
const BLOB_GRACE: Duration = Duration::from_hours(24);
/// Lets a command that only wants an answer be gone before any sweeping starts.
const FIRST_SWEEP: Duration = Duration::from_secs(5);

pub(super) struct Sweeper {
    pub retention: Duration,
    pub store: Arc<Store>,
    /// An event is kept until every webhook has had it.
    pub webhooks: Arc<Webhooks>,
    pub engine: Handle,
    pub clock: Clock,
}

impl Sweeper {
    pub(super) async fn run(self) {
        let interval = (self.retention / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
        tokio::time::sleep(FIRST_SWEEP.min(interval)).await;
        loop {
            if let Err(error) = self.sweep().await {
                tracing::warn!("cannot remove old runs: {error}");
            }
            tokio::time::sleep(interval).await;
        }
    }

    async fn sweep(&self) -> Result<(), EngineError> {
        let cutoff = self.clock.now().before(self.retention);
        let delivered = self.webhooks.delivered_through().await?;
        // In small transactions, so that the scheduler is never kept waiting for long.
        loop {
            let deletions = self.store.expired(cutoff, delivered).await?;
            if deletions.is_empty() {
                return Ok(self.store.sweep_blobs(self.clock.now().before(BLOB_GRACE)).await?);
            }
            self.engine.store(deletions).await?;
        }
    }
}
