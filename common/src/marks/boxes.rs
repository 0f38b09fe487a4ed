//! Checkboxes, in every state that tools give them.

use super::{Edit, Kind, Mark, Namer, range_in, saved_lines};

/// A list item that opens with a box.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkbox<'a> {
    /// What stands between the brackets.
    pub state: &'a str,
    /// A star follows the box, as in `[ ]*`.
    pub starred: bool,
    pub text: &'a str,
}

impl<'a> Checkbox<'a> {
    pub fn read(line: &'a str) -> Option<Self> {
        let line = line.trim();
        let after_digits = line.trim_start_matches(|c: char| c.is_ascii_digit());
        let item = match after_digits.len() < line.len() {
            true => after_digits.strip_prefix(['.', ')'])?,
            false => line.strip_prefix(['-', '*', '+'])?,
        };
        let (state, rest) = item.trim_start().strip_prefix('[')?.split_once(']')?;
        // `[x](url)` is a link.
        if !matches!(state.trim(), "" | "x" | "X" | "-" | "~" | "/") || rest.starts_with('(') {
            return None;
        }
        // Formatters escape the star.
        let unstarred = ["*", "\\*", " * "].iter().find_map(|star| rest.strip_prefix(star));
        let unstarred = unstarred.filter(|rest| !rest.starts_with('*'));
        Some(Self { state, starred: unstarred.is_some(), text: unstarred.unwrap_or(rest).trim_start() })
    }

    pub fn is_ticked(&self) -> bool {
        self.state.contains(['x', 'X'])
    }
}

/// Every box of `text`, with its mark. Those in code count too, so that finding one needs no parser.
pub fn all(text: &str) -> impl Iterator<Item = (Mark, Checkbox<'_>)> {
    let mut namer = Namer::new(Kind::Checkbox);
    saved_lines(text).filter_map(Checkbox::read).map(move |found| (namer.next(found.text), found))
}

pub(super) fn edits(text: &str) -> Vec<Edit> {
    let open = all(text).filter(|(_, found)| !found.is_ticked());
    open.map(|(mark, found)| Edit { mark, range: range_in(text, found.state), replacement: "x".to_owned() })
        .collect()
}

/// The boxes that were ticked to make `after` of `before`, if nothing else was changed.
pub fn ticked_between(before: &str, after: &str) -> Option<Vec<Mark>> {
    let ticked =
        all(before).zip(all(after)).filter(|((_, old), (_, new))| new.is_ticked() && !old.is_ticked());
    let marks: Vec<_> = ticked.map(|((mark, _), _)| mark).collect();
    let in_one_case = |text: &str| text.replace("[X]", "[x]");
    (in_one_case(&super::set(before, &marks)) == in_one_case(after)).then_some(marks)
}
