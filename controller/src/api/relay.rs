//! Asks a node for something on a client's behalf, and waits for its answer. Nothing of it is stored here.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use remuda_common::wire::STEERING;
use remuda_proto::v1 as pb;
use remuda_proto::v1::inquiry::Subject;
use remuda_proto::v1::link_request::Message as FromNode;
use remuda_proto::v1::link_response::Message as ToNode;
use tokio::sync::oneshot;
use tonic::Status;

use super::Api;
use crate::model::{AttemptId, NodeName};

/// For what a node has at hand.
const READING_TIMEOUT: Duration = Duration::from_secs(15);
/// For what may have it fetch a repository, or go through its disk.
const WORKING_TIMEOUT: Duration = Duration::from_mins(5);

type Waiting = HashMap<(NodeName, u64), oneshot::Sender<FromNode>>;

/// The requests that nodes have yet to answer. Each belongs to an open call, which bounds them.
#[derive(Default)]
pub(super) struct Relay(Mutex<Waiting>);

impl Relay {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn answer(&self, node: &NodeName, request_id: u64, answer: FromNode) {
        if let Some(asker) = self.waiting().remove(&(node.clone(), request_id)) {
            let _ = asker.send(answer);
        }
    }

    /// The node's stream has ended, so no answer will come.
    pub(super) fn forget(&self, node: &NodeName) {
        self.waiting().retain(|(asked, _), _| asked != node);
    }
}

fn not_answering(node: &NodeName) -> Status {
    Status::failed_precondition(format!(
        "node `{node}`, which keeps this, is not answering; try again once it is back"
    ))
}

impl Api {
    pub(super) async fn ask_for_transcript(
        &self,
        node: &NodeName,
        attempt: &AttemptId,
        offset: u64,
    ) -> Result<pb::Transcript, Status> {
        let request = |request_id| {
            ToNode::TranscriptRequest(pb::TranscriptRequest {
                request_id,
                attempt_id: attempt.to_string(),
                offset,
            })
        };
        match self.ask(node, READING_TIMEOUT, request).await? {
            Some(FromNode::Transcript(piece)) => Ok(piece),
            _ => Err(not_answering(node)),
        }
    }

    pub(super) async fn inquire(
        &self,
        node: &NodeName,
        subject: Subject,
    ) -> Result<pb::InquiryReply, Status> {
        let name = node.clone();
        let understands =
            self.engine.read(move |scheduler| Some(scheduler.node(&name)?.record.profile.can(STEERING)));
        if understands.await? == Some(false) {
            return Err(Status::failed_precondition(format!(
                "node `{node}` is too old for this; upgrade it"
            )));
        }
        let patience =
            if matches!(subject, Subject::Activity(_)) { READING_TIMEOUT } else { WORKING_TIMEOUT };
        let request = |request_id| ToNode::Inquiry(pb::Inquiry { request_id, subject: Some(subject) });
        match self.ask(node, patience, request).await? {
            Some(FromNode::InquiryReply(reply)) => Ok(reply),
            _ => Err(not_answering(node)),
        }
    }

    /// `request` makes the message, given its id.
    async fn ask(
        &self,
        node: &NodeName,
        patience: Duration,
        request: impl FnOnce(u64) -> ToNode,
    ) -> Result<Option<FromNode>, Status> {
        let (asker, answer) = oneshot::channel();
        let request_id = fastrand::u64(..);
        {
            let mut waiting = self.relay.waiting();
            waiting.retain(|_, asker| !asker.is_closed());
            waiting.insert((node.clone(), request_id), asker);
        }
        let message = pb::LinkResponse { message: Some(request(request_id)) };
        if !self.engine.send_to(node.clone(), message).await? {
            return Ok(None);
        }
        Ok(tokio::time::timeout(patience, answer).await.ok().and_then(Result::ok))
    }
}
