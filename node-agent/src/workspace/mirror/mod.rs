//! One repository's objects on this node, which every workspace of it borrows.
//!
//! Objects are only ever added, and as whole packs. So a commit that is present is complete, and
//! readers need no lock. The exception is the history of a partial clone, which lacks old files.

mod refs;
mod repair;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use remuda_common::content::{Commits, is_commit_id};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::git::is_branch_name;

pub(super) use self::refs::Refs;
use super::files;
use super::git::{self, Git};
use super::spec::{Origin, Spec, refuse};
use crate::disk::disk_failure;
use crate::exec::{CancelScope, Runner};
use crate::transfer::Downloads;

/// Commits whose presence is remembered. Forgetting one costs a git call.
const REMEMBERED: usize = 16_384;
/// Moves of the head that are held in memory at once.
const HISTORY_PAGE: usize = 256;
const PACKS_BEFORE_REPACK: usize = 48;
const SETTINGS: &[u8] = b"[core]\n\tbare = true\n[fetch]\n\tunpackLimit = 1\n";
/// The newest commit, so that a fetch can say what it already has.
const LATEST: &str = "refs/remuda/latest";

pub(super) struct Mirror {
    path: PathBuf,
    git: Git,
    /// Each known commit's tree.
    trees: Mutex<HashMap<String, String>>,
    /// The refs whose objects are here, by a digest of what was asked for.
    refs: Mutex<HashMap<String, Arc<Refs>>>,
    /// Held while adding objects. It keeps the last move of a head that was applied.
    writing: tokio::sync::Mutex<String>,
    repairs: AtomicU64,
}

impl Mirror {
    pub(super) fn new(runner: Arc<Runner>, path: PathBuf) -> Self {
        // A git that was killed with an earlier agent may have left these.
        let _ =
            [format!("{LATEST}.lock"), "shallow.lock".to_owned()].map(|lock| files::remove(&path.join(lock)));
        let git = Git::new(runner, &path).with("GIT_DIR", &path);
        Self {
            path,
            git,
            trees: Mutex::default(),
            refs: Mutex::default(),
            writing: tokio::sync::Mutex::default(),
            repairs: AtomicU64::new(0),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn git(&self) -> &Git {
        &self.git
    }

    fn trees(&self) -> MutexGuard<'_, HashMap<String, String>> {
        self.trees.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn knows(&self, commit: &str) -> bool {
        self.trees().contains_key(commit)
    }

    /// `None` if the commit is not here.
    pub(super) async fn tree_of(&self, commit: &str) -> Result<Option<String>, Failure> {
        if let Some(tree) = self.trees().get(commit) {
            return Ok(Some(tree.clone()));
        }
        let found =
            self.git.call(&["rev-parse", "--verify", "-q", &format!("{commit}^{{tree}}")]).output().await?;
        let Some(tree) = git::object_id(&found.stdout) else { return Ok(None) };
        let mut trees = self.trees();
        if trees.len() == REMEMBERED {
            trees.clear();
        }
        trees.insert(commit.to_owned(), tree.clone());
        Ok(Some(tree))
    }

    async fn has(&self, commit: &str) -> Result<bool, Failure> {
        Ok(self.tree_of(commit).await?.is_some())
    }

    fn create(&self, sample_id: &str) -> Result<(), Failure> {
        if std::fs::metadata(self.path.join("HEAD")).is_ok_and(|head| head.len() > 0) {
            return Ok(());
        }
        std::fs::create_dir_all(self.path.join("objects"))
            .and_then(|()| git::write_skeleton(&self.path, sample_id, "ref: refs/heads/none", SETTINGS))
            .map_err(disk_failure)
    }

    /// Brings in the head, and the commits of the other branches.
    pub(super) async fn obtain(&self, spec: &Spec, downloads: Downloads<'_>) -> Result<(), Failure> {
        if spec.is_partial() {
            self.obtain_partial_base(spec, downloads).await?;
        }
        let wanted = || [&spec.head].into_iter().chain(spec.branches.values());
        if wanted().all(|commit| self.knows(commit)) {
            return Ok(());
        }
        let mut last_move = self.lock(downloads.scope).await?;
        self.create(&spec.head)?;
        if !spec.base.is_empty() && !self.has(&spec.base).await? {
            self.fetch(&spec.origin, &spec.base, downloads.scope).await?;
        }
        for commit in wanted() {
            if !self.knows(commit) {
                self.follow_history(commit, &mut last_move, downloads).await?;
            }
            if (spec.is_partial() || matches!(spec.origin, Origin::History)) && !self.has(commit).await? {
                self.copy_from_clone(spec, &[commit], downloads).await?;
            }
            if !self.has(commit).await? && !self.fetch(&spec.origin, commit, downloads.scope).await? {
                return Err(refuse(
                    Cause::Repository,
                    "a commit is in neither the origin nor the run's history",
                ));
            }
        }
        self.git.call(&["update-ref", LATEST, &spec.head]).succeeds().await?;
        self.repack_if_needed().await
    }

    async fn lock(&self, scope: &CancelScope) -> Result<tokio::sync::MutexGuard<'_, String>, Failure> {
        scope.token.run_until_cancelled(self.writing.lock()).await.ok_or(Category::Canceled.into())
    }

    async fn follow_history(
        &self,
        goal: &str,
        last_move: &mut String,
        downloads: Downloads<'_>,
    ) -> Result<(), Failure> {
        loop {
            let moves = downloads.history(last_move, HISTORY_PAGE, |tip| !self.knows(tip)).await?;
            for commits in &moves {
                if !self.has(&commits.tip).await? {
                    // It may need a bundle from before `last_move`, so the next try starts from the first.
                    self.unbundle(commits, downloads).await.inspect_err(|_| last_move.clear())?;
                }
                last_move.clone_from(&commits.tip);
                if commits.tip == goal {
                    return Ok(());
                }
            }
            if moves.len() < HISTORY_PAGE {
                return Ok(());
            }
        }
    }

    /// Brings in a bundle whose starting point is already here.
    pub(super) async fn import(&self, commits: &Commits, downloads: Downloads<'_>) -> Result<(), Failure> {
        let _writing = self.lock(downloads.scope).await?;
        self.create(&commits.tip)?;
        if self.knows(&commits.tip) { Ok(()) } else { self.unbundle(commits, downloads).await }
    }

    async fn unbundle(&self, commits: &Commits, downloads: Downloads<'_>) -> Result<(), Failure> {
        let file = self.path.join("incoming.bundle");
        let unpacked = async {
            downloads.to_file(&commits.bundle, &file).await?;
            self.git.call(&["bundle", "unbundle"]).args([&file]).run().await
        };
        let unpacked = unpacked.await;
        let _ = files::remove(&file);
        unpacked?;
        match self.has(&commits.tip).await? {
            true => self.repack_if_needed().await,
            false => Err(refuse(Cause::Repository, "a bundle does not hold the commit that it names")),
        }
    }

    async fn repack_if_needed(&self) -> Result<(), Failure> {
        let is_pack = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "pack");
        if files::children(&self.path.join("objects/pack")).filter(is_pack).count() > PACKS_BEFORE_REPACK {
            // A geometric repack keeps every object, named by a ref or not.
            self.git
                .call(&["repack", "--geometric=2", "-d", "-q", "-n", "--no-write-bitmap-index"])
                .succeeds()
                .await?;
        }
        Ok(())
    }

    /// Fetches `commit`, and says whether the origin had it.
    async fn fetch(&self, origin: &Origin, commit: &str, scope: &CancelScope) -> Result<bool, Failure> {
        let source: OsString = match origin {
            Origin::History => return Ok(false),
            Origin::Url(url) => url.into(),
            Origin::Local(path) => path.into(),
        };
        // Not every server hands out a commit by its id.
        if !self.fetch_call(&source, &[&format!("+{commit}:{LATEST}")], scope).succeeds().await? {
            self.fetch_everything(&source, scope).await?;
        }
        self.has(commit).await
    }

    async fn fetch_everything(&self, source: &OsString, scope: &CancelScope) -> Result<(), Failure> {
        let everything = ["+refs/heads/*:refs/origin/heads/*", "+refs/tags/*:refs/origin/tags/*"];
        self.fetch_call(source, &everything, scope).run().await.map(drop)
    }

    fn fetch_call<'a>(
        &'a self,
        source: &OsString,
        refspecs: &[&str],
        scope: &'a CancelScope,
    ) -> git::Call<'a> {
        let options =
            ["fetch", "-q", "--prune", "--no-tags", "--no-recurse-submodules", "--update-shallow", "--"];
        self.git.call(&options).args([source]).args(refspecs).online(scope)
    }

    /// The commit that a branch, a tag or an id names at `url`. An empty name is its default branch.
    pub(super) async fn resolve(
        &self,
        url: &str,
        name: &str,
        scope: &CancelScope,
    ) -> Result<String, Failure> {
        let name = if name.is_empty() { "HEAD" } else { name };
        let unknown =
            || refuse(Cause::Repository, "the repository has no branch, tag or commit named as the base");
        if is_commit_id(name) {
            return Ok(name.to_owned());
        } else if !is_branch_name(name) {
            return Err(unknown());
        }
        std::fs::create_dir_all(&self.path).map_err(disk_failure)?;
        let listing = self.git.call(&["ls-remote", "--", url, "HEAD", name, &format!("{name}^{{}}")]);
        let listed = String::from_utf8_lossy(&listing.online(scope).run().await?).into_owned();
        let refs: HashMap<_, _> =
            listed.lines().filter_map(|line| line.split_once('\t')).map(|(id, name)| (name, id)).collect();
        let spellings = ["", "refs/tags/", "refs/heads/"]
            .map(|prefix| ["^{}", ""].map(|peel| format!("{prefix}{name}{peel}")));
        if let Some(id) = spellings.iter().flatten().find_map(|spelling| refs.get(spelling.as_str())) {
            return git::object_id(id.as_bytes()).ok_or_else(unknown);
        } else if !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(unknown());
        }
        let _writing = self.lock(scope).await?;
        self.create(refs.get("HEAD").unwrap_or(&""))?;
        self.fetch_everything(&url.into(), scope).await?;
        let found =
            self.git.call(&["rev-parse", "--verify", "-q", &format!("{name}^{{commit}}")]).output().await?;
        git::object_id(&found.stdout).ok_or_else(unknown)
    }

    /// Pushes the head. It may replace the commit `replaces`, and must otherwise be a fast-forward.
    pub(super) async fn push(&self, spec: &Spec, replaces: &str, scope: &CancelScope) -> Result<(), Failure> {
        let url = spec.url().ok_or_else(|| refuse(Cause::Repository, "there is no URL to push to"))?;
        let target = format!("refs/heads/{}", spec.branch);
        let push = |lease: Option<String>| {
            let call =
                self.git.call(&["push", "-q", "--no-verify", "--no-signed", "--no-follow-tags"]).args(lease);
            call.args(["--", url, &format!("{}:{target}", spec.head)]).online(scope)
        };
        if is_commit_id(replaces)
            && push(Some(format!("--force-with-lease={target}:{replaces}"))).succeeds().await?
        {
            return Ok(());
        }
        push(None).run().await.map(drop)
    }
}
