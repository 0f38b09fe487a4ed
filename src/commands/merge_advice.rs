//! The command that merges a delivered branch, given what the user's checkout holds.
//!
//! A run commits the plan and the included files, and git refuses to merge over the uncommitted copies.
//! The command stashes them rather than removing them, since the user may have edited them since.

use std::collections::BTreeSet;

use remuda_proto::v1 as pb;
use remuda_system::paths::RealPath;

use crate::exit::Result;
use crate::git::{Repository, Uncommitted, current_dir};
use crate::output;

/// With more files than this to stash, whole folders are named where that comes to the same.
const FILES_NAMED: usize = 8;
const ANY_CHANGE: &str = "ADMT";

/// A sentence, and then the command on a line of its own. Nothing if there is nothing to merge.
pub(super) fn lines(repository: &Repository, run: &pb::Run) -> Vec<String> {
    // The advice is optional, so it is left out when git cannot compare the checkout with the branch.
    Merge::of(repository, run).and_then(|merge| merge.lines().ok()).unwrap_or_default()
}

struct Merge<'a> {
    run: &'a pb::Run,
    checkout: Repository,
    /// The base branch, when it is not checked out anywhere.
    switch_to: Option<&'a str>,
}

/// What must be out of the merge's way.
struct Obstacles {
    /// Pathspecs.
    stashed: Vec<String>,
    has_ignored: bool,
    /// The user's other edits are in the way too, and should come back afterwards.
    needs_autostash: bool,
}

impl<'a> Merge<'a> {
    fn of(repository: &Repository, run: &'a pb::Run) -> Option<Self> {
        let base = repository.without_remote(&run.base_branch);
        let is_local = repository.commit_of(&format!("refs/heads/{base}")).is_some();
        let elsewhere = if is_local { repository.checkout_of(base) } else { None };
        let switch_to = (is_local && elsewhere.is_none()).then_some(base);
        let checkout = elsewhere.unwrap_or_else(|| Repository { root: repository.root.clone() });
        let merge = Self { run, checkout, switch_to };
        (!merge.checkout.is_ancestor(&merge.theirs(), &merge.ours())).then_some(merge)
    }

    fn ours(&self) -> String {
        self.switch_to.map_or_else(|| "HEAD".to_owned(), |base| format!("refs/heads/{base}"))
    }

    fn theirs(&self) -> String {
        format!("refs/heads/{}", self.run.branch)
    }

    fn lines(&self) -> Result<Vec<String>> {
        let Obstacles { stashed, has_ignored, needs_autostash } = self.obstacles()?;
        let is_at_root = current_dir()?.real_path().ok() == self.checkout.root.real_path().ok();
        let root = self.checkout.root.to_string_lossy();
        let git = if is_at_root { "git".to_owned() } else { format!("git -C {}", quoted(&root)) };

        let mut commands = Vec::new();
        let mut sentence = "To merge it".to_owned();
        if !stashed.is_empty() {
            let kinds = if has_ignored { "--all" } else { "--include-untracked" };
            let paths = output::join(stashed.iter().map(|path| quoted(path)), " ");
            commands.push(format!("{git} stash push --quiet {kinds} -- {paths}"));
            sentence += ", after stashing your uncommitted copies of files that it holds";
        }
        commands.extend(self.switch_to.map(|base| format!("{git} switch {}", quoted(base))));
        let flag = if needs_autostash { " --autostash" } else { "" };
        commands.push(format!("{git} merge{flag} {}", quoted(&self.run.branch)));

        let mut lines = Vec::new();
        if self.checkout.would_conflict(&self.ours(), &self.theirs()) {
            let id = &self.run.id;
            lines.push(format!("It conflicts with your newer commits; `remuda sync {id}` resolves that."));
        }
        lines.extend([format!("{sentence}:"), output::harmless(&format!("  {}", commands.join(" && ")))]);
        Ok(lines)
    }

    fn obstacles(&self) -> Result<Obstacles> {
        let Self { run, checkout, .. } = self;
        let (ours, theirs) = (self.ours(), self.theirs());
        let merged = checkout.changed_in(&format!("{ours}...{theirs}"), ANY_CHANGE)?;
        let switched = checkout.changed_in(&format!("HEAD..{ours}"), ANY_CHANGE)?;
        let mut taken = checkout
            .changed_in(&format!("{}..{}", run.source_commit, run.base), ANY_CHANGE)
            .unwrap_or_default();
        taken.insert(run.plan_name.clone());

        let is_stashed = |file: &Uncommitted| {
            let is_copy = merged.contains(&file.path) && (!file.is_tracked || taken.contains(&file.path));
            !file.is_deleted && (is_copy || switched.contains(&file.path))
        };
        let (stashed, kept): (Vec<_>, Vec<_>) = checkout.uncommitted()?.into_iter().partition(is_stashed);
        let mut paths: BTreeSet<_> = stashed.into_iter().map(|file| file.path).collect();
        // Git would overwrite an ignored file without a word.
        let added = checkout.changed_in(&format!("HEAD..{theirs}"), "A")?;
        let is_ignored = |path: &&String| {
            !paths.contains(*path)
                && checkout.root.join(path).symlink_metadata().is_ok_and(|found| !found.is_dir())
                && !kept.iter().any(|file| file.path == **path)
        };
        let ignored: Vec<_> = added.intersection(&merged).filter(is_ignored).cloned().collect();
        let has_ignored = !ignored.is_empty();
        paths.extend(ignored);
        if paths.len() > FILES_NAMED && !has_ignored {
            paths = paths.iter().map(|path| widest_folder(path, &kept).to_owned()).collect();
        }
        Ok(Obstacles {
            stashed: paths.iter().map(|path| pathspec(path)).collect(),
            has_ignored,
            needs_autostash: kept.iter().any(|file| file.is_staged || merged.contains(&file.path)),
        })
    }
}

/// The outermost folder of `path` that holds none of `kept`, or else `path`.
fn widest_folder<'a>(path: &'a str, kept: &[Uncommitted]) -> &'a str {
    let mut folders = path.match_indices('/').map(|(slash, _)| &path[..=slash]);
    folders.find(|folder| !kept.iter().any(|file| file.path.starts_with(folder))).unwrap_or(path)
}

/// A pattern for just that path. What a terminal cannot show is matched by a wildcard.
fn pathspec(path: &str) -> String {
    let mut pattern = if path.starts_with(':') { "./" } else { "" }.to_owned();
    for c in path.chars() {
        match c {
            '*' | '?' | '[' | '\\' => pattern.extend(['\\', c]),
            _ if c.is_ascii_control() => pattern.push('?'),
            _ if c.is_control() || c == char::REPLACEMENT_CHARACTER => pattern.push('*'),
            _ => pattern.push(c),
        }
    }
    pattern
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
