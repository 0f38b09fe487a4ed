//! Names a step by what it asks, so that an edited plan keeps its finished steps.

use std::collections::HashMap;

use remuda_common::marks::boxes::Checkbox;
use ring::digest::{Context, SHA256};

use super::{Check, Plan, PlanStep, lines};

const FINGERPRINT_BYTES: usize = 8;

/// Makes the fingerprints that the reader gave unique.
pub(super) fn assign(plan: &mut Plan) {
    let mut uses = HashMap::<String, u32>::new();
    for step in &mut plan.steps {
        if step.skipped {
            // A linked run keeps what was skipped, which must not outlive the reason for it.
            step.fingerprint = hash([step.fingerprint.as_str(), "skipped"]);
        }
        *uses.entry(step.fingerprint.clone()).or_default() += 1;
    }
    // Steps that read alike are told apart by their heading, and then by their order under it.
    let mut seen = HashMap::<String, u32>::new();
    for step in plan.steps.iter_mut().filter(|step| uses[&step.fingerprint] > 1) {
        let placed = hash([step.fingerprint.as_str(), &plan.groups[step.group].heading]);
        let repeat = seen.entry(placed.clone()).or_default();
        *repeat += 1;
        step.fingerprint = hash([placed.as_str(), &repeat.to_string()]);
    }
}

/// For a section, whose heading counts only by its `title`.
pub(super) fn of_section(title: &str, step: &PlanStep) -> String {
    let body = step.text.split_once('\n').map_or("", |(_, body)| body);
    of_words(title, body.lines().flat_map(words_of), &step.checks)
}

pub(super) fn of_text(text: &str, checks: &[Check]) -> String {
    of_words("", text.lines().flat_map(words_of), checks)
}

/// For a step whose heading or boxes carry numbers, and boxes in any state.
pub(super) fn of_numbered(step: &PlanStep) -> String {
    let is_number = |word: &&str| {
        let digits = word.trim_matches(['*', ':', ')']).trim_start_matches('T');
        digits.chars().all(|c| c.is_ascii_digit() || c == '.')
    };
    let words = step.text.lines().enumerate().flat_map(|(position, line)| {
        let text = Checkbox::read(line).map(|found| found.text);
        let heading = if position == 0 { lines::heading(line).map(|(_, text)| text) } else { None };
        // The number is the first word after a box, and may be the second of a heading.
        let label_words = if text.is_some() { 1 } else { 2 * usize::from(heading.is_some()) };
        let words = words_of(text.or(heading).unwrap_or(line)).enumerate();
        words.filter(move |(place, word)| *place >= label_words || !is_number(word)).map(|(_, word)| word)
    });
    of_words("", words, &step.checks)
}

fn words_of(line: &str) -> impl Iterator<Item = &str> {
    let item = lines::list_item(line).unwrap_or(line);
    lines::checkbox(item).map_or(item, |(_, rest)| rest).split_whitespace()
}

fn of_words<'a>(header: &'a str, words: impl Iterator<Item = &'a str>, checks: &'a [Check]) -> String {
    let checks = checks.iter().flat_map(|check| match check {
        Check::Command(command) => ["\ncommand", command],
        Check::File(path) => ["\nfile", path],
    });
    hash(std::iter::once(header).chain(words).chain(checks))
}

pub(super) fn hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut context = Context::new(&SHA256);
    context.update(parts.into_iter().flat_map(|part| [part, "\0"]).collect::<String>().as_bytes());
    hex::encode(&context.finish().as_ref()[..FINGERPRINT_BYTES])
}
