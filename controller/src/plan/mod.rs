//! Reads a plan into a graph of steps. `docs/plans.md` gives the rules.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod acceptance;
mod blocks;
mod doubts;
mod fingerprint;
mod graph;
mod headings;
mod input;
mod labels;
mod lines;
mod metadata;
mod readers;
mod reading;
mod roles;
mod sequence;
#[cfg(test)]
mod tests;
mod validation;
mod warnings;

use std::collections::BTreeMap;

use regex::Regex;
use remuda_common::money::Usd;
use remuda_common::{limits, text};

use self::lines::Source;
#[cfg(any(test, fuzzing))]
pub(crate) use self::readers::format_names;
pub(crate) use self::reading::{Choices, Reading};
use self::warnings::Warnings;
use crate::model::{Check, Input, Tick, Warning};

/// What a step's `requires` may ask of a binding.
pub(crate) const REQUIREMENTS: [&str; 3] = ["native_fanout", "resume", "append_system_prompt"];
const TITLE_CHARS: usize = 120;
/// Checks that a section shares are copied to each of its steps, so their sum needs a bound.
const TOTAL_CHECK_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Options {
    /// Gives the title of a plan that has none.
    pub(crate) file_name: String,
    /// Whether `## Validation Commands` become checks.
    pub(crate) validation_commands: bool,
}

/// Why a plan is refused: the cause and the fix, on one line.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct PlanError {
    pub(crate) line: Option<u32>,
    pub(crate) message: String,
}

impl PlanError {
    fn at(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), message: message.into() }
    }

    fn whole(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }

    fn too_many_steps(line: u32) -> Self {
        Self::at(line, format!("a plan holds at most {} steps; split it", limits::PLAN_STEPS))
    }
}

/// The shape of a plan's steps. [`Reading`] names the format of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Outline,
    Tasks,
}

impl Format {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Outline => "outline",
            Self::Tasks => "tasks",
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) format: Format,
    pub(crate) title: String,
    /// Overview, front matter and prose, for every step's prompt.
    pub(crate) context: String,
    pub(crate) groups: Vec<Group>,
    pub(crate) steps: Vec<PlanStep>,
    /// The plan's Validation Commands. They are also among every step's checks.
    pub(crate) validation: Vec<Check>,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) reading: Reading,
}

/// A section that holds steps. A plan whose sections are its steps has one, which is empty.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Group {
    pub(crate) heading: String,
    pub(crate) detail: String,
    pub(crate) parallel: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct PlanStep {
    pub(crate) id: String,
    pub(crate) title: String,
    pub(crate) line: u32,
    /// The step's own Markdown, nested bullets and code included.
    pub(crate) text: String,
    pub(crate) group: usize,
    /// Positions in [`Plan::steps`], as in `different_from`.
    pub(crate) after: Vec<usize>,
    pub(crate) checks: Vec<Check>,
    /// Its fenced shell blocks, for the `shell` binding.
    pub(crate) script: Option<String>,
    pub(crate) done: bool,
    pub(crate) optional: bool,
    /// It is not done and does not run, being optional or cancelled.
    pub(crate) skipped: bool,
    /// The titles of its optional sub-tasks that are left out of its text.
    pub(crate) skipped_parts: Vec<String>,
    pub(crate) approval: bool,
    pub(crate) sign_off: bool,
    pub(crate) providers: Vec<String>,
    pub(crate) provider_type: Option<String>,
    pub(crate) requires: Vec<String>,
    pub(crate) different_from: Vec<usize>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) outputs: Vec<String>,
    /// Labels that the step's node must have.
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) budget: Option<Usd>,
    pub(crate) tick: Option<Tick>,
    /// A hash of what the step asks, unique in its plan, which survives edits elsewhere.
    pub(crate) fingerprint: String,
}

pub(crate) fn parse(source: &[u8], options: &Options) -> Result<Plan, PlanError> {
    parse_with(source, options, &Choices::default())
}

pub(crate) fn parse_with(source: &[u8], options: &Options, choices: &Choices) -> Result<Plan, PlanError> {
    if source.len() > limits::PLAN_BYTES {
        let limit = limits::PLAN_BYTES >> 20;
        return Err(PlanError::whole(format!("a plan is at most {limit} MiB; split it")));
    }
    let saved = text::decode(source)
        .map_err(|error| PlanError::at(error.line, "this is not UTF-8 text; save the file as UTF-8"))?;
    let text = lines::tidy(&saved)?;
    if text.trim().is_empty() {
        let is_json = options.file_name.to_lowercase().ends_with(".json");
        let fix =
            if is_json { "write its `userStories`" } else { "write a heading with a list of steps under it" };
        return Err(PlanError::whole(format!("the plan is empty; {fix}")));
    }
    let source = Source::scan(&text);
    let mut warnings = Warnings::default();
    let mut plan = readers::read(&input::Input::new(&saved, &source, options, choices), &mut warnings)?;
    if plan.title.is_empty() {
        plan.title = title_from_file_name(&options.file_name);
    }
    fingerprint::assign(&mut plan);
    doubts::note_hidden_markers(&source, &mut warnings);
    acceptance::note_misspelt_sign_offs(&source, &mut warnings);
    warnings.note_delivery_commands(&source);
    plan.reading.doubts = warnings.doubts();
    plan.warnings = warnings.finish();
    Ok(plan)
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

fn title_from_file_name(file_name: &str) -> String {
    let name = file_name.rsplit(['/', '\\']).next().unwrap_or(file_name);
    let title = one_line(name.rsplit_once('.').map_or(name, |(stem, _)| stem));
    if title.is_empty() { "plan".to_owned() } else { title }
}

/// `text` as a title, or as a quotation in a message: short, and safe to print.
fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    let mut line: Vec<char> = words
        .flat_map(|word| std::iter::once(' ').chain(word.chars()))
        .skip(1)
        .take(TITLE_CHARS + 1)
        .collect();
    if line.len() > TITLE_CHARS {
        line.truncate(TITLE_CHARS - 1);
        line.push('…');
    }
    line.into_iter().collect()
}

/// Holds each step's checks, and the sum of them all, within their limits.
#[derive(Default)]
struct CheckLimits {
    total_bytes: usize,
}

impl CheckLimits {
    fn admit(&mut self, step: &PlanStep) -> Result<(), PlanError> {
        let sizes = || step.checks.iter().map(|check| check.text().len());
        self.total_bytes += sizes().sum::<usize>();
        let excess = if step.checks.len() > limits::CHECKS {
            format!("a step has at most {} checks", limits::CHECKS)
        } else if sizes().any(|size| size > limits::COMMAND_BYTES) {
            format!("a check is at most {} KiB", limits::COMMAND_BYTES >> 10)
        } else if self.total_bytes > TOTAL_CHECK_BYTES {
            format!("the checks of all steps together are at most {} MiB", TOTAL_CHECK_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(PlanError::at(step.line, format!("{excess}; move the commands into a script and call that")))
    }
}
