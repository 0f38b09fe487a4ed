//! A private directory for one job's files, made only if the job needs one.

use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::failure::Failure;
use remuda_system::files::{create_private_folder, grant_to_owner, is_executable};

use crate::disk::disk_failure;

/// Removed when dropped.
pub(crate) struct Scratch {
    id: u64,
    path: PathBuf,
    exists: bool,
}

impl Scratch {
    pub(super) fn under(root: &Path) -> Self {
        let id = fastrand::u64(..);
        Self { id, path: root.join(format!("{id:016x}")), exists: false }
    }

    pub(super) fn name(&self) -> String {
        format!("{:016x}", self.id)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn create(&mut self) -> Result<&Path, Failure> {
        if !self.exists {
            create_private_folder(&self.path).map_err(disk_failure)?;
            self.exists = true;
        }
        Ok(&self.path)
    }

    /// Writes `file`, which lies in this directory.
    pub(crate) fn write(&mut self, file: &Path, content: &str) -> Result<(), Failure> {
        self.create()?;
        fs::write(file, content).map_err(disk_failure)
    }

    /// Writes a script, and gives its path if it can be run from here.
    pub(crate) fn install(&mut self, name: &str, script: &str) -> Option<PathBuf> {
        let path = self.path.join(name);
        self.write(&path, script).ok()?;
        grant_to_owner(&path, 0o700);
        is_executable(&path).then_some(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.exists {
            // Whatever resists is removed when the node next starts.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}
