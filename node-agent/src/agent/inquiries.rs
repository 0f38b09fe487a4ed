//! Answers what the controller asks on a client's behalf: transcripts, activity, patches and leftovers.

use std::collections::BTreeSet;
use std::sync::Arc;

use remuda_common::content::{Commits, is_commit_id};
use remuda_proto::v1 as pb;
use remuda_proto::v1::inquiry::Subject;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::attempt::{LiveTree, Services};
use crate::exec::CancelScope;
use crate::transfer::Downloads;
use crate::workspace::{Patch, Site};

const TRANSCRIPT_PIECE_BYTES: usize = 64 * 1024;
/// Patches are made a few at a time, so that readers cannot crowd out the turns.
static PATCHES: Semaphore = Semaphore::const_new(2);

/// It blocks.
pub(super) fn read_transcript(services: &Services, request: &pb::TranscriptRequest) -> pb::Transcript {
    let piece =
        services.runner.transcripts().read_piece(&request.attempt_id, request.offset, TRANSCRIPT_PIECE_BYTES);
    let piece = piece.inspect_err(|error| tracing::warn!(%error, "cannot read a transcript")).ok().flatten();
    pb::Transcript {
        request_id: request.request_id,
        found: piece.is_some(),
        data: piece.unwrap_or_default().into(),
    }
}

/// `tree` is that of the running attempt that the inquiry names, if it names one.
pub(super) async fn answer(
    services: Arc<Services>,
    inquiry: pb::Inquiry,
    tree: Option<Arc<LiveTree>>,
) -> pb::InquiryReply {
    let reply = match inquiry.subject {
        Some(Subject::Activity(asked)) => {
            spawn_blocking(move || activity(&services, &asked)).await.ok().flatten()
        }
        Some(Subject::Clean(asked)) => spawn_blocking(move || clean(&services, &asked)).await.ok(),
        Some(Subject::Diff(asked)) => patch(&services, asked, tree).await.map(|patch| pb::InquiryReply {
            patch: patch.text.into(),
            truncated: patch.is_truncated,
            ..Default::default()
        }),
        None => None,
    };
    pb::InquiryReply { request_id: inquiry.request_id, found: reply.is_some(), ..reply.unwrap_or_default() }
}

fn activity(services: &Services, asked: &pb::ActivityInquiry) -> Option<pb::InquiryReply> {
    let read = services.runner.transcripts().read_activity(&asked.attempt_id, asked.offset);
    let (entries, next_offset) =
        read.inspect_err(|error| tracing::warn!(%error, "cannot read activity")).ok()??;
    Some(pb::InquiryReply { entries, next_offset, ..Default::default() })
}

async fn patch(services: &Services, asked: pb::DiffInquiry, tree: Option<Arc<LiveTree>>) -> Option<Patch> {
    let _permit = PATCHES.acquire().await.ok()?;
    if let Some(tree) = tree {
        return tree.patch(&services.runner, asked.stat).await;
    }
    if !is_commit_id(&asked.to) || !(asked.from.is_empty() || is_commit_id(&asked.from)) {
        return None;
    }
    let from = if asked.from.is_empty() { format!("{}^", asked.to) } else { asked.from };
    let place = pb::Assignment { project: asked.project, workspace: asked.workspace, ..Default::default() };
    let site = Site::from_wire(&place, services.workspaces.policy()).ok()?;
    let unfinished = asked.unfinished.map(Commits::try_from).transpose().ok()?;
    let scope = &CancelScope::default();
    let downloads = Downloads { transfer: &services.transfer, attempt_id: &asked.ticket, scope };
    let range = format!("{from}...{}", asked.to);
    services.workspaces.patch(&site, &range, unfinished.as_ref(), asked.stat, downloads).await
}

fn clean(services: &Services, asked: &pb::CleanInquiry) -> pb::InquiryReply {
    let mut attempts = BTreeSet::new();
    let mut transcript_bytes = 0;
    for (attempt, file, size) in services.runner.transcripts().files() {
        // An attempt's id begins with its run's.
        let is_open = asked.open_run_ids.iter().any(|run| attempt.starts_with(run));
        if !is_open && (!asked.remove || std::fs::remove_file(file).is_ok()) {
            attempts.insert(attempt);
            transcript_bytes += size;
        }
    }
    let repositories = services.workspaces.clean(&asked.open_repository_keys, asked.remove);
    let totals = [
        ("transcripts", attempts.len(), transcript_bytes),
        ("workspaces", repositories.len(), repositories.iter().sum()),
    ];
    let leftovers = totals.into_iter().filter(|&(_, count, _)| count > 0).map(|(kind, count, size_bytes)| {
        pb::Leftover { kind: kind.to_owned(), count: u32::try_from(count).unwrap_or(u32::MAX), size_bytes }
    });
    pb::InquiryReply { leftovers: leftovers.collect(), ..Default::default() }
}
