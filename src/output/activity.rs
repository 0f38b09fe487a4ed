//! Formats an attempt's activity as text for people.

use console::{style, truncate_str};
use remuda_proto::v1::{Activity, ActivityKind};

use super::{harmless, join};

/// How much of a result stands on its call's line.
const RESULT_COLUMNS: usize = 100;
/// How many lines are shown of the result of a call that failed.
const FAILURE_LINES: usize = 8;

fn one_line(text: &str) -> String {
    join(harmless(text).split_whitespace(), " ")
}

/// What a call asks for, or `None` for any other entry.
fn call(entry: &Activity) -> Option<String> {
    match entry.kind() {
        ActivityKind::Tool => Some(format!("{}: {}", one_line(&entry.tool), one_line(&entry.text))),
        ActivityKind::Command => Some(format!("$ {}", one_line(&entry.text))),
        _ => None,
    }
}

/// What the attempt is doing, in a line, if `entry` is its latest.
pub(crate) fn current_action(entry: &Activity) -> String {
    call(entry).unwrap_or_else(|| one_line(entry.text.lines().next_back().unwrap_or_default()))
}

/// Styled text for each entry. A call whose result is among them is shown once, with that result.
pub(crate) fn paragraphs(entries: &[Activity]) -> impl Iterator<Item = String> {
    let is_answered = |(place, start): &(usize, &Activity)| {
        let is_its_end =
            |end: &Activity| end.result.is_some() && (&end.tool, &end.text) == (&start.tool, &start.text);
        start.result.is_none() && call(start).is_some() && entries[place + 1..].iter().any(is_its_end)
    };
    entries.iter().enumerate().filter(move |entry| !is_answered(entry)).map(|(_, entry)| paragraph(entry))
}

fn paragraph(entry: &Activity) -> String {
    let Some(call) = call(entry) else {
        return match entry.kind() {
            ActivityKind::Notice => style(format!("! {}", one_line(&entry.text))).yellow().to_string(),
            _ => harmless(&entry.text),
        };
    };
    let call = style(format!("  {call}")).cyan();
    let Some(result) = entry.result.as_deref().map(harmless) else { return format!("{call} …") };
    let lines: Vec<_> = result.lines().filter(|line| !line.trim().is_empty()).collect();
    if entry.failed {
        let end =
            lines[lines.len().saturating_sub(FAILURE_LINES)..].iter().map(|line| format!("\n      {line}"));
        return format!("{call} → {}{}", style("failed").red(), end.collect::<String>());
    }
    let summary = match lines[..] {
        [] => "ok".to_owned(),
        [only] => one_line(only),
        [.., last] => format!("… {}", one_line(last)),
    };
    format!("{call} → {}", style(truncate_str(&summary, RESULT_COLUMNS, "…")).dim())
}
