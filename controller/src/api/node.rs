//! Handles `NodeService`: each node's control stream, and the blobs, history and checkpoints of its
//! attempts.

use std::sync::Arc;
use std::time::Duration;

use remuda_common::content::{Blob, sha256};
use remuda_common::failure::{Category, Failure};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;
use remuda_proto::v1::node_service_server::NodeService;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::blobs::no_such_blob;
use super::{Api, Reply, Stream, run_to_completion};
use crate::access::Caller;
use crate::bad_request::invalid;
use crate::engine::StreamId;
use crate::link;
use crate::model::{Attempt, NodeName};
use crate::scheduler::Run;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Room in a node's queue: an assignment, a grant, a cancel and an acknowledgement for each slot.
const MESSAGES_PER_SLOT: usize = 8;
const SPARE_MESSAGES: usize = 256;

impl Api {
    /// Passes the node's messages to the engine until either end gives the stream up.
    async fn listen(
        self,
        caller: Arc<Caller>,
        stream: StreamId,
        mut inbound: Streaming<pb::LinkRequest>,
        mut closed: oneshot::Receiver<()>,
    ) {
        let lease = self.lease;
        loop {
            let message = tokio::select! {
                _ = &mut closed => break,
                message = timeout(lease, inbound.message()) => match message {
                    Ok(Ok(Some(request))) => request.message,
                    _ => break,
                },
            };
            caller.note_use(self.clock.now());
            // A message of no known kind is from a newer node.
            let Some(message) = message else { continue };
            let passed = self.pass_on(&stream, message).await;
            if passed.is_err() {
                break;
            }
        }
        self.relay.forget(&stream.node);
        let _ = self.engine.disconnect(stream).await;
    }

    async fn pass_on(&self, stream: &StreamId, message: Message) -> Result<(), Status> {
        let message = match message {
            Message::Transcript(pb::Transcript { request_id, .. })
            | Message::InquiryReply(pb::InquiryReply { request_id, .. }) => {
                self.relay.answer(&stream.node, request_id, message);
                return Ok(());
            }
            Message::Report(report) => match self.with_stored_blobs(&stream.node, report).await {
                Ok(report) => Message::Report(report),
                // The report stays in the node's spool, and ending the stream would end its lease.
                Err(status) if status.code() == tonic::Code::ResourceExhausted => return Ok(()),
                Err(status) => return Err(status),
            },
            message => message,
        };
        Ok(self.engine.forward(stream.clone(), message).await?)
    }

    /// A step is not done until its commits are where the next host can fetch them.
    async fn with_stored_blobs(&self, node: &NodeName, mut report: pb::Report) -> Result<pb::Report, Status> {
        let contents = report.output.iter().chain(report.commits.iter().flat_map(|commits| &commits.bundle));
        let blobs: Vec<_> = contents
            .filter_map(|content| match &content.source {
                Some(pb::content::Source::Blob(blob)) => Blob::try_from(blob.clone()).ok(),
                _ => None,
            })
            .collect();
        if blobs.is_empty() {
            return Ok(report);
        }
        let (node, id) = (node.clone(), report.attempt_id.clone());
        let project = self
            .engine
            .read(move |scheduler| Some(scheduler.attempt_on(&node, &id)?.0.spec.project.clone()))
            .await?;
        for blob in &blobs {
            if !self.store.has_blob(project.as_deref().unwrap_or_default(), blob).await? {
                report.succeeded = false;
                report.output = None;
                report.commits = None;
                report.failure.get_or_insert(Failure::from(Category::Workspace).into());
            }
        }
        Ok(report)
    }

    /// Looks at a running attempt, if the caller is the agent that holds it. Gives its project and what
    /// `look` saw.
    async fn own_attempt<T: Send + 'static>(
        &self,
        caller: &Caller,
        credential: Option<pb::AttemptCredential>,
        look: impl FnOnce(&Run, &Attempt) -> T + Send + 'static,
    ) -> Result<(String, T), Status> {
        let credential = credential.unwrap_or_default();
        let secret = sha256(credential.node_secret.as_bytes());
        let found = self.engine.read(move |scheduler| {
            let (run, attempt) = scheduler.attempt(&credential.attempt_id)?;
            let holder = scheduler.node(&attempt.node)?;
            let held = attempt.standing.is_on_node() && holder.record.profile.secret_sha256 == secret;
            held.then(|| (run.spec.project.clone(), look(run, attempt)))
        });
        let found = found.await?.filter(|(project, _)| caller.sees(project));
        found.ok_or_else(|| Status::not_found("this node holds no such attempt"))
    }
}

#[tonic::async_trait]
impl NodeService for Api {
    type LinkStream = Stream<pb::LinkResponse>;

    async fn link(&self, request: Request<Streaming<pb::LinkRequest>>) -> Reply<Self::LinkStream> {
        let (caller, mut inbound) = (Caller::of(&request)?, request.into_inner());
        let first = timeout(HELLO_TIMEOUT, inbound.message())
            .await
            .map_err(|_| Status::deadline_exceeded("no hello came"))??;
        let Some(pb::LinkRequest { message: Some(Message::Hello(hello)) }) = first else {
            return Err(invalid("hello", "must be the first message"));
        };
        let mut hello = link::read_hello(hello, &caller.record.projects)?;
        hello.profile.token = caller.token_name().unwrap_or_default().to_owned();
        let (outbox, outbound) = mpsc::channel(
            hello.profile.slots as usize * MESSAGES_PER_SLOT + 2 * hello.attempts.len() + SPARE_MESSAGES,
        );
        let (open, closed) = oneshot::channel();
        let api = self.clone();
        run_to_completion(async move {
            let stream = api.engine.connect(hello, outbox).await??;
            tokio::spawn(api.listen(caller, stream, inbound, closed));
            Ok(())
        })
        .await?;
        // The reply owns `open`, so `listen` stops when the reply is dropped, as when its token is revoked.
        let outbound = ReceiverStream::new(outbound).map(move |message| {
            let _ = &open;
            Ok(*message)
        });
        Ok(Response::new(Box::pin(outbound)))
    }

    type ReadAttemptBlobStream = Stream<pb::ReadAttemptBlobResponse>;

    async fn read_attempt_blob(
        &self,
        request: Request<pb::ReadAttemptBlobRequest>,
    ) -> Reply<Self::ReadAttemptBlobStream> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let digest = request.sha256.clone();
        let is_named = move |run: &Run, attempt: &Attempt| {
            let mut submodules = run.spec.git().into_iter().flat_map(|git| &git.submodule_bundles);
            run.history.has_bundle(&digest)
                || submodules.any(|bundle| bundle.blob().is_some_and(|blob| blob.sha256 == digest))
                || link::blobs_of(&link::assignment(run, attempt)).contains(&digest.as_str())
        };
        let access = match self.tickets.find(&caller, request.credential.as_ref()) {
            Some(ticket) => (ticket.project.clone(), ticket.blobs.contains(&request.sha256)),
            None => self.own_attempt(&caller, request.credential, is_named).await?,
        };
        match access {
            (project, true) => {
                self.send_blob(project, request.sha256, |data| pb::ReadAttemptBlobResponse { data })
            }
            (_, false) => Err(no_such_blob()),
        }
    }

    async fn write_attempt_blob(
        &self,
        request: Request<Streaming<pb::WriteAttemptBlobRequest>>,
    ) -> Reply<pb::WriteAttemptBlobResponse> {
        let (caller, mut chunks) = (Caller::of(&request)?, request.into_inner());
        let first = chunks.message().await?.unwrap_or_default();
        let (project, ()) = self.own_attempt(&caller, first.credential, |_, _| ()).await?;
        let blob = self.receive_blob(&project, first.data, chunks, |chunk| chunk.data).await?;
        Ok(Response::new(pb::WriteAttemptBlobResponse { blob: Some(blob.into()) }))
    }

    async fn save_checkpoint(
        &self,
        request: Request<pb::SaveCheckpointRequest>,
    ) -> Reply<pb::SaveCheckpointResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let holder = |_: &Run, attempt: &Attempt| (attempt.node.clone(), attempt.id.clone());
        let (_, (node, id)) = self.own_attempt(&caller, request.credential, holder).await?;
        let report = pb::Report { attempt_id: id.to_string(), ..request.report.unwrap_or_default() };
        let report = link::read_report(self.with_stored_blobs(&node, report).await?);
        if !report.succeeded {
            return Err(invalid("report", "must be of a finished turn, with its blobs stored"));
        }
        self.engine.command(move |scheduler| scheduler.handle_checkpoint(&node, &id, report.into())).await?;
        Ok(Response::new(pb::SaveCheckpointResponse {}))
    }

    type ListAttemptHistoryStream = Stream<pb::ListAttemptHistoryResponse>;

    async fn list_attempt_history(
        &self,
        request: Request<pb::ListAttemptHistoryRequest>,
    ) -> Reply<Self::ListAttemptHistoryStream> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let place =
            move |run: &Run, _: &Attempt| (run.spec.id.clone(), run.history.moves_to(&request.after_tip));
        let (run, known) = match self.tickets.find(&caller, request.credential.as_ref()) {
            Some(ticket) => (ticket.run.clone(), None),
            None => self.own_attempt(&caller, request.credential, place).await?.1,
        };
        self.send_history(run, known.unwrap_or(0), |landing| pb::ListAttemptHistoryResponse {
            commits: Some(landing.commits.into()),
        })
    }
}
