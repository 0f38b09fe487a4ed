//! Streams what a run or a step changed. The controller has no git, so a node makes each patch.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use remuda_common::content::Commits;
use remuda_proto::v1 as pb;
use remuda_proto::v1::inquiry::Subject;
use tonic::Status;

use super::{Api, Sink};
use crate::access::Caller;
use crate::link;
use crate::model::{AttemptId, NodeName, RunId, RunSpec, StepIndex};
use crate::scheduler::{Refusal, Run};

const UNFINISHED_STEPS_SHOWN: usize = 64;

/// What a node may read while it makes patches for one call.
pub(super) struct Ticket {
    pub project: String,
    pub run: RunId,
    /// The digests of the bundles.
    pub blobs: BTreeSet<String>,
}

/// Each ticket by its random name, which only the node that was asked knows. It lapses with its call.
#[derive(Default)]
pub(super) struct Tickets(Mutex<HashMap<String, Weak<Ticket>>>);

impl Tickets {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Weak<Ticket>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn issue(&self, ticket: &Arc<Ticket>) -> String {
        let name = format!("ticket.{:032x}", fastrand::u128(..));
        let mut all = self.all();
        all.retain(|_, ticket| ticket.strong_count() > 0);
        all.insert(name.clone(), Arc::downgrade(ticket));
        name
    }

    /// The ticket that a credential names, if the caller may work for its project.
    pub(super) fn find(
        &self,
        caller: &Caller,
        credential: Option<&pb::AttemptCredential>,
    ) -> Option<Arc<Ticket>> {
        let ticket = self.all().get(&credential?.attempt_id)?.upgrade()?;
        caller.sees(&ticket.project).then_some(ticket)
    }
}

/// One patch to ask for.
#[derive(Default)]
struct Section {
    step_id: String,
    is_unfinished: bool,
    /// An attempt whose working tree is newer than any commit, if its turn is still running.
    running: Option<(NodeName, AttemptId)>,
    from: String,
    /// Empty when there is no commit yet.
    to: String,
    /// Leads to `to`, when that is not on the branch.
    commits: Option<Commits>,
}

/// All that is read from the run, in one look.
struct Request {
    sections: Vec<Section>,
    workspace: pb::Workspace,
    blobs: BTreeSet<String>,
    recent_node: Option<NodeName>,
}

fn section_of(run: &Run, index: StepIndex) -> Section {
    let state = &run.step(index).state;
    let last = run.attempts_of(index).next_back();
    let running = last.filter(|last| last.standing.is_on_node() && last.turn().is_some());
    let checkpoint =
        running.and_then(|attempt| Some((attempt, attempt.checkpoint.as_ref()?.result.commits.as_ref()?)));
    let newest = checkpoint.or_else(|| last.and_then(|last| Some((last, last.commits()?))));
    let commits = newest.map(|(_, commits)| commits).or(state.saved.as_ref());
    Section {
        step_id: run.step(index).spec.id.clone(),
        is_unfinished: state.commit.is_none(),
        running: running.map(|attempt| (attempt.node.clone(), attempt.id.clone())),
        from: match (newest, last) {
            (Some((attempt, _)), _) => attempt.head.clone(),
            // The first release did not record it.
            (None, Some(last)) if state.built_on.is_empty() => last.head.clone(),
            (None, _) => state.built_on.clone(),
        },
        to: commits.map(|commits| commits.tip.clone()).or(state.commit.clone()).unwrap_or_default(),
        commits: commits.cloned(),
    }
}

fn read_request(run: &Run, step_id: &str) -> Result<Request, Refusal> {
    let sections: Vec<_> = if step_id.is_empty() {
        let branch =
            Section { from: run.state.base.clone(), to: run.state.head.clone(), ..Section::default() };
        let open = run.indexes().filter(|&index| !run.step(index).state.status.is_finished());
        let unfinished = open
            .map(|index| section_of(run, index))
            .filter(|section| section.running.is_some() || section.commits.is_some());
        [branch].into_iter().chain(unfinished.take(UNFINISHED_STEPS_SHOWN)).collect()
    } else {
        vec![section_of(run, run.step_index(step_id)?)]
    };
    let unfinished = sections.iter().filter_map(|section| section.commits.as_ref()?.bundle.blob());
    Ok(Request {
        blobs: unfinished.map(|blob| &blob.sha256).chain(run.history.bundles()).cloned().collect(),
        workspace: link::workspace(run, &run.state.head),
        recent_node: run.attempts().last().map(|attempt| attempt.node.clone()),
        sections,
    })
}

impl Api {
    pub(super) async fn relay_diff(
        &self,
        caller: &Caller,
        asked: pb::ReadDiffRequest,
        sink: Sink<pb::ReadDiffResponse>,
    ) -> Result<(), Status> {
        let run = self.visible_run(caller, &asked.run_id).await?;
        if run.spec.git().is_none() {
            let why = "it had no repository, so Remuda kept no record of its changes";
            return Err(Status::failed_precondition(format!("run {} has no diff: {why}", run.spec.id)));
        }
        let request = self.inspect(&run, move |run, _| read_request(run, &asked.step_id)).await??;
        let project = run.spec.project.clone();
        let ticket =
            Arc::new(Ticket { project: project.clone(), run: run.spec.id.clone(), blobs: request.blobs });
        let shared = pb::DiffInquiry {
            ticket: self.tickets.issue(&ticket),
            project,
            workspace: Some(request.workspace),
            stat: asked.stat,
            ..Default::default()
        };
        for section in request.sections {
            let live = self.live_patch(&section, asked.stat).await;
            let outdated = live.is_err();
            let pb::InquiryReply { patch, truncated, .. } = match live {
                Ok(Some(reply)) => reply,
                _ if section.to.is_empty() || section.to == section.from => pb::InquiryReply::default(),
                _ => {
                    self.stored_patch(&run.spec, request.recent_node.clone(), &section, shared.clone())
                        .await?
                }
            };
            if !patch.is_empty() || truncated || outdated {
                let (step_id, unfinished) = (section.step_id, section.is_unfinished);
                sink.send(pb::ReadDiffResponse { step_id, unfinished, patch, truncated, outdated }).await?;
            }
        }
        Ok(())
    }

    /// None if no turn of the step is running.
    async fn live_patch(&self, section: &Section, stat: bool) -> Result<Option<pb::InquiryReply>, Status> {
        let Some((node, attempt)) = &section.running else { return Ok(None) };
        let inquiry = pb::DiffInquiry { running_attempt_id: attempt.to_string(), stat, ..Default::default() };
        let reply = self.inquire(node, Subject::Diff(inquiry)).await?;
        Ok(reply.found.then_some(reply))
    }

    async fn stored_patch(
        &self,
        run: &RunSpec,
        preferred: Option<NodeName>,
        section: &Section,
        shared: pb::DiffInquiry,
    ) -> Result<pb::InquiryReply, Status> {
        let refuse = |why: &str| {
            Status::failed_precondition(format!(
                "{why}; `remuda fetch {}` brings the commits into a clone instead",
                run.id
            ))
        };
        let spec = run.clone();
        let node = self
            .engine
            .read(move |scheduler| scheduler.node_for_patches(&spec, preferred.as_slice()))
            .await?;
        let node =
            node.ok_or_else(|| refuse("a diff is made by a node, and no suitable one is connected"))?;
        let inquiry = pb::DiffInquiry {
            from: section.from.clone(),
            to: section.to.clone(),
            unfinished: section.commits.clone().map(Into::into),
            ..shared
        };
        let reply = self.inquire(&node, Subject::Diff(inquiry)).await?;
        if reply.found {
            Ok(reply)
        } else {
            Err(refuse(&format!("node `{node}` cannot get the run's commits")))
        }
    }
}
