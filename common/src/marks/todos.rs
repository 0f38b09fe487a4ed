//! The todos in the front matter of a Cursor plan.

use std::collections::HashMap;
use std::ops::Range;

use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{Edit, Kind, Mark, Namer, range_in, saved_lines};

pub struct Todo {
    pub mark: Mark,
    pub id: String,
    pub content: String,
    /// The todo's `status`, or nothing if it has none.
    pub status: String,
    /// The name of the phase that groups it, if one does.
    pub phase: String,
    /// Where it starts in the file, in bytes.
    pub offset: usize,
    status_range: Option<Range<usize>>,
}

/// The list that starts at this offset is not YAML of the expected shape.
#[derive(Debug)]
pub struct Unreadable(pub usize);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    name: Option<String>,
    todos: Option<Vec<Spanned<Entry>>>,
    phases: Option<Vec<Listing>>,
}

#[derive(Deserialize)]
struct Entry {
    id: Option<String>,
    content: Option<Spanned<Option<String>>>,
    status: Option<Spanned<Option<String>>>,
}

/// One top-level key of the front matter, with its value. Each is parsed alone, because a plan's
/// `overview` is often not valid YAML.
fn block<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut lines = saved_lines(text).filter(|line| !line.trim().is_empty());
    lines.next().filter(|line| line.trim_end() == "---")?;
    let mut lines = lines.take_while(|line| !matches!(line.trim_end(), "---" | "..."));
    let first = lines.find(|line| line.split_once(':').is_some_and(|(found, _)| found.trim_end() == key))?;
    let last = lines.take_while(|line| !line.starts_with(char::is_alphabetic)).last().unwrap_or(first);
    Some(&text[range_in(text, first).start..range_in(text, last).end])
}

/// The plan's `name`.
pub fn name(text: &str) -> Option<String> {
    serde_saphyr::from_str::<Listing>(block(text, "name")?).ok()?.name
}

/// Cursor leaves a todo's content unquoted even where YAML forbids it, as with a colon. This gives `yaml`
/// with such text blanked out at the same length, and the text itself by its offset.
fn blank_contents(yaml: &str) -> (String, HashMap<usize, &str>) {
    let mut blanked = yaml.to_owned();
    let mut contents = HashMap::new();
    for line in saved_lines(yaml) {
        let value = line.trim_start_matches([' ', '-']).strip_prefix("content: ").map(str::trim);
        if let Some(value) = value.filter(|value| !value.starts_with(['"', '\'', '|', '>'])) {
            let range = range_in(yaml, value);
            contents.insert(range.start, value);
            blanked.replace_range(range, &"x".repeat(value.len()));
        }
    }
    (blanked, contents)
}

/// The todos in the front matter of `text`, if it has any.
pub fn read(text: &str) -> Result<Vec<Todo>, Unreadable> {
    let mut namer = Namer::new(Kind::Todo);
    let mut todos = Vec::new();
    let blocks = ["todos", "phases"].into_iter().filter_map(|key| block(text, key));
    for yaml in blocks.filter(|yaml| yaml.contains("content")) {
        let start = range_in(text, yaml).start;
        let (mut listing, contents): (Listing, _) = match serde_saphyr::from_str(yaml) {
            Ok(listing) => (listing, HashMap::new()),
            Err(_) => {
                let (blanked, contents) = blank_contents(yaml);
                (serde_saphyr::from_str(&blanked).map_err(|_| Unreadable(start))?, contents)
            }
        };
        let offset_of = |place: serde_saphyr::Location| {
            place.span().byte_offset().and_then(|offset| usize::try_from(offset).ok()).map(|at| start + at)
        };
        let restore = |content: Spanned<Option<String>>| {
            let first_line = offset_of(content.referenced).and_then(|at| contents.get(&(at - start)));
            let first_line = first_line.copied().unwrap_or_default();
            let read = content.value.unwrap_or_default();
            [first_line, read.get(first_line.len()..).unwrap_or_default()].concat()
        };
        let phases = listing.phases.take().unwrap_or_default();
        for group in std::iter::once(listing).chain(phases) {
            for entry in group.todos.unwrap_or_default() {
                let id = entry.value.id.unwrap_or_default();
                let content = entry.value.content.map(restore).unwrap_or_default();
                let (status, status_at) = match entry.value.status {
                    Some(status) => (status.value.unwrap_or_default(), offset_of(status.referenced)),
                    None => (String::new(), None),
                };
                todos.push(Todo {
                    mark: namer.next(if id.is_empty() { &content } else { &id }),
                    status_range: status_at.and_then(|at| word_at(text, at, &status)),
                    offset: offset_of(entry.referenced).unwrap_or(start),
                    phase: group.name.clone().unwrap_or_default(),
                    id,
                    content,
                    status,
                });
            }
        }
    }
    Ok(todos)
}

/// The range of `word`, if it stands at `offset`, perhaps in quotes.
fn word_at(text: &str, offset: usize, word: &str) -> Option<Range<usize>> {
    let found = text.get(offset..)?.trim_start_matches(['"', '\'']).get(..word.len())?;
    (found == word && !word.is_empty()).then(|| range_in(text, found))
}

pub(super) fn edits(text: &str) -> Vec<Edit> {
    let edit = |todo: Todo| {
        Some(Edit { mark: todo.mark, range: todo.status_range?, replacement: "completed".to_owned() })
    };
    read(text).unwrap_or_default().into_iter().filter_map(edit).collect()
}
