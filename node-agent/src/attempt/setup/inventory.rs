//! Noticing that installed packages have changed. One that a turn has edited, added or removed by hand is
//! so in nobody's clone, and must not be what a check passes on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

use remuda_common::content::sha256;
use remuda_common::failure::Failure;
use remuda_common::project::Ecosystem;

use crate::disk::off_thread;
use crate::workspace::{Checkout, files};

/// The only hidden folders that hold packages. Tools keep their caches in the others.
const HIDDEN_PACKAGES: [&str; 2] = [".pnpm", ".bin"];

/// Folders that one installation fills, and that it mends only if all of them are gone.
pub(super) struct Packages {
    pub(super) ecosystem: Ecosystem,
    pub(super) folders: Vec<PathBuf>,
    tools: PathBuf,
}

impl Packages {
    pub(super) fn all_in(checkout: &Checkout) -> Vec<Self> {
        let groups = checkout.package_folders().into_iter();
        groups
            .map(|(ecosystem, folders)| Self { ecosystem, folders, tools: checkout.tools.clone() })
            .collect()
    }

    /// Records what is in each folder. Without `replaces`, a folder that has a record keeps it.
    pub(super) async fn record(self, replaces: bool) -> Result<(), Failure> {
        off_thread(move || {
            fs::create_dir_all(&self.tools)?;
            for folder in &self.folders {
                let record = record_of(&self.tools, folder);
                if !files::is_real_directory(folder) {
                    files::remove(&record)?;
                } else if replaces || !record.exists() {
                    files::write_afresh(&record, &stamp(folder))?;
                }
            }
            Ok(())
        })
        .await
    }

    pub(super) fn forget(&self) -> io::Result<()> {
        self.folders.iter().try_for_each(|folder| forget(&self.tools, folder))
    }

    /// Removes the recorded folders if any of them has changed, and gives them.
    pub(super) async fn discard_if_changed(self) -> Result<Vec<PathBuf>, Failure> {
        off_thread(move || {
            let recorded = |folder: &PathBuf| files::read_small(&record_of(&self.tools, folder), 64);
            let has_changed = |folder| recorded(folder).is_some_and(|was| was != stamp(folder).as_bytes());
            if !self.folders.iter().any(has_changed) {
                return Ok(Vec::new());
            }
            // A link that the turn put on the way could lead to the packages of another checkout.
            let is_ours =
                |folder: &&PathBuf| recorded(folder).is_some() && files::is_reachable(Path::new("/"), folder);
            let ours: Vec<_> = self.folders.iter().filter(is_ours).cloned().collect();
            ours.iter().try_for_each(|folder| files::remove(folder))?;
            self.forget().map(|()| ours)
        })
        .await
    }
}

pub(super) fn forget(tools: &Path, folder: &Path) -> io::Result<()> {
    files::remove(&record_of(tools, folder))
}

fn record_of(tools: &Path, folder: &Path) -> PathBuf {
    tools.join(format!("inventory-{:.16}", sha256(folder.as_os_str().as_encoded_bytes())))
}

/// Changes with the name, size or time of any package's file.
fn stamp(folder: &Path) -> String {
    let is_package = |path: &Path| {
        let inside = path.strip_prefix(folder).unwrap_or(path);
        let top = inside.iter().next().unwrap_or_default().to_string_lossy();
        (!top.starts_with('.') || HIDDEN_PACKAGES.contains(&&*top))
            && !inside.iter().any(|part| part == "__pycache__")
    };
    let entries = files::descendants(folder).filter(|(path, about)| !about.is_dir() && is_package(path));
    let hashes = entries.map(|(path, about)| {
        let mut hasher = DefaultHasher::new();
        (path, about.len(), about.modified().ok()).hash(&mut hasher);
        hasher.finish()
    });
    // A sum, since a folder is listed in no fixed order.
    hashes.fold(0, u64::wrapping_add).to_string()
}
