//! Running one turn of a provider's CLI: this layer joins a process, a dialect and a spend guard.
//!
//! [`run`] starts the CLI, again if need be, and writes the report. [`watch`] follows one run of it.
//! [`gated`] is what differs for a turn that goes through the gateway.

mod gated;
mod question;
mod request;
mod run;
mod schema;
mod session_folders;
#[cfg(test)]
mod tests;
mod usage_logs;
mod watch;

use std::path::Path;
use std::sync::Arc;

pub(crate) use self::request::{Clocks, Control, Identity, Progress, Session, TurnReport, TurnRequest};
use self::session_folders::SessionFolders;
use crate::exec::Runner;

/// Runs turns. Dropping one of its futures kills whatever that had started.
pub(crate) struct Supervisor {
    pub(crate) runner: Arc<Runner>,
    session_folders: SessionFolders,
}

impl Supervisor {
    /// The supervisor owns the folder `origins` in `state_dir`.
    pub(crate) fn new(runner: Arc<Runner>, state_dir: &Path) -> Self {
        Self { runner, session_folders: SessionFolders::new(state_dir.join("origins")) }
    }

    /// Forgets old sessions. It blocks.
    pub(crate) fn sweep(&self) {
        self.session_folders.sweep();
    }
}
