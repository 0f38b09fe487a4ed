//! Blobs and history, on a connection of their own so that they never delay a heartbeat.

mod backoff;

use std::path::Path;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use remuda_common::content::{Blob, Commits, Content, Hasher};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{BLOB_BYTES, CHUNK_BYTES, OUTPUT_BYTES};
use remuda_common::transport::{self, Connection};
use remuda_proto::v1 as pb;
use remuda_proto::v1::node_service_client::NodeServiceClient;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

pub(crate) use self::backoff::Backoff;
use crate::disk::disk_failure;
use crate::exec::CancelScope;

/// How long a transfer may make no progress.
const STALL: Duration = Duration::from_secs(60);
/// The checks wait for a checkpoint, and can do without one.
const CHECKPOINT_PATIENCE: Duration = Duration::from_secs(10);
/// With the back-off, a little over the default lease: the node has lost its attempts by then.
const DOWNLOAD_TRIES: u32 = 60;

pub(crate) struct Transfer {
    client: NodeServiceClient<Connection>,
    secret: String,
}

/// The transfers of one attempt.
#[derive(Clone, Copy)]
pub(crate) struct Downloads<'a> {
    pub(crate) transfer: &'a Transfer,
    pub(crate) attempt_id: &'a str,
    pub(crate) scope: &'a CancelScope,
}

pub(crate) enum UploadError {
    /// The attempt no longer counts.
    Revoked,
    /// Trying again cannot help.
    Final(Failure),
    Passing(Status),
}

enum Fault {
    Link(Status),
    Local(Failure),
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self::Link(status)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Local(disk_failure(error))
    }
}

async fn unless_stalled<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    timeout(STALL, call).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("the transfer stalled")))
}

impl Transfer {
    pub(crate) fn new(connection: Connection, secret: String) -> Self {
        Self { client: NodeServiceClient::new(connection), secret }
    }

    fn credential(&self, attempt_id: &str) -> Option<pb::AttemptCredential> {
        Some(pb::AttemptCredential { attempt_id: attempt_id.to_owned(), node_secret: self.secret.clone() })
    }

    pub(crate) async fn save_checkpoint(&self, report: pb::Report) -> Result<(), Status> {
        let request = pb::SaveCheckpointRequest {
            credential: self.credential(&report.attempt_id),
            report: Some(report),
        };
        let answer = timeout(CHECKPOINT_PATIENCE, self.client.clone().save_checkpoint(request)).await;
        answer.map_err(|_| Status::deadline_exceeded("the controller does not answer"))?.map(drop)
    }

    /// One try at storing `blob`, whose bytes `source` holds.
    pub(crate) async fn upload(
        &self,
        attempt_id: &str,
        blob: &Blob,
        mut source: impl AsyncRead + Unpin,
    ) -> Result<(), UploadError> {
        let damaged = || UploadError::Final(Category::Workspace.into());
        let (pieces, stream) = mpsc::channel(2);
        let mut credential = self.credential(attempt_id);
        let feed = async move {
            let mut hasher = Hasher::default();
            loop {
                let mut data = BytesMut::with_capacity(CHUNK_BYTES);
                if source.read_buf(&mut data).await.map_err(|_| damaged())? == 0 {
                    return if hasher.finish() == *blob { Ok(()) } else { Err(damaged()) };
                }
                hasher.update(&data);
                let piece =
                    pb::WriteAttemptBlobRequest { credential: credential.take(), data: data.freeze() };
                match timeout(STALL, pieces.send(piece)).await {
                    Ok(Ok(())) => {}
                    // The call has ended, and says why.
                    Ok(Err(_)) => return Ok(()),
                    Err(_) => {
                        return Err(UploadError::Passing(Status::deadline_exceeded("the transfer stalled")));
                    }
                }
            }
        };
        let mut client = self.client.clone();
        let mut call = std::pin::pin!(client.write_attempt_blob(ReceiverStream::new(stream)));
        let answer = tokio::select! {
            answer = &mut call => answer,
            fed = feed => match fed {
                Ok(()) => unless_stalled(call).await,
                Err(error) => return Err(error),
            },
        };
        match answer.map(|response| response.into_inner().blob) {
            Ok(Some(stored)) if stored.sha256 == blob.sha256 => Ok(()),
            Ok(_) => Err(UploadError::Passing(Status::data_loss("the controller stored other bytes"))),
            Err(status) => Err(match status.code() {
                Code::NotFound => UploadError::Revoked,
                Code::OutOfRange => {
                    UploadError::Final(Failure::because(Category::Workspace, Cause::BundleTooLarge))
                }
                _ => UploadError::Passing(status),
            }),
        }
    }
}

impl Downloads<'_> {
    pub(crate) async fn text(self, content: &Content) -> Result<String, Failure> {
        let invalid = Failure::because(Category::ProviderRejected, Cause::InvalidRequest);
        let bytes = match content {
            Content::Inline(bytes) => bytes.clone(),
            Content::Blob(blob) if blob.size > OUTPUT_BYTES as u64 => return Err(invalid),
            Content::Blob(blob) => {
                self.retrying(|| async move {
                    let mut bytes = Vec::new();
                    self.read(blob, &mut bytes).await.map(|()| Bytes::from(bytes))
                })
                .await?
            }
        };
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(crate) async fn joined_text(self, parts: &[Content]) -> Result<String, Failure> {
        let mut joined = String::new();
        for part in parts {
            joined += &self.text(part).await?;
        }
        Ok(joined)
    }

    pub(crate) async fn to_file(self, content: &Content, path: &Path) -> Result<(), Failure> {
        match content {
            Content::Inline(bytes) => std::fs::write(path, bytes).map_err(disk_failure),
            Content::Blob(blob) => {
                self.retrying(
                    || async move { self.read(blob, &mut tokio::fs::File::create(path).await?).await },
                )
                .await
            }
        }
    }

    /// Up to `limit` moves of the run's head, oldest first, of those that `is_new` accepts.
    pub(crate) async fn history(
        self,
        after_tip: &str,
        limit: usize,
        is_new: impl Fn(&str) -> bool,
    ) -> Result<Vec<Commits>, Failure> {
        let is_new = &is_new;
        self.retrying(|| async move {
            let credential = self.transfer.credential(self.attempt_id);
            let request = pb::ListAttemptHistoryRequest { credential, after_tip: after_tip.to_owned() };
            let mut stream = unless_stalled(self.transfer.client.clone().list_attempt_history(request))
                .await?
                .into_inner();
            let mut moves = Vec::new();
            while moves.len() < limit
                && let Some(entry) = unless_stalled(stream.message()).await?
            {
                let commits = Commits::try_from(entry.commits.unwrap_or_default());
                let commits = commits.map_err(|_| Fault::Local(Category::Workspace.into()))?;
                moves.extend(is_new(&commits.tip).then_some(commits));
            }
            Ok(moves)
        })
        .await
    }

    async fn read(self, blob: &Blob, sink: &mut (impl AsyncWrite + Unpin)) -> Result<(), Fault> {
        let credential = self.transfer.credential(self.attempt_id);
        let request = pb::ReadAttemptBlobRequest { credential, sha256: blob.sha256.clone() };
        let mut stream =
            unless_stalled(self.transfer.client.clone().read_attempt_blob(request)).await?.into_inner();
        let mut hasher = Hasher::default();
        while hasher.size() <= blob.size.min(BLOB_BYTES)
            && let Some(piece) = unless_stalled(stream.message()).await?
        {
            hasher.update(&piece.data);
            sink.write_all(&piece.data).await?;
        }
        sink.flush().await?;
        if hasher.finish() == *blob {
            Ok(())
        } else {
            Err(Status::data_loss("a blob does not match its name").into())
        }
    }

    async fn retrying<T, F: Future<Output = Result<T, Fault>>>(
        self,
        call: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let tries = async {
            let mut backoff = Backoff::default();
            for _ in 0..DOWNLOAD_TRIES {
                let status = match call().await {
                    Ok(value) => return Ok(value),
                    Err(Fault::Local(failure)) => return Err(failure),
                    Err(Fault::Link(status)) => status,
                };
                tracing::warn!(cause = transport::describe(&status), "cannot read from the controller");
                if matches!(
                    status.code(),
                    Code::NotFound | Code::PermissionDenied | Code::InvalidArgument | Code::DataLoss
                ) {
                    return Err(Category::Workspace.into());
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
            Err(Category::NodeLost.into())
        };
        self.scope.token.run_until_cancelled(tries).await.unwrap_or(Err(Category::Canceled.into()))
    }
}
