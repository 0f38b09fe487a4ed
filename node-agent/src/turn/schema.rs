//! Finding the JSON in an answer, and holding it to the request's schema.

use std::collections::VecDeque;

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind;
use remuda_common::failure::{Category, Cause, Failure};
use serde_json::Value;

/// Only the last blocks of an answer are tried.
const CANDIDATES: usize = 32;
/// How often an opening brace that is never closed is skipped, each at the cost of another pass.
const FALSE_STARTS: usize = 8;

/// How many of the ways in which an answer fails its schema are named.
const PROBLEMS_NAMED: usize = 3;

pub(super) struct Schema {
    validator: jsonschema::Validator,
    text: String,
}

impl Schema {
    pub(super) fn compile(text: &str) -> Result<Self, Failure> {
        let validator =
            serde_json::from_str(text).ok().and_then(|schema| jsonschema::validator_for(&schema).ok());
        let validator =
            validator.ok_or(Failure::because(Category::ProviderRejected, Cause::InvalidRequest))?;
        Ok(Self { validator, text: text.to_owned() })
    }

    /// The whole answer if that is JSON, or else its last valid block. The error says what is wrong with the
    /// likeliest one.
    pub(super) fn extract(&self, answer: &str) -> Result<String, String> {
        let parse = |text| Some((text, serde_json::from_str::<Value>(text).ok()?));
        let candidates: Vec<_> = match parse(answer.trim()) {
            Some(whole) => vec![whole],
            None => [(b'{', b'}'), (b'[', b']')]
                .into_iter()
                .flat_map(|(open, close)| blocks(answer, open, close).into_iter().rev())
                .filter_map(parse)
                .collect(),
        };
        if let Some((text, _)) = candidates.iter().find(|(_, value)| self.validator.is_valid(value)) {
            return Ok((*text).to_owned());
        }
        let (_, likeliest) = candidates.first().ok_or("it holds no JSON")?;
        let problems = self.validator.iter_errors(likeliest).take(PROBLEMS_NAMED);
        Err(problems.map(|error| self.describe(&error)).collect::<Vec<_>>().join("; "))
    }

    /// Names the field and the rule in the schema's own words. The answer's are provider text, and are left out.
    fn describe(&self, error: &ValidationError<'_>) -> String {
        let is_safe = |part: &&str| part.parse::<u16>().is_ok() || self.text.contains(&format!("\"{part}\""));
        let location = error.instance_path().to_string();
        let parts = location.split('/').skip(1).map(|part| Some(part).filter(is_safe).unwrap_or("*"));
        let mut path: Vec<_> = parts.collect();
        let problem = if let ValidationErrorKind::Required { property } = error.kind() {
            path.extend(property.as_str());
            "is missing".to_owned()
        } else {
            let rule = error.schema_path().to_string();
            format!("breaks the rule `{}`", rule.rsplit('/').next().unwrap_or_default())
        };
        let field = if path.is_empty() { "the value".to_owned() } else { format!("`{}`", path.join(".")) };
        format!("{field} {problem}")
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
            assert!(schema.extract(answer).is_err(), "{answer}");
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
