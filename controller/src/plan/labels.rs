//! The label that numbers a heading, such as `Step 2:`, and the title after it.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use remuda_common::text::first_chars;

use super::pattern;

/// More of a heading than any title shows.
const HEADING_CHARS: usize = 1000;

/// Words that make a numbered heading a step.
const STEP_WORDS: &str = "step phase stage milestone task iteration part change fix";
/// Words that number something other than work.
const OTHER_WORDS: &str = "option alternative approach example scenario case test question risk decision \
    finding problem cause requirement assumption note figure table appendix version property principle rule";

static BY_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:([^ 0-9#:]+)( *)#?)?([0-9]{1,3}[a-z]?(?:\.[0-9]+[a-z]?)*)(\** *[:：–—]|[.)]\**(?: |$)|\x{fe0f}?\x{20e3}| -+ | |\**$)",
    )
});
static BY_LETTER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:([A-Za-z]+)( ))?([A-Z]|[IVX]+|(?i-u:one|two|three|four|five|six|seven|eight|nine|ten))(\** *[:：–—]|[.)]\**(?: |$)| -+ |\**$)",
    )
});

/// A remark between a label and its colon, as in `Issue 2 (minor): Title`.
static REMARK: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\([^()]*\)) *[:–—] *"));
/// The end of a finished heading, in lower case: a tick, or a word that is set apart and may have a date.
static DONE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?:[✅✓✔]|(?:[(\[—–✅✓✔]| -)[ *\x{fe0f}]*(?:done|completed?|finished|shipped)(?:[ ,(]+[0-9][0-9/.-]+)?)",
        r"[ *)\]\x{fe0f}]*$|^\[x\]|^~~.*~~$",
    ))
});
static STATUS_DONE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^[ *>-]*status[ *]*:[ *✅✓✔\x{fe0f}]*(?:done|completed?|finished|shipped)[ *.✅✓✔\x{fe0f}]*(?:\([0-9/.-]+\))?$",
    )
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Label {
    /// In lower case, and empty for a bare number.
    pub(super) word: String,
    pub(super) number: String,
}

impl Label {
    /// Whether it says in so many words that its section is work.
    pub(super) fn names_a_step(&self) -> bool {
        is_among(&self.word, STEP_WORDS)
    }
}

pub(super) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

/// A heading's label, if it has one, and its title.
pub(super) fn split(heading: &str) -> (Option<Label>, String) {
    let unstruck = heading.strip_prefix("~~").and_then(|rest| rest.strip_suffix("~~")).unwrap_or(heading);
    let unbold = without_bold(first_chars(unstruck, HEADING_CHARS));
    let heading = unbold.split_whitespace().collect::<Vec<_>>().join(" ");
    // Tools like to put an emoji first.
    let text =
        without_bold(heading.trim_start_matches(|c: char| !c.is_alphanumeric() && c != '`' && c != '*'));
    let text = text.trim_start_matches('*');
    let read = |pattern: &Regex, by_letter: bool| {
        let found = pattern.captures(text)?;
        let part = |index| found.get(index).map_or("", |part| part.as_str());
        let label = Label { word: part(1).to_lowercase(), number: part(3).to_owned() };
        let is_punctuated = !part(4).trim().is_empty();
        let is_label = match label.word.as_str() {
            _ if label.names_a_step() => true,
            "" if by_letter => label.number.len() == 1 && part(4).starts_with(['.', ')']),
            "" => is_punctuated || label.number.contains('.'),
            word => {
                let is_word = word.chars().all(char::is_alphabetic) && !part(2).is_empty();
                let is_punctuated = is_punctuated || REMARK.is_match(&text[part(0).len()..]);
                is_word && is_punctuated && !by_letter && !is_among(word, OTHER_WORDS)
            }
        };
        is_label.then(|| (label, text[part(0).len()..].trim_start().to_owned()))
    };
    match read(&BY_NUMBER, false).or_else(|| read(&BY_LETTER, true)) {
        Some((label, title)) if title.is_empty() => (Some(label), heading),
        Some((label, title)) => (Some(label), with_remark_last(&without_bold(&title))),
        None => (None, heading),
    }
}

/// `(minor): Title` as `Title (minor)`, so that the words which say what it is come first.
fn with_remark_last(title: &str) -> String {
    REMARK.captures(title).map_or(title.to_owned(), |found| {
        format!("{} {}", &title[found[0].len()..], &found[1]).trim_start().to_owned()
    })
}

/// `text` without the stars of bold type that it opens with. Those of a pattern such as `**/*.rs` stay.
pub(super) fn without_bold(text: &str) -> String {
    let inside = text.strip_prefix("**").filter(|rest| !rest.starts_with('/'));
    inside
        .and_then(|rest| rest.split_once("**"))
        .map_or(text.to_owned(), |(bold, rest)| [bold, rest].concat())
}

/// Whether a heading says that its section is finished, as in `Step 1: Reader (done)` or `Step 1 (done): Reader`.
pub(super) fn says_done(heading: &str) -> bool {
    let lower = heading.to_lowercase();
    let label = lower.split_once(':').map(|(label, _)| label.trim_end());
    DONE.is_match(&lower)
        || label.is_some_and(|label| label.ends_with([')', ']', '✅']) && DONE.is_match(label))
}

/// Whether a line is like `**Status:** Complete`.
pub(super) fn is_done_status(line: &str) -> bool {
    STATUS_DONE.is_match(&line.to_lowercase())
}

/// Whether a table's cell holds only a tick or a word such as "Done".
pub(super) fn is_done_cell(cell: &str) -> bool {
    cell.trim() == "✅" || is_done_status(&format!("status:{cell}"))
}

/// The words that tell one piece of work from another.
pub(super) fn telling_words(text: &str) -> HashSet<String> {
    let all = text.split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase);
    let common = ["add", "the", "and", "for", "with", "update", "create", "implement"];
    all.filter(|word| word.len() > 2 && !common.contains(&word.as_str())).collect()
}
