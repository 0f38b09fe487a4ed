//! The marks that a step's text can carry: `accept:` spans and `[approval]`.

use super::Check;
use super::warnings::Warnings;

const APPROVAL: &str = "[approval]";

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
}

/// The first span of each kind.
#[derive(Clone, Default)]
pub(super) struct Acceptance {
    file: Option<String>,
    command: Option<String>,
}

impl Acceptance {
    pub(super) fn read(spans: &[Span], warnings: &mut Warnings) -> Self {
        let mut found = Self::default();
        for span in spans {
            let (slot, value) = match span.text.trim().split_once(':') {
                Some(("accept", command)) => (&mut found.command, command.trim()),
                Some(("accept-file", path)) => (&mut found.file, path.trim()),
                _ => {
                    warnings.add(
                        span.line,
                        "this span is not a check; write `accept:` or `accept-file:` exactly",
                    );
                    continue;
                }
            };
            if value.is_empty() {
                warnings
                    .add(span.line, "this span is not a check; put the command or path inside the backticks");
            } else if slot.is_some() {
                let message = "only the first span of each kind is checked; join the commands with `&&`";
                warnings.add(span.line, message);
            } else {
                *slot = Some(value.to_owned());
            }
        }
        found
    }

    /// The checks, with those of `shared` for any kind that is missing.
    pub(super) fn or(self, shared: &Self) -> Vec<Check> {
        let file = self.file.or_else(|| shared.file.clone()).map(Check::File);
        let command = self.command.or_else(|| shared.command.clone()).map(Check::Command);
        file.into_iter().chain(command).collect()
    }
}

/// The single-backtick spans of one line.
pub(super) fn spans_in(line: &str) -> impl Iterator<Item = &str> {
    let closed = line.rfind('`').map_or("", |last| &line[..last]);
    closed.split('`').skip(1).step_by(2).filter(|span| !span.trim().is_empty())
}

/// `text` without the marker, if it ends with one.
pub(super) fn strip_approval(text: &str) -> Option<&str> {
    let (rest, marker) = text.split_at_checked(text.len().checked_sub(APPROVAL.len())?)?;
    marker.eq_ignore_ascii_case(APPROVAL).then(|| rest.trim_end())
}

pub(super) fn mentions_approval(text: &str) -> bool {
    text.as_bytes().windows(APPROVAL.len()).any(|window| window.eq_ignore_ascii_case(APPROVAL.as_bytes()))
}
