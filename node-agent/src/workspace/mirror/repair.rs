//! Finds that a mirror is damaged, and empties it. All that it held can be had again.

use std::path::PathBuf;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use remuda_common::content::Commits;
use remuda_common::failure::Failure;

use super::Mirror;
use crate::disk::off_thread;
use crate::exec::CancelScope;
use crate::transfer::Downloads;
use crate::workspace::files;

impl Mirror {
    /// How often it has been emptied.
    pub(in crate::workspace) fn repairs(&self) -> u64 {
        self.repairs.load(Ordering::Relaxed)
    }

    /// It reads every pack, so it is for when something has failed. `wanted` is a commit that was being used.
    pub(in crate::workspace) async fn repair(
        &self,
        wanted: &str,
        scope: &CancelScope,
    ) -> Result<(), Failure> {
        let mut last_move = self.lock(scope).await?;
        if self.is_sound(wanted).await? {
            return Ok(());
        }
        tracing::warn!("the node's mirror of the repository is damaged, so it is made afresh");
        last_move.clear();
        self.trees().clear();
        self.refs.lock().unwrap_or_else(PoisonError::into_inner).clear();
        // Large files may be here and nowhere else yet, and git-lfs checks them itself.
        let content: Vec<_> = files::children(&self.path).filter(|path| !path.ends_with("lfs")).collect();
        off_thread(move || content.iter().try_for_each(|path| files::remove(path))).await?;
        self.repairs.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    async fn is_sound(&self, wanted: &str) -> Result<bool, Failure> {
        if !self.path.join("HEAD").exists() {
            return Ok(self.trees().is_empty());
        }
        let is_part = |file: &PathBuf| file.extension().is_some_and(|kind| kind == "pack" || kind == "idx");
        let mut packs: Vec<_> = files::children(&self.path.join("objects/pack"))
            .filter(is_part)
            .map(|file| file.with_extension("idx"))
            .collect();
        packs.sort();
        packs.dedup();
        for pack in packs {
            if !self.git.call(&["verify-pack"]).args([pack]).succeeds().await? {
                return Ok(false);
            }
        }
        // This fails if the folder is no repository any more, or if a ref names a missing object.
        if !self.git.call(&["for-each-ref", "--format=%(objecttype)"]).succeeds().await? {
            return Ok(false);
        }
        let should_be_here = !wanted.is_empty() && self.has(wanted).await?;
        Ok(!should_be_here || self.has_files_of(wanted).await?)
    }

    async fn has_files_of(&self, commit: &str) -> Result<bool, Failure> {
        self.git.call(&["rev-list", "--objects", "--quiet", &format!("{commit}^{{tree}}")]).succeeds().await
    }

    /// As [`Self::import`], with a repair if the commit's files are not all here afterwards.
    pub(in crate::workspace) async fn import_whole(
        &self,
        commits: &Commits,
        downloads: Downloads<'_>,
    ) -> Result<(), Failure> {
        if self.import(commits, downloads).await.is_ok() && self.has_files_of(&commits.tip).await == Ok(true)
        {
            return Ok(());
        }
        self.repair(&commits.tip, downloads.scope).await?;
        self.import(commits, downloads).await
    }
}
