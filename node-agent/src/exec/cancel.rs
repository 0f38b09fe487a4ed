//! Ending a process from outside.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// The two things that end a process early: a cancel, and the end of the node's lease.
#[derive(Clone)]
pub(crate) struct CancelScope {
    pub(crate) token: CancellationToken,
    /// When the lease ends, as an [`uptime`](super::uptime). If its sender goes, the last value stands.
    pub(crate) lease: watch::Receiver<Duration>,
}

impl CancelScope {
    #[cfg(test)]
    pub(crate) fn cancel(&self) {
        self.token.cancel();
    }
}

impl Default for CancelScope {
    /// A scope that is not cancelled, with a lease that never ends.
    fn default() -> Self {
        Self { token: CancellationToken::new(), lease: watch::channel(Duration::MAX).1 }
    }
}
