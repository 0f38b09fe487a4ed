//! Where sessions began, for a CLI that would resume one there whatever directory it is started in.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::meter::fingerprint;

const RETENTION: Duration = Duration::from_hours(30 * 24);

/// One empty file per session and directory. Losing one only costs a fork of that session.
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

    fn marker(&self, session: &str, directory: &Path) -> PathBuf {
        self.0.join(format!("{:016x}", fingerprint(&format!("{session} {}", directory.display()))))
    }

    pub(super) fn note(&self, session: &str, directory: &Path) {
        let _ = fs::create_dir_all(&self.0).and_then(|()| fs::write(self.marker(session, directory), ""));
    }

    pub(super) fn began_in(&self, session: &str, directory: &Path) -> bool {
        self.marker(session, directory).exists()
    }
}
