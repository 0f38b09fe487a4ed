//! What the node must not lose: its secret, the attempts it began, and unacknowledged reports.

mod journal;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use remuda_common::usage::Usage;
use remuda_proto::v1 as pb;
use remuda_system::files::{create_private_folder, sync_file, sync_folder};
use tokio::sync::{mpsc, oneshot};

use self::journal::{Journal, Record};
use crate::exec::boot_id;
use crate::link::{MAX_HELD, Recovered};

/// Room for a record from every attempt at once. Writers wait when it is full.
const QUEUE: usize = MAX_HELD;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SpoolError {
    #[error("{} has format {found}, from a newer Remuda; upgrade this one", path.display())]
    Newer { path: PathBuf, found: u32 },
    #[error("{} is not a Remuda spool; move it away, or use another state directory", path.display())]
    Foreign { path: PathBuf },
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

/// Which of a report's two blobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlobKind {
    Output,
    Bundle,
}

/// An attempt that an earlier agent left.
pub(crate) struct Left {
    pub(crate) recovered: Recovered,
    /// What is needed to save its work. `None` once it has a report.
    pub(crate) assignment: Option<pb::Assignment>,
}

enum Request {
    /// The sender is told whether the record was written.
    Write {
        record: Box<Record>,
        flush: bool,
        done: Option<oneshot::Sender<bool>>,
    },
    Close,
}

pub(crate) struct Spool {
    secret: String,
    blobs: PathBuf,
    requests: mpsc::Sender<Request>,
    writer: std::sync::Mutex<Option<JoinHandle<()>>>,
}

/// Saving a turn's work needs none of them, and they may be secrets.
fn without_variables(mut workspace: pb::Workspace) -> pb::Workspace {
    workspace.settings.iter_mut().for_each(|settings| settings.env.clear());
    workspace
}

impl Spool {
    /// The caller must hold the state directory's lock. It blocks.
    pub(crate) fn open(directory: &Path) -> Result<(Self, Vec<Left>), SpoolError> {
        let unusable = |source| SpoolError::Io { path: directory.to_owned(), source };
        let private = |path: &Path| create_private_folder(path).map_err(unusable);
        private(directory)?;
        let journal = Journal::open(&directory.join("journal"))?;
        let blobs = directory.join("blobs");
        private(&blobs)?;
        for file in fs::read_dir(&blobs).map_err(unusable)?.flatten().map(|entry| entry.path()) {
            let owner = file.file_stem().and_then(|stem| stem.to_str());
            if !journal.attempts().any(|record| Some(&*record.attempt_id) == owner && record.report.is_some())
            {
                let _ = fs::remove_file(file);
            }
        }
        let left = journal.attempts().cloned().map(Left::from).collect();
        let secret = journal.secret().to_owned();
        let (requests, inbox) = mpsc::channel(QUEUE);
        let writer = std::thread::Builder::new().name("spool".into()).spawn(|| write_batches(journal, inbox));
        Ok((Self { secret, blobs, requests, writer: Some(writer.map_err(unusable)?).into() }, left))
    }

    pub(crate) fn secret(&self) -> &str {
        &self.secret
    }

    /// Whether the attempt is on disk, and so may be spawned.
    pub(crate) async fn begin(&self, assignment: &pb::Assignment) -> bool {
        use pb::assignment::Work;
        let turn = match &assignment.work {
            Some(Work::Turn(turn)) => Some(pb::TurnWork {
                read_only: turn.read_only,
                may_rewrite: turn.may_rewrite,
                commit_message: turn.commit_message.clone(),
                must_merge: turn.must_merge.clone(),
                protect: turn.protect.clone(),
                ..Default::default()
            }),
            _ => None,
        };
        let record = Record { usage_complete: turn.is_none(), ..Record::about(&assignment.attempt_id) };
        let kept = pb::Assignment {
            project: assignment.project.clone(),
            workspace: assignment.workspace.clone().map(without_variables),
            work: turn.map(Work::Turn),
            ..Default::default()
        };
        self.flush(Record { assignment: Some(kept), ..record }).await
    }

    /// Not flushed: a power cut loses at most some usage that is then reported as incomplete.
    pub(crate) async fn note_usage(&self, attempt_id: &str, usage: &Usage, complete: bool) {
        self.write(Record {
            usage: Some(usage.into()),
            usage_complete: complete,
            ..Record::about(attempt_id)
        })
        .await;
    }

    /// Notes a gateway's usage with its requests in flight charged in full, and says whether that is in the file.
    /// It is not flushed, so it outlasts the agent but not the machine.
    pub(crate) async fn note_reservations(&self, attempt_id: &str, usage: &Usage) -> bool {
        let complete_during_boot = boot_id().map(str::to_owned);
        let record = Record { usage: Some(usage.into()), complete_during_boot, ..Record::about(attempt_id) };
        self.write_and_wait(record, false).await
    }

    /// Whether the report is on disk. If not, it is written with the first flush that works.
    pub(crate) async fn finish(&self, report: &pb::Report) -> bool {
        self.flush(Record { report: Some(report.clone()), ..Record::about(&report.attempt_id) }).await
    }

    /// Not flushed: a report that comes back after a crash is acknowledged again.
    pub(crate) async fn forget(&self, attempt_id: &str) {
        for kind in [BlobKind::Output, BlobKind::Bundle] {
            let _ = fs::remove_file(self.blob_path(attempt_id, kind));
        }
        self.write(Record { forgotten: true, ..Record::about(attempt_id) }).await;
    }

    /// Whether everything so far has been written, trying again if it had not.
    pub(crate) async fn is_writable(&self) -> bool {
        self.flush(Record::default()).await
    }

    /// Waits for what is queued. Later writes fail.
    pub(crate) async fn close(&self) {
        let _ = self.requests.send(Request::Close).await;
        if let Some(writer) = self.writer.lock().ok().and_then(|mut writer| writer.take()) {
            let _ = tokio::task::spawn_blocking(|| writer.join()).await;
        }
    }

    pub(crate) fn blob_path(&self, attempt_id: &str, kind: BlobKind) -> PathBuf {
        let extension = match kind {
            BlobKind::Output => "output",
            BlobKind::Bundle => "bundle",
        };
        self.blobs.join(format!("{attempt_id}.{extension}"))
    }

    async fn write(&self, record: Record) {
        let _ =
            self.requests.send(Request::Write { record: Box::new(record), flush: false, done: None }).await;
    }

    async fn flush(&self, record: Record) -> bool {
        self.write_and_wait(record, true).await
    }

    async fn write_and_wait(&self, record: Record, flush: bool) -> bool {
        let (done, written) = oneshot::channel();
        let _ =
            self.requests.send(Request::Write { record: Box::new(record), flush, done: Some(done) }).await;
        written.await.unwrap_or(false)
    }
}

impl From<Record> for Left {
    fn from(record: Record) -> Self {
        let Record { attempt_id, assignment, usage, report, complete_during_boot, .. } = record;
        let is_same_boot = complete_during_boot.is_some_and(|boot| Some(boot.as_str()) == boot_id());
        let usage_complete = record.usage_complete || is_same_boot;
        Self {
            recovered: Recovered { attempt_id, usage: usage.as_ref().into(), usage_complete, report },
            assignment,
        }
    }
}

/// Group commit: whatever queued up during one flush shares the next.
fn write_batches(mut journal: Journal, mut inbox: mpsc::Receiver<Request>) {
    let mut batch = Vec::new();
    while inbox.blocking_recv_many(&mut batch, QUEUE) > 0 {
        let mut waiting = Vec::new();
        let mut must_flush = false;
        for request in batch.drain(..) {
            match request {
                Request::Write { record, flush, done } => {
                    journal.add(*record);
                    must_flush |= flush;
                    waiting.extend(done);
                }
                Request::Close => inbox.close(),
            }
        }
        let written = journal.write(must_flush);
        for done in waiting {
            let _ = done.send(written);
        }
    }
}

/// Writes a file that survives a power cut. It blocks.
pub(crate) fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    File::create(path)?.write_all(bytes)?;
    make_durable(path)
}

/// Flushes a file and its name. It blocks.
pub(crate) fn make_durable(path: &Path) -> io::Result<()> {
    sync_file(path)?;
    sync_folder(path.parent().unwrap_or(path))
}
