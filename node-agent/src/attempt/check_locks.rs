//! Letting a failed check run again alone. Checks of one repository may need the same port, file or
//! database, and then fail only because they ran together.
//!
//! The locks are files, since several node agents may share a host.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use remuda_common::content::sha256;
use remuda_system::files::{create_private_folder, own_folder_in};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const POLL: Duration = Duration::from_millis(25);
/// Names share 4,096 locks, which bounds the files. Two that meet only wait for each other.
const NAME_DIGITS: usize = 3;

pub(crate) struct CheckLocks {
    folder: PathBuf,
    /// Tells this fleet's repositories from another's.
    fleet: String,
}

#[derive(Clone, Copy)]
pub(super) enum LockMode {
    Shared,
    Exclusive,
}

/// Unlocks when dropped. Closing would not do: a child between fork and exec shares the lock.
pub(super) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl CheckLocks {
    /// `shared` is the host's temporary folder, for a node that may have neighbours.
    pub(crate) fn new(state_dir: &Path, shared: Option<&Path>, fleet: String) -> Self {
        let shared = shared.and_then(|temporary| own_folder_in(temporary, "remuda-check-locks"));
        Self { folder: shared.unwrap_or_else(|| state_dir.join("check-locks")), fleet }
    }

    /// `None` if the lock cannot be had within `patience`. The checks then go ahead without it.
    pub(super) async fn take(
        &self,
        name: &str,
        mode: LockMode,
        patience: Duration,
        cancel: &CancellationToken,
    ) -> Option<Lock> {
        let name = &sha256(format!("{} {name}", self.fleet).as_bytes())[..NAME_DIGITS];
        let take = async {
            // Whoever waits to be alone holds the gate, so that no newcomer can keep it waiting.
            let _gate = self.wait_for(&format!("{name}.gate"), File::try_lock).await?;
            match mode {
                LockMode::Shared => self.wait_for(name, File::try_lock_shared).await,
                LockMode::Exclusive => self.wait_for(name, File::try_lock).await,
            }
        };
        cancel.run_until_cancelled(timeout(patience, take)).await?.ok()?
    }

    async fn wait_for(&self, name: &str, try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<Lock> {
        create_private_folder(&self.folder).ok()?;
        let file = File::options().read(true).append(true).create(true).open(self.folder.join(name)).ok()?;
        loop {
            match try_lock(&file) {
                Ok(()) => return Some(Lock(file)),
                Err(TryLockError::WouldBlock) => sleep(POLL).await,
                Err(TryLockError::Error(_)) => return None,
            }
        }
    }
}
