//! Merges among git's objects, which touch no file of the tree until it is needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use remuda_common::content::Commits;
use remuda_common::failure::Failure;

use super::checkout::{Checkout, commit_message, listed};
use super::{git, remote};
use crate::agent::Downloads;

pub(crate) enum Merge {
    Clean,
    /// Nothing was merged, because of these files.
    Conflict(Vec<String>),
}

impl Checkout {
    /// Fills the tree with only the head's `.gitattributes` files, which can say how others merge.
    pub(super) async fn fill_for_merging(&self) -> Result<(), Failure> {
        self.start_empty().await?;
        self.git.call(&["read-tree", &self.spec.head]).run().await?;
        let listing = ["ls-files", "-z", "--cached", "--ignored", "--exclude=.gitattributes"];
        let paths = self.git.call(&listing).run().await?;
        if !paths.is_empty() {
            self.git.call(&["checkout-index", "-z", "--stdin"]).stdin(paths).run().await?;
        }
        Ok(())
    }

    /// Merges `commits` into the current commit. The files follow with [`Self::check_out_merged`].
    pub(crate) async fn merge(
        &mut self,
        commits: &Commits,
        message: &str,
        downloads: Downloads<'_>,
    ) -> Result<Merge, Failure> {
        self.mirror.import(commits, downloads).await?;
        let (ours, theirs) = (&self.current, &commits.tip);
        let fork = git::object_id(&self.git.call(&["merge-base", ours, theirs]).output().await?.stdout);
        if fork.as_ref() == Some(ours) {
            self.current.clone_from(theirs);
        } else if fork.as_ref() != Some(theirs) {
            let merge = ["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs];
            let merged = self.git.call(&merge).output().await?;
            let mut fields = merged.stdout.split(|&byte| byte == 0).filter(|field| !field.is_empty());
            let Some(tree) = fields.next().and_then(git::object_id).filter(|_| merged.code == 0) else {
                let files: Vec<PathBuf> = fields.map(|path| OsStr::from_bytes(path).into()).collect();
                return Ok(Merge::Conflict(listed(&files)));
            };
            let commit = self.git.call(&["commit-tree", "-p", ours, "-p", theirs, &tree]);
            self.current = commit.stdin(commit_message(message, "Merge a step's work")).id().await?;
        }
        if let Some(url) = self.spec.url().filter(|_| self.uses_lfs) {
            remote::fetch_large_files(&self.mirror, url, theirs, downloads.leash).await?;
        }
        Ok(Merge::Clean)
    }

    pub(crate) async fn check_out_merged(&self) -> Result<(), Failure> {
        self.git.call(&["reset", "-q", "--hard", &self.current]).run().await.map(drop)
    }

    /// Brings an earlier attempt's work into the tree, and says whether it fitted.
    pub(crate) async fn resume(
        &mut self,
        saved: &Commits,
        downloads: Downloads<'_>,
    ) -> Result<bool, Failure> {
        match self.merge(saved, "Merge saved work", downloads).await? {
            Merge::Clean => self.check_out_merged().await.map(|()| true),
            Merge::Conflict(_) => Ok(false),
        }
    }

    /// What the head has changed since `tip` left it.
    pub(crate) async fn moved_since(&self, tip: &str) -> Result<Vec<String>, Failure> {
        let range = format!("{tip}...{}", self.spec.head);
        Ok(listed(&self.git.call(&["diff", "--name-only", "-z", &range, "--"]).paths().await?))
    }
}
