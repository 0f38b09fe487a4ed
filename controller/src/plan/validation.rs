//! Turns a `## Validation Commands` section into checks.

use std::sync::LazyLock;

use regex::Regex;
use remuda_common::limits;

use super::lines::{self, Kind, Source};
use super::warnings::Warnings;
use super::{Check, PlanError, acceptance, pattern};

static ABSOLUTE_CD: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"^cd[ \t]+("[/~][^"]*"|'[/~][^']*'|[/~][^ \t;&|]*)[ \t]*(&&|;|$)[ \t]*"#));
/// A line that only prepares the shell for those after it.
static PREPARES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^((cd|export|source|set|unset|\.)[ \t][^&;|#]*|[A-Za-z_][A-Za-z0-9_]*=[^ \t]*)$")
});
/// A line that means nothing without its neighbours.
static COMPOUND: LazyLock<Regex> = LazyLock::new(|| pattern(r"<<|^(if|for|while|until|case)[ \t]|[{(|&]$"));

pub(super) fn is_heading(text: &str) -> bool {
    let words = text.trim_end_matches(':').split_whitespace().take(3).map(str::to_ascii_lowercase);
    words.eq(["validation", "commands"])
}

pub(super) fn read(source: &Source<'_>, warnings: &mut Warnings) -> Result<Vec<Check>, PlanError> {
    let mut checks = Vec::new();
    for (index, heading) in source.lines.iter().enumerate() {
        if !heading.heading().is_some_and(|(_, text)| is_heading(text)) {
            continue;
        }
        let length = source.lines[index + 1..].iter().take_while(|line| line.heading().is_none()).count();
        let section = index + 1..index + 1 + length;
        let mut commands = Vec::new();
        for line in source.lines[section.clone()].iter().filter(|line| line.kind == Kind::Prose) {
            let item = lines::list_item(line.text);
            let mut spans = acceptance::spans_in(line.text);
            let may_be_command = item.is_some() || line.text.starts_with('`');
            let command = if may_be_command { spans.next() } else { None };
            match command {
                Some(command) => {
                    commands
                        .push((line.number, in_workspace(command.trim(), line.number, warnings).to_owned()));
                    if spans.next().is_some() {
                        warnings
                            .add(line.number, "only the first command on this line is run; give each a line");
                    }
                }
                None if item.is_some() => {
                    warnings
                        .add(line.number, "this item is not run as a check; put its command in backticks");
                }
                None => {}
            }
        }
        for fence in source.fences_in(&section) {
            let line = source.lines[fence.body.start - 1].number;
            if fence.tag.is_empty() || fence.tag == "console" || lines::is_shell(fence.tag) {
                commands.extend(split_block(&source.code(fence), line, warnings)?);
            } else {
                warnings.add(line, "this block is not run as a check; tag it `sh`");
            }
        }
        commands.retain(|(_, command)| !command.is_empty());
        commands.sort_by_key(|&(line, _)| line);
        if commands.is_empty() {
            warnings.add(heading.number, "this section gives no check; list its commands in backticks");
        }
        checks.extend(commands.into_iter().map(|(_, command)| Check::Command(command)));
        if checks.len() > limits::CHECKS {
            return Err(too_much(heading.number));
        }
    }
    Ok(checks)
}

fn too_much(line: u32) -> PlanError {
    let (count, size) = (limits::CHECKS, limits::COMMAND_BYTES >> 10);
    let limit = format!("there are at most {count} validation commands, in blocks of at most {size} KiB");
    PlanError::at(line, format!("{limit}; move them into a script and call that"))
}

/// One check for each command, so that a failure names it; one for the block if they cannot part.
fn split_block(code: &str, line: u32, warnings: &mut Warnings) -> Result<Vec<(u32, String)>, PlanError> {
    if code.len() > limits::COMMAND_BYTES {
        return Err(too_much(line));
    }
    let joined = code.replace("\\\n", "");
    // In a pasted session, the lines without a prompt are output.
    let prompted = joined.lines().any(|text| text.starts_with("$ "));
    let commands: Vec<&str> = joined
        .lines()
        .filter_map(|text| if prompted { text.strip_prefix("$ ") } else { Some(text) })
        .map(|text| in_workspace(text.trim(), line, warnings))
        .filter(|text| !text.is_empty() && !text.starts_with('#'))
        .collect();
    let has_open_quote = |text: &str| ['"', '\''].iter().any(|&quote| text.matches(quote).count() % 2 == 1);
    let mut uncommented = commands.iter().map(|text| text.split(" #").next().unwrap_or(text));
    if uncommented.any(|text| COMPOUND.is_match(text) || has_open_quote(text)) {
        return Ok(vec![(line, format!("set -e\n{}", code.trim_end()))]);
    }
    let mut preparation = String::new();
    let mut checks = Vec::new();
    for command in commands {
        if PREPARES.is_match(command) {
            preparation.extend([command, " && "]);
        } else if checks.len() < limits::CHECKS {
            checks.push((line, format!("{preparation}{command}")));
        } else {
            return Err(too_much(line));
        }
    }
    Ok(checks)
}

/// Drops a leading `cd` to the author's own checkout, where a check would prove nothing.
fn in_workspace<'a>(command: &'a str, line: u32, warnings: &mut Warnings) -> &'a str {
    let Some(found) = ABSOLUTE_CD.find(command) else { return command };
    warnings
        .add(line, "a `cd` to an absolute path is left out, so that the check runs on the step's own work");
    &command[found.end()..]
}
