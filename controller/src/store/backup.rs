//! Copies a SQLite store and its blobs while a controller may be using them.

use std::fs::{self, File};
use std::path::Path;

use super::blobs::{files_in, folder_beside};
use super::sqlite::{open, private_file, version};
use super::{Database, StoreError, pending_migrations};

pub(super) fn back_up(path: &Path, folder: &Path) -> Result<(), StoreError> {
    if !path.is_file() {
        return Err(StoreError::Unusable(format!(
            "there is no database at {}; name it with --state-dir or --database",
            path.display()
        )));
    }
    let source = open(path)?;
    drop(pending_migrations(version(&source)?)?);
    let copy = folder.join(Database::FILE_NAME);
    if copy.exists() {
        return Err(StoreError::Unusable(format!("{} exists; name a new folder", copy.display())));
    }
    // Blobs go before and after the snapshot: one is stored before any row names it, and removed only
    // after the last such row, so between them the two passes catch every blob that the snapshot names.
    let partial = copy.with_added_extension("partial");
    private_file(&partial)?.set_len(0)?;
    copy_blobs(&folder_beside(path), &folder_beside(&copy))?;
    source.execute("VACUUM INTO $1", [partial.to_string_lossy()])?;
    copy_blobs(&folder_beside(path), &folder_beside(&copy))?;
    File::open(&partial)?.sync_all()?;
    fs::rename(&partial, &copy)?;
    Ok(File::open(folder)?.sync_all()?)
}

fn copy_blobs(from: &Path, to: &Path) -> Result<(), StoreError> {
    for (project, sha256, path) in files_in(from)? {
        let copy = to.join(project).join(sha256);
        if copy.exists() {
            continue;
        }
        // Retention may take a blob meanwhile, which only means that no run names it.
        let Ok(mut blob) = File::open(path) else { continue };
        let partial = copy.with_added_extension("partial");
        let mut file = private_file(&partial)?;
        file.set_len(0)?;
        std::io::copy(&mut blob, &mut file)?;
        file.sync_all()?;
        fs::rename(partial, copy)?;
    }
    Ok(())
}
