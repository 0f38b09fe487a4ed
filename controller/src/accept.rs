//! The loop that both ports accept connections with.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

/// Accepting fails when descriptors run out, and would spin if tried again at once.
const BACKOFF: Duration = Duration::from_millis(100);

/// Attends to each connection on a task of its own, until `stop`. Past `most` at once, new ones wait in
/// the kernel's backlog.
pub(crate) async fn accept_each<C, Accepting, Attending>(
    stop: &CancellationToken,
    most: usize,
    accept: impl Fn() -> Accepting,
    attend: impl Fn(C) -> Attending,
) where
    Accepting: Future<Output = io::Result<C>>,
    Attending: Future<Output = ()> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(most));
    let next = || async { (places.clone().acquire_owned().await, accept().await) };
    while let Some((place, accepted)) = stop.run_until_cancelled(next()).await {
        match accepted {
            Ok(connection) => {
                let attending = stop.clone().run_until_cancelled_owned(attend(connection));
                tokio::spawn(async move {
                    attending.await;
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(BACKOFF).await;
            }
        }
    }
}
