//! Merges a plan in which parallel steps have ticked neighbouring boxes, which git takes for a conflict.

use remuda_common::failure::Failure;
use remuda_common::limits::PLAN_BYTES;

use super::checkout::Checkout;
use super::{git, ticks};

impl Checkout {
    /// `tree` with the plan at `path` merged, unless both sides changed more of it than its boxes.
    pub(super) async fn merge_boxes(
        &self,
        tree: &str,
        path: &str,
        [ours, theirs]: [&str; 2],
    ) -> Result<Option<String>, Failure> {
        let fork = self.git.call(&["merge-base", ours, theirs]).id().await?;
        let (Some((_, before)), Some((mode, ours)), Some((_, theirs))) = (
            self.plan_in(&fork, path).await?,
            self.plan_in(ours, path).await?,
            self.plan_in(theirs, path).await?,
        ) else {
            return Ok(None);
        };
        let merged =
            ticks::carry_over(&before, &theirs, &ours).or_else(|| ticks::carry_over(&before, &ours, &theirs));
        let Some(merged) = merged else { return Ok(None) };
        let blob =
            self.git.call(&["hash-object", "-w", "--no-filters", "--stdin"]).stdin(merged).id().await?;
        // The checkout's own index must go on describing its files.
        let git = self.git.clone().with("GIT_INDEX_FILE", self.own.join("merge-index"));
        git.call(&["read-tree", tree]).run().await?;
        git.call(&["update-index", "--cacheinfo", &mode, &blob, path]).run().await?;
        git.call(&["write-tree"]).id().await.map(Some)
    }

    /// The mode and the bytes of the plan in a commit, if it is there as a file of a plan's size.
    async fn plan_in(&self, commit: &str, path: &str) -> Result<Option<(String, Vec<u8>)>, Failure> {
        let entry = self.git.call(&["ls-tree", "--long", commit, "--", path]).run().await?;
        let entry = String::from_utf8_lossy(&entry);
        let [mode @ ("100644" | "100755"), _, id, size, ..] =
            entry.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return Ok(None);
        };
        let size = size.parse().ok().filter(|&size: &usize| size <= 2 * PLAN_BYTES);
        let Some((id, size)) = git::object_id(id.as_bytes()).zip(size) else { return Ok(None) };
        let bytes = self.git.call(&["cat-file", "blob", &id]).run().await?;
        Ok((bytes.len() == size).then(|| (mode.to_owned(), bytes)))
    }
}
