//! The signals that ask a command to stop.

use remuda_system::process::StopSignals;

use crate::exit::{Failure, Result};

pub(super) struct Stop(StopSignals);

impl Stop {
    /// From here on, these signals no longer end the process by themselves.
    pub(super) fn listen() -> Result<Self> {
        StopSignals::listen().map(Self).map_err(Failure::failed)
    }

    pub(super) async fn asked(&mut self) {
        self.0.next().await;
    }
}
