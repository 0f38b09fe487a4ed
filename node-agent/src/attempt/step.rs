//! An attempt at a step: prepare, run one turn, commit and check.

use std::time::Instant;

use bytes::Bytes;
use remuda_common::content::{Blob, Commits, Content, sha256};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::INLINE_BYTES;
use remuda_common::money::Usd;
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use tracing::field::Empty;
use tracing::{Instrument, Span};

use super::{Attempt, attach_commits, record_failure, save};
use crate::disk::disk_failure;
use crate::link::Input;
use crate::turn::{Clocks, Session, TurnReport, TurnRequest, allowance};
use crate::workspace::{Checkout, Snapshot, Workspace, ticks};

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
        let request = self.request(workspace, work).await?;
        self.check_inputs(workspace, &work.steps).await?;
        self.prepare(workspace, work).await?;
        if !work.read_only {
            workspace.mark(&self.assignment.attempt_id)?;
        }
        let turn = self.run_turn(request).await;
        turn.session_id.iter().for_each(|session| workspace.note_session(session));
        // A CLI that finished and then hung need not be paid again, if checks can vouch for its work.
        let vouched = turn.finished_before_stall && work.steps.iter().all(|step| !step.checks.is_empty());
        let gave_up = turn.signal == Some(Signal::TaskFailed);
        let result = self.record_turn(turn);
        if work.read_only {
            return result;
        }
        let failure = match result {
            Ok(()) if gave_up => Failure::because(Category::ProviderRejected, Cause::GaveUp),
            Ok(()) => return self.land(workspace, work).await,
            Err(stall) if vouched && !gave_up && !stall.cleanup_failed => {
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
                let saved = save(self.services, checkout, work, &mut self.report).await;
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
        let clock = |given, default| wire::positive_duration("", given).ok().flatten().unwrap_or(default);
        let defaults = Clocks::default();
        Ok(TurnRequest {
            attempt_id: self.assignment.attempt_id.clone(),
            identity: self.identity.clone(),
            binding: work.binding.clone(),
            adapted: None,
            directory: workspace.directory.clone(),
            system_prompt: text(work.system_prompt.as_ref()).await?.unwrap_or_default(),
            prompt,
            script: text(work.script.as_ref()).await?,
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
            writable: workspace.writable(),
            prices: self.controls.prices.clone(),
            request_estimate: work.request_estimate.into(),
        })
    }

    /// Sets up on the saved work, or on the head alone if that work conflicts or breaks set-up.
    async fn prepare(&mut self, workspace: &mut Workspace, work: &pb::TurnWork) -> Result<(), Failure> {
        let saved = work.resume_from.clone().and_then(|commits| Commits::try_from(commits).ok());
        let mut resumed = false;
        if let (Some(checkout), Some(saved)) = (&mut workspace.checkout, saved) {
            resumed = match checkout.resume(&saved, self.downloads()).await {
                Err(failure) if failure == Category::Workspace.into() => {
                    checkout.restart().await.map(|()| false)
                }
                resumed => resumed,
            }?;
        }
        match (self.set_up(workspace).await, &mut workspace.checkout) {
            (Err(failure), Some(checkout)) if resumed && failure.cause() == Some(Cause::Setup) => {
                self.report.failed_check = None;
                checkout.restart().await?;
                self.set_up(workspace).await
            }
            (result, _) => result,
        }
    }

    async fn run_turn(&mut self, request: TurnRequest) -> TurnReport {
        self.controls.enter(pb::Phase::Turn);
        let span = tracing::info_span!(
            "turn",
            step_id = request.identity.step_id,
            gen_ai.operation.name = "invoke_agent",
            gen_ai.provider.name = request.binding,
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
        let turn =
            self.services.supervisor.run_turn(request, self.controls.turn.clone()).instrument(span.clone());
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
                let spent = usage.charge();
                let held_back =
                    needed.max(allowance::needed(spent, usage.largest_request.max(estimate), 1)) - spent;
                // Two requests a stream are held back. Asking for a third keeps the turn from waiting.
                let third = Amount {
                    usd: Usd::from_micros(held_back.usd.micros() / 2),
                    tokens: held_back.tokens / 2,
                };
                let least = if usage.models.is_empty() { first_allowance } else { Amount::ZERO };
                self.services.spool.note_usage(&self.assignment.attempt_id, &usage, false).await;
                self.tell_usage(usage, least.max(spent + held_back + third)).await;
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
        (report.session_id, report.model) = (turn.session_id, turn.model);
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
            self.long_output = Some(bytes);
            Content::Blob(blob)
        };
        report.output = Some(content.into());
        Ok(())
    }

    /// Commits and checks what a finished turn left.
    async fn land(&mut self, workspace: &mut Workspace, work: &pb::TurnWork) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Committing);
        let checks: Vec<_> = work.steps.iter().flat_map(|step| &step.checks).collect();
        let Some(checkout) = &mut workspace.checkout else {
            self.check_outputs(workspace, &work.steps)?;
            self.check(workspace, &checks).await?;
            let mut ticked = work.ticks.iter().map(|tick| ticks::apply(&workspace.directory, tick));
            return ticked.try_for_each(|ticked| ticked.map(drop)).map_err(disk_failure);
        };
        let mut deadline = None;
        let snapshot = loop {
            let committed = self.commit(checkout, work).await;
            if !self.has_room_again(&committed, &mut deadline).await {
                break committed?;
            }
        };
        let checked = self.check_commit(workspace, work, &checks).await;
        if let Some(checkout) =
            workspace.checkout.as_mut().filter(|_| checked.is_err() && !work.ticks.is_empty())
        {
            // Ticked boxes would tell the next attempt that there is nothing to do.
            self.report.commits = None;
            if checkout.commit(&snapshot, &work.commit_message, &[]).await.is_ok() {
                let _ = attach_commits(self.services, checkout, &mut self.report).await;
            }
        }
        checked
    }

    /// Bundles before any check runs, so that no check can change what is delivered.
    async fn commit(&mut self, checkout: &mut Checkout, work: &pb::TurnWork) -> Result<Snapshot, Failure> {
        let snapshot = checkout.snapshot(work.may_rewrite, &work.ticks).await?;
        if !snapshot.unresolved.is_empty() {
            self.report.conflicts = vec![pb::Conflict {
                attempt_id: self.assignment.attempt_id.clone(),
                files: snapshot.unresolved,
            }];
            return Err(Category::MergeConflict.into());
        }
        self.report.changed = snapshot.changed;
        checkout.commit(&snapshot, &work.commit_message, &work.ticks).await?;
        attach_commits(self.services, checkout, &mut self.report).await?;
        Ok(snapshot)
    }

    async fn check_commit(
        &mut self,
        workspace: &Workspace,
        work: &pb::TurnWork,
        checks: &[&pb::Check],
    ) -> Result<(), Failure> {
        self.check_outputs(workspace, &work.steps)?;
        if let Some(checkout) =
            workspace.checkout.as_ref().filter(|_| checks.len() + self.assignment.project_checks.len() > 0)
        {
            checkout.remove_leftovers().await?;
            checkout.present()?;
        }
        self.check(workspace, checks).await
    }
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
