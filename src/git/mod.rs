//! The user's repository. Only its objects and Remuda's own refs are ever written: never the working
//! tree, the index or the current branch.

mod base;
mod bundle;
mod checkout;
mod current;
mod deliver;
mod describe;
mod kept;
mod owner;
mod project;
mod remote;
mod sign;
mod submodules;
mod unbundle;

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use remuda_proto::v1 as pb;
use remuda_system::paths::{RealPath, to_git};
use remuda_system::process::open_no_window;

pub(crate) use self::base::Overlay;
pub(crate) use self::checkout::Uncommitted;
pub(crate) use self::current::{current_dir, current_repository, current_root};
pub(crate) use self::kept::KeptRef;
pub(crate) use self::project::{Hook, Tree};
pub(crate) use self::remote::remote_tips;
pub(crate) use self::unbundle::SmallBundle;
use crate::exit::{Failure, Result};

pub(crate) struct Repository {
    pub root: PathBuf,
}

/// One call of git, being put together.
struct Git {
    /// The subcommand, for errors.
    name: String,
    command: Command,
    input: Vec<u8>,
}

impl Git {
    fn at(folder: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new("git");
        command.arg("-C").arg(folder).arg("--no-optional-locks").args(arguments);
        command.env("GIT_LITERAL_PATHSPECS", "1").stdout(Stdio::piped());
        open_no_window(&mut command);
        Self { name: arguments.first().copied().unwrap_or_default().to_owned(), command, input: Vec::new() }
    }

    fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Lets its paths be patterns.
    fn with_patterns(self) -> Self {
        self.env("GIT_LITERAL_PATHSPECS", "0")
    }

    fn write_to(mut self, file: File) -> Self {
        self.command.stdout(file);
        self
    }

    fn output(mut self) -> Result<Output> {
        let missing =
            |cause| Failure::usage(format!("cannot run git: {cause}; install it, and put it on PATH"));
        let mut child = self.command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(missing)?;
        let stdin = child.stdin.take();
        // From another thread, or a long input and a long output would wait for each other.
        std::thread::scope(|scope| {
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(&self.input)));
            child.wait_with_output().map_err(missing)
        })
    }

    /// Its output, without the last newline.
    fn run(self) -> Result<String> {
        let name = self.name.clone();
        let output = self.output()?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<_> =
                said.lines().filter(|line| !line.is_empty() && !line.starts_with("hint:")).collect();
            return Err(Failure::usage(format!("git {name} failed: {}", lines.join("; "))));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned())
    }

    /// For a question whose failure only means no.
    fn answer(self) -> Option<String> {
        self.run().ok()
    }
}

fn scratch(cause: std::io::Error) -> Failure {
    Failure::usage(format!("cannot make a temporary file: {cause}; set TMPDIR to a folder with room"))
}

/// The installed git's version number.
pub(crate) fn version() -> Result<String> {
    Ok(Git::at(Path::new("/"), &["version"]).run()?.trim_start_matches("git version ").to_owned())
}

impl Repository {
    /// The repository that holds `folder`, if one does.
    pub(crate) fn around(folder: &Path) -> Result<Option<Self>> {
        let output = Git::at(folder, &["rev-parse", "--show-toplevel"]).env("LC_ALL", "C").output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        if complaint.contains("dubious ownership") {
            return Err(Failure::usage(format!(
                "{}; add it to git's `safe.directory`",
                complaint.lines().next().unwrap_or_default()
            )));
        }
        let root = String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned();
        Ok((output.status.success() && !root.is_empty()).then(|| Self { root: root.into() }))
    }

    /// A new repository whose one commit holds whatever is in `folder`.
    pub(crate) fn create(folder: &Path, message: &str) -> Result<Self> {
        let repository = Self { root: folder.to_owned() };
        repository.git(&["init", "--quiet", "--initial-branch=main"]).run()?;
        repository.git(&["add", "--all"]).run()?;
        let commit = repository.commit_tree(&repository.git(&["write-tree"]).run()?, &[], message)?;
        repository.set_ref("HEAD", &commit)?;
        Ok(repository)
    }

    fn git(&self, arguments: &[&str]) -> Git {
        Git::at(&self.root, arguments)
    }

    pub(crate) fn commit_of(&self, name: &str) -> Option<String> {
        self.git(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
            .answer()
    }

    pub(crate) fn current_branch(&self) -> Option<String> {
        self.git(&["symbolic-ref", "--quiet", "--short", "HEAD"]).answer()
    }

    /// Whether `name` is a local or a remote-tracking branch, rather than some other revision.
    pub(crate) fn is_branch(&self, name: &str) -> bool {
        let is_under = |kind| self.commit_of(&format!("refs/{kind}/{name}")).is_some();
        !name.contains(['~', '^', '@']) && (is_under("heads") || is_under("remotes"))
    }

    /// The branch that work is usually merged into, as a name that resolves here.
    pub(crate) fn default_branch(&self) -> Option<String> {
        let remote = self.git(&["symbolic-ref", "--quiet", "--short", "refs/remotes/origin/HEAD"]).answer();
        let local = remote.as_deref().and_then(|name| name.strip_prefix("origin/")).map(str::to_owned);
        let usual = ["main", "master", "trunk", "develop"].map(str::to_owned);
        local.into_iter().chain(remote.clone()).chain(usual).find(|name| self.commit_of(name).is_some())
    }

    /// The newest commit that `commit` shares with the default branch, as the remote has that if there is one.
    pub(crate) fn fork_point(&self, commit: &str) -> Option<String> {
        let branch = self.default_branch()?;
        let tip =
            self.commit_of(&format!("refs/remotes/origin/{branch}")).or_else(|| self.commit_of(&branch))?;
        self.git(&["merge-base", &tip, commit]).answer()
    }

    pub(crate) fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.git(&["merge-base", "--is-ancestor", older, newer]).answer().is_some()
    }

    pub(crate) fn have_same_files(&self, one: &str, other: &str) -> bool {
        self.git(&["diff-tree", "--quiet", one, other]).answer().is_some()
    }

    /// The same in every clone, and different in every other repository.
    pub(crate) fn first_commit(&self, commit: &str) -> Result<String> {
        self.git(&["rev-list", "--max-parents=0", "--first-parent", commit]).run()
    }

    pub(crate) fn log(&self, branch: &str) -> Result<String> {
        self.git(&["log", "--graph", "--format=%h %s", "--end-of-options", branch, "--"]).run()
    }

    fn set_ref(&self, name: &str, commit: &str) -> Result<()> {
        self.git(&["update-ref", name, commit]).run().map(drop)
    }

    fn commit_tree(&self, tree: &str, parents: &[&str], message: &str) -> Result<String> {
        let who = identity(&self.root);
        let mut git = self.git(&["commit-tree", "--no-gpg-sign", tree]).input(format!("{message}\n"));
        for role in ["AUTHOR", "COMMITTER"] {
            git =
                git.env(&format!("GIT_{role}_NAME"), &who.name).env(&format!("GIT_{role}_EMAIL"), &who.email);
        }
        git.args(parents.iter().flat_map(|parent| ["-p", parent])).run()
    }

    /// `path` as git names it, if it is inside this repository. A last part that is a link stays one.
    pub(crate) fn relative(&self, path: &Path) -> Option<String> {
        let absolute = std::path::absolute(path).ok()?;
        let real = match absolute.file_name() {
            Some(name) => absolute.parent()?.real_path().ok()?.join(name),
            None => absolute.real_path().ok()?,
        };
        let inside = to_git(real.strip_prefix(self.root.real_path().ok()?).ok()?);
        let inside = str::from_utf8(&inside).ok()?;
        if inside.split('/').any(|part| part == ".git") {
            return None;
        }
        Some(if inside.is_empty() { "." } else { inside }.to_owned())
    }
}

/// Who git would commit as in `folder`, or Remuda itself where nobody is set.
pub(crate) fn identity(folder: &Path) -> pb::GitIdentity {
    let known = Git::at(folder, &["var", "GIT_AUTHOR_IDENT"]).answer();
    let parts = known
        .as_deref()
        .and_then(|known| known.split_once(" <"))
        .and_then(|(name, rest)| Some((name, rest.split_once('>')?.0)));
    let (name, email) = parts.unwrap_or(("Remuda", "remuda@localhost"));
    pb::GitIdentity { name: name.to_owned(), email: email.to_owned() }
}
