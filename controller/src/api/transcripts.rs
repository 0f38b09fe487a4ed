//! Relaying a transcript from the node that keeps it. Nothing of it is stored here.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use remuda_common::limits::OUTPUT_BYTES;
use remuda_proto::v1 as pb;
use tokio::sync::oneshot;
use tonic::Status;

use super::{Api, Sink};
use crate::access::Caller;
use crate::model::{AttemptId, NodeName};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

type Waiting = HashMap<(NodeName, u64), oneshot::Sender<pb::Transcript>>;

/// The requests that nodes have yet to answer. Each belongs to an open call, which bounds them.
#[derive(Default)]
pub(super) struct Transcripts(Mutex<Waiting>);

impl Transcripts {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn answer(&self, node: &NodeName, piece: pb::Transcript) {
        if let Some(asker) = self.waiting().remove(&(node.clone(), piece.request_id)) {
            let _ = asker.send(piece);
        }
    }
}

impl Api {
    pub(super) async fn relay_transcript(
        &self,
        caller: &Caller,
        id: AttemptId,
        sink: Sink<pb::ReadTranscriptResponse>,
    ) -> Result<(), Status> {
        let run = self.visible_run(caller, &id.run()).await?;
        let wanted = id.clone();
        let node = self.inspect(&run, move |run, _| {
            Some(run.attempts().iter().find(|attempt| attempt.id == wanted)?.node.clone())
        });
        let node = node.await?.ok_or_else(|| Status::not_found("the run has no such attempt"))?;
        let mut offset = 0;
        // The node bounds a transcript too; this bounds a node that does not.
        while offset <= 2 * OUTPUT_BYTES as u64 {
            let piece = self.ask(&node, &id, offset).await?;
            if !piece.found {
                let fix = "set `transcripts = true` under `[node]` in its configuration";
                return Err(Status::not_found(format!("node `{node}` has no transcript of it; {fix}")));
            }
            if piece.data.is_empty() {
                break;
            }
            offset += piece.data.len() as u64;
            sink.send(pb::ReadTranscriptResponse { data: piece.data }).await?;
        }
        Ok(())
    }

    async fn ask(&self, node: &NodeName, attempt: &AttemptId, offset: u64) -> Result<pb::Transcript, Status> {
        let (asker, answer) = oneshot::channel();
        let request_id = fastrand::u64(..);
        {
            let mut waiting = self.transcripts.waiting();
            waiting.retain(|_, asker| !asker.is_closed());
            waiting.insert((node.clone(), request_id), asker);
        }
        let request = pb::TranscriptRequest { request_id, attempt_id: attempt.to_string(), offset };
        let message =
            pb::LinkResponse { message: Some(pb::link_response::Message::TranscriptRequest(request)) };
        let is_sent = self.engine.send_to(node.clone(), message).await?;
        let answered = if is_sent {
            tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok().and_then(Result::ok)
        } else {
            None
        };
        answered.ok_or_else(|| {
            Status::failed_precondition(format!("node `{node}` keeps the transcript, and is not answering"))
        })
    }
}
