//! An attempt at a step: prepare, run one turn, and hand its work to `landing`.

use std::time::{Instant, SystemTime};

use bytes::Bytes;
use remuda_common::content::{Blob, Commits, Content, sha256};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::INLINE_BYTES;
use remuda_common::note::NoteKind;
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use tracing::field::Empty;
use tracing::{Instrument, Span};

use super::{Attempt, record_failure, save};
use crate::link::Input;
use crate::provider::Binding;
use crate::spend;
use crate::turn::{Clocks, Session, TurnReport, TurnRequest};
use crate::workspace::{Merge, Workspace};

const SUMMARY_BYTES: usize = 2048;

impl Attempt<'_> {
    pub(super) async fn step(
        &mut self,
        workspace: &mut Workspace,
        work: &pb::TurnWork,
    ) -> Result<(), Failure> {
        self.identity.step_id = work.steps.iter().map(|step| step.id.as_str()).collect::<Vec<_>>().join(",");
        self.identity.attempt = work.number;
        self.binding = Some(work.binding.clone());
        self.check_inputs(workspace, &work.steps).await?;
        let conflicts = self.prepare(workspace, work).await?;
        let mut request = self.request(workspace, work).await?;
        let binding = self.turn_binding(&work.binding, workspace)?;
        request.prompt += &ask_to_resolve(&conflicts);
        if !work.read_only {
            workspace.mark(&self.assignment.attempt_id)?;
        }
        let began = SystemTime::now();
        let turn = self.run_turn(&binding, request).await;
        turn.session_id.iter().for_each(|session| workspace.note_session(session));
        // A CLI that finished and then hung need not be paid again, if checks can judge its work.
        let is_checkable =
            turn.finished_before_stall && work.steps.iter().all(|step| !step.checks.is_empty());
        let gave_up = turn.signal == Some(Signal::TaskFailed);
        let result = self.record_turn(turn);
        if work.read_only {
            return result;
        }
        let filler = self.services.workspaces.remove_filler(workspace, began).await?;
        filler.iter().for_each(|file| self.notes.add(NoteKind::FilledDisk, file));
        let failure = match result {
            _ if !filler.is_empty() => Failure::because(Category::Workspace, Cause::DiskFull),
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
                let saved = save(self.services, checkout, work, &mut self.report, &mut self.notes).await;
                if !self.has_room_again(&saved, &mut deadline).await {
                    saved.unwrap_or_else(|failure| tracing::warn!(%failure, "cannot save the turn's work"));
                    break;
                }
            }
        }
        Err(failure)
    }

    async fn request(&self, workspace: &Workspace, work: &pb::TurnWork) -> Result<TurnRequest, Failure> {
        let text = |content: Option<&pb::Content>| self.downloads().text(content.cloned());
        let mut prompt = String::new();
        for part in &work.prompt {
            prompt.extend(text(Some(part)).await?);
        }
        let (paths, root) = (self.checkout_paths(), workspace.root.to_string_lossy());
        let clock = |given, default| wire::positive_duration("", given).ok().flatten().unwrap_or(default);
        let defaults = Clocks::default();
        Ok(TurnRequest {
            attempt_id: self.assignment.attempt_id.clone(),
            identity: self.identity.clone(),
            directory: workspace.directory.clone(),
            system_prompt: text(work.system_prompt.as_ref()).await?.unwrap_or_default(),
            prompt: paths.replace_in_text(&prompt, &root),
            script: text(work.script.as_ref()).await?.map(|script| paths.replace_in_command(&script, &root)),
            schema: text(work.output_schema.as_ref()).await?.filter(|schema| !schema.is_empty()),
            model: work.model.clone(),
            effort: work.effort.clone(),
            allowed_tools: work.allowed_tools.clone(),
            session: work.session_id.clone().map(|id| Session { id, required: work.session_required }),
            clocks: Clocks {
                turn: clock(work.turn_timeout, defaults.turn),
                stall: clock(work.stall_timeout, defaults.stall),
                tool: clock(work.tool_timeout, clock(work.stall_timeout, defaults.tool)),
            },
            subagents: work.subagents,
            read_only: work.read_only,
            pass_claude_md: work.pass_claude_md,
            isolation: self.isolation_in(workspace),
            prices: self.controls.prices.clone(),
            request_estimate: work.request_estimate.into(),
        })
    }

    /// Sets up on the saved work. If that conflicts or breaks set-up, it sets up on the head alone, and then
    /// leaves the merge for an agent to finish. Gives the files that conflict.
    async fn prepare(
        &mut self,
        workspace: &mut Workspace,
        work: &pb::TurnWork,
    ) -> Result<Vec<String>, Failure> {
        let saved = work.resume_from.clone().and_then(|commits| Commits::try_from(commits).ok());
        let (Some(checkout), Some(saved)) = (&mut workspace.checkout, saved) else {
            return self.set_up(workspace, work.read_only).await.map(|()| Vec::new());
        };
        let is_sync = !work.must_merge.is_empty();
        let message = if is_sync { &work.commit_message } else { "Merge saved work" };
        let hands_over_merge =
            match checkout.resume(&saved, message, &self.assignment.plan_path, self.downloads()).await {
                Ok(Merge::Clean) => match self.set_up(workspace, work.read_only).await {
                    Err(failure) if failure.cause() == Some(Cause::Setup) => {
                        self.report.failed_check = None;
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
        let Some(checkout) = workspace.checkout.as_mut().filter(|_| hands_over_merge) else {
            return Ok(Vec::new());
        };
        let conflicts = checkout.begin_merge(&saved.tip, &work.commit_message, self.downloads()).await?;
        checkout
            .fill_submodules(self.services.workspaces.policy(), self.downloads(), &mut self.notes)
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
        let turn = self
            .services
            .supervisor
            .run_turn(binding, request, self.controls.turn.clone())
            .instrument(span.clone());
        let report = tokio::select! {
            report = turn => report,
            never = relay => match never {},
        };
        self.report.turn_duration = Some(wire::duration(started.elapsed()));
        record_usage(&span, &report);
        self.services.spool.note_usage(&self.assignment.attempt_id, &report.usage, true).await;
        // The checks may be long, and other turns can use what this one had reserved.
        if self.controls.turn.allowance.borrow().is_set() || report.usage != Usage::default() {
            self.tell_usage(report.usage.clone(), report.usage.charge()).await;
        }
        report
    }

    /// Journals and passes on each change in what the turn has used or needs.
    fn relay_usage(&self, estimate: Amount) -> impl Future<Output = std::convert::Infallible> {
        let control = &self.controls.turn;
        let (mut usages, mut progress) = (control.usage.subscribe(), control.progress.subscribe());
        let first_allowance = control.allowance.borrow().amount();
        async move {
            let mut needed = Amount::ZERO;
            loop {
                tokio::select! {
                    _ = usages.changed() => {}
                    () = async { drop(progress.wait_for(|progress| progress.needed != needed).await) } => {}
                }
                let usage = usages.borrow_and_update().clone();
                needed = progress.borrow().needed;
                let wanted = spend::wanted(&usage, needed, estimate, first_allowance);
                self.services.spool.note_usage(&self.assignment.attempt_id, &usage, false).await;
                self.tell_usage(usage, wanted).await;
            }
        }
    }

    async fn tell_usage(&self, usage: Usage, wanted: Amount) {
        let wanted = self.controls.turn.allowance.borrow().with(wanted);
        self.services
            .tell(Input::Usage { attempt_id: self.assignment.attempt_id.clone(), usage, wanted })
            .await;
    }

    fn record_turn(&mut self, turn: TurnReport) -> Result<(), Failure> {
        let report = &mut self.report;
        report.usage = Some((&turn.usage).into());
        report.session_id = turn.session_id;
        report.model = turn.model;
        report.permission_denials = turn.permission_denials;
        report.set_signal(turn.signal.map(Into::into).unwrap_or_default());
        let output = turn.result?;
        report.summary =
            output[output.ceil_char_boundary(output.len().saturating_sub(SUMMARY_BYTES))..].to_owned();
        let bytes = Bytes::from(output);
        let content = if bytes.len() <= INLINE_BYTES {
            Content::Inline(bytes)
        } else {
            let blob = Blob { sha256: sha256(&bytes), size: bytes.len() as u64 };
            self.blobs.long_output = Some(bytes);
            Content::Blob(blob)
        };
        report.output = Some(content.into());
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
