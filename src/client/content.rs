//! Moving outputs and bundles to and from the controller.

use std::fs::File;
use std::io::{self, Seek, Write};

use remuda_common::limits::CHUNK_BYTES;
use remuda_proto::v1 as pb;
use tempfile::NamedTempFile;
use tokio_stream::StreamExt;
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::Client;
use crate::exit::{Failure, Result};

/// Where a download goes. One that breaks begins again from its first byte.
trait Sink: Write {
    fn start_over(&mut self) -> io::Result<()>;
}

impl Sink for Vec<u8> {
    fn start_over(&mut self) -> io::Result<()> {
        self.clear();
        Ok(())
    }
}

impl Sink for NamedTempFile {
    fn start_over(&mut self) -> io::Result<()> {
        self.as_file().set_len(0)?;
        self.rewind()
    }
}

impl Client {
    pub(crate) async fn read(&mut self, project: &str, content: &pb::Content) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_into(&mut bytes, project, content).await?;
        Ok(bytes)
    }

    pub(crate) async fn download(&mut self, project: &str, content: &pb::Content) -> Result<NamedTempFile> {
        let mut file = NamedTempFile::new()
            .map_err(|cause| Failure::failed(format!("cannot make a temporary file: {cause}")))?;
        self.read_into(&mut file, project, content).await?;
        Ok(file)
    }

    async fn read_into(&mut self, sink: &mut impl Sink, project: &str, content: &pb::Content) -> Result<()> {
        let unsaved = |cause| Status::aborted(format!("cannot save a download: {cause}"));
        let blob = match &content.source {
            None => return Ok(()),
            Some(pb::content::Source::Inline(bytes)) => return Ok(sink.write_all(bytes).map_err(unsaved)?),
            Some(pb::content::Source::Blob(blob)) => blob,
        };
        let request = pb::ReadBlobRequest { project: project.to_owned(), sha256: blob.sha256.clone() };
        self.call(async |c| {
            sink.start_over().map_err(unsaved)?;
            let mut pieces = c.client.read_blob(request.clone()).await?.into_inner();
            while let Some(piece) = pieces.message().await? {
                sink.write_all(&piece.data).map_err(unsaved)?;
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn upload_bundle(&mut self, mut bundle: File) -> Result<pb::Blob> {
        let project = self.project.clone();
        let unreadable = |cause| Status::aborted(format!("cannot read the bundle: {cause}"));
        self.call(async |c| {
            let file = bundle.rewind().and_then(|()| bundle.try_clone()).map_err(unreadable)?;
            let file = tokio::fs::File::from_std(file);
            let size = file.metadata().await.map_err(unreadable)?.len();
            let project = project.clone();
            // A request stream cannot carry an error, so a failed read shows as a blob that is too short.
            let pieces = ReaderStream::with_capacity(file, CHUNK_BYTES)
                .map_while(io::Result::ok)
                .map(move |data| pb::WriteBlobRequest { project: project.clone(), data });
            let stored = c.client.write_blob(pieces).await?.into_inner().blob;
            stored
                .filter(|blob| blob.size_bytes == size)
                .ok_or_else(|| Status::aborted("the bundle was cut short"))
        })
        .await
    }
}
