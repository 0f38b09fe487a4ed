//! Merges among git's objects, which touch no file of the tree until it is needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use remuda_common::content::Commits;
use remuda_common::failure::{Category, Failure};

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
        // With `--ignored`, the pattern selects.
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
        let (ours, theirs) = (self.current.clone(), &commits.tip);
        let fork = git::object_id(&self.git.call(&["merge-base", &ours, theirs]).output().await?.stdout);
        self.current = match fork {
            None => return Ok(Merge::Conflict(Vec::new())),
            Some(fork) if fork == *theirs => return Ok(Merge::Clean),
            // A fast-forward.
            Some(fork) if fork == ours => theirs.clone(),
            Some(_) => match self.merge_trees(&ours, theirs).await? {
                Ok(tree) => {
                    let commit = self.git.call(&["commit-tree", "-p", &ours, "-p", theirs, &tree]);
                    commit.stdin(commit_message(message, "Merge a step's work")).id().await?
                }
                Err(files) => return Ok(Merge::Conflict(files)),
            },
        };
        if let Some(url) = self.spec.url().filter(|_| self.uses_lfs) {
            remote::fetch_large_files(&self.mirror, url, theirs, downloads.leash).await?;
        }
        // Git reads attributes from the files, and the next merge must follow these.
        let compare = ["--no-literal-pathspecs", "diff-tree", "-r", "--quiet", &ours, &self.current, "--"];
        if !self.git.call(&compare).args([git::ATTRIBUTE_FILES]).succeeds().await? {
            self.check_out_merged().await?;
        }
        Ok(Merge::Clean)
    }

    /// The merged tree, or the files that conflict.
    async fn merge_trees(&self, ours: &str, theirs: &str) -> Result<Result<String, Vec<String>>, Failure> {
        let merge = ["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs];
        let merged = self.git.call(&merge).output().await?;
        let mut fields = merged.stdout.split(|&byte| byte == 0).filter(|field| !field.is_empty());
        match (merged.code, fields.next().and_then(git::object_id)) {
            (0, Some(tree)) => Ok(Ok(tree)),
            (1, Some(_)) => {
                // A file that clashes with a folder is named with its side's commit after it.
                let marks = [ours, theirs].map(|commit| format!("~{commit}"));
                let unmarked = |path: &[u8]| -> PathBuf {
                    let stripped = marks.iter().find_map(|mark| path.strip_suffix(mark.as_bytes()));
                    OsStr::from_bytes(stripped.unwrap_or(path)).into()
                };
                Ok(Err(listed(&fields.map(unmarked).collect::<Vec<_>>())))
            }
            (code, _) => {
                tracing::warn!(code, "git could not merge");
                Err(Category::Workspace.into())
            }
        }
    }

    pub(crate) async fn check_out_merged(&self) -> Result<(), Failure> {
        self.git.call(&["reset", "-q", "--hard", &self.current]).run().await?;
        // A copy may stand in for a tracked file, which the reset has put back.
        self.copy_in().await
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
