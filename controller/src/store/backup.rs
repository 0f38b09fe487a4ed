//! Copies a SQLite store and its blobs while a controller may be using them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use remuda_system::files::{sync_file, sync_folder};

use super::blobs::{files_in, folder_beside};
use super::sqlite::{open, private_file, version};
use super::{Database, StoreError, pending_migrations};

/// What a backup is of, and what it holds.
#[doc(hidden)]
pub struct BackupSummary {
    pub source: PathBuf,
    pub runs: u32,
    pub unfinished_runs: u32,
    pub blobs: usize,
    pub last_event: Option<jiff::Timestamp>,
}

fn summarize(source: &Path, copy: &Path) -> Result<BackupSummary, StoreError> {
    let count = "SELECT count(*), count(*) FILTER (WHERE closed_at = 0), (SELECT max(at) FROM events) FROM run_states";
    let read = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get(1)?, row.get::<_, Option<i64>>(2)?));
    let (runs, unfinished_runs, last_event) = open(copy)?.query_row(count, [], read)?;
    Ok(BackupSummary {
        source: source.to_owned(),
        runs,
        unfinished_runs,
        blobs: files_in(&folder_beside(copy))?.len(),
        last_event: last_event.and_then(|at| jiff::Timestamp::from_millisecond(at).ok()),
    })
}

pub(super) fn back_up(path: &Path, folder: &Path) -> Result<BackupSummary, StoreError> {
    if !path.is_file() {
        return Err(StoreError::Unusable(format!(
            "there is no database at {}; name it with --state-dir or --database",
            path.display()
        )));
    }
    let source = open(path)?;
    let found = version(&source)?;
    drop(pending_migrations(found)?);
    if found == 0 {
        return Err(StoreError::Unusable(format!(
            "{} holds no store, so nothing was copied",
            path.display()
        )));
    }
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
    sync_file(&partial)?;
    fs::rename(&partial, &copy)?;
    sync_folder(folder)?;
    summarize(path, &copy)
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
