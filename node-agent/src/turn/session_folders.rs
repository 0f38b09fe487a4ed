//! Where sessions began, for a CLI that would resume one there whatever directory it is started in.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use remuda_common::content::sha256;

const RETENTION: Duration = Duration::from_hours(30 * 24);

/// One file per session, named by the digest of its id, which holds its directory.
pub(super) struct SessionFolders(PathBuf);

impl SessionFolders {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self(directory)
    }

    /// Forgets the sessions that no turn has used for a month. It blocks.
    pub(super) fn sweep(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = entry.metadata().ok().and_then(|about| about.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age > RETENTION) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn file(&self, session: &str) -> PathBuf {
        self.0.join(sha256(session.as_bytes()))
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

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_session_is_stored_under_a_name_that_no_build_changes_until_it_is_old() {
        let folder = tempfile::tempdir().unwrap();
        let folders = SessionFolders::new(folder.path().to_owned());
        ["abc", "recent"].into_iter().for_each(|session| folders.note(session, Path::new("/work")));
        let file = folder.path().join("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
        fs::File::open(file).unwrap().set_modified(SystemTime::now() - 2 * RETENTION).unwrap();
        folders.sweep();
        let known = ["abc", "recent"].map(|session| folders.began_in(session, Path::new("/work")));
        assert_eq!(known, [None, Some(true)]);
    }
}
