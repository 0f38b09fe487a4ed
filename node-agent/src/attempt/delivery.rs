//! Gets a report onto the node's disk, and its blobs to the controller.

use bytes::Bytes;
use remuda_common::content::{Blob, Content};
use remuda_common::failure::{Category, Failure};
use remuda_common::transport;
use remuda_proto::v1 as pb;

use super::{Event, Services};
use crate::disk::{disk_failure, off_thread};
use crate::link::Input;
use crate::spool::{self, BlobKind};
use crate::transfer::{Backoff, UploadError};
use crate::workspace::Workspace;

/// What an attempt knows of its report's blobs.
#[derive(Default)]
pub(super) struct Blobs {
    /// The turn's output, when it is too large to go inline.
    pub(super) long_output: Option<Bytes>,
    /// Those that the controller already keeps, for a checkpoint.
    stored: Vec<Blob>,
}

fn blobs_of(report: &pb::Report) -> impl Iterator<Item = (BlobKind, Blob)> + use<> {
    let blob = |content: Option<&pb::Content>| Content::try_from(content?.clone()).ok()?.blob().cloned();
    let bundle = blob(report.commits.as_ref().and_then(|commits| commits.bundle.as_ref()));
    [(BlobKind::Output, blob(report.output.as_ref())), (BlobKind::Bundle, bundle)]
        .into_iter()
        .filter_map(|(kind, blob)| Some((kind, blob?)))
}

/// One try at giving the controller a finished turn. Without it, an interruption costs another turn, and no more.
pub(super) async fn save_checkpoint(services: &Services, report: pb::Report, blobs: &mut Blobs) {
    let named: Vec<_> = blobs_of(&report).collect();
    for (kind, blob) in &named {
        if upload(services, &report.attempt_id, *kind, blob, blobs.long_output.as_ref()).await.is_err() {
            return;
        }
    }
    match services.transfer.save_checkpoint(report).await {
        Ok(()) => blobs.stored = named.into_iter().map(|(_, blob)| blob).collect(),
        Err(status) => {
            tracing::debug!(cause = transport::describe(&status), "the controller took no checkpoint")
        }
    }
}

/// On a full disk the report and its long output are delivered from memory.
pub(super) async fn deliver(
    services: &Services,
    report: pb::Report,
    blobs: Blobs,
    workspace: Option<Workspace>,
) {
    let mut unwritten = None;
    if let Some(output) = blobs.long_output {
        let path = services.spool.blob_path(&report.attempt_id, BlobKind::Output);
        let bytes = output.clone();
        unwritten = off_thread(move || spool::write_durably(&path, &bytes)).await.err().map(|_| output);
    }
    services.spool.finish(&report).await;
    // Only now is the work safe without its workspace.
    let released = workspace.and_then(|workspace| services.workspaces.release(workspace));
    let _ = services.events.send(Event::Spooled).await;
    let send = async {
        let report = store_blobs(services, report, unwritten, &blobs.stored).await;
        services.tell(Input::Reported(Box::new(report))).await;
    };
    tokio::join!(
        services.closing.run_until_cancelled(send),
        services.workspaces.remove(released, &services.closing)
    );
}

/// The report to send. One whose blobs cannot be stored still goes, for the sake of its usage.
async fn store_blobs(
    services: &Services,
    mut report: pb::Report,
    unwritten: Option<Bytes>,
    stored: &[Blob],
) -> pb::Report {
    for (kind, blob) in blobs_of(&report).filter(|(_, blob)| !stored.contains(blob)) {
        if let Err(failure) = store(services, &report.attempt_id, kind, &blob, unwritten.as_ref()).await {
            match kind {
                BlobKind::Output => report.output = None,
                BlobKind::Bundle => report.commits = None,
            }
            report.succeeded = false;
            report.failure.get_or_insert(failure.into());
        }
    }
    report
}

/// Tries for as long as the attempt counts, since giving up would lose work that was paid for.
async fn store(
    services: &Services,
    attempt_id: &str,
    kind: BlobKind,
    blob: &Blob,
    output: Option<&Bytes>,
) -> Result<(), Failure> {
    let mut backoff = Backoff::default();
    let mut last_cause = String::new();
    loop {
        match upload(services, attempt_id, kind, blob, output).await {
            Ok(()) => return Ok(()),
            Err(UploadError::Revoked) => return Err(Category::NodeLost.into()),
            Err(UploadError::Final(failure)) => return Err(failure),
            Err(UploadError::Passing(status)) => {
                let cause = transport::describe(&status);
                if cause != last_cause {
                    tracing::warn!(attempt_id, cause, "cannot store a blob yet; trying again");
                }
                last_cause = cause;
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    }
}

/// Sends a blob from the spool. The turn's output is sent from memory if `output` holds it.
async fn upload(
    services: &Services,
    attempt_id: &str,
    kind: BlobKind,
    blob: &Blob,
    output: Option<&Bytes>,
) -> Result<(), UploadError> {
    if kind == BlobKind::Output
        && let Some(bytes) = output
    {
        return services.transfer.upload(attempt_id, blob, &bytes[..]).await;
    }
    let file = tokio::fs::File::open(services.spool.blob_path(attempt_id, kind)).await;
    services
        .transfer
        .upload(attempt_id, blob, file.map_err(|error| UploadError::Final(disk_failure(error)))?)
        .await
}
