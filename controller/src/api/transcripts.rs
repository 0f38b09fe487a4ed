//! Streams an attempt's transcript, or its activity, from the node that keeps it.

use std::time::Duration;

use remuda_common::limits::OUTPUT_BYTES;
use remuda_proto::v1 as pb;
use remuda_proto::v1::inquiry::Subject;
use tonic::Status;

use super::{Api, Sink};
use crate::access::Caller;
use crate::model::{AttemptId, NodeName};

/// How often a node is asked for more, for a reader who follows an attempt.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
/// A node bounds both files too; this bounds a node that does not.
const MAX_OFFSET: u64 = 2 * OUTPUT_BYTES as u64;

fn not_kept(node: &NodeName) -> Status {
    Status::not_found(format!(
        "node `{node}` has no transcript of it; a node keeps them with `transcripts = true` under `[node]`, \
         until they expire or `remuda clean` removes them"
    ))
}

impl Api {
    async fn node_of(&self, caller: &Caller, id: &AttemptId) -> Result<NodeName, Status> {
        let run = self.visible_run(caller, &id.run()).await?;
        let wanted = id.clone();
        let node = self.inspect(&run, move |run, _| {
            Some(run.attempts().iter().find(|attempt| attempt.id == wanted)?.node.clone())
        });
        node.await?.ok_or_else(|| Status::not_found("the run has no such attempt"))
    }

    pub(super) async fn relay_transcript(
        &self,
        caller: &Caller,
        request: pb::ReadTranscriptRequest,
        sink: Sink<pb::ReadTranscriptResponse>,
    ) -> Result<(), Status> {
        let id = request.attempt_id.as_str().into();
        let node = self.node_of(caller, &id).await?;
        let mut offset = request.offset;
        while offset <= MAX_OFFSET {
            let piece = self.ask_for_transcript(&node, &id, offset).await?;
            if !piece.found {
                return Err(not_kept(&node));
            }
            if piece.data.is_empty() {
                break;
            }
            offset += piece.data.len() as u64;
            sink.send(pb::ReadTranscriptResponse { data: piece.data }).await?;
        }
        Ok(())
    }

    /// It asks for the next piece only once the reader has taken the last, so a slow reader holds up nothing.
    pub(super) async fn relay_activity(
        &self,
        caller: &Caller,
        request: pb::ReadActivityRequest,
        sink: Sink<pb::ReadActivityResponse>,
    ) -> Result<(), Status> {
        let id: AttemptId = request.attempt_id.as_str().into();
        let node = self.node_of(caller, &id).await?;
        let mut offset = request.offset;
        while offset <= MAX_OFFSET {
            // Asked first, so that the last reading comes after the attempt's last entry.
            let may_grow = request.follow && self.is_on_node(id.clone()).await?;
            let asked = pb::ActivityInquiry { attempt_id: id.to_string(), offset };
            let reply = self.inquire(&node, Subject::Activity(asked)).await?;
            if reply.next_offset > offset {
                offset = reply.next_offset;
                sink.send(pb::ReadActivityResponse { entries: reply.entries, next_offset: offset }).await?;
            } else if may_grow {
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            } else if reply.found {
                break;
            } else {
                return Err(not_kept(&node));
            }
        }
        Ok(())
    }

    async fn is_on_node(&self, id: AttemptId) -> Result<bool, Status> {
        let standing = self.engine.read(move |scheduler| Some(scheduler.attempt(&id)?.1.standing));
        Ok(standing.await?.is_some_and(|standing| standing.is_on_node()))
    }
}
