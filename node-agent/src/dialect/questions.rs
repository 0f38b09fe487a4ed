//! Recognising a terminal line that may wait for a person.

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::Duration;

use regex::bytes::Regex;

/// Programs also quote questions and go on, so a line counts only once this much silence follows it.
pub(crate) const QUESTION_SILENCE: Duration = Duration::from_secs(10);
/// Nobody is asked a question in a longer line.
const LONGEST_QUESTION: usize = 1024;
const ESCAPE: u8 = 0x1b;

/// Every pattern of [`QUESTION`] needs a question mark or one of these, so most lines are passed over quickly.
const HINTS: [&str; 6] = ["/n", "press ", "permission", "approve ", "you ", "waiting "];

/// Ignoring case would make the search four times slower. Instead each hint is sought in lower case and in
/// capitals, and a word goes without its first letter, so that "Press" is found too.
static HINT: LazyLock<Regex> = LazyLock::new(|| {
    let ends = HINTS.map(|hint| hint.strip_prefix(char::is_alphabetic).unwrap_or(hint)).join("|");
    Regex::new(&format!("{ends}|{}", ends.to_uppercase())).expect("the pattern is valid")
});

static QUESTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?ix-u)
          \b(needs?|asking\ for|requesting|grant)\ (your\ )?permission\b
        | \bpermission\ to\ .*\?
        | \bapprove\b.*\?
        | ^\W*(please\ )?approve\ (this|that|the)\b
        | \bdo\ you\ approve\b
        | \ballow\ (this|that)\b.*\?
        | [(\[]y(es)?/no?(/\S*)?[)\]]
        | \b(continue|proceed)\?
        | \bpress\ (enter|return|any\ key)\b
        | ^\W*do\ you\ want\ to\b(.*[^.!])?$
        | ^\W*(should|shall|do)\ (i|we)\b.*\?
        | ^\W*(which|what|where|who|how)\b.*\b((should|shall|do)\ (i|we)|would\ i)\b.*\?
        | \bwaiting\ for\ (your\ |the\ )?(user|input|approval|confirmation|permission|answer)\b",
    )
    .expect("the pattern is valid")
});

/// `text` is a line [`without_escapes`].
pub(super) fn is_question(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    // A frame that was cut or mangled is still not terminal text.
    if text.len() > LONGEST_QUESTION || text.starts_with(b"{") {
        return false;
    }
    (memchr::memchr(b'?', text).is_some() || HINT.is_match(text)) && QUESTION.is_match(text)
}

/// Whether `text` is no more than the room that a question leaves for its answer.
pub(super) fn is_blank(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte.is_ascii_whitespace() || byte == b'>')
}

/// `line` without its colour and cursor sequences.
pub(super) fn without_escapes(line: &[u8]) -> Cow<'_, [u8]> {
    match memchr::memchr(ESCAPE, line) {
        Some(_) => Cow::Owned(anstream::adapter::strip_bytes(line).into_vec()),
        None => Cow::Borrowed(line),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn questions_to_a_person_are_prompts() {
        for line in [
            "Claude needs permission to use Bash",
            "Permission to run this command?",
            "Approve the edit",
            "Do you approve",
            "Allow this tool?",
            "Overwrite [Y/n] ",
            "\x1b[1mContinue\x1b[0m?",
            "Press Enter to go on",
            "Do you want to trust this folder",
            "Should I delete it?",
            "Which database should we use?",
            "Waiting for user input",
            "WAITING FOR APPROVAL",
            "PRESS ANY KEY",
            "Do You Want To Go On",
            "Replace it (y/N)",
        ] {
            assert!(is_question(&without_escapes(line.as_bytes())), "{line}");
        }
    }

    #[test]
    fn lines_that_only_look_like_questions_are_not() {
        for line in [
            "permission denied",
            "you do not have permission to write that file",
            "approved by the linter",
            "reviewers approve the change",
            "What's new?",
            "What went wrong?",
            "Do you want to know more, read the manual.",
            "    Blocking waiting for file lock on build directory",
            "Reconnecting... waiting for network",
            "! permission requested: external_directory (/etc/*); auto-rejecting",
            r#"{"text":"Continue? (y/n)"#,
        ] {
            assert!(!is_question(&without_escapes(line.as_bytes())), "{line}");
        }
    }
}
