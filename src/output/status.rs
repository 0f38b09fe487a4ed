//! Formats runs and their steps as text and tables for people.

use console::{style, truncate_str};
use remuda_common::money::Usd;
use remuda_common::note::NoteKind;
use remuda_common::usage::{Amount, Usage};
use remuda_proto::v1 as pb;

use super::{harmless, join, json, local_time, short_name, table};

const TITLE_COLUMNS: usize = 48;
const CHECK_LINES: usize = 15;
const TESTS_NAMED: usize = 10;

pub(crate) fn title(text: &str) -> String {
    truncate_str(&harmless(text), TITLE_COLUMNS, "…").into_owned()
}

fn coloured(state: String) -> String {
    match state.as_str() {
        "succeeded" | "done" => style(state).green(),
        "failed" | "blocked" | "canceled" => style(state).red(),
        "paused" | "awaiting_approval" => style(state).yellow(),
        _ => style(state),
    }
    .to_string()
}

fn run_state(run: &pb::Run) -> String {
    coloured(short_name(run.state().as_str_name(), "RUN_STATE_"))
}

fn cost(run: &pb::Run) -> String {
    let (spent, estimated) = (Amount::from(run.spent).usd, Amount::from(run.estimated).usd);
    let estimate = if estimated.micros() > 0 { format!(" ({estimated} estimated)") } else { String::new() };
    format!("{spent}{estimate}{}", if run.cost_incomplete { " + unknown" } else { "" })
}

fn step_cost(step: &pb::Step) -> String {
    let spent: Usd =
        step.attempts.iter().map(|attempt| Usage::from(attempt.usage.as_ref()).charge().usd).sum();
    let is_incomplete = step.attempts.iter().any(|attempt| attempt.cost_usd_micros.is_none());
    format!("{spent}{}", if is_incomplete { " + unknown" } else { "" })
}

pub(crate) fn headline(run: &pb::Run) -> String {
    let mut text = format!(
        "Run {} {}: {} of {} steps finished, {}",
        run.id,
        run_state(run),
        run.finished_step_count,
        run.step_count,
        cost(run)
    );
    if !run.reason.is_empty() {
        text += &format!("\n  {}", harmless(&run.reason));
    }
    match run.review_outcome() {
        pb::ReviewOutcome::Passed => text + "\n  the review passed",
        pb::ReviewOutcome::Unresolved => {
            text + &format!("\n  the review is unresolved; see `remuda report {}`", run.id)
        }
        pb::ReviewOutcome::Unspecified => text,
    }
}

pub(crate) fn waiting(wait: &pb::Wait) -> String {
    let until = wait.end_time.map(|end| format!(" (until {})", local_time(Some(end)))).unwrap_or_default();
    match wait.reason() {
        pb::WaitReason::Operator => format!("held: {}", wait.detail),
        // The detail of a spent budget is a whole sentence, which says what to raise.
        pb::WaitReason::Budget if !wait.budget_is_reserved => format!("{}{until}", wait.detail),
        _ => format!("waits for {}{until}", wait.detail),
    }
}

pub(crate) fn steps(steps: &[pb::Step]) -> String {
    let row = |step: &pb::Step| {
        let place = match step.attempts.last() {
            None => String::new(),
            Some(attempt) if attempt.provider.is_empty() => attempt.node.clone(),
            Some(attempt) => format!("{}@{}", attempt.provider, attempt.node),
        };
        let note = match (&step.wait, step.state()) {
            (Some(wait), _) => waiting(wait),
            (None, pb::StepState::Done) if step.verified => "verified".to_owned(),
            (None, pb::StepState::Done) => format!("unverified: {}", step.reason),
            (None, _) => step.reason.clone(),
        };
        [
            harmless(&step.id),
            title(&step.title),
            coloured(short_name(step.state().as_str_name(), "STEP_STATE_")),
            place,
            step.attempts.len().to_string(),
            step_cost(step),
            harmless(&note),
        ]
    };
    table(["STEP", "TITLE", "STATE", "WHERE", "TRIES", "COST", "NOTE"], steps.iter().map(row))
}

/// What the user should know before trusting a step's work, a line each.
pub(crate) fn remarks(step: &pb::Step) -> Option<String> {
    let tests: Vec<_> = step.changed_files.iter().filter(|change| change.existing_test).collect();
    let named = tests
        .iter()
        .take(TESTS_NAMED)
        .map(|change| format!("{} ({})", change.path, json::change_kind(change)));
    let more = if tests.len() > TESTS_NAMED { ", and more" } else { "" };
    let tests =
        (!tests.is_empty()).then(|| format!("it changed existing tests: {}{more}", join(named, ", ")));
    let notes = step.notes.iter().filter(|note| note.kind != NoteKind::Readied.name());
    let lines = tests.into_iter().chain(notes.map(|note| note.message.clone()));
    let text = join(lines.map(|line| format!("Step {}: {}", step.id, line.replace('\n', " "))), "\n");
    (!text.is_empty()).then(|| harmless(&text))
}

/// The end of what a failed step's last failed check printed.
pub(crate) fn failed_check(step: &pb::Step) -> Option<String> {
    if step.state() != pb::StepState::Failed {
        return None;
    }
    let attempt = step.attempts.last()?;
    let output = harmless(&String::from_utf8_lossy(&attempt.check_output));
    let lines: Vec<_> = output.lines().collect();
    let tail = lines[lines.len().saturating_sub(CHECK_LINES)..].iter().map(|line| format!("\n  {line}"));
    Some(format!(
        "Step {}: $ {}{}",
        harmless(&step.id),
        harmless(&json::check(attempt.failed_check.as_ref()?)),
        tail.collect::<String>()
    ))
}

pub(crate) fn runs(runs: &[pb::Run]) -> String {
    let row = |run: &pb::Run| {
        let steps = format!("{}/{}", run.finished_step_count, run.step_count);
        [
            run.id.clone(),
            title(&run.title),
            run_state(run),
            steps,
            cost(run),
            local_time(run.create_time),
            run.branch.clone(),
        ]
    };
    table(["RUN", "TITLE", "STATE", "STEPS", "COST", "STARTED", "BRANCH"], runs.iter().map(row))
}
