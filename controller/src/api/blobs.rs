//! Streams blobs and a run's history to and from clients and nodes.

use bytes::Bytes;
use remuda_common::content::Blob;
use remuda_common::limits::BLOB_BYTES;
use tonic::{Status, Streaming};

use super::{Api, Reply, Stream, stream};
use crate::model::{Landing, RunId};

const LANDINGS_AT_ONCE: usize = 64;

impl Api {
    pub(super) fn send_blob<T: Send + 'static>(
        &self,
        project: String,
        sha256: String,
        wrap: fn(Bytes) -> T,
    ) -> Reply<Stream<T>> {
        let api = self.clone();
        stream(|sink| async move {
            let mut download = api.store.download(&project, &sha256).await?.ok_or_else(no_such_blob)?;
            while let Some(chunk) = download.next().await? {
                sink.send(wrap(chunk)).await?;
            }
            Ok(())
        })
    }

    pub(super) async fn receive_blob<T>(
        &self,
        project: &str,
        first: Bytes,
        mut rest: Streaming<T>,
        data: fn(T) -> Bytes,
    ) -> Result<Blob, Status> {
        let mut upload = self.store.upload(project, self.clock.now()).await?;
        let mut next = Some(first);
        while let Some(chunk) = next {
            if upload.size() + chunk.len() as u64 > BLOB_BYTES {
                return Err(Status::out_of_range(
                    "a blob is at most 512 MiB; for a larger repository use `--repo URL`",
                ));
            }
            upload.write(chunk).await?;
            next = rest.message().await?.map(data);
        }
        Ok(upload.finish().await?)
    }

    pub(super) fn send_history<T: Send + 'static>(
        &self,
        run: RunId,
        first: usize,
        wrap: fn(Landing) -> T,
    ) -> Reply<Stream<T>> {
        let api = self.clone();
        stream(|sink| async move {
            for from in (first..).step_by(LANDINGS_AT_ONCE) {
                let landings = api.store.history(&run, from, LANDINGS_AT_ONCE).await?;
                let last_page = landings.len() < LANDINGS_AT_ONCE;
                for landing in landings {
                    sink.send(wrap(landing)).await?;
                }
                if last_page {
                    break;
                }
            }
            Ok(())
        })
    }
}

pub(super) fn no_such_blob() -> Status {
    Status::not_found("there is no such blob: it has expired, or the controller's store has lost it")
}
