//! The prompt for a plan's steps, and what any retry is told.

use remuda_common::failure::{Category, Cause};
use remuda_common::note::NoteKind;

use super::{Prompt, code_block, inline_text, review};
use crate::model::{Attempt, Check, Standing, StepIndex, Task};
use crate::scheduler::Run;

/// The latest prerequisites whose reports a step is shown.
const REPORTS_SHOWN: usize = 12;

// The signal is spelled in pieces, so that a provider which echoes its prompt does not give it.
const RULES: &str = "\
## How to work

- Do only what is asked above. Other steps of the plan are being done elsewhere.
- Nobody is there to answer questions. Where something is unclear, choose sensibly and say so.
- Leave your changes in this directory. Remuda commits them, ticks the plan's boxes, runs the checks
  and delivers the branch. Do not push, open or merge pull requests, or switch branches, even where
  the plan says to.
- Finish everything before you reply: whatever still runs then is stopped.
- End with a few lines on what you did and what later steps should know. If the work cannot be done,
  say why, and end with the word TASK_FAILED between `<<<RALPHEX:` and `>>>`, with no spaces.
";

const UNATTENDED: &str = "Nobody is there to answer questions. ";

pub(super) fn describe(prompt: &mut Prompt, run: &Run, steps: &[StepIndex], kind: &str) {
    let title = &run.spec.title;
    if run.spec.options.prompts.contains_key("task") {
        review::render(prompt, run, steps[0], "task", kind);
        prompt.text("\n\nThe plan's part for this turn is chosen for you, and follows.\n");
    } else if steps.len() == 1 {
        prompt.text(&format!("You are carrying out one step of the plan \"{title}\".\n"));
    }
    if steps.len() > 1 {
        prompt.text(&format!(
            "You are carrying out {} independent steps of the plan \"{title}\". Give each to a subagent of \
             its own, run them in parallel, and wait for all of them. In your reply, report on every step \
             under its id in square brackets.\n",
            steps.len()
        ));
    }
    if run.spec.context.size() > 0 {
        prompt.text("\n## About the plan\n\n");
        prompt.content(&run.spec.context);
        prompt.text("\n");
    }
    let first = &run.step(steps[0]).spec;
    if let Some(group) =
        first.group.and_then(|group| run.spec.groups.get(group)).filter(|g| !g.heading.is_empty())
    {
        prompt.text(&format!("\n## This part of it: {}\n\n", group.heading));
        prompt.content(&group.detail);
        prompt.text("\n");
    }
    earlier_reports(prompt, run, steps[0]);
    for &index in steps {
        let step = &run.step(index).spec;
        prompt.text(&format!("\n## Your step [{}]\n\n", step.id));
        prompt.content(&step.text);
        prompt.text("\n");
        list_checks(prompt, "\nIt is done only when these hold:\n", &step.checks);
    }
    project_checks(prompt, run);
    rules(prompt, run);
}

pub(super) fn describe_sync(prompt: &mut Prompt, run: &Run, index: StepIndex) {
    prompt.text("## Your task\n\n");
    prompt.content(&run.step(index).spec.text);
    prompt.text("\n");
    let checks: Vec<_> = run.checks_of(index).cloned().collect();
    list_checks(prompt, "\nIt is done only when these hold:\n", &checks);
    project_checks(prompt, run);
    rules(prompt, run);
}

fn rules(prompt: &mut Prompt, run: &Run) {
    prompt.text("\n");
    prompt.text(&if run.spec.options.ask { RULES.replace(UNATTENDED, "") } else { RULES.to_owned() });
}

/// Says where in the repository the turn is, if that could surprise it, and what it must leave alone.
pub(super) fn explain_workspace(prompt: &mut Prompt, run: &Run) {
    let started_in = run.spec.clone_description().map_or("", |clone| &clone.started_in);
    match &run.spec.options.workspace.dir {
        Some(dir) => prompt.text(&format!(
            "\n\nYou are in the folder `{dir}` of the repository, and the checks run there too.\n"
        )),
        None if !started_in.is_empty() => prompt.text(&format!(
            "\n\nThis work was asked for from the folder `{started_in}`, so paths may be relative to that. \
             You are at the repository's root, and the checks run there.\n"
        )),
        None => {}
    }
    if !run.spec.options.protect.is_empty() {
        prompt.text(&format!(
            "\n\nExisting files that match these patterns are protected. You may add such files, but editing \
             or deleting one fails the step:\n{}",
            code_block(&run.spec.options.protect.join("\n"))
        ));
    }
}

pub(super) fn project_checks(prompt: &mut Prompt, run: &Run) {
    let checks: Vec<_> = run.spec.options.checks.iter().cloned().map(Check::Command).collect();
    list_checks(
        prompt,
        "\n## The project's checks\n\nThese are run on your work afterwards, and must hold:\n",
        &checks,
    );
}

fn list_checks(prompt: &mut Prompt, introduction: &str, checks: &[Check]) {
    if !checks.is_empty() {
        prompt.text(introduction);
    }
    checks.iter().for_each(|check| prompt.text(&format!("- {}\n", condition(check))));
}

fn condition(check: &Check) -> String {
    match check {
        Check::Command(command) => format!("`{command}` exits 0"),
        Check::File(path) => format!("`{path}` exists"),
    }
}

/// Walks back through the graph, nearest first, so that a chain of single steps is seen beyond its last.
fn earlier_reports(prompt: &mut Prompt, run: &Run, index: StepIndex) {
    let mut earlier = vec![index];
    let mut next = 0;
    while earlier.len() <= REPORTS_SHOWN
        && let Some(&at) = earlier.get(next)
    {
        for &before in run.step(at).spec.after.iter().rev().take(REPORTS_SHOWN) {
            if !earlier.contains(&before) && earlier.len() <= REPORTS_SHOWN {
                earlier.push(before);
            }
        }
        next += 1;
    }
    earlier[1..].sort_unstable();
    let steps = earlier[1..].iter().map(|&index| run.step(index));
    let mut reports: Vec<_> =
        steps.filter(|step| step.spec.task == Task::Work && !step.state.summary.trim().is_empty()).collect();
    // Steps that shared a turn share its reply.
    reports
        .dedup_by(|a, b| !a.state.attempts.is_empty() && a.state.attempts.last() == b.state.attempts.last());
    if !reports.is_empty() {
        prompt.text("\n## What earlier steps reported\n");
    }
    for step in reports {
        // Only the title's opening words: the rest is that step's instructions, not this one's.
        let name = step.spec.title.split(['`', '[']).next().unwrap_or_default().trim();
        let report = step.state.summary.replace("<<<RALPHEX:", "<<<");
        prompt.text(&format!("\n[{}] {name}\n{}", step.spec.id, code_block(&report)));
    }
}

/// Says why the last attempt failed, where that is something that the agent can act on.
pub(super) fn explain_retry(prompt: &mut Prompt, run: &Run, index: StepIndex) {
    let ended = run.attempts_of(index).rev().filter(|attempt| attempt.standing == Standing::Settled);
    let resumes = run.work_to_resume(index).is_some();
    // An attempt that passed, and was sent back with a note, has put the earlier failures right.
    explain_first(prompt, ended.take_while(|attempt| attempt.failure.is_some()), resumes);
    let notes = run.step(index).state.notes.iter().filter(|note| note.kind != NoteKind::Readied);
    let notes: String = notes.map(|note| format!("- {note}\n").replace("<<<RALPHEX:", "<<<")).collect();
    if !notes.is_empty() {
        prompt.text(&format!("\n\n## What Remuda noted about the last attempt\n\n{notes}"));
    }
    if resumes && run.spec.sync().is_none() {
        prompt.text(
            "\n\nThe work of an earlier attempt is in this directory, where it still applies. \
             Go on from it.\n",
        );
    }
}

/// For a session that has been told of the earlier ones.
pub(super) fn explain_last_attempt(prompt: &mut Prompt, run: &Run, index: StepIndex) {
    let last = run.attempts_of(index).rfind(|attempt| attempt.standing == Standing::Settled);
    explain_first(prompt, last.into_iter(), run.work_to_resume(index).is_some());
}

fn explain_first<'a>(prompt: &mut Prompt, mut attempts: impl Iterator<Item = &'a Attempt>, resumes: bool) {
    if let Some(explanation) = attempts.find_map(|attempt| explanation_of(attempt, resumes)) {
        prompt.text(&format!("\n\n## Why the last attempt failed\n\n{explanation}"));
    }
}

/// `resumes` says whether the next turn starts with this attempt's work.
fn explanation_of(attempt: &Attempt, resumes: bool) -> Option<String> {
    let failure = attempt.failure?;
    let files = attempt.clashing_files.iter().map(|file| format!("- {file}\n")).collect::<String>();
    let check = attempt.failed_check.as_ref().map(|failed| {
        let output = inline_text(&failed.output).replace("<<<RALPHEX:", "<<<");
        format!(
            "This did not hold: {}. The end of its output:\n\n{}",
            condition(&failed.check),
            code_block(&output)
        )
    });
    let remedy = match resumes {
        true => "Their work is now merged with yours. Do not do the step again: make the two fit together",
        false => "You now start from their work. Do the step again on top of it",
    };
    match (failure.category, failure.cause()) {
        // A sync's first merge had no turn. The node names its conflicts.
        _ if attempt.turn().is_none() => check,
        (Category::MergeConflict, _) => Some(format!(
            "Its changes conflicted with other steps' in these files:\n{files}\n{remedy}, and keep what they did.\n"
        )),
        (Category::CheckFailed, _) if attempt.was_sent_back() => Some(format!(
            "It passed alone, but not together with what other steps had changed meanwhile:\n{files}\n{remedy}.\n\n{}",
            check.unwrap_or_default()
        )),
        (_, Some(Cause::ProtectedPath | Cause::FileTooLarge | Cause::Undeliverable | Cause::DiskFull)) => {
            failure.cause().map(|cause| format!("It failed because {}.\n", cause.summary()))
        }
        (Category::CheckFailed, _) => check,
        (_, Some(Cause::Repetition)) => Some(
            "It was ended because you kept repeating one tool call, and it kept giving the same result. Do not make \
             that call again. Find another way, or say what stands in your way and give up.\n"
                .to_owned(),
        ),
        (Category::TurnDeadline, _) | (_, Some(Cause::GaveUp | Cause::SchemaMismatch | Cause::MaxTurns)) => {
            Some(format!("It ended because {failure}.\n"))
        }
        _ => None,
    }
}
