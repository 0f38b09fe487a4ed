//! Terminal output: results on stdout, and progress on stderr.
//!
//! Whatever is printed may quote an agent, a check or a file, so escape sequences are taken out of it. Only the
//! functions for styled text leave them in, and their callers make each quoted part [`harmless`].

pub(crate) mod activity;
pub(crate) mod json;
pub(crate) mod progress;
pub(crate) mod status;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use console::{Alignment, Term, measure_text_width, pad_str, style};
pub(crate) use remuda_common::text::harmless;
pub(crate) use remuda_system::process::has_lost_reader;

/// Prints a line of the result. A reader that has gone is no error: `remuda status | head`.
pub(crate) fn print(text: impl Display) {
    let _ = try_print(text);
}

/// As [`print()`], for a command that would otherwise go on for ever.
pub(crate) fn try_print(text: impl Display) -> io::Result<()> {
    let mut text = text.to_string();
    let mut stdout = io::stdout().lock();
    // JSON has the lower control characters escaped, and a program that reads it must get the higher ones too.
    if stdout.is_terminal() || text.contains(|c: char| c < ' ') {
        text = harmless(&text);
    }
    writeln!(stdout, "{text}")
}

pub(crate) fn print_styled(text: impl Display) {
    let _ = writeln!(io::stdout().lock(), "{text}");
}

/// Prints a line of progress. The run matters more than a terminal that has gone.
pub(crate) fn note(text: impl Display) {
    note_styled(harmless(&text.to_string()));
}

pub(crate) fn note_styled(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}

/// How many columns there are, if stdout is a terminal.
pub(crate) fn width() -> Option<usize> {
    Term::stdout().size_checked().map(|(_, columns)| columns.into())
}

/// Prints content as it is, except on a terminal, where control sequences in it must not act.
pub(crate) fn print_content(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    let _ = if stdout.is_terminal() {
        stdout.write_all(harmless(&String::from_utf8_lossy(bytes)).as_bytes())
    } else {
        stdout.write_all(bytes)
    };
    let _ = stdout.flush();
}

/// `RUN_STATE_RUNNING` as `running`, given `RUN_STATE_`.
pub(crate) fn short_name(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase()
}

pub(crate) fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// RFC 3339.
pub(crate) fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    time.and_then(remuda_common::wire::time).map(|time| time.to_string())
}

/// To the second, in the user's zone.
pub(crate) fn local_time(time: Option<prost_types::Timestamp>) -> String {
    let zoned = time
        .and_then(remuda_common::wire::time)
        .map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::system()));
    zoned.map(|time| time.strftime("%Y-%m-%d %H:%M:%S %Z").to_string()).unwrap_or_default()
}

/// A state's name, in its colour.
fn coloured(state: &str) -> String {
    match state {
        "succeeded" | "done" => style(state).green(),
        "failed" | "blocked" | "canceled" => style(state).red(),
        "paused" | "awaiting_approval" => style(state).yellow(),
        _ => style(state),
    }
    .to_string()
}

/// Lines up rows under a header, as styled text.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| {
        std::array::from_fn(|column| {
            let cell = harmless(&row[column]).replace(['\n', '\t'], " ");
            if header[column] == "STATE" { coloured(&cell) } else { cell }
        })
    });
    let header = header.map(|title| style(title).bold().to_string());
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None)).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
