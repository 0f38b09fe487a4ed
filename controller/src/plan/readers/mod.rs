//! One reader for each format, and the table that chooses among them.

mod cursor;
mod kiro;
mod openspec;
mod outline;
mod phases;
mod prd;
mod prose;
mod spec_kit;
mod split;
mod tasks;

use super::input::Input;
use super::warnings::Warnings;
use super::{Plan, PlanError, one_line};

struct Reader {
    /// As `--format` takes it.
    name: &'static str,
    /// The files that this format's tool keeps beside a plan. Prompts point the agent to them.
    documents: &'static [&'static str],
    recognises: fn(&Input<'_>) -> bool,
    /// It may be given a file that it does not recognise, by `--format`.
    read: fn(&Input<'_>, &mut Warnings) -> Result<Plan, PlanError>,
}

/// The first that recognises a file reads it, so those with the most distinctive signs come first.
const READERS: [Reader; 9] = [
    prd::READER,
    cursor::READER,
    tasks::EXACT_READER,
    kiro::READER,
    spec_kit::READER,
    openspec::READER,
    prose::READER,
    tasks::LOOSE_READER,
    outline::READER,
];

pub(super) fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let detected = READERS.iter().find(|reader| (reader.recognises)(input)).unwrap_or(&outline::READER);
    let reader = match input.choices.format.as_str() {
        "" => detected,
        name => named(name)?,
    };
    let mut plan = (reader.read)(input, warnings)?;
    plan.reading.name = reader.name;
    plan.reading.documents = documents(input, reader);
    plan.reading.follows_from_text &= reader.name == detected.name;
    if input.choices.split_tasks && !plan.reading.is_split {
        warnings.add(0, "--split-tasks has no effect, since it is for spec-kit and OpenSpec plans");
    }
    if input.choices.optional && reader.name != kiro::READER.name {
        warnings.add(0, "--optional has no effect, since it is for Kiro plans");
    }
    Ok(plan)
}

/// A tool's `tasks.md` has that tool's documents beside it, even when it is written in another format.
fn documents(input: &Input<'_>, reader: &Reader) -> &'static [&'static str] {
    let homes = [(".kiro/", kiro::READER), ("openspec/", openspec::READER), ("specs/", spec_kit::READER)];
    let is_at_home = |folder| input.is_a_tools_task_list() && input.has_in_path(folder);
    match homes.iter().find(|(folder, _)| is_at_home(folder)) {
        // Other tools keep their plans under `specs/` too, so there the format decides if it can.
        Some(("specs/", _)) if !reader.documents.is_empty() => reader.documents,
        Some((_, tool)) => tool.documents,
        None => reader.documents,
    }
}

fn named(name: &str) -> Result<&'static Reader, PlanError> {
    READERS.iter().find(|reader| reader.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names = format_names().join(", ");
        PlanError::whole(format!("there is no format `{}`; use one of {names}", one_line(name)))
    })
}

/// What `--format` takes, in alphabetical order.
pub(crate) fn format_names() -> Vec<&'static str> {
    let mut names: Vec<_> = READERS.iter().map(|reader| reader.name).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// The refusal of a file that has nothing of the format that was asked for.
fn nothing_like(format: &str, example: &str) -> PlanError {
    PlanError::whole(format!(
        "read as {format}, the plan has no steps; write {example}, or leave out --format"
    ))
}
