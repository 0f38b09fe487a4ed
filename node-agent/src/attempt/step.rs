//! An attempt at a step: prepare, run one turn, and hand its work to `landing`.

use std::time::{Instant, SystemTime};

use bytes::Bytes;
use remuda_common::content::{Blob, Content, sha256};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::INLINE_BYTES;
use remuda_common::note::NoteKind;
use remuda_common::signal::Signal;
use remuda_common::text::tail;
use remuda_common::usage::Usage;
use remuda_proto::v1 as pb;
use tracing::field::Empty;
use tracing::{Instrument, Span};

use super::assignment::TurnWork;
use super::findings::Findings;
use super::{Attempt, record_failure, save};
use crate::provider::Binding;
use crate::turn::{TurnReport, TurnRequest};
use crate::workspace::{Merge, Workspace};

const SUMMARY_BYTES: usize = 2048;
const MERGE_MESSAGE: &str = "Merge saved work";

impl Attempt<'_> {
    /// A turn that fails still has its work saved, for the next attempt to start from.
    pub(super) async fn step(&mut self, workspace: &mut Workspace, work: &TurnWork) -> Result<(), Failure> {
        self.check_inputs(workspace, &work.steps).await?;
        let conflicts = self.prepare(workspace, work).await?;
        let mut request = self.request(workspace, work).await?;
        let binding = self.turn_binding(&work.binding, workspace)?;
        for prompt in request.follow_up.iter_mut().chain([&mut request.prompt]) {
            *prompt += &ask_to_resolve(&conflicts);
        }
        if !work.read_only {
            workspace.mark(&self.assignment.attempt_id)?;
        }
        let began = SystemTime::now();
        self.controls.show_tree(self.live_tree(workspace, &request.isolation));
        let turn = self.run_turn(&binding, request).await;
        self.controls.show_tree(None);
        turn.session_id.iter().for_each(|session| workspace.note_session(session));
        // A CLI that finished and then hung need not be paid again, if checks can judge its work.
        let is_checkable =
            turn.finished_before_stall && work.steps.iter().all(|step| !step.checks.is_empty());
        let gave_up = turn.signal == Some(Signal::TaskFailed);
        let has_asked = turn.question.is_some();
        let result = self.record_turn(turn);
        if work.read_only {
            return result;
        }
        let filler = self.services.workspaces.remove_large_new_files(workspace, began).await?;
        filler.iter().for_each(|file| self.findings.notes.add(NoteKind::FilledDisk, file));
        let failure = match result {
            _ if !filler.is_empty() => Failure::because(Category::Workspace, Cause::DiskFull),
            Ok(()) if has_asked => Failure::because(Category::InteractivePrompt, Cause::Question),
            Ok(()) if gave_up => Failure::because(Category::ProviderRejected, Cause::GaveUp),
            Ok(()) => return self.land(workspace, work).await,
            Err(stall) if is_checkable && !gave_up && !stall.cleanup_failed => {
                let landed = self.land(workspace, work).await;
                return landed.map_err(|failure| {
                    if failure.category == Category::CheckFailed { stall } else { failure }
                });
            }
            Err(failure) => failure,
        };
        if let Some(checkout) = &mut workspace.checkout {
            self.controls.enter(pb::Phase::Committing);
            let mut deadline = None;
            loop {
                let Findings { work: saved_work, notes, .. } = self.findings;
                let attempt_id = &self.assignment.attempt_id;
                let saved = save(self.services, attempt_id, checkout, &work.commit, saved_work, notes).await;
                if !self.has_room_again(&saved, &mut deadline).await {
                    saved.unwrap_or_else(|failure| tracing::warn!(%failure, "cannot save the turn's work"));
                    break;
                }
            }
        }
        Err(failure)
    }

    /// Commits and checks the saved work as it is. Only a turn could resolve a conflict, so one fails the attempt.
    pub(super) async fn recheck(
        &mut self,
        workspace: &mut Workspace,
        work: &TurnWork,
    ) -> Result<(), Failure> {
        if let (Some(checkout), Some(saved)) = (&mut workspace.checkout, &work.saved_work)
            && let Merge::Conflict(_) =
                checkout.resume(saved, MERGE_MESSAGE, &self.assignment.plan_path, self.downloads()).await?
        {
            return Err(Category::MergeConflict.into());
        }
        self.set_up(workspace, false).await?;
        self.land(workspace, work).await
    }

    async fn request(&self, workspace: &Workspace, work: &TurnWork) -> Result<TurnRequest, Failure> {
        let text = async |content: &Option<Content>| match content {
            Some(content) => self.downloads().text(content).await.map(Some),
            None => Ok(None),
        };
        let prompt = self.downloads().joined_text(&work.prompt).await?;
        let follow_up = self.downloads().joined_text(&work.follow_up).await?;
        let paths = self.checkout_paths();
        let root = workspace.root.to_string_lossy();
        Ok(TurnRequest {
            attempt_id: self.assignment.attempt_id.clone(),
            identity: self.identity.clone(),
            directory: workspace.directory.clone(),
            system_prompt: text(&work.system_prompt).await?.unwrap_or_default(),
            prompt: paths.replace_in_text(&prompt, &root),
            follow_up: (!follow_up.is_empty()).then(|| paths.replace_in_text(&follow_up, &root)),
            script: text(&work.script).await?.map(|script| paths.replace_in_command(&script, &root)),
            schema: text(&work.output_schema).await?.filter(|schema| !schema.is_empty()),
            model: work.model.clone(),
            effort: work.effort.clone(),
            allowed_tools: work.allowed_tools.clone(),
            session: work.session.clone(),
            clocks: work.clocks,
            max_repeats: work.max_repeats,
            may_ask: work.may_ask,
            subagents: work.subagents,
            read_only: work.read_only,
            pass_claude_md: work.pass_claude_md,
            isolation: self.isolation_in(workspace),
            prices: self.controls.prices.clone(),
            request_estimate: work.request_estimate,
            needs_gateway: work.needs_gateway,
        })
    }

    /// Sets up on the saved work. If that conflicts or breaks set-up, it sets up on the head alone, and then
    /// leaves the merge for an agent to finish. Gives the files that conflict.
    async fn prepare(&mut self, workspace: &mut Workspace, work: &TurnWork) -> Result<Vec<String>, Failure> {
        let (Some(checkout), Some(saved)) = (&mut workspace.checkout, &work.saved_work) else {
            return self.set_up(workspace, work.read_only).await.map(|()| Vec::new());
        };
        let is_sync = work.commit.must_merge.is_some();
        let message = if is_sync { &work.commit.message } else { MERGE_MESSAGE };
        let hands_over_merge =
            match checkout.resume(saved, message, &self.assignment.plan_path, self.downloads()).await {
                Ok(Merge::Clean) => match self.set_up(workspace, work.read_only).await {
                    Err(failure) if failure.cause() == Some(Cause::Setup) => {
                        self.findings.failed_check = None;
                        workspace.checkout.as_mut().ok_or(Category::Workspace)?.restart().await?;
                        is_sync
                    }
                    result => return result.map(|()| Vec::new()),
                },
                Ok(Merge::Conflict(files)) => is_sync || (work.resolves_conflicts && !files.is_empty()),
                Err(failure) if failure == Category::Workspace.into() && !is_sync => {
                    checkout.restart().await.map(|()| false)?
                }
                Err(failure) => return Err(failure),
            };
        self.set_up(workspace, work.read_only).await?;
        if !hands_over_merge {
            return Ok(Vec::new());
        }
        let checkout = workspace.checkout.as_mut().ok_or(Category::Workspace)?;
        let conflicts = checkout.begin_merge(&saved.tip, &work.commit.message, self.downloads()).await?;
        checkout
            .fill_submodules(self.services.workspaces.policy(), self.downloads(), &mut self.findings.notes)
            .await?;
        Ok(conflicts)
    }

    async fn run_turn(&mut self, binding: &Binding, request: TurnRequest) -> TurnReport {
        self.controls.enter(pb::Phase::Turn);
        let span = tracing::info_span!(
            "turn",
            step_id = request.identity.step_id,
            gen_ai.operation.name = "invoke_agent",
            gen_ai.provider.name = binding.name,
            gen_ai.request.model = request.model,
            gen_ai.response.model = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            gen_ai.usage.cache_creation.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            error.type = Empty,
            otel.status_code = Empty,
        );
        let started = Instant::now();
        let relay = self.relay_usage(request.request_estimate);
        let gateway_relay = self.relay_demands();
        let turn = self
            .services
            .supervisor
            .run_turn(binding, request, self.controls.turn.clone())
            .instrument(span.clone());
        let report = tokio::select! {
            report = turn => report,
            never = relay => match never {},
            never = gateway_relay => match never {},
        };
        self.findings.turn.duration = Some(started.elapsed());
        record_usage(&span, &report);
        self.services.spool.note_usage(&self.assignment.attempt_id, &report.usage, true).await;
        // The checks may be long, and other turns can use what this one had reserved.
        if self.controls.turn.allowance.borrow().is_set() || report.usage != Usage::default() {
            self.tell_usage(report.usage.clone(), report.usage.charge()).await;
        }
        report
    }

    fn record_turn(&mut self, turn: TurnReport) -> Result<(), Failure> {
        let found = &mut self.findings.turn;
        found.usage = Some(turn.usage);
        found.shortfall = turn.shortfall;
        found.session_id = turn.session_id;
        found.model = turn.model;
        found.permission_denials = turn.permission_denials;
        found.signal = turn.signal;
        found.question = turn.question;
        turn.note.into_iter().for_each(|note| self.findings.notes.push(note));
        let output = turn.result?;
        found.summary = tail(&output, SUMMARY_BYTES).to_owned();
        let bytes = Bytes::from(output);
        let content = if bytes.len() <= INLINE_BYTES {
            Content::Inline(bytes)
        } else {
            let blob = Blob { sha256: sha256(&bytes), size: bytes.len() as u64 };
            self.blobs.long_output = Some(bytes);
            Content::Blob(blob)
        };
        found.output = Some(content);
        Ok(())
    }
}

/// The end of the prompt for a turn that starts in a merge. Only the node knows whether it conflicts.
fn ask_to_resolve(conflicts: &[String]) -> String {
    if conflicts.is_empty() {
        return String::new();
    }
    let files: String =
        conflicts.iter().map(|file| format!("- {}\n", file.replace(char::is_control, " "))).collect();
    format!(
        "\n\n## Conflicts to resolve\n\nA merge is under way in this directory, and these files conflict:\n{files}\n\
         Edit each so that it keeps the intent of both sides and has no conflict marker left. Do not abort the \
         merge. Remuda commits it.\n"
    )
}

fn record_usage(span: &Span, report: &TurnReport) {
    let tokens = report.usage.tokens();
    // OpenTelemetry has only signed integers, and counts cached tokens as input.
    let count = |tokens: u64| i64::try_from(tokens).unwrap_or(i64::MAX);
    span.record("gen_ai.response.model", report.model.as_deref())
        .record("gen_ai.usage.input_tokens", count(tokens.total() - tokens.output))
        .record("gen_ai.usage.cache_read.input_tokens", count(tokens.cache_read))
        .record("gen_ai.usage.cache_creation.input_tokens", count(tokens.cache_write))
        .record("gen_ai.usage.output_tokens", count(tokens.output));
    record_failure(span, report.result.as_ref().err().copied());
}
