//! Writes a run's report in Markdown, for a person to read or to paste into a pull request.

mod markdown;
mod trouble;

use std::collections::BTreeMap;

use remuda_common::duration;
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::money::Usd;
use remuda_common::note::NoteKind;
use remuda_common::usage::Amount;

use self::markdown::{block, prose, short, text};
use self::trouble::trouble;
use crate::model::{Attempt, Changes, FileChange, Moment, ReviewPhase, RunStatus, StepIndex, StepStatus};
use crate::prompt::inline_text;
use crate::scheduler::{Run, Scheduler, Step};

/// Each section stops here, so that the whole fits one reply.
const SECTION_BYTES: usize = MESSAGE_BYTES / 8;

/// `content` says whether the reader may see what agents and checks printed.
pub(super) fn write(run: &Run, scheduler: Option<&Scheduler>, now: Moment, content: bool) -> String {
    let steps = || run.indexes().zip(run.steps());
    let mut page = format!("# {}\n\n{}\n", text(&run.spec.title), headline(run, now));
    let warnings =
        run.state.warnings.iter().map(|warning| format!("- {}\n", prose(warning))).chain(refusals(run));
    section(&mut page, "Warnings", "", warnings);
    section(
        &mut page,
        "Needs attention",
        "",
        steps().filter_map(|(index, _)| trouble(run, index, scheduler, content)),
    );

    if content {
        section(&mut page, "Changed tests", "", run.steps().iter().filter_map(changed_tests));
        section(
            &mut page,
            "Notes",
            "",
            run.steps().iter().filter(|step| step.state.status != StepStatus::Failed).flat_map(notes),
        );
    }

    let header = "| Step | Result | Commit | Attempts | Time | Cost |\n|---|---|---|---|---|---|\n";
    section(&mut page, "Steps", header, steps().map(|(index, step)| step_row(run, index, step, now)));
    if content {
        section(&mut page, "Changed files", "", run.steps().iter().filter_map(changed_files));
        let reports = |review: bool| {
            steps()
                .filter(move |(_, step)| step.spec.task.is_review() == review)
                .filter_map(|(_, step)| reported(step))
        };
        section(&mut page, "Review findings", "", reports(true));
        section(&mut page, "What the agents reported", "", reports(false));
    }
    let header = "| Provider | Model | Requests | Tokens | Cost |\n|---|---|---|---|---|\n";
    section(&mut page, "Spend", header, spend_rows(run));
    let header = "| Attempt | Step | Node | Provider | Outcome | Cost |\n|---|---|---|---|---|---|\n";
    section(
        &mut page,
        "Spend by attempt",
        header,
        run.attempts().iter().filter_map(|attempt| attempt_row(run, attempt)),
    );
    page
}

fn section(page: &mut String, title: &str, header: &str, entries: impl Iterator<Item = String>) {
    let mut entries = entries.peekable();
    if entries.peek().is_none() {
        return;
    }
    *page += &format!("\n## {title}\n\n{header}");
    let limit = page.len() + SECTION_BYTES;
    while page.len() < limit {
        let Some(entry) = entries.next() else { break };
        *page += &entry;
    }
    if entries.peek().is_some() {
        *page += &format!("\n{} more are left out; `remuda status --json` has them all.\n", entries.count());
    }
}

fn headline(run: &Run, now: Moment) -> String {
    let state = &run.state;
    let work = || run.steps().iter().filter(|step| !step.spec.task.is_chore());
    let done = work().filter(|step| step.state.status == StepStatus::Done).count();
    let verified = work().filter(|step| step.state.verified).count();
    let took = duration::show(state.ended.unwrap_or(now).since(run.spec.created));
    let verb = if matches!(state.status, RunStatus::Succeeded | RunStatus::Failed) { "" } else { "is " };
    let mut line = format!(
        "Run `{}` {verb}**{}** after {took}: {done} of {} steps done, {verified} verified. It cost {}",
        run.spec.id,
        state.status.name(),
        state.step_count,
        state.spent.usd
    );
    if state.estimated.usd > Usd::ZERO {
        line += &format!(", of which {} is an estimate", state.estimated.usd);
    }
    line += if state.cost_incomplete { ", not counting turns whose cost is unknown.\n" } else { ".\n" };
    if run.spec.options.sandbox {
        line += "\nIts set-up, turns and checks ran in a sandbox.\n";
    }
    if !state.head.is_empty()
        && let Some(git) = run.spec.git()
    {
        line += &format!(
            "\nBranch {} goes from {} to {}.\n",
            text(&git.branch),
            short(&state.base),
            short(&state.head)
        );
    }
    if let Some(previous) = &run.spec.previous {
        line += &format!("\nIt goes on from run `{previous}`.\n");
    }
    match (state.review.phase, state.review.unresolved) {
        (ReviewPhase::Over, false) => line += "\nThe review **passed**.\n",
        (ReviewPhase::Over, true) => line += "\nThe review is **unresolved**.\n",
        _ => {}
    }
    line.trim_end().to_owned()
}

fn cost<'a>(attempts: impl Iterator<Item = &'a Attempt>) -> String {
    let mut total = Usd::ZERO;
    let mut estimated = false;
    let mut unknown = false;
    let mut shared = false;
    for attempt in attempts {
        total += attempt.usage.charge().usd;
        estimated |= attempt.usage.estimate.usd > Usd::ZERO;
        unknown |= attempt.cost().is_none();
        shared |= attempt.steps.len() > 1;
    }
    let notes = [(estimated, " (partly estimated)"), (unknown, " + unknown"), (shared, " (shared)")];
    notes.into_iter().filter(|(applies, _)| *applies).fold(total.to_string(), |text, (_, note)| text + note)
}

fn step_row(run: &Run, index: StepIndex, Step { spec, state, .. }: &Step, now: Moment) -> String {
    let result = match (state.status, state.verified, state.reason.as_str()) {
        (StepStatus::Done, true, _) => "done, verified".to_owned(),
        (StepStatus::Done, false, reason) => format!("done, unverified: {}", text(reason)),
        (StepStatus::Blocked | StepStatus::Skipped, _, reason) => {
            format!("{}: {}", state.status.name(), text(reason))
        }
        (status, _, _) => status.name().to_owned(),
    };
    let took =
        run.attempts_of(index).map(|attempt| attempt.ended.unwrap_or(now).since(attempt.started)).sum();
    let (time, spent) = if state.attempts.is_empty() {
        Default::default()
    } else {
        (duration::show(took), cost(run.attempts_of(index)))
    };
    let commit = state.commit.as_deref().map(short).unwrap_or_default();
    format!(
        "| {} {} | {result} | {commit} | {} | {time} | {spent} |\n",
        text(&spec.id),
        text(&spec.title),
        state.attempts.len()
    )
}

fn file_list<'a>(changes: impl Iterator<Item = &'a FileChange>) -> String {
    let named = changes.map(|change| format!("{} ({})", text(&change.path), change.kind.verb()));
    named.collect::<Vec<_>>().join(", ")
}

/// A check is only as good as the tests that it runs, so a reviewer must see these first.
fn changed_tests(Step { spec, state, .. }: &Step) -> Option<String> {
    let tests = file_list(state.changes.listed.iter().filter(|change| change.existing_test));
    let step = text(&spec.id);
    (!tests.is_empty())
        .then(|| format!("- Step **{step}** changed existing tests or their settings: {tests}\n"))
}

fn changed_files(Step { spec, state, .. }: &Step) -> Option<String> {
    Some(format!("- **{}**: {}\n", text(&spec.id), all_files(&state.changes)?))
}

fn all_files(changes: &Changes) -> Option<String> {
    let more = match (changes.count as usize).saturating_sub(changes.listed.len()) {
        0 => String::new(),
        count => format!(", and {count} more"),
    };
    (!changes.listed.is_empty()).then(|| file_list(changes.listed.iter()) + &more)
}

/// A turn chooses the hosts, so they are content and only the notes name them.
fn refusals(run: &Run) -> Option<String> {
    let count: u64 = run.attempts().iter().map(|attempt| u64::from(attempt.refused_connections)).sum();
    let plural = if count == 1 { "" } else { "s" };
    (count > 0).then(|| format!("- the sandbox refused {count} connection{plural}\n"))
}

fn notes(Step { spec, state, .. }: &Step) -> impl Iterator<Item = String> {
    let unusual = state.notes.iter().filter(|note| note.kind != NoteKind::Readied);
    unusual.map(|note| format!("- **{}**: {}\n", text(&spec.id), prose(&note.to_string())))
}

fn reported(Step { spec, state, .. }: &Step) -> Option<String> {
    // A summary is only the end of a reply, and a review's first findings are its worst.
    let whole = match &state.output {
        Some(output) if spec.task.is_review() => inline_text(output),
        _ => String::new(),
    };
    let summary = [whole.trim(), state.summary.trim()].into_iter().find(|text| !text.is_empty())?;
    Some(format!("**{}** {}\n\n{}\n", text(&spec.id), text(&spec.title), block(summary)))
}

#[derive(Default)]
struct ModelSpend {
    requests: u64,
    amount: Amount,
    unpriced: bool,
}

/// One for each provider and model.
fn spend_rows(run: &Run) -> impl Iterator<Item = String> {
    let mut rows: BTreeMap<(&str, &str), ModelSpend> = BTreeMap::new();
    for attempt in run.attempts() {
        let Some(turn) = attempt.turn() else { continue };
        for model in &attempt.usage.models {
            let row = rows.entry((&turn.provider, &model.model)).or_default();
            row.requests = row.requests.saturating_add(model.requests);
            row.amount += Amount { usd: model.cost.unwrap_or_default(), tokens: model.tokens.total() };
            row.unpriced |= model.cost.is_none();
        }
        let estimates = rows.entry((&turn.provider, "(estimate for what was cut off)")).or_default();
        estimates.amount += attempt.usage.estimate;
    }
    rows.into_iter().filter(|(_, row)| row.amount != Amount::ZERO).map(|((provider, model), row)| {
        let cost = if row.unpriced { "unknown".to_owned() } else { row.amount.usd.to_string() };
        format!("| {provider} | {} | {} | {} | {cost} |\n", text(model), row.requests, row.amount.tokens)
    })
}

fn attempt_row(run: &Run, attempt: &Attempt) -> Option<String> {
    if attempt.booked.is_empty() {
        return None;
    }
    let turn = attempt.turn()?;
    let outcome = attempt
        .failure
        .map_or(if attempt.ended.is_some() { "ok" } else { "running" }, |failure| failure.category.name());
    let (steps, cost) = (text(&run.step_ids(attempt).join(", ")), cost([attempt].into_iter()));
    Some(format!(
        "| `{}` | {steps} | {} | {} | {outcome} | {cost} |\n",
        attempt.id, attempt.node, turn.provider
    ))
}
