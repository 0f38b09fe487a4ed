//! Whether this controller leads or stands by. Both ports look here to learn where a call should go.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::access::Certificates;
use crate::api::Service;
use crate::engine::Handle;
use crate::store::Addresses;

#[derive(Clone)]
pub(crate) enum ControllerRole {
    /// No leader is known, as during an election.
    Undecided,
    /// Another controller leads, at these addresses.
    Standby(Addresses),
    Leader(Arc<Leader>),
}

/// The services of one term, which is one unbroken period as the leader.
pub(crate) struct Leader {
    pub engine: Handle,
    /// The whole gRPC API, behind its guard.
    pub service: Service,
    pub certificates: Option<Certificates>,
    /// Every connection closes with the term, so that nodes reconcile with the next.
    pub over: CancellationToken,
}
