//! Puts other people's words into Markdown so that they stay words.

use remuda_common::text::harmless;

use crate::prompt::code_block;

/// Words that are kept from becoming markup, a mention or the end of a table's cell.
pub(super) fn text(words: &str) -> String {
    let chars: Vec<_> = harmless(words).chars().collect();
    let is_in_word = |at: usize| {
        at > 0
            && chars[at - 1].is_alphanumeric()
            && chars.get(at + 1).is_some_and(|next| next.is_alphanumeric())
    };
    let escaped = chars.iter().enumerate().map(|(at, &c)| match c {
        '_' if is_in_word(at) => c.to_string(),
        '\\' | '|' | '<' | '>' | '[' | ']' | '*' | '`' | '&' | '_' | '~' | '$' => format!("\\{c}"),
        '@' => "@\u{200b}".to_owned(),
        '\n' | '\t' => " ".to_owned(),
        c => c.to_string(),
    });
    escaped.collect()
}

/// A sentence of Remuda's, which has commands between backticks and may quote anything. A stray backtick in
/// what it quotes can only move words into a code span or out of one, and they are inert in both.
pub(super) fn prose(sentence: &str) -> String {
    let parts: Vec<_> = sentence.split('`').collect();
    let written = parts.iter().enumerate().map(|(place, part)| {
        let code = harmless(part).replace('\n', " ");
        let is_code = place % 2 == 1 && place + 1 < parts.len() && !code.is_empty();
        match text(part) {
            _ if is_code => format!("`{code}`"),
            // Two spans that touched would make a longer run of backticks, which closes neither.
            plain if plain.is_empty() && place > 0 && place + 1 < parts.len() => " ".to_owned(),
            plain => plain,
        }
    });
    written.collect()
}

/// Lines as they are, less what a terminal would act on.
pub(super) fn block(lines: &str) -> String {
    code_block(&harmless(lines))
}

pub(super) fn short(commit: &str) -> String {
    format!("`{}`", commit.get(..10).unwrap_or(commit))
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

    use super::*;

    #[test]
    fn no_words_become_markup() {
        const PIECES: [&str; 18] = [
            "`", "``", "*", "_", "__a__", "[x](y)", "<b>", "\\", "\n\n# ", "~~", "|", " ", "a", "&lt;", "![",
            "\x1b[2J", "$x$", "```\n",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let words: String = (0..rng.usize(1..8)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect();
            for written in [text(&words), prose(&words)] {
                let page = format!("Before {written} after");
                let options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TABLES | Options::ENABLE_MATH;
                let is_plain = Parser::new_ext(&page, options).all(|event| {
                    matches!(
                        event,
                        Event::Text(_)
                            | Event::Code(_)
                            | Event::Start(Tag::Paragraph)
                            | Event::End(TagEnd::Paragraph)
                    )
                });
                assert!(is_plain && !page.contains(['\n', '\x1b']), "{words:?} became {page:?}");
            }
        }
    }
}
