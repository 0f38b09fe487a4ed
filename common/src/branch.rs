//! How a plan is known among its repository's others, and the branches that it may deliver.

use std::path::Path;

use crate::content::sha256;
use crate::git;

/// The trailer in which a commit names its plan.
pub const PLAN_TRAILER: &str = "Remuda-Plan";
const MAX_BRANCH_BYTES: usize = 200;
const MAX_PART_CHARS: usize = 48;
/// Leaves room for a digest and a run's id.
const MAX_STEM_BYTES: usize = 160;

/// Whether `git branch` would take `name`, and it is short enough to store and safe to show.
pub fn is_allowed(name: &str) -> bool {
    git::is_branch_name(name)
        && name.len() <= MAX_BRANCH_BYTES
        && !name.starts_with('-')
        && !name.contains(char::is_control)
        && !["@", "HEAD"].contains(&name)
}

/// What a submission says about its plan. A text that it does not give is empty.
#[derive(Clone, Copy, Default)]
pub struct Plan<'a> {
    pub file_name: &'a str,
    pub repository_path: &'a str,
    pub key: &'a str,
    /// The SHA-256 of the plan's Markdown.
    pub sha256: &'a str,
}

impl Plan<'_> {
    /// Its path in the repository, which is the same in every clone, or else a digest.
    pub fn name(&self) -> String {
        let path = self.repository_path;
        let fits_trailer = !path.is_empty() && path.trim() == path && !path.contains(char::is_control);
        if fits_trailer { path.to_owned() } else { format!("{:.12}", self.digest()) }
    }

    /// Keys that clients choose often begin alike, so they are hashed before they are cut.
    fn digest(&self) -> String {
        sha256(if self.key.is_empty() { self.sha256 } else { self.key }.as_bytes())
    }

    /// `remuda/` and its file's name. The work digest holds this, so it must never change.
    pub fn plain_branch(&self) -> String {
        let name = as_words(&Path::new(self.file_name).file_stem().unwrap_or_default().to_string_lossy());
        let names = [name.clone(), name.replace('.', "-"), "plan".to_owned()];
        names
            .map(|name| format!("remuda/{name}"))
            .into_iter()
            .find(|name| is_allowed(name))
            .unwrap_or_default()
    }

    /// The branch that is qualified by a digest, which another plan is unlikely to want.
    pub fn hashed_branch(&self) -> String {
        let plain = self.plain_branch();
        format!("{}-{:.8}", &plain[..plain.floor_char_boundary(MAX_STEM_BYTES)], self.digest())
    }

    /// Its default branches, best first. A dash qualifies them, since git cannot have both `a` and `a/b`.
    pub fn branches(&self) -> Vec<String> {
        let plain = self.plain_branch();
        let path = if self.repository_path.is_empty() { self.file_name } else { self.repository_path };
        let folder = Path::new(path).parent().and_then(Path::file_name).unwrap_or_default();
        let folder = as_words(&folder.to_string_lossy().replace('.', "-"));
        let by_folder = plain.replacen('/', &format!("/{folder}-"), 1);
        let by_folder = (!folder.is_empty() && is_allowed(&by_folder)).then_some(by_folder);
        [Some(plain), by_folder, Some(self.hashed_branch())].into_iter().flatten().collect()
    }

    /// Whether it could have been given `branch` by default.
    pub fn may_get(&self, branch: &str) -> bool {
        branch.starts_with(&self.hashed_branch()) || self.branches().iter().any(|own| own == branch)
    }
}

/// `text` with whatever git would refuse turned into dashes.
fn as_words(text: &str) -> String {
    let words = text.split(|c: char| !c.is_alphanumeric() && !"_.".contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("-").chars().take(MAX_PART_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_file_name_gives_a_branch() {
        let names =
            ["docs/2026-05-12-csv.md", "My plan; $(x).md", "v1.2.md", "..md", "a.lock.md", "?.md", ""];
        let expected = ["2026-05-12-csv", "My-plan-x", "v1.2", "-", "a-lock", "plan", "plan"]
            .map(|name| format!("remuda/{name}"));
        assert_eq!(names.map(|file_name| Plan { file_name, ..Plan::default() }.plain_branch()), expected);
    }

    #[test]
    fn a_branch_is_qualified_by_the_plans_folder_and_then_by_its_key() {
        let plan =
            Plan { file_name: "tasks.md", repository_path: "specs/.log in/tasks.md", key: "a", sha256: "" };
        assert_eq!(plan.branches(), ["remuda/tasks", "remuda/log-in-tasks", "remuda/tasks-ca978112"]);
        assert_eq!(
            Plan { repository_path: "", ..plan }.branches(),
            ["remuda/tasks", "remuda/tasks-ca978112"]
        );

        let long = format!("{0}/{0}.md", "𠀀".repeat(60));
        assert!(Plan { file_name: &long, ..Plan::default() }.branches().iter().all(|name| is_allowed(name)));
    }

    #[test]
    fn a_path_that_a_trailer_cannot_hold_is_not_the_plans_name() {
        let name = |repository_path| Plan { repository_path, key: "a", ..Plan::default() }.name();
        assert_eq!(name("specs/login/tasks.md"), "specs/login/tasks.md");
        assert_eq!(["", "a\nRemuda-Run: b", " a.md"].map(name), ["ca978112ca1b"; 3]);
    }

    #[test]
    fn names_that_git_would_refuse_or_misread_are_not_allowed() {
        for name in ["", "-f", "HEAD", "@", "a..b", "a/", "a//b", ".a", "a.lock/b", "a b", "a@{1}", "a\u{9b}"]
        {
            assert!(!is_allowed(name), "{name:?}");
        }
        assert!(["main", "feature/é", "v1.2"].map(is_allowed) == [true; 3]);
    }
}
