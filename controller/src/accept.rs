//! The loop that both ports accept connections with.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

/// Accepting fails when descriptors run out, and would spin if tried again at once.
const BACKOFF: Duration = Duration::from_millis(100);

/// Handles each connection on a task of its own, until `stop`. Past `limit` at once, new ones wait in
/// the kernel's backlog.
pub(crate) async fn accept_each<C, Accepting, Handling>(
    stop: &CancellationToken,
    limit: usize,
    accept: impl Fn() -> Accepting,
    handle_connection: impl Fn(C) -> Handling,
) where
    Accepting: Future<Output = io::Result<C>>,
    Handling: Future<Output = ()> + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(limit));
    let next = || async { (permits.clone().acquire_owned().await, accept().await) };
    while let Some((permit, accepted)) = stop.run_until_cancelled(next()).await {
        match accepted {
            Ok(connection) => {
                let handling = stop.clone().run_until_cancelled_owned(handle_connection(connection));
                tokio::spawn(async move {
                    handling.await;
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(BACKOFF).await;
            }
        }
    }
}
