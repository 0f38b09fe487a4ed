//! What people write: files as editors save them, and words to quote or correct in a message.

use encoding_rs::UTF_8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is not UTF-8 text; save the file as UTF-8")]
pub struct NotText {
    /// Counted from 1.
    pub line: u32,
}

/// Reads UTF-8, or UTF-16 with a byte order mark. Every line of the result ends in a bare `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, malformed) = UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // A NUL is valid UTF-8, but means a binary file, or UTF-16 without its mark.
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(at) => {
            let line = text[..at].matches('\n').count() + 1;
            Err(NotText { line: u32::try_from(line).unwrap_or(u32::MAX) })
        }
        None => Ok(text),
    }
}

/// The start of a value that may be of any length, to quote in a message.
pub fn excerpt(text: &str) -> &str {
    first_chars(text, 40)
}

pub fn first_chars(text: &str, count: usize) -> &str {
    text.char_indices().nth(count).map_or(text, |(end, _)| &text[..end])
}

/// The start of `text`, within `bytes`.
#[doc(hidden)]
pub fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The end of `text`, within `bytes`.
#[doc(hidden)]
pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// `text` without anything that a terminal would act on.
#[doc(hidden)]
pub fn harmless(text: &str) -> String {
    // A line at a time, so that a sequence which is never closed hides no more than the rest of its line.
    let lines = text.split('\n').map(|line| anstream::adapter::strip_str(line).to_string());
    let mut plain = lines.collect::<Vec<_>>().join("\n");
    plain.retain(|c| !c.is_control() || c == '\n' || c == '\t');
    plain
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .max_by(|a, b| strsim::jaro_winkler(&word, a).total_cmp(&strsim::jaro_winkler(&word, b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_endings_change_nothing() {
        let saved = "\u{feff}é\r\nb\r\n";
        let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.as_bytes(), &little, &big, "é\rb\r".as_bytes()] {
            assert_eq!(decode(bytes).unwrap(), "é\nb\n");
        }
    }

    #[test]
    fn other_encodings_are_refused_with_their_line() {
        assert_eq!(decode(b"a\r\nb\r\ncaf\xe9"), Err(NotText { line: 3 }));
        assert_eq!(decode(b"a\0b\0"), Err(NotText { line: 1 }));
    }

    #[test]
    fn a_sequence_that_is_never_closed_hides_only_the_rest_of_its_line() {
        assert_eq!(harmless("\x1b[31mred\x1b[0m\r\x07\tok \x1b]0;title\nnext é"), "red\tok \nnext é");
    }
}
