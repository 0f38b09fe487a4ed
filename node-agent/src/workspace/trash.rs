//! Folders on their way out. Moving one here is quick; removing it costs as much as making it did.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use remuda_system::files::disk_of;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::files;
use crate::disk::off_thread;

/// Attempts that end together are committed and merged before their trees are removed. The burst
/// is over once none has ended for this long.
const LULL: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Folders that may wait for a lull at once. Any more are removed without waiting.
const MAX_WAITING: usize = 8;
/// With less than this free on the disk, trash is removed at once.
const AMPLE_BYTES: u64 = 8 << 30;

pub(super) struct Trash {
    folder: PathBuf,
    /// How many folders have been moved here. Each is named by its number.
    arrivals: AtomicU64,
    waiting: Semaphore,
}

impl Trash {
    pub(super) fn new(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        // Not from zero, since an earlier agent's folders may still be here.
        let arrivals = fastrand::u64(..1 << 63).into();
        Ok(Self { folder, arrivals, waiting: Semaphore::new(MAX_WAITING) })
    }

    /// Moves `path` here, and gives its new place.
    pub(super) fn take(&self, path: &Path) -> Option<PathBuf> {
        let place = self.folder.join(self.arrivals.fetch_add(1, Ordering::Relaxed).to_string());
        // Renaming can itself need space, and a full disk is when removing matters most.
        fs::rename(path, &place).inspect_err(|_| drop(files::remove(path))).ok().map(|()| place)
    }

    /// Removes what [`Trash::take`] returned, at once if `hurry` is cancelled. Whatever resists is
    /// tried again by the next sweep.
    pub(super) async fn remove(&self, place: PathBuf, hurry: &CancellationToken) {
        if self.has_ample_room()
            && let Ok(_waiting) = self.waiting.try_acquire()
        {
            hurry.run_until_cancelled(timeout(LONGEST_WAIT, self.lull())).await;
        }
        let _ = off_thread(move || files::remove(&place)).await;
    }

    /// Removes everything. It blocks.
    pub(super) fn sweep(&self) {
        files::children(&self.folder).for_each(|path| drop(files::remove(&path)));
    }

    pub(super) fn has_ample_room(&self) -> bool {
        disk_of(&self.folder).is_ok_and(|disk| disk.available_bytes >= AMPLE_BYTES)
    }

    async fn lull(&self) {
        loop {
            let before = self.arrivals.load(Ordering::Relaxed);
            sleep(LULL).await;
            if self.arrivals.load(Ordering::Relaxed) == before {
                return;
            }
        }
    }
}
