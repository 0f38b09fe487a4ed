//! The spelling of values inside digests that are stored.
//!
//! It is Rust's `Debug` form as the first release had it, written out so that no change of a type can
//! alter a key.

pub fn text(text: &str) -> String {
    // A string's `Debug` form leaves single quotes alone, and a character's does not.
    let escaped = text.chars().map(|c| if c == '\'' { c.to_string() } else { c.escape_debug().to_string() });
    format!("\"{}\"", escaped.collect::<String>())
}

pub fn list(items: &[String]) -> String {
    format!("[{}]", items.iter().map(|item| text(item)).collect::<Vec<_>>().join(", "))
}

/// Spells a value that may be absent. `spelled` comes from [`text`] or [`list`].
pub fn optional(spelled: Option<String>) -> String {
    spelled.map_or("None".to_owned(), |spelled| format!("Some({spelled})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_spelled_as_in_the_first_release() {
        let items = ["it's \"é\"".to_owned(), "a\\b\n".to_owned()];
        assert_eq!(optional(Some(list(&items))), r#"Some(["it's \"é\"", "a\\b\n"])"#);
        assert_eq!(optional(None), "None");
    }
}
