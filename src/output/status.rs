//! Formats runs and their steps as text and tables for people.

use console::{measure_text_width, truncate_str};
use remuda_common::money::Usd;
use remuda_common::note::NoteKind;
use remuda_common::shell::step_command;
use remuda_common::text::first_chars;
use remuda_common::usage::{Amount, Usage};
use remuda_proto::v1 as pb;

use super::{coloured, harmless, join, json, local_time, short_name, table};

const TITLE_COLUMNS: usize = 48;
/// On a narrow terminal, titles are cut down to no less than this.
const SHORT_TITLE_COLUMNS: usize = 16;
const CHECK_LINES: usize = 15;
const TESTS_NAMED: usize = 10;

pub(crate) fn title(text: &str) -> String {
    truncate_str(&harmless(text), TITLE_COLUMNS, "…").into_owned()
}

fn run_state(run: &pb::Run) -> String {
    match run.state() {
        pb::RunState::Running if run.pause_requested => "pausing".to_owned(),
        state => short_name(state.as_str_name(), "RUN_STATE_"),
    }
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

/// Styled text.
pub(crate) fn headline(run: &pb::Run) -> String {
    let mut text = format!(
        "Run {} {}: {} of {} steps finished, {}",
        run.id,
        coloured(&run_state(run)),
        run.finished_step_count,
        run.step_count,
        cost(run)
    );
    if !run.reason.is_empty() {
        text += &format!("\n{}", indented(&run.reason));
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

/// By how many columns the widest line of `table` is too wide for the terminal.
fn overflow(table: &str) -> usize {
    let widest = table.lines().map(measure_text_width).max().unwrap_or(0);
    super::width().map_or(0, |width| widest.saturating_sub(width))
}

/// The table that `draw` makes, given how wide a title may be, with its titles as long as the terminal allows.
fn with_fitting_titles(draw: impl Fn(&dyn Fn(&str) -> String) -> String) -> String {
    let cut_to = |columns| draw(&|text| truncate_str(&harmless(text), columns, "…").into_owned());
    let mut columns = TITLE_COLUMNS;
    let mut table = cut_to(columns);
    while overflow(&table) > 0 && columns > SHORT_TITLE_COLUMNS {
        columns = columns.saturating_sub(overflow(&table)).max(SHORT_TITLE_COLUMNS);
        table = cut_to(columns);
    }
    table
}

fn step_note(step: &pb::Step) -> String {
    match (&step.wait, step.state()) {
        (Some(wait), _) => waiting(wait),
        (None, pb::StepState::Done) if step.verified => "verified".to_owned(),
        (None, pb::StepState::Done) => format!("unverified: {}", step.reason),
        (None, _) => step.reason.clone(),
    }
}

/// Styled text. On a terminal, a note that is too long for its column goes below its row.
pub(crate) fn steps(steps: &[pb::Step]) -> String {
    let draw = |title: &dyn Fn(&str) -> String, note: &dyn Fn(&pb::Step) -> String| {
        let row = |step: &pb::Step| {
            let place = match step.attempts.last() {
                None => String::new(),
                Some(attempt) if attempt.provider.is_empty() => attempt.node.clone(),
                Some(attempt) => format!("{}@{}", attempt.provider, attempt.node),
            };
            let state = short_name(step.state().as_str_name(), "STEP_STATE_");
            [
                step.id.clone(),
                title(&step.title),
                state,
                place,
                step.attempts.len().to_string(),
                step_cost(step),
                note(step),
            ]
        };
        table(["STEP", "TITLE", "STATE", "WHERE", "TRIES", "COST", "NOTE"], steps.iter().map(row))
    };
    let whole = draw(&title, &step_note);
    if overflow(&whole) == 0 {
        return whole;
    }
    let is_short = |note: &String| note.len() <= "verified".len();
    let narrow = with_fitting_titles(|title| {
        draw(title, &|step| Some(step_note(step)).filter(is_short).unwrap_or_default())
    });
    let notes = steps.iter().map(|step| Some(step_note(step)).filter(|note| !is_short(note)));
    let lines = narrow.lines().zip([None].into_iter().chain(notes)).map(|(line, note)| match note {
        Some(note) => format!("{line}\n{}", indented(&note)),
        None => line.to_owned(),
    });
    join(lines, "\n")
}

/// Each line of `text` set in. On a terminal, long ones are broken between words.
pub(crate) fn indented(text: &str) -> String {
    let width = super::width().unwrap_or(usize::MAX);
    let options =
        textwrap::Options::new(width).initial_indent("  ").subsequent_indent("  ").break_words(false);
    textwrap::fill(&harmless(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation))
}

/// For a step that has failed or waits for a person: what its agent said last.
pub(crate) fn last_words(step: &pb::Step) -> Option<String> {
    let awaits = |reason| step.wait.as_ref().is_some_and(|wait| wait.reason() == reason);
    let (verb, words) = if awaits(pb::WaitReason::Answer) {
        ("asks", step.question.trim())
    } else if awaits(pb::WaitReason::SignOff) || step.state() == pb::StepState::Failed {
        ("said", last_lines(step.last_reply.trim()))
    } else {
        return None;
    };
    (!words.is_empty()).then(|| format!("Step {} {verb}:\n{}", step.id, indented(words)))
}

fn last_lines(text: &str) -> &str {
    text.rmatch_indices('\n').nth(CHECK_LINES - 1).map_or(text, |(end, _)| &text[end + 1..])
}

/// The commands with which to go on from the first step that has failed.
pub(crate) fn next_commands(run: &pb::Run, steps: &[pb::Step]) -> Option<String> {
    let step = steps.iter().find(|step| step.state() == pb::StepState::Failed)?;
    // The trial that `init` makes has no work to go on with.
    let has_work = run.step_count > 0;
    let verbs = [
        (!step.attempts.is_empty(), "logs"),
        (step.saved_work.is_some(), "diff"),
        (has_work, "retry"),
        (has_work, "skip"),
    ];
    let commands =
        verbs.iter().filter(|(applies, _)| *applies).map(|(_, verb)| step_command(verb, &run.id, &step.id));
    Some(format!("Look into it, or go on, with:\n  {}", join(commands, "\n  ")))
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

/// Styled text. On a narrow terminal it leaves the branches out, and shortens the times.
pub(crate) fn runs(runs: &[pb::Run]) -> String {
    let row = |run: &pb::Run, title: &dyn Fn(&str) -> String| {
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
    let wide = with_fitting_titles(|title| {
        let header = ["RUN", "TITLE", "STATE", "STEPS", "COST", "STARTED", "BRANCH"];
        table(header, runs.iter().map(|run| row(run, title)))
    });
    if overflow(&wide) == 0 {
        return wide;
    }
    with_fitting_titles(|title| {
        let rows =
            runs.iter().map(|run| row(run, title)).map(|[id, title, state, steps, cost, started, _]| {
                [id, title, state, steps, cost, first_chars(&started, "2000-01-01 00:00".len()).to_owned()]
            });
        table(["RUN", "TITLE", "STATE", "STEPS", "COST", "STARTED"], rows)
    })
}
