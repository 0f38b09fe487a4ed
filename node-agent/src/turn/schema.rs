//! Finding the JSON in an answer, and holding it to the request's schema.

use std::collections::VecDeque;

use remuda_common::failure::{Category, Cause, Failure};
use serde_json::Value;

/// Only the last blocks of an answer are tried.
const CANDIDATES: usize = 32;
/// How often an opening brace that is never closed is skipped, each at the cost of another pass.
const FALSE_STARTS: usize = 8;

pub(super) struct Schema(jsonschema::Validator);

impl Schema {
    pub(super) fn compile(text: &str) -> Result<Self, Failure> {
        let validator =
            serde_json::from_str(text).ok().and_then(|schema| jsonschema::validator_for(&schema).ok());
        validator.map(Self).ok_or(Failure::because(Category::ProviderRejected, Cause::InvalidRequest))
    }

    /// The whole answer if that is JSON, or else its last valid block.
    pub(super) fn extract(&self, answer: &str) -> Result<String, Failure> {
        let check = |text: &str| serde_json::from_str::<Value>(text).map(|value| self.0.is_valid(&value));
        let found = match check(answer) {
            Ok(valid) => valid.then_some(answer.trim()),
            Err(_) => [(b'{', b'}'), (b'[', b']')].into_iter().find_map(|(open, close)| {
                blocks(answer, open, close).into_iter().rev().find(|block| check(block).unwrap_or(false))
            }),
        };
        found.map(str::to_owned).ok_or(Failure::because(Category::ProviderRuntime, Cause::SchemaMismatch))
    }
}

/// The outermost balanced blocks of `text`.
fn blocks(mut text: &str, open: u8, close: u8) -> VecDeque<&str> {
    let mut found = VecDeque::new();
    let mut false_starts = 0;
    while false_starts <= FALSE_STARTS
        && let Some(start) = memchr::memchr(open, text.as_bytes())
    {
        text = &text[start..];
        let length = balanced_length(text.as_bytes(), open, close);
        match length {
            Some(length) => found.push_back(&text[..length]),
            None => false_starts += 1,
        }
        if found.len() > CANDIDATES {
            found.pop_front();
        }
        text = &text[length.unwrap_or(1)..];
    }
    found
}

/// The length of the block with which `text` starts. Braces inside strings do not count.
fn balanced_length(text: &[u8], open: u8, close: u8) -> Option<usize> {
    let mut depth = 0_usize;
    let mut in_string = false;
    let mut escaped = false;
    let end = text.iter().position(|&byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            _ if byte == open => depth += 1,
            _ if byte == close => depth -= 1,
            _ => {}
        }
        depth == 0
    });
    end.map(|end| end + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn the_last_valid_block_is_the_output() {
        let schema = Schema::compile(r#"{"type":"object","required":["a"]}"#).unwrap();
        let answer = r#"A draft: {"a":1}. An open { brace. ```{"a":"} \" {"}``` and {"b":2}"#;
        assert_eq!(schema.extract(answer).unwrap(), r#"{"a":"} \" {"}"#);
        for answer in ["no JSON", r#"{"b":{"a":1}}"#, r#"[{"a":1}]"#] {
            assert_eq!(schema.extract(answer).unwrap_err().cause(), Some(Cause::SchemaMismatch), "{answer}");
        }
        let list = Schema::compile(r#"{"type":"array"}"#).unwrap();
        assert_eq!(list.extract(r#"Here: [{"a":1}]"#).unwrap(), r#"[{"a":1}]"#);
    }

    #[test]
    fn a_schema_that_is_invalid_or_refers_elsewhere_is_refused() {
        for text in ["{", r#"{"type":7}"#, r#"{"$ref":"file:///no/such/schema.json"}"#] {
            assert_eq!(
                Schema::compile(text).err().and_then(Failure::cause),
                Some(Cause::InvalidRequest),
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn brace_matching_finds_an_object_whatever_its_strings_hold(
            before in "[a-zé\"} ]{0,20}", value in "[{}\"\\\\é]{0,20}", after in "[a-z\"} ]{0,20}",
        ) {
            let object = serde_json::json!({ &value: { "inner": &value } }).to_string();
            let text = format!("{before}{object}{after}");
            prop_assert_eq!(blocks(&text, b'{', b'}'), [object.as_str()]);
        }

        #[test]
        fn brace_matching_is_bounded_on_any_text(text in "[{}\"\\\\é]{0,300}") {
            let found = blocks(&text, b'{', b'}');
            prop_assert!(found.len() <= CANDIDATES);
            let all_blocks = found.iter().all(|block| block.starts_with('{') && block.ends_with('}'));
            prop_assert!(all_blocks);
        }
    }
}
