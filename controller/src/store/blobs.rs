//! Blobs: files beside a SQLite database, or rows in PostgreSQL, where a standby can reach them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use remuda_common::content::{Blob, Content, Hasher, is_sha256};
use remuda_common::limits::{CHUNK_BYTES, INLINE_BYTES, is_name};
use remuda_system::files::{create_private_folder, read_at, sync_folder};
use tempfile::NamedTempFile;

use super::sql::{Value, sql};
use super::sqlite::blocking;
use super::{Location, Store, StoreError};
use crate::model::Moment;

/// Removes each old upload that no run names, or that a later one of the same blob has replaced.
const SWEEP_ROWS: &str = "
    WITH gone AS (
        DELETE FROM blobs WHERE stored_at < $1 AND (
            NOT EXISTS (SELECT 1 FROM blob_uses u WHERE (u.project, u.sha256) = (blobs.project, blobs.sha256))
            OR EXISTS (SELECT 1 FROM blobs b WHERE (b.project, b.sha256) = (blobs.project, blobs.sha256)
                       AND b.stored_at > blobs.stored_at))
        RETURNING upload)
    DELETE FROM blob_chunks WHERE upload IN (SELECT upload FROM gone)";

pub(super) fn folder_beside(database: &Path) -> PathBuf {
    database.with_added_extension("blobs")
}

/// Every file of every project, finished or not, as project, name and path.
fn entries(folder: &Path) -> io::Result<Vec<(String, String, PathBuf)>> {
    let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut found = Vec::new();
    for project in fs::read_dir(folder).into_iter().flatten() {
        let project = project?;
        for file in fs::read_dir(project.path())? {
            let file = file?;
            found.push((name(&project), name(&file), file.path()));
        }
    }
    Ok(found)
}

/// As [`entries`], for the finished blobs.
pub(super) fn files_in(folder: &Path) -> io::Result<Vec<(String, String, PathBuf)>> {
    Ok(entries(folder)?.into_iter().filter(|(_, name, _)| is_sha256(name)).collect())
}

/// A blob on its way in. Dropped unfinished, it leaves nothing that a sweep does not remove.
pub(crate) struct Upload<'a> {
    store: &'a Store,
    hasher: Hasher,
    sink: Sink,
}

enum Sink {
    File(Arc<NamedTempFile>),
    Rows { upload: String, chunks: usize },
}

/// A blob on its way out.
pub(crate) struct Download<'a> {
    store: &'a Store,
    size: u64,
    source: Source,
    chunks: u64,
}

enum Source {
    File(Arc<File>),
    Rows(String),
}

impl Store {
    pub(crate) async fn upload(&self, project: &str, now: Moment) -> Result<Upload<'_>, StoreError> {
        if !is_name(project) {
            return Err(StoreError::Unusable("a blob needs a valid project".into()));
        }
        let sink = match &self.location {
            Location::Sqlite(database) => {
                let folder = folder_beside(database).join(project);
                let create = move || {
                    create_private_folder(&folder)?;
                    Ok(NamedTempFile::new_in(folder)?)
                };
                Sink::File(Arc::new(blocking(create).await?))
            }
            Location::Postgres(_) => {
                let upload = format!("{:032x}", fastrand::u128(..));
                let insert = "INSERT INTO blobs VALUES ($1, $2, '', 0, $3)";
                self.query(sql!(insert, upload.as_str(), project, now.0)).await?;
                Sink::Rows { upload, chunks: 0 }
            }
        };
        Ok(Upload { store: self, hasher: Hasher::default(), sink })
    }

    pub(crate) async fn download(
        &self,
        project: &str,
        sha256: &str,
    ) -> Result<Option<Download<'_>>, StoreError> {
        if !is_name(project) || !is_sha256(sha256) {
            return Ok(None);
        }
        let found = match &self.location {
            Location::Sqlite(database) => {
                let path = folder_beside(database).join(project).join(sha256);
                blocking(move || match File::open(path) {
                    Ok(file) => Ok(Some((file.metadata()?.len(), Source::File(Arc::new(file))))),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                    Err(error) => Err(error.into()),
                })
                .await?
            }
            Location::Postgres(_) => {
                let select = "SELECT size, upload FROM blobs WHERE project = $1 AND sha256 = $2
                              ORDER BY stored_at DESC LIMIT 1";
                let rows = self.query(sql!(select, project, sha256)).await?;
                match rows.first() {
                    Some(row) => Some((row.number(0)?, Source::Rows(row.text(1)?.to_owned()))),
                    None => None,
                }
            }
        };
        Ok(found.map(|(size, source)| Download { store: self, size, source, chunks: 0 }))
    }

    pub(crate) async fn has_blob(&self, project: &str, blob: &Blob) -> Result<bool, StoreError> {
        Ok(self.download(project, &blob.sha256).await?.is_some_and(|stored| stored.size == blob.size))
    }

    /// `text` as content: inline when it is small, and otherwise stored.
    pub(crate) async fn keep(&self, project: &str, text: String, now: Moment) -> Result<Content, StoreError> {
        if text.len() <= INLINE_BYTES {
            return Ok(text.into());
        }
        let mut upload = self.upload(project, now).await?;
        upload.write(text.into()).await?;
        upload.finish().await.map(Content::Blob)
    }

    /// The whole of some content, which the caller knows to be of a size that fits in memory.
    pub(crate) async fn read(&self, project: &str, content: &Content) -> Result<Vec<u8>, StoreError> {
        let blob = match content {
            Content::Inline(bytes) => return Ok(bytes.to_vec()),
            Content::Blob(blob) => blob,
        };
        let mut download =
            self.download(project, &blob.sha256).await?.ok_or_else(|| super::sql::damaged("a blob"))?;
        let mut whole = Vec::new();
        while let Some(chunk) = download.next().await? {
            whole.extend_from_slice(&chunk);
        }
        Ok(whole)
    }

    /// Removes the blobs that were stored before `cutoff` and that no run names.
    pub(crate) async fn sweep_blobs(&self, cutoff: Moment) -> Result<(), StoreError> {
        match &self.location {
            Location::Sqlite(database) => self.sweep_files(folder_beside(database), cutoff).await,
            Location::Postgres(_) => self.query(sql!(SWEEP_ROWS, cutoff.0)).await.map(drop),
        }
    }

    async fn sweep_files(&self, folder: PathBuf, cutoff: Moment) -> Result<(), StoreError> {
        let cutoff = UNIX_EPOCH + cutoff.since(Moment(0));
        let is_old = move |path: &Path| {
            fs::metadata(path).and_then(|file| file.modified()).is_ok_and(|at| at < cutoff)
        };
        let old = blocking(move || {
            Ok(entries(&folder)?.into_iter().filter(|(_, _, path)| is_old(path)).collect::<Vec<_>>())
        });
        for (project, name, path) in old.await? {
            let select = "SELECT run FROM blob_uses WHERE project = $1 AND sha256 = $2 LIMIT 1";
            if self.query(sql!(select, project.as_str(), name.as_str())).await?.is_empty() {
                // Looked at again, since it may have been uploaded anew meanwhile.
                blocking(move || if is_old(&path) { Ok(fs::remove_file(path)?) } else { Ok(()) }).await?;
            }
        }
        Ok(())
    }
}

impl Upload<'_> {
    pub(crate) fn size(&self) -> u64 {
        self.hasher.size()
    }

    pub(crate) async fn write(&mut self, data: Bytes) -> Result<(), StoreError> {
        self.hasher.update(&data);
        match &mut self.sink {
            Sink::File(file) => {
                let file = file.clone();
                blocking(move || Ok(file.as_file().write_all(&data)?)).await
            }
            Sink::Rows { upload, chunks } => {
                for chunk in data.chunks(CHUNK_BYTES) {
                    let chunk = Value::Bytes(chunk.to_vec());
                    let insert = "INSERT INTO blob_chunks VALUES ($1, $2, $3)";
                    self.store.query(sql!(insert, upload.as_str(), *chunks, chunk)).await?;
                    *chunks += 1;
                }
                Ok(())
            }
        }
    }

    /// Makes the blob durable.
    pub(crate) async fn finish(self) -> Result<Blob, StoreError> {
        let blob = self.hasher.finish();
        match self.sink {
            Sink::File(file) => {
                let path = file.path().with_file_name(&blob.sha256);
                blocking(move || {
                    file.as_file().sync_all()?;
                    fs::rename(file.path(), &path)?;
                    // The project's folder may be new too.
                    for folder in path.ancestors().skip(1).take(2) {
                        sync_folder(folder)?;
                    }
                    Ok(())
                })
                .await?;
            }
            Sink::Rows { upload, .. } => {
                let name = "UPDATE blobs SET sha256 = $1, size = $2 WHERE upload = $3";
                self.store.query(sql!(name, blob.sha256.as_str(), blob.size, upload.as_str())).await?;
            }
        }
        Ok(blob)
    }
}

impl Download<'_> {
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, StoreError> {
        let position = self.chunks;
        self.chunks += 1;
        match &self.source {
            Source::File(file) => {
                let (file, offset) = (file.clone(), position * CHUNK_BYTES as u64);
                let wanted = self.size.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize;
                if wanted == 0 {
                    return Ok(None);
                }
                blocking(move || match read_at(&file, offset, wanted)? {
                    chunk if chunk.len() == wanted => Ok(Some(chunk.into())),
                    _ => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                })
                .await
            }
            Source::Rows(upload) => {
                let select = "SELECT data FROM blob_chunks WHERE upload = $1 AND position = $2";
                let rows = self.store.query(sql!(select, upload.as_str(), position)).await?;
                rows.first().map(|row| Ok(Bytes::copy_from_slice(row.bytes(0)?))).transpose()
            }
        }
    }
}
