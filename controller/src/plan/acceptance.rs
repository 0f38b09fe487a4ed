//! The marks that a step's text can carry: `accept:` spans, `[approval]` and `[sign-off]`.

use super::Check;
use super::lines::{Kind, Source};
use super::warnings::Warnings;

const APPROVAL: &str = "[approval]";
const SIGN_OFF: &str = "[sign-off]";

/// The text between a pair of backticks.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) line: u32,
    pub(super) text: String,
}

impl Span {
    /// Whether it is an acceptance span, or was meant as one.
    pub(super) fn is_acceptance(text: &str) -> bool {
        text.split_once(':').is_some_and(|(key, _)| {
            ["accept", "accept-file", "accept_file"]
                .iter()
                .any(|known| key.trim().eq_ignore_ascii_case(known))
        })
    }

    /// The check that it asks for. If it is malformed, there is a warning instead.
    fn check(&self, warnings: &mut Warnings) -> Option<Check> {
        let check = match self.text.trim().split_once(':') {
            Some(("accept", command)) => Check::Command(command.trim().to_owned()),
            Some(("accept-file", path)) => Check::File(path.trim().to_owned()),
            _ => {
                warnings
                    .add(self.line, "this span is not a check; write `accept:` or `accept-file:` exactly");
                return None;
            }
        };
        if check.text().is_empty() {
            warnings.add(self.line, "this span is not a check; put the command or path inside the backticks");
            return None;
        }
        Some(check)
    }
}

/// A check for each span. The sub-tasks or criteria of one step may each bring their own.
pub(super) fn every_check(spans: &[Span], warnings: &mut Warnings) -> Vec<Check> {
    spans.iter().filter_map(|span| span.check(warnings)).collect()
}

/// A check for the first span of each kind, as in an outline.
pub(super) fn first_checks(spans: &[Span], warnings: &mut Warnings) -> Vec<Check> {
    Acceptance::read(spans, warnings).or(&Acceptance::default())
}

/// The first span of each kind.
#[derive(Clone, Default)]
pub(super) struct Acceptance {
    file: Option<Check>,
    command: Option<Check>,
}

impl Acceptance {
    pub(super) fn read(spans: &[Span], warnings: &mut Warnings) -> Self {
        let mut found = Self::default();
        for span in spans {
            let Some(check) = span.check(warnings) else { continue };
            let slot = match check {
                Check::Command(_) => &mut found.command,
                Check::File(_) => &mut found.file,
            };
            if slot.is_some() {
                let message = "only the first span of each kind is checked; join the commands with `&&`";
                warnings.add(span.line, message);
            } else {
                *slot = Some(check);
            }
        }
        found
    }

    /// The checks, with those of `shared` for any kind that is missing.
    pub(super) fn or(self, shared: &Self) -> Vec<Check> {
        let file = self.file.or_else(|| shared.file.clone());
        let command = self.command.or_else(|| shared.command.clone());
        file.into_iter().chain(command).collect()
    }
}

/// The single-backtick spans of one line.
pub(super) fn spans_in(line: &str) -> impl Iterator<Item = &str> {
    let closed = line.rfind('`').map_or("", |last| &line[..last]);
    closed.split('`').skip(1).step_by(2).filter(|span| !span.trim().is_empty())
}

/// Where a step waits for a person.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Gates {
    /// Before it starts.
    pub(super) approval: bool,
    /// Before its checked work is merged.
    pub(super) sign_off: bool,
}

impl Gates {
    /// The gates whose markers `text` ends with, in either order, and the text before those.
    pub(super) fn split(mut text: &str) -> (&str, Self) {
        let mut gates = Self::default();
        loop {
            if let Some(rest) = strip_marker(text, APPROVAL).filter(|_| !gates.approval) {
                (text, gates.approval) = (rest, true);
            } else if let Some(rest) = strip_marker(text, SIGN_OFF).filter(|_| !gates.sign_off) {
                (text, gates.sign_off) = (rest, true);
            } else {
                return (text, gates);
            }
        }
    }

    /// The markers of these gates.
    pub(super) fn markers(self) -> impl Iterator<Item = &'static str> {
        [(self.approval, APPROVAL), (self.sign_off, SIGN_OFF)]
            .into_iter()
            .filter_map(|(is_set, marker)| is_set.then_some(marker))
    }

    /// The markers in `text` that are not of these gates, and so have no effect where they stand.
    pub(super) fn misplaced(self, text: &str) -> impl Iterator<Item = &'static str> {
        let is_in_text = |marker: &&str| {
            text.as_bytes().windows(marker.len()).any(|window| window.eq_ignore_ascii_case(marker.as_bytes()))
        };
        Self { approval: !self.approval, sign_off: !self.sign_off }.markers().filter(is_in_text)
    }
}

/// Warns of a marker that has no effect. For `[sign-off]` that stops the run, since unseen work would be merged.
pub(super) fn note_misplaced(marker: &str, line: u32, rule: &str, warnings: &mut Warnings) {
    let message = format!("`{marker}` {rule}");
    if marker == SIGN_OFF { warnings.doubt(line, message) } else { warnings.add(line, message) }
}

pub(super) fn note_misspelt_sign_offs(source: &Source<'_>, warnings: &mut Warnings) {
    for line in source.lines.iter().filter(|line| line.kind == Kind::Prose) {
        let (text, _) = Gates::split(line.text.trim_end());
        if ["[signoff]", "[sign off]", "[sign_off]"].iter().any(|slip| strip_marker(text, slip).is_some()) {
            warnings.doubt(line.number, format!("this marker holds nothing; write `{SIGN_OFF}`"));
        }
    }
}

fn strip_marker<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    let (rest, end) = text.split_at_checked(text.len().checked_sub(marker.len())?)?;
    end.eq_ignore_ascii_case(marker).then(|| rest.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gates_are_read_only_at_the_end_of_a_text_in_either_order() {
        let both = Gates { approval: true, sign_off: true };
        assert_eq!(Gates::split("Ship [approval] [Sign-Off]"), ("Ship", both));
        assert_eq!(Gates::split("Ship [sign-off] [approval]"), ("Ship", both));

        let (text, gates) = Gates::split("[sign-off] Ship [approval]");
        assert_eq!((text, gates.sign_off), ("[sign-off] Ship", false));
        assert_eq!(gates.misplaced(text).collect::<Vec<_>>(), ["[sign-off]"]);
    }
}
