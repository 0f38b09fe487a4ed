//! A plan as lines: which are code, headings and checkboxes.

use std::ops::Range;

use remuda_common::marks::range_in;

use super::PlanError;

/// Bounds the memory that a file of blank lines can take.
const MAX_LINES: usize = 1_000_000;
const TAB_COLUMNS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Prose,
    FrontMatter,
    Comment,
    /// Inside a fence, or one of its two ends.
    Code,
}

#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) text: &'a str,
    pub(super) number: u32,
    pub(super) kind: Kind,
    offset: usize,
}

pub(super) struct Fence<'a> {
    pub(super) tag: &'a str,
    /// Positions in [`Source::lines`]. The opening line is the one before.
    pub(super) body: Range<usize>,
    pub(super) closed: bool,
    indent: usize,
}

pub(super) struct Source<'a> {
    pub(super) text: &'a str,
    pub(super) lines: Vec<Line<'a>>,
    pub(super) fences: Vec<Fence<'a>>,
    /// The offset at which front matter ends.
    pub(super) body_start: usize,
}

/// The text without spaces at the ends of its lines, and with plain ones around their markers.
pub(super) fn tidy(text: &str) -> Result<String, PlanError> {
    if text.lines().count() > MAX_LINES {
        return Err(PlanError::whole(format!("a plan is at most {MAX_LINES} lines; split it")));
    }
    let mut tidied = String::with_capacity(text.len());
    for line in text.lines().map(str::trim_end) {
        // Text copied from a web page has no-break spaces, which Markdown would not take for a gap.
        let content =
            list_item(line).or_else(|| heading(line).map(|(_, text)| text)).unwrap_or(line.trim_start());
        let (markers, content) = line.split_at(range_in(line, content).start);
        tidied.extend(markers.chars().map(|c| if c.is_whitespace() && c != '\t' { ' ' } else { c }));
        tidied.extend([content, "\n"]);
    }
    Ok(tidied)
}

impl<'a> Source<'a> {
    pub(super) fn scan(text: &'a str) -> Self {
        let mut offset = 0;
        let mut lines = Vec::new();
        for (text, number) in text.lines().zip(1..) {
            lines.push(Line { text, number, kind: Kind::Prose, offset });
            offset += text.len() + 1;
        }
        let mut next = front_matter_lines(&lines);
        lines[..next].iter_mut().for_each(|line| line.kind = Kind::FrontMatter);
        let body_start = lines.get(next).map_or(text.len(), |line| line.offset);
        let last_comment_end = lines.iter().rposition(|line| line.text.contains("-->"));
        let mut fences = Vec::new();
        while next < lines.len() {
            let (kind, end) = if let Some((fence, end)) = fence_at(&lines, next) {
                fences.push(fence);
                (Kind::Code, end)
            } else if lines[next].text.starts_with("<!--") && last_comment_end >= Some(next) {
                let length = lines[next..].iter().take_while(|line| !line.text.contains("-->")).count();
                (Kind::Comment, next + length + 1)
            } else {
                (Kind::Prose, next + 1)
            };
            lines[next..end].iter_mut().for_each(|line| line.kind = kind);
            next = end;
        }
        Self { text, lines, fences, body_start }
    }

    pub(super) fn line_at(&self, offset: usize) -> u32 {
        let after = self.lines.partition_point(|line| line.offset <= offset);
        self.lines.get(after.saturating_sub(1)).map_or(1, |line| line.number)
    }

    /// The text of whole lines.
    pub(super) fn slice(&self, lines: Range<usize>) -> &'a str {
        let offset = |index: usize| self.lines.get(index).map_or(self.text.len(), |line| line.offset);
        &self.text[offset(lines.start)..offset(lines.end)]
    }

    /// The fences that open within `lines`.
    pub(super) fn fences_in(&self, lines: &Range<usize>) -> &[Fence<'a>] {
        let before = |index: usize| self.fences.partition_point(|fence| fence.body.start <= index);
        &self.fences[before(lines.start)..before(lines.end)]
    }

    pub(super) fn code(&self, fence: &Fence<'_>) -> String {
        self.lines[fence.body.clone()]
            .iter()
            .flat_map(|line| [dedent(line.text, fence.indent), "\n"])
            .collect()
    }

    /// The first level-1 heading: its position and its text.
    pub(super) fn title(&self) -> Option<(usize, &'a str)> {
        self.lines.iter().enumerate().find_map(|(index, line)| match line.heading()? {
            (1, title) => Some((index, title)),
            _ => None,
        })
    }
}

impl<'a> Line<'a> {
    /// The level and text of a `#` heading.
    pub(super) fn heading(&self) -> Option<(usize, &'a str)> {
        if self.kind == Kind::Prose { heading(self.text) } else { None }
    }

    /// Whether the line's box is ticked, and what follows it.
    pub(super) fn checkbox(&self) -> Option<(bool, &'a str)> {
        if self.kind == Kind::Prose { checkbox(list_item(self.text)?) } else { None }
    }
}

pub(super) fn heading(line: &str) -> Option<(usize, &str)> {
    let marked = line.trim_start();
    let rest = marked.trim_start_matches('#');
    let level = marked.len() - rest.len();
    let is_heading = (1..=6).contains(&level) && rest.starts_with(char::is_whitespace) && indent(line) < 4;
    let unclosed = rest.trim_end_matches('#');
    is_heading.then(|| (level, if unclosed.ends_with(' ') { unclosed } else { rest }.trim()))
}

/// What follows a bullet or a number.
pub(super) fn list_item(line: &str) -> Option<&str> {
    after_marker(line.trim_start()).filter(|rest| rest.starts_with(char::is_whitespace)).map(str::trim_start)
}

pub(super) fn after_marker(text: &str) -> Option<&str> {
    let after_digits = text.trim_start_matches(|c: char| c.is_ascii_digit());
    if after_digits.len() < text.len() {
        after_digits.strip_prefix(['.', ')'])
    } else {
        text.strip_prefix(['-', '*', '+'])
    }
}

pub(super) fn checkbox(item: &str) -> Option<(bool, &str)> {
    let mut inside = item.strip_prefix('[')?.chars();
    let mark = inside.next().filter(|&c| c.is_whitespace() || c == 'x' || c == 'X')?;
    // `[x](url)` is a link.
    let rest = inside.as_str().strip_prefix(']').filter(|rest| !rest.starts_with('('))?;
    Some((!mark.is_whitespace(), rest.trim_start()))
}

pub(super) fn is_shell(tag: &str) -> bool {
    ["sh", "bash", "shell"].iter().any(|shell| tag.eq_ignore_ascii_case(shell))
}

pub(super) fn width(text: &str) -> usize {
    text.chars().fold(0, advance)
}

fn advance(column: usize, c: char) -> usize {
    if c == '\t' { column + TAB_COLUMNS - column % TAB_COLUMNS } else { column + 1 }
}

pub(super) fn indent(line: &str) -> usize {
    line.chars().take_while(|&c| c == ' ' || c == '\t').fold(0, advance)
}

/// Removes up to `columns` of indentation.
pub(super) fn dedent(line: &str, columns: usize) -> &str {
    let mut column = 0;
    line.trim_start_matches(|c| {
        let removed = column < columns && (c == ' ' || c == '\t');
        column = advance(column, c);
        removed
    })
}

fn front_matter_lines(lines: &[Line<'_>]) -> usize {
    let [first, rest @ ..] = lines else { return 0 };
    let (closers, separator): (&[&str], _) = match first.text {
        "---" => (&["---", "..."], ':'),
        "+++" => (&["+++"], '='),
        _ => return 0,
    };
    // A plan may also open with a rule, so the first entry must look like a key.
    let has_key = rest
        .iter()
        .find(|line| !line.text.is_empty() && !line.text.starts_with('#'))
        .and_then(|line| line.text.split_once(separator))
        .is_some_and(|(key, _)| !key.trim_end().contains(' '));
    let end = rest.iter().position(|line| closers.contains(&line.text));
    match end {
        Some(end) if has_key && rest.first().is_some_and(|line| !line.text.is_empty()) => end + 2,
        _ => 0,
    }
}

/// The fence that opens at `start`, and the position of the first line after it.
fn fence_at<'a>(lines: &[Line<'a>], start: usize) -> Option<(Fence<'a>, usize)> {
    let line = lines[start].text;
    let opener = list_item(line).unwrap_or_else(|| line.trim_start());
    let mark = opener.chars().next().filter(|&c| c == '`' || c == '~')?;
    let info = opener.trim_start_matches(mark);
    let length = opener.len() - info.len();
    if length < 3 || (mark == '`' && info.contains('`')) {
        return None;
    }
    let opened_at = width(&line[..line.len() - opener.len()]);
    let tag = info.split_whitespace().next().unwrap_or_default();
    let fence = |end, closed| Fence { tag, body: start + 1..end, closed, indent: opened_at };
    for (index, line) in lines.iter().enumerate().skip(start + 1) {
        let marks = line.text.trim_start();
        if marks.len() >= length && marks.chars().all(|c| c == mark) && indent(line.text) < opened_at + 4 {
            return Some((fence(index, true), index + 1));
        }
        // A fence this deep is inside a list item, and ends with it.
        if opened_at >= 4 && !marks.is_empty() && indent(line.text) == 0 {
            return Some((fence(index, true), index));
        }
    }
    Some((fence(lines.len(), false), lines.len()))
}
