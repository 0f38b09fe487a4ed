//! Where sessions began, for a CLI that would resume one there whatever directory it is started in.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::meter::fingerprint;

const RETENTION: Duration = Duration::from_hours(30 * 24);

/// One file per session, which holds its directory.
pub(super) struct Origins(PathBuf);

impl Origins {
    pub(super) fn open(directory: PathBuf) -> Self {
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let age = entry.metadata().ok().and_then(|about| about.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age > RETENTION) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Self(directory)
    }

    fn file(&self, session: &str) -> PathBuf {
        self.0.join(format!("{:016x}", fingerprint(session)))
    }

    pub(super) fn note(&self, session: &str, directory: &Path) {
        let directory = directory.as_os_str().as_encoded_bytes();
        let _ = fs::create_dir_all(&self.0).and_then(|()| fs::write(self.file(session), directory));
    }

    /// `None` for a session that did not begin on this node.
    pub(super) fn began_in(&self, session: &str, directory: &Path) -> Option<bool> {
        Some(fs::read(self.file(session)).ok()? == directory.as_os_str().as_encoded_bytes())
    }
}
