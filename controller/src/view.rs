//! Converts the controller's runs, steps, nodes, budgets and tokens into the API's messages.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

use remuda_common::config::Period;
use remuda_common::content::Content;
use remuda_common::failure::{Category, Cause};
use remuda_common::git;
use remuda_common::money::Usd;
use remuda_common::usage::Amount;
use remuda_proto::v1 as pb;

use crate::access::{Role, TokenRecord};
use crate::model::{
    Attempt, AttemptIndex, BudgetTarget, ChangeKind, FileChange, LedgerEntry, Pause, ReviewPhase, RunSpec,
    RunState, RunStatus, SpendKey, StepIndex, StepSpec, StepStatus,
};
use crate::prompt::{DraftReply, Exchange};
use crate::scheduler::{Account, BudgetView, Node, Presence, Run, Scheduler, Step, Wait, WaitReason};

/// A step that was tried more often shows its latest attempts, so that it fits one message.
const ATTEMPTS_SHOWN: usize = 100;
/// Only this many of a step's latest attempts show their notes and the output of their failed check.
const CHECK_OUTPUTS_SHOWN: usize = 8;

pub(crate) fn run(spec: &RunSpec, state: &RunState) -> pb::Run {
    let at_lines = spec.warnings.iter().map(|warning| (warning.line, &warning.message));
    let warnings = at_lines.chain(state.warnings.iter().map(|message| (0, message)));
    let is_open = state.ending.is_none();
    pb::Run {
        id: spec.id.to_string(),
        project: spec.project.clone(),
        title: spec.title.clone(),
        state: match state.status {
            RunStatus::Running => pb::RunState::Running,
            RunStatus::Paused => pb::RunState::Paused,
            RunStatus::Succeeded => pb::RunState::Succeeded,
            RunStatus::Failed => pb::RunState::Failed,
            RunStatus::Canceled => pb::RunState::Canceled,
        }
        .into(),
        reason: state.reason.clone(),
        branch: spec.git().map(|git| git.branch.clone()).unwrap_or_default(),
        base: state.base.clone(),
        head: state.head.clone(),
        spent: Some(state.spent.into()),
        estimated: Some(state.estimated.into()),
        cost_incomplete: state.cost_incomplete,
        budget: state.budget.is_set().then(|| state.budget.into()),
        create_time: Some(spec.created.into()),
        end_time: state.ended.map(Into::into),
        sandbox: spec.options.sandbox,
        system: spec.options.system.clone().unwrap_or_default(),
        previous_run_id: spec.previous.as_deref().unwrap_or_default().to_owned(),
        metadata: spec.metadata.clone(),
        batch: spec.batch.clone(),
        step_count: state.step_count,
        finished_step_count: state.finished_steps,
        warnings: warnings.map(|(line, message)| pb::Warning { line, message: message.clone() }).collect(),
        review_outcome: match (state.review.phase, state.review.unresolved) {
            (ReviewPhase::Over, false) => pb::ReviewOutcome::Passed,
            (ReviewPhase::Over, true) => pb::ReviewOutcome::Unresolved,
            _ => pb::ReviewOutcome::Unspecified,
        }
        .into(),
        repository_url: spec.url().map(git::without_credentials).unwrap_or_default(),
        reading: spec.plan().map(|plan| plan.reading.clone()).unwrap_or_default(),
        plan_sha256: spec.plan().map(|plan| plan.sha256.clone()).unwrap_or_default(),
        event_sequence: state.last_event,
        source_commit: spec.git().map(|git| git.source_commit.clone()).unwrap_or_default(),
        base_branch: spec.git().map(|git| git.base_branch.clone()).unwrap_or_default(),
        plan_name: spec.plan_name().unwrap_or_default(),
        pause_requested: is_open && state.pause == Some(Pause::Requested),
        interrupted: is_open && state.pause == Some(Pause::Interrupted),
        ending: state.ending.is_some() && !state.status.has_ended(),
        next_run_id: String::new(),
    }
}

pub(crate) fn step_kind(spec: &StepSpec) -> pb::StepKind {
    match &spec.task {
        task if task.is_chore() => pb::StepKind::Chore,
        task if task.is_review() => pb::StepKind::Review,
        _ => pb::StepKind::Work,
    }
}

pub(crate) fn step_state(status: StepStatus) -> pb::StepState {
    match status {
        StepStatus::Pending => pb::StepState::Pending,
        StepStatus::AwaitingApproval => pb::StepState::AwaitingApproval,
        StepStatus::Running | StepStatus::Merging => pb::StepState::Running,
        StepStatus::Done => pb::StepState::Done,
        StepStatus::Failed => pb::StepState::Failed,
        StepStatus::Blocked => pb::StepState::Blocked,
        StepStatus::Skipped => pb::StepState::Skipped,
        StepStatus::Canceled => pb::StepState::Canceled,
    }
}

/// A step as it was planned, without its attempts or results. `spec_at` looks up the other steps of its run.
pub(crate) fn planned_step<'a>(
    spec: &StepSpec,
    status: StepStatus,
    spec_at: impl Fn(StepIndex) -> &'a StepSpec,
) -> pb::Step {
    let earlier = spec.after.iter().map(|&index| spec_at(index)).filter(|earlier| !earlier.task.is_chore());
    pb::Step {
        id: spec.id.clone(),
        title: spec.title.clone(),
        kind: step_kind(spec).into(),
        state: step_state(status).into(),
        after: earlier.map(|earlier| earlier.id.clone()).collect(),
        checks: spec.checks.iter().map(Into::into).collect(),
        line: spec.line,
        needs_approval: spec.needs_approval,
        needs_sign_off: spec.needs_sign_off,
        ..pb::Step::default()
    }
}

/// A step with its attempts and results. `content` says whether the caller may see what agents and checks
/// produced. Without a `scheduler`, it does not say what the step is waiting for.
pub(crate) fn step(run: &Run, index: StepIndex, scheduler: Option<&Scheduler>, content: bool) -> pb::Step {
    let Step { spec, state, .. } = run.step(index);
    let latest = state.attempts.iter().rev().take(ATTEMPTS_SHOWN).enumerate();
    let attempts =
        latest.map(|(age, &position)| attempt(run, position, content && age < CHECK_OUTPUTS_SHOWN));
    pb::Step {
        verified: state.verified,
        reason: state.reason.clone(),
        wait: scheduler.and_then(|scheduler| scheduler.wait_of(run, index)).map(wait),
        output: if content { state.output.clone().map(Into::into) } else { None },
        session_id: state.session.as_ref().map(|session| session.id.clone()).unwrap_or_default(),
        attempts: attempts.rev().collect(),
        commit: state.commit.clone().unwrap_or_default(),
        saved_work: if content { state.saved.clone().map(Into::into) } else { None },
        changed_files: for_readers(content, &state.changes.listed),
        changed_file_count: state.changes.count,
        notes: for_readers(content, &state.notes),
        last_reply: if content { state.last_reply.clone() } else { String::new() },
        question: run.open_question(index).filter(|_| content).unwrap_or_default().to_owned(),
        has_agent: run.has_agent_for(index),
        ..planned_step(spec, state.status, |index| &run.step(index).spec)
    }
}

/// Converts `items` if the caller may see content, and otherwise returns an empty list.
fn for_readers<'a, T, M: From<&'a T>>(content: bool, items: &'a [T]) -> Vec<M> {
    if content { items.iter().map(M::from).collect() } else { Vec::new() }
}

impl From<&FileChange> for pb::FileChange {
    fn from(change: &FileChange) -> Self {
        let kind = match change.kind {
            ChangeKind::Added => pb::FileChangeKind::Added,
            ChangeKind::Modified => pb::FileChangeKind::Modified,
            ChangeKind::Deleted => pb::FileChangeKind::Deleted,
        };
        Self { path: change.path.clone(), kind: kind.into(), existing_test: change.existing_test }
    }
}

pub(crate) fn wait(wait: Wait) -> pb::Wait {
    let reason = match wait.reason {
        WaitReason::Steps => pb::WaitReason::Steps,
        WaitReason::Approval => pb::WaitReason::Approval,
        WaitReason::Backoff => pb::WaitReason::Backoff,
        WaitReason::Node => pb::WaitReason::Node,
        WaitReason::Account => pb::WaitReason::Account,
        WaitReason::Budget | WaitReason::ReservedBudget => pb::WaitReason::Budget,
        WaitReason::Operator => pb::WaitReason::Operator,
        WaitReason::Merge => pb::WaitReason::Merge,
        WaitReason::Pause => pb::WaitReason::Pause,
        WaitReason::SignOff => pb::WaitReason::SignOff,
        WaitReason::Answer => pb::WaitReason::Answer,
    };
    pb::Wait {
        reason: reason.into(),
        detail: wait.detail,
        budget_is_reserved: wait.reason == WaitReason::ReservedBudget,
        end_time: wait.until.map(Into::into),
    }
}

fn attempt(run: &Run, position: AttemptIndex, content: bool) -> pb::Attempt {
    let attempt = run.attempt(position);
    let turn = attempt.turn();
    pb::Attempt {
        id: attempt.id.to_string(),
        node: attempt.node.to_string(),
        provider: turn.map(|turn| turn.provider.clone()).unwrap_or_default(),
        account: turn.map(|turn| turn.account.clone()).unwrap_or_default(),
        model: turn.and_then(|turn| turn.model.clone()).unwrap_or_default(),
        start_time: Some(attempt.started.into()),
        end_time: attempt.ended.map(Into::into),
        failure: attempt.failure.map(Into::into),
        retry_time: attempt.retry_at.map(Into::into),
        usage: Some((&attempt.usage).into()),
        cost_usd_micros: attempt.cost().map(Usd::to_wire),
        step_ids: run.step_ids(attempt),
        permission_denials: attempt.permission_denials,
        refused_connections: attempt.refused_connections,
        failed_check: attempt.failed_check.as_ref().map(|failed| (&failed.check).into()),
        check_output: match attempt.failed_check.as_ref().map(|failed| &failed.output) {
            Some(Content::Inline(output)) if content => output.clone(),
            _ => bytes::Bytes::new(),
        },
        conflicting_files: attempt.clashing_files.clone(),
        progress: progress(run, position, attempt),
        notes: for_readers(content, &attempt.notes),
        merge_attempt_id: attempt.merge.map(|merge| run.attempt(merge).id.to_string()).unwrap_or_default(),
        state: attempt_state(attempt).into(),
    }
}

pub(crate) fn attempt_state(attempt: &Attempt) -> pb::AttemptState {
    match attempt.failure {
        None if attempt.ended.is_none() => pb::AttemptState::Running,
        None => pb::AttemptState::Succeeded,
        Some(failure) if failure.category == Category::Canceled => pb::AttemptState::Canceled,
        Some(failure) if failure.cause() == Some(Cause::Question) => pb::AttemptState::Asked,
        Some(_) => pb::AttemptState::Failed,
    }
}

pub(crate) fn progress(run: &Run, position: AttemptIndex, attempt: &Attempt) -> Option<pb::Progress> {
    run.running.get(&position).map(|latest| pb::Progress {
        attempt_id: attempt.id.to_string(),
        phase: latest.phase,
        output_bytes: latest.output_bytes,
        tool_calls: latest.tool_calls,
    })
}

pub(crate) fn node(node: &Node) -> pb::Node {
    let profile = &node.record.profile;
    let state = match node.presence() {
        Presence::Ready => pb::NodeState::Ready,
        Presence::Draining => pb::NodeState::Draining,
        Presence::Unavailable => pb::NodeState::Unavailable,
        Presence::Silent => pb::NodeState::Silent,
        Presence::Offline => pb::NodeState::Offline,
    };
    let sidelined = || node.record.sidelined.iter();
    pb::Node {
        name: node.name.to_string(),
        state: state.into(),
        slots: profile.slots,
        running_attempts: node.attempts.len() as u32,
        labels: profile.labels.clone(),
        projects: profile.projects.clone(),
        offers: profile.offers.iter().cloned().map(Into::into).collect(),
        sidelined: sidelined().map(|(binding, why)| (binding.clone(), why.failure.into())).collect(),
        unavailable: node.status.unavailable.map(Into::into),
        system: profile.system().to_owned(),
        containment: profile.containment.clone(),
        version: profile.version.clone(),
        last_seen_time: Some(node.last_heard.into()),
        sidelined_until: sidelined().map(|(binding, why)| (binding.clone(), why.until.into())).collect(),
        drained: node.record.drained,
        stopping: node.status.draining,
        work: Vec::new(),
        token: profile.token.clone(),
        signed_out: node.status.signed_out.clone(),
    }
}

pub(crate) fn account(name: &str, account: &Account, has_ready_node: bool) -> pb::Account {
    pb::Account {
        name: name.to_owned(),
        running_attempts: account.running,
        max_concurrent: account.limit(),
        parked_until_time: account.parking.map(|parking| parking.until.into()),
        parked_for: account.parking.map(|parking| parking.failure.into()),
        has_ready_node,
    }
}

pub(crate) fn daily_spend(key: &SpendKey, spent: Amount) -> pb::DailySpend {
    pb::DailySpend {
        day_time: Some(key.day.start().into()),
        project: key.project.clone(),
        provider: key.provider.clone(),
        spent: Some(spent.into()),
    }
}

pub(crate) fn draft_reply(reply: DraftReply) -> pb::get_draft_response::Reply {
    use pb::draft_exchange::Prompt;
    use pb::get_draft_response::Reply;
    let correction = |prompt, reply| Reply::Correction(pb::DraftExchange { prompt: Some(prompt), reply });
    match reply {
        DraftReply::Plan(plan) => Reply::Plan(plan),
        DraftReply::Question(asked) => Reply::Question(pb::DraftQuestion {
            question: asked.question,
            options: asked.options,
            context: asked.context,
        }),
        DraftReply::Correction(Exchange::Question { question, answer }) => {
            correction(Prompt::Question(question), answer)
        }
        DraftReply::Correction(Exchange::Draft { plan, feedback }) => {
            correction(Prompt::Plan(plan), feedback)
        }
    }
}

pub(crate) fn budget(budget: BudgetView) -> pb::Budget {
    let scope = match budget.target {
        BudgetTarget::Run(run) => pb::BudgetScope { run_id: run.to_string(), ..Default::default() },
        BudgetTarget::Step(run, step_id) => {
            pb::BudgetScope { run_id: run.to_string(), step_id, ..Default::default() }
        }
        BudgetTarget::Batch(key) => {
            pb::BudgetScope { project: key.project, batch: key.name, ..Default::default() }
        }
        BudgetTarget::Shared(scope) => pb::BudgetScope {
            project: scope.project.unwrap_or_default(),
            provider: scope.provider.unwrap_or_default(),
            period: match scope.period {
                Period::Day => pb::Period::Day,
                Period::Week => pb::Period::Week,
                Period::Month => pb::Period::Month,
                Period::Total => pb::Period::Total,
            }
            .into(),
            ..Default::default()
        },
    };
    pb::Budget {
        scope: Some(scope),
        limit: Some(budget.cap.into()),
        hard: budget.is_hard,
        spent: Some(budget.spent.into()),
        reserved: Some(budget.reserved.into()),
        reset_time: budget.resets.map(Into::into),
        ..pb::Budget::default()
    }
}

pub(crate) fn ledger_entry(entry: LedgerEntry) -> pb::LedgerEntry {
    pb::LedgerEntry {
        attempt_id: entry.attempt.to_string(),
        start_time: Some(entry.started.into()),
        project: entry.project,
        run_id: entry.run.to_string(),
        step_ids: entry.steps,
        node: entry.node.to_string(),
        provider: entry.provider,
        account: entry.account,
        usage: Some((&entry.usage).into()),
    }
}

pub(crate) fn token(record: &TokenRecord) -> pb::Token {
    let role = match record.role {
        Role::Viewer => pb::Role::Viewer,
        Role::Submitter => pb::Role::Submitter,
        Role::Admin => pb::Role::Admin,
        Role::Node => pb::Role::Node,
    };
    pb::Token {
        name: record.name.clone(),
        role: role.into(),
        projects: record.projects.clone(),
        create_time: Some(record.created.into()),
        expire_time: record.expires.map(Into::into),
        revoked: record.revoked,
        last_use_time: None,
    }
}
