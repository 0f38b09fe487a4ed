//! Finding the user's own checkout in text, and putting the workspace in its place.
//!
//! A step or a check that names the checkout by its path would change or judge the user's files, and
//! not the branch.

use std::ops::Range;

use crate::shell::Quoting;

#[derive(Clone, Default)]
pub struct CheckoutPaths {
    spellings: Vec<String>,
    /// A folder that may be inside the checkout and is no part of it: where workspaces are kept.
    outside: Option<String>,
}

impl CheckoutPaths {
    /// `spellings` are the ways to write the checkout's root, such as `/home/me/app` and `~/app`.
    pub fn new(spellings: &[String], outside: Option<&str>) -> Self {
        let spellings = spellings.iter().filter(|spelling| spelling.len() > 1).cloned().collect();
        Self { spellings, outside: outside.map(str::to_owned) }
    }

    pub fn are_named_in(&self, text: &str) -> bool {
        self.next_in(text, 0).is_some()
    }

    /// Puts `workspace` in place of the checkout's path, in prose or in a variable's value.
    pub fn replace_in_text(&self, text: &str, workspace: &str) -> String {
        self.replace(text, |_| workspace.to_owned())
    }

    /// For a shell's input, where the workspace's path may need quotes that the checkout's did not.
    pub fn replace_in_command(&self, command: &str, workspace: &str) -> String {
        self.replace(command, |quoting| quoting.literal(workspace))
    }

    fn replace(&self, text: &str, replacement: impl Fn(Quoting) -> String) -> String {
        let mut replaced = String::new();
        let mut quoting = Quoting::default();
        let mut done = 0;
        while let Some(found) = self.next_in(text, done) {
            let before = &text[done..found.start];
            before.chars().for_each(|c| quoting.read(c));
            replaced += before;
            replaced += &replacement(quoting);
            done = found.end;
        }
        replaced + &text[done..]
    }

    fn next_in(&self, text: &str, from: usize) -> Option<Range<usize>> {
        let first_of = |spelling: &String| {
            let starts = text[from..].match_indices(spelling.as_str()).map(|(at, _)| from + at);
            starts.map(|start| start..start + spelling.len()).find(|found| self.is_whole_path(text, found))
        };
        // Where two spellings start together, the longer one is meant.
        self.spellings.iter().filter_map(first_of).min_by_key(|found| (found.start, usize::MAX - found.end))
    }

    /// `/src/app` is not named by `/src/app-v2`, nor by `/usr/src/app`.
    fn is_whole_path(&self, text: &str, found: &Range<usize>) -> bool {
        let is_in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
        let before = &text[..found.start];
        let after = &text[found.end..];
        let word_before = before.rsplit(|c| !is_in_name(c)).next().unwrap_or_default();
        let follows_flag = word_before.starts_with('-') && word_before.len() == 2;
        let starts = (word_before.is_empty() && !before.ends_with(['.', '~'])) || follows_flag;
        let ends = !after.strip_prefix('.').unwrap_or(after).starts_with(is_in_name);
        starts
            && ends
            && !self.outside.as_ref().is_some_and(|outside| text[found.start..].starts_with(outside))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths() -> CheckoutPaths {
        CheckoutPaths::new(&["/src/app".to_owned(), "~/app".to_owned()], Some("/src/app/.state"))
    }

    #[test]
    fn only_the_checkout_and_what_is_in_it_are_replaced() {
        let named = "See /src/app/a.py, `~/app` and -I/src/app/include in /src/app.";
        assert_eq!(paths().replace_in_text(named, "/w"), "See /w/a.py, `/w` and -I/w/include in /w.");
        for other in
            ["/src/app-v2", "/src/app.git", "/usr/src/app", "./src/app", "/src/app/.state/x", "~/apple"]
        {
            assert!(!paths().are_named_in(other), "{other}");
        }
    }

    #[test]
    fn a_workspace_with_a_space_stays_one_word_in_a_command() {
        let command = r#"cat /src/app/a "/src/app/b" '/src/app/c'"#;
        let replaced = paths().replace_in_command(command, "/my state/w");
        assert_eq!(
            shlex::split(&replaced).unwrap()[1..],
            ["/my state/w/a", "/my state/w/b", "/my state/w/c"]
        );
    }
}
