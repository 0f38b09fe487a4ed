//! The controller's end of the node service, with no scheduler behind it.

use std::collections::HashMap;
use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use remuda_common::content::{Blob, Content, sha256};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as FromNode;
use remuda_proto::v1::link_response::Message as ToNode;
use remuda_proto::v1::node_service_server::{NodeService, NodeServiceServer};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Request, Response, Status, Streaming};

use crate::testing::PATIENCE;

type Link = (Streaming<pb::LinkRequest>, mpsc::Sender<Result<pb::LinkResponse, Status>>);
type Replies<T> = Pin<Box<dyn tokio_stream::Stream<Item = Result<T, Status>> + Send>>;

#[derive(Default)]
pub(super) struct Store {
    blobs: HashMap<String, Vec<u8>>,
    pub(super) history: Vec<pb::Commits>,
    pub(super) checkpoints: Vec<pb::Report>,
    /// How the next uploads fail.
    pub(super) upload_errors: Vec<Status>,
}

pub(super) struct Controller {
    pub(super) store: Arc<Mutex<Store>>,
    links: mpsc::Receiver<Link>,
    link: Option<Link>,
}

impl Controller {
    pub(super) fn serve(socket: &Path) -> Self {
        let (store, (accepted, links)) = (Arc::<Mutex<Store>>::default(), mpsc::channel(1));
        let service = NodeServiceServer::new(Service { store: store.clone(), accepted });
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(socket).unwrap());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        Self { store, links, link: None }
    }

    /// Drops the current stream, and welcomes the next.
    pub(super) async fn accept(&mut self) -> pb::Hello {
        self.link = None;
        self.link = tokio::time::timeout(PATIENCE, self.links.recv()).await.unwrap();
        let FromNode::Hello(hello) = self.next().await else { panic!("no hello") };
        let [lease, heartbeat_interval] =
            [600, 60].map(|seconds| Some(wire::duration(Duration::from_secs(seconds))));
        self.send(ToNode::Welcome(pb::Welcome {
            protocol: 1,
            lease,
            heartbeat_interval,
            ..Default::default()
        }));
        hello
    }

    pub(super) fn send(&self, message: ToNode) {
        self.link.as_ref().unwrap().1.try_send(Ok(pb::LinkResponse { message: Some(message) })).unwrap();
    }

    pub(super) fn refuse(&self, status: Status) {
        self.link.as_ref().unwrap().1.try_send(Err(status)).unwrap();
    }

    pub(super) fn assign(&self, assignment: pb::Assignment) {
        self.send(ToNode::Assignment(assignment));
    }

    pub(super) async fn next(&mut self) -> FromNode {
        let next = tokio::time::timeout(PATIENCE, self.link.as_mut().unwrap().0.message());
        let message = next.await.unwrap().unwrap().unwrap().message.unwrap();
        if let FromNode::Heartbeat(pb::Heartbeat { sequence }) = message {
            self.send(ToNode::HeartbeatAck(pb::HeartbeatAck { sequence }));
        }
        message
    }

    /// The next report, acknowledged.
    pub(super) async fn report(&mut self) -> pb::Report {
        loop {
            if let FromNode::Report(report) = self.next().await {
                self.send(ToNode::ReportAck(pb::ReportAck { attempt_id: report.attempt_id.clone() }));
                return report;
            }
        }
    }

    pub(super) fn bytes(&self, content: pb::Content) -> Vec<u8> {
        match Content::try_from(content).unwrap() {
            Content::Inline(bytes) => bytes.into(),
            Content::Blob(blob) => self.store.lock().unwrap().blobs[&blob.sha256].clone(),
        }
    }
}

struct Service {
    store: Arc<Mutex<Store>>,
    accepted: mpsc::Sender<Link>,
}

fn replies<T: Send + 'static>(items: impl Iterator<Item = T>) -> Response<Replies<T>> {
    Response::new(Box::pin(tokio_stream::iter(items.map(Ok).collect::<Vec<_>>())))
}

#[tonic::async_trait]
impl NodeService for Service {
    type LinkStream = Replies<pb::LinkResponse>;
    type ReadAttemptBlobStream = Replies<pb::ReadAttemptBlobResponse>;
    type ListAttemptHistoryStream = Replies<pb::ListAttemptHistoryResponse>;

    async fn link(
        &self,
        request: Request<Streaming<pb::LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (sender, responses) = mpsc::channel(256);
        self.accepted.send((request.into_inner(), sender)).await.map_err(|_| Status::unavailable("gone"))?;
        Ok(Response::new(Box::pin(ReceiverStream::new(responses))))
    }

    async fn read_attempt_blob(
        &self,
        request: Request<pb::ReadAttemptBlobRequest>,
    ) -> Result<Response<Self::ReadAttemptBlobStream>, Status> {
        let store = self.store.lock().unwrap();
        let pieces = store.blobs[&request.get_ref().sha256].chunks(10_000);
        Ok(replies(pieces.map(|piece| pb::ReadAttemptBlobResponse { data: piece.to_vec().into() })))
    }

    async fn write_attempt_blob(
        &self,
        request: Request<Streaming<pb::WriteAttemptBlobRequest>>,
    ) -> Result<Response<pb::WriteAttemptBlobResponse>, Status> {
        self.store.lock().unwrap().upload_errors.pop().map_or(Ok(()), Err)?;
        let (mut pieces, mut bytes) = (request.into_inner(), Vec::new());
        while let Some(piece) = pieces.message().await? {
            bytes.extend(piece.data);
        }
        let blob = Blob { sha256: sha256(&bytes), size: bytes.len() as u64 };
        self.store.lock().unwrap().blobs.insert(blob.sha256.clone(), bytes);
        Ok(Response::new(pb::WriteAttemptBlobResponse { blob: Some(blob.into()) }))
    }

    async fn save_checkpoint(
        &self,
        request: Request<pb::SaveCheckpointRequest>,
    ) -> Result<Response<pb::SaveCheckpointResponse>, Status> {
        self.store.lock().unwrap().checkpoints.extend(request.into_inner().report);
        Ok(Response::new(pb::SaveCheckpointResponse {}))
    }

    async fn list_attempt_history(
        &self,
        _: Request<pb::ListAttemptHistoryRequest>,
    ) -> Result<Response<Self::ListAttemptHistoryStream>, Status> {
        let history = self.store.lock().unwrap().history.clone();
        Ok(replies(
            history.into_iter().map(|commits| pb::ListAttemptHistoryResponse { commits: Some(commits) }),
        ))
    }
}
