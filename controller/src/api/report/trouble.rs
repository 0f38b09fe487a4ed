//! The part of a report about a step that needs a person: what happened, and the command to run next.

use remuda_common::failure::{Category, Cause};
use remuda_common::note::NoteKind;
use remuda_common::shell::step_command;

use super::all_files;
use super::markdown::{block, prose, text};
use crate::model::{StepIndex, StepStatus, Task};
use crate::prompt::inline_text;
use crate::scheduler::{Run, Scheduler, Step, WaitReason};

const OUTPUT_LINES: usize = 30;

/// `content` says whether the reader may see what agents and checks printed.
pub(super) fn trouble(
    run: &Run,
    index: StepIndex,
    scheduler: Option<&Scheduler>,
    content: bool,
) -> Option<String> {
    let Step { spec, state, .. } = run.step(index);
    let name = format!("**{}** {}", text(&spec.id), text(&spec.title));
    let command = |verb: &str| step_command(verb, &run.spec.id, &spec.id);
    let has_work = state.saved.is_some();
    let mut commands = Vec::from_iter(has_work.then(|| command("diff")));
    let mut entry = if state.status == StepStatus::Failed {
        commands.extend(after_failure(run, index).into_iter().map(command));
        format!("{name} failed: {}.\n\n", prose(&state.reason))
    } else {
        let is_held = state.hold.as_ref().is_some_and(|hold| hold.remedy().is_some());
        if !is_held && state.status != StepStatus::AwaitingApproval && run.open_question(index).is_none() {
            return None;
        }
        let wait = scheduler?.wait_of(run, index)?;
        match wait.reason {
            WaitReason::SignOff => {
                commands.push(command("approve"));
                commands.extend(run.has_agent_for(index).then(|| command("tell") + " 'what to change'"));
                format!("{name} has passed its checks, and waits for your sign-off.\n\n")
            }
            WaitReason::Answer => {
                commands.push(command("answer") + " 'your answer'");
                format!("{name} has a question.\n\n")
            }
            _ => return Some(format!("{name} waits for {}\n\n", prose(&wait.detail))),
        }
    };
    if content {
        entry += &what_the_agent_did(run, index);
    }
    if state.status == StepStatus::Failed {
        entry += &what_failed(run, index, content);
    }
    Some(format!("{entry}Go on with one of these:\n\n{}\n", block(&commands.join("\n"))))
}

/// The verbs that are worth trying, the likeliest first.
fn after_failure(run: &Run, index: StepIndex) -> Vec<&'static str> {
    let Step { spec, state, .. } = run.step(index);
    let failure = run.attempts_of(index).next_back().and_then(|last| last.failure);
    let may_be_the_checks_fault = failure.is_some_and(|failure| {
        failure.category == Category::CheckFailed || failure.cause() == Some(Cause::CannotCheck)
    });
    let is_own = spec.task == Task::Work;
    let verbs = [
        (is_own && run.has_agent_for(index), "retry --note 'what to do differently'"),
        (true, "retry"),
        (
            is_own && may_be_the_checks_fault && state.saved.is_some() && run.spec.sync().is_none(),
            "retry --checks-only",
        ),
        (true, "skip"),
    ];
    verbs.into_iter().filter_map(|(applies, verb)| applies.then_some(verb)).collect()
}

fn what_the_agent_did(run: &Run, index: StepIndex) -> String {
    let state = &run.step(index).state;
    let mut entry = match run.open_question(index) {
        Some(question) => format!("{}\n", block(question)),
        None if state.last_reply.trim().is_empty() => String::new(),
        None => format!("Its last reply ended:\n\n{}\n", block(state.last_reply.trim())),
    };
    if state.status == StepStatus::Failed {
        let notes = state.notes.iter().filter(|note| note.kind != NoteKind::Readied);
        entry.extend(notes.map(|note| format!("Note: {}.\n\n", prose(&note.to_string()))));
    }
    entry.extend(all_files(&state.changes).map(|files| format!("It changed: {files}.\n\n")));
    entry
}

fn what_failed(run: &Run, index: StepIndex, content: bool) -> String {
    let mut entry = String::new();
    if let Some(failed) = run.attempts_of(index).rev().find_map(|attempt| attempt.failed_check.as_ref()) {
        let output = if content { inline_text(&failed.output) } else { String::new() };
        let lines: Vec<_> = output.lines().collect();
        let end = lines[lines.len().saturating_sub(OUTPUT_LINES)..].join("\n");
        entry += &format!("This failed last:\n\n{}\n", block(&format!("$ {}\n{end}", failed.check.text())));
    }
    if let Some(last) = run.attempts_of(index).next_back()
        && !last.clashing_files.is_empty()
    {
        entry += &format!("It clashed on: {}.\n\n", text(&last.clashing_files.join(", ")));
    }
    entry
}
