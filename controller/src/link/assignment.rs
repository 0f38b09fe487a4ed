//! Writes the message that assigns an attempt to its node. It is built from the run each time, and never
//! stored.

use remuda_common::binding::SHELL;
use remuda_common::branch::PLAN_TRAILER;
use remuda_common::limits::{DEFAULT_CHECK_RETRIES, MESSAGE_BYTES};
use remuda_common::note::NoteKind;
use remuda_common::wire::{
    self, LOCAL_PATHS, PLAN_MARKS, REMOTE_REPOSITORY, SANDBOX, STEERING, WORKSPACE_RULES,
};
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work as Assigned;

use crate::model::{Attempt, AttemptIndex, Check, Origin, Place, Purpose, StepIndex, Task, Turn, Work};
use crate::prompt;
use crate::scheduler::Run;

const DEFAULT_MAX_REPEATS: u32 = 50;

pub(crate) fn assignment(run: &Run, attempt: &Attempt) -> pb::Assignment {
    let spec = &run.spec;
    let step = attempt.steps.first().map(|&index| &run.step(index).spec);
    let project_checks =
        || spec.options.checks.iter().map(|check| (&Check::Command(check.clone())).into()).collect();
    let is_base = step.is_some_and(|step| step.task == Task::Baseline);
    let (work, checks) = match (&attempt.work, step) {
        (Work::Turn(turn), _) => (Assigned::Turn(turn_work(run, attempt, turn)), project_checks()),
        (Work::Merge(candidates), _) => (Assigned::Merge(merge_work(run, candidates)), project_checks()),
        (Work::Chore, Some(step)) if step.task == Task::Push => {
            let replaces = run.state.pushed.clone().unwrap_or_default();
            (Assigned::Push(pb::PushWork { replaces }), Vec::new())
        }
        (Work::Chore, Some(step)) if !step.task.is_chore() => {
            (Assigned::Turn(recheck(run, attempt)), project_checks())
        }
        (Work::Chore, step) => {
            let own_checks = step.iter().flat_map(|step| &step.checks).map(Into::into).collect();
            (Assigned::Verify(pb::VerifyWork { is_base }), own_checks)
        }
    };
    let capabilities = [
        (LOCAL_PATHS, spec.needs_local_paths()),
        (REMOTE_REPOSITORY, spec.url().is_some()),
        (PLAN_MARKS, spec.sets_marks()),
        (WORKSPACE_RULES, spec.needs_workspace_rules()),
        (SANDBOX, spec.options.sandbox),
        (STEERING, matches!(&work, Assigned::Turn(turn) if turn.may_ask || turn.checks_only)),
    ];
    // A failure that only warns is not worth a second run.
    let only_warns = is_base && !spec.options.require_passing_base && spec.sync().is_none();
    let check_retries =
        if only_warns { 0 } else { spec.options.check_retries.unwrap_or(DEFAULT_CHECK_RETRIES) };
    pb::Assignment {
        attempt_id: attempt.id.to_string(),
        run_id: spec.id.to_string(),
        project: spec.project.clone(),
        required_capabilities: capabilities
            .iter()
            .filter(|(_, needed)| *needed)
            .map(|(name, _)| (*name).to_owned())
            .collect(),
        plan_path: spec.plan().and_then(|plan| plan.repository_path.clone()).unwrap_or_default(),
        traceparent: spec.traceparent.clone(),
        workspace: Some(workspace(run, &attempt.head)),
        project_checks: checks,
        check_timeout: Some(wire::duration(spec.options.check_timeout)),
        work: Some(work),
        check_retries,
        bindings: spec.options.members.values().map(|member| member.binding.clone()).collect(),
        shell: spec.shell.as_deref().cloned(),
        caller: run.caller.as_ref().map(|caller| (*caller.message).clone()),
        sandbox: spec.options.sandbox,
        allow_hosts: spec.options.allow_hosts.clone(),
    }
}

/// The digests that an assignment names.
pub(crate) fn blobs_of(assignment: &pb::Assignment) -> Vec<&str> {
    let contents: Vec<&pb::Content> = match &assignment.work {
        Some(Assigned::Turn(turn)) => {
            let saved = turn.resume_from.iter().flat_map(|saved| &saved.bundle);
            turn.prompt
                .iter()
                .chain(&turn.follow_up)
                .chain(&turn.system_prompt)
                .chain(&turn.script)
                .chain(&turn.output_schema)
                .chain(saved)
                .collect()
        }
        Some(Assigned::Merge(merge)) => {
            merge.candidates.iter().flat_map(|c| &c.commits).flat_map(|c| &c.bundle).collect()
        }
        _ => Vec::new(),
    };
    let blobs = contents.into_iter().filter_map(|content| match &content.source {
        Some(pb::content::Source::Blob(blob)) => Some(blob.sha256.as_str()),
        _ => None,
    });
    blobs.collect()
}

/// A workspace of the run's that starts at `head`.
pub(crate) fn workspace(run: &Run, head: &str) -> pb::Workspace {
    let options = &run.spec.options;
    let place = match &run.spec.place {
        Place::Scratch => None,
        Place::Directory(path) => Some(pb::workspace::Place::Directory(path.clone())),
        Place::Git(git) => {
            // Until the base of a URL has been fetched, there is no commit to compare with.
            let review = if head.is_empty() { None } else { options.review.as_ref() };
            let against = review.map(|review| {
                let commit = review.against_commit.as_ref().unwrap_or(&run.state.base);
                (review.against_branch.clone(), commit.clone())
            });
            Some(pb::workspace::Place::Git(pb::GitWorkspace {
                key: git.key.clone(),
                origin: match &git.origin {
                    Origin::Bundle => None,
                    Origin::Url(url) => Some(pb::git_workspace::Origin::Url(url.clone())),
                    Origin::LocalPath(path) => Some(pb::git_workspace::Origin::LocalPath(path.clone())),
                },
                base: run.state.base.clone(),
                head: head.to_owned(),
                branch: git.branch.clone(),
                author: Some(pb::GitIdentity {
                    name: git.author_name.clone(),
                    email: git.author_email.clone(),
                }),
                branches: against.into_iter().collect(),
                description: git.description.as_deref().cloned(),
                base_branch: git.base_branch.clone(),
            }))
        }
    };
    pb::Workspace { place, settings: Some(options.workspace.clone().into()) }
}

fn turn_work(run: &Run, attempt: &Attempt, turn: &Turn) -> pb::TurnWork {
    let index = attempt.steps[0];
    let first = run.step(index);
    let (system_prompt, output_schema) = match &run.spec.purpose {
        Purpose::Step { system_prompt, output_schema } if first.spec.task == Task::Work => {
            (system_prompt.clone(), output_schema.clone())
        }
        _ => (None, None),
    };
    let is_shell = turn.kind == SHELL;
    let prompt = if is_shell { Vec::new() } else { prompt::for_turn(run, attempt, &turn.kind) };
    let is_last_attempt = first.state.used_attempts + 1 >= run.spec.options.attempts;
    let was_told_of_size = run.attempts_of(index).any(|earlier| earlier.has_note(NoteKind::TooLarge));
    pb::TurnWork {
        binding: turn.binding.clone(),
        model: turn.model.clone(),
        effort: turn.effort.clone(),
        prompt: prompt.into_iter().map(Into::into).collect(),
        follow_up: prompt::follow_up(run, attempt).into_iter().map(Into::into).collect(),
        may_ask: !is_shell && prompt::may_ask(run, index),
        max_repeats: run.spec.options.max_repeats.unwrap_or(DEFAULT_MAX_REPEATS),
        system_prompt: system_prompt.map(Into::into),
        script: if is_shell { first.spec.script.clone().map(Into::into) } else { None },
        output_schema: output_schema.map(Into::into),
        allowed_tools: turn.allowed_tools.clone(),
        session_id: turn.session.clone(),
        session_required: turn.session_required,
        turn_timeout: Some(wire::duration(turn.turn_timeout)),
        stall_timeout: Some(wire::duration(turn.stall_timeout)),
        tool_timeout: Some(wire::duration(turn.tool_timeout)),
        allowance: attempt.allowance.is_set().then(|| attempt.allowance.into()),
        request_estimate: run.state.largest_request.get(&turn.binding).map(|&largest| largest.into()),
        needs_gateway: turn.needs_hard_cap,
        subagents: attempt.steps.len() > 1 || first.spec.uses_subagents(),
        read_only: first.spec.task.is_read_only(),
        pass_claude_md: run.spec.options.pass_claude_md,
        resume_from: run.work_to_resume(index).cloned().map(Into::into),
        may_rewrite: first.spec.task == Task::Finalize,
        resolves_conflicts: !is_shell && first.spec.task != Task::Finalize,
        must_merge: run.spec.sync().map(|sync| sync.onto.clone()).unwrap_or_default(),
        may_leave_out_files: is_shell || is_last_attempt || was_told_of_size,
        ..landing(run, attempt)
    }
}

fn recheck(run: &Run, attempt: &Attempt) -> pb::TurnWork {
    let resume_from = run.step(attempt.steps[0]).state.saved.clone().map(Into::into);
    pb::TurnWork { checks_only: true, resume_from, ..landing(run, attempt) }
}

/// The parts of a step's work that say how it is committed and checked.
fn landing(run: &Run, attempt: &Attempt) -> pb::TurnWork {
    let assigned = |&index: &StepIndex| {
        let step = &run.step(index).spec;
        let inputs =
            step.inputs.iter().map(|input| (input.path.clone(), input.sha256.clone().unwrap_or_default()));
        pb::AssignedStep {
            id: step.id.clone(),
            checks: run.checks_of(index).map(Into::into).collect(),
            inputs: inputs.collect(),
            outputs: step.outputs.clone(),
        }
    };
    pb::TurnWork {
        steps: attempt.steps.iter().map(assigned).collect(),
        number: run.step(attempt.steps[0]).state.attempts.len() as u32,
        commit_message: commit_message(run, attempt),
        ticks: ticks(run, attempt),
        protect: run.spec.options.protect.clone(),
        ..pb::TurnWork::default()
    }
}

fn commit_message(run: &Run, attempt: &Attempt) -> String {
    let titles: Vec<_> = attempt.steps.iter().map(|&index| run.step(index).spec.title.as_str()).collect();
    let subject = match titles[..] {
        [only] if !only.is_empty() => only.to_owned(),
        _ => format!("Do {} steps of {}\n\n- {}", titles.len(), run.spec.title, titles.join("\n- ")),
    };
    let plan = run.spec.plan_name().map(|name| format!("{PLAN_TRAILER}: {name}\n")).unwrap_or_default();
    let steps = run.step_ids(attempt).join(", ");
    format!("{subject}\n\nRemuda-Run: {}\nRemuda-Step: {steps}\n{plan}", run.spec.id)
}

/// The attempt's own boxes, and those of steps that an earlier run finished, which an edited plan has
/// open again.
fn ticks(run: &Run, attempt: &Attempt) -> Vec<pb::Tick> {
    let Some(path) = run.spec.plan().and_then(|plan| plan.repository_path.as_ref()) else {
        return Vec::new();
    };
    let mut bytes = 0;
    let carried = run.carried_ticks.iter().take_while(|&&index| {
        bytes += run.step(index).spec.weight() + path.len();
        bytes < MESSAGE_BYTES / 16
    });
    let ticks = attempt.steps.iter().chain(carried).filter_map(|&index| run.step(index).spec.tick.clone());
    ticks
        .map(|tick| pb::Tick {
            path: path.clone(),
            anchor: tick.anchor,
            occurrence: tick.occurrence,
            lines: tick.lines,
            marks: tick.marks.into_iter().map(Into::into).collect(),
        })
        .collect()
}

fn merge_work(run: &Run, candidates: &[AttemptIndex]) -> pb::MergeWork {
    let candidate = |&position: &AttemptIndex| {
        let attempt = run.attempt(position);
        let message = match run.spec.sync() {
            Some(_) => commit_message(run, attempt),
            None => format!("Merge step {}", run.step_ids(attempt).join(", ")),
        };
        pb::MergeCandidate {
            attempt_id: attempt.id.to_string(),
            commits: attempt.commits().cloned().map(Into::into),
            checks: attempt.steps.iter().flat_map(|&index| run.checks_of(index)).map(Into::into).collect(),
            message,
        }
    };
    pb::MergeWork { candidates: candidates.iter().map(candidate).collect() }
}
