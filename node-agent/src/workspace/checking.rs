//! Making sure that a check sees the delivered commit: its files as a fresh clone would write them, and
//! nothing else but dependencies and what set-up made.

use std::collections::BTreeSet;
use std::mem;
use std::path::{Component, Path, PathBuf};

use remuda_common::failure::Failure;

use super::checkout::{Checkout, listed};
use super::commit::Snapshot;
use super::files;
use crate::disk::disk_failure;
use crate::notes::Notes;

/// The most files that are named to explain a failed check.
const UNSEEN_FILES: usize = 10;

/// How the tree differed from the commit when the checks began, which is set-up's doing.
pub(crate) struct BeforeChecks {
    modified: Vec<PathBuf>,
    untracked: Vec<PathBuf>,
}

impl Checkout {
    /// Remembers what set-up made, so that [`Self::match_commit`] spares it.
    pub(crate) async fn note_prepared(&mut self) -> Result<(), Failure> {
        self.prepare_own_git_directory()?;
        let ignored = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"];
        self.prepared = self.git.call(&ignored).paths().await?;
        self.note_prepared_in_submodules().await
    }

    /// Whether set-up built something from the sources, which is out of date once they change.
    pub(crate) fn has_generated_files(&self) -> bool {
        self.prepared.iter().any(|path| self.is_generated(path))
    }

    /// Has [`Self::match_commit`] remove them, for set-up to make again.
    pub(crate) fn forget_generated_files(&mut self) {
        self.prepared =
            mem::take(&mut self.prepared).into_iter().filter(|path| !self.is_generated(path)).collect();
    }

    fn is_generated(&self, path: &Path) -> bool {
        // Hidden names are tools' own settings and caches.
        let is_a_tools = |part: Component<'_>| {
            let name = part.as_os_str().to_string_lossy();
            name.starts_with('.')
                || name.ends_with(".egg-info")
                || ["__pycache__", "node_modules"].contains(&&*name)
        };
        let is_kept_anyway = self
            .spec
            .private_paths()
            .iter()
            .chain(&self.dependencies)
            .any(|kept| path.starts_with(kept) || kept.starts_with(path));
        !path.components().any(is_a_tools) && !is_kept_anyway
    }

    /// Makes the tree that of the current commit. No other host will have what the turn left beside it, so
    /// no check may pass because of that.
    pub(crate) async fn match_commit(&mut self, snapshot: &Snapshot) -> Result<(), Failure> {
        // Written afresh, a file has the mode, the line ends and the filtering that any clone gives it.
        let stale = match snapshot.changes_attributes() {
            true => self.git.call(&["ls-files", "-z"]).paths().await?,
            false => mem::take(&mut self.staging.written),
        };
        self.remove_files(stale).await?;
        self.restore_tracked_files().await?;
        let spared: BTreeSet<_> = self.always_spared().chain(self.prepared.iter().cloned()).collect();
        self.clean_submodules(&spared).await?;
        self.removed = self.remove_untracked(spared).await?;
        self.present()
    }

    /// What [`Self::match_commit`] removed and nothing has made again, which may be why a check fails.
    pub(crate) fn unseen_by_checks(&self) -> Vec<String> {
        let is_a_cache =
            |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains("cache"));
        let unseen = self.removed.iter().filter(|path| !is_a_cache(path) && !self.root.join(path).exists());
        let mut unseen: Vec<_> = unseen.cloned().collect();
        unseen.sort();
        unseen.truncate(UNSEEN_FILES);
        listed(&unseen)
    }

    pub(crate) async fn restore_tracked_files(&self) -> Result<(), Failure> {
        self.check_out(&self.current).await?;
        self.copy_in().await
    }

    fn always_spared(&self) -> impl Iterator<Item = PathBuf> {
        self.spec.private_paths().into_iter().chain(self.dependencies.iter().cloned())
    }

    /// Whether the current commit has a file or a folder at `path`, which must exist and be in the tree.
    pub(crate) async fn has_committed(&self, path: &Path) -> Result<bool, Failure> {
        let Ok(inside) = path.strip_prefix(&self.root) else { return Ok(false) };
        if inside.as_os_str().is_empty()
            || self.submodules.iter().any(|submodule| inside.starts_with(&submodule.path))
        {
            return Ok(true);
        }
        Ok(!self.git.call(&["ls-files", "-z", "--"]).args([inside]).run().await?.is_empty())
    }

    pub(crate) async fn before_checks(&self) -> Result<BeforeChecks, Failure> {
        self.link_objects().map_err(disk_failure)?;
        Ok(BeforeChecks { modified: self.modified().await?, untracked: self.untracked().await? })
    }

    async fn modified(&self) -> Result<Vec<PathBuf>, Failure> {
        self.git.call(&["ls-files", "-z", "--modified"]).paths().await
    }

    /// Undoes what a check did to the tracked files and to `.git`, and gives the files.
    pub(crate) async fn undo_check(&self, before: &BeforeChecks) -> Result<Vec<PathBuf>, Failure> {
        self.link_objects().map_err(disk_failure)?;
        let private = self.spec.private_paths();
        let mut edited = self.modified().await?;
        edited.retain(|path| !before.modified.contains(path) && !files::is_under(path, &private));
        if !edited.is_empty() {
            self.survey(&self.root, &mut Notes::default()).await?;
            self.git
                .call(&["checkout-index", "--force", "-u", "-z", "--stdin"])
                .path_input(&edited)
                .run()
                .await?;
        }
        self.present().map(|()| edited)
    }

    /// Removes the files that checks made, so that none passes the second time because of the first.
    pub(crate) async fn undo_all_checks(&mut self, before: &BeforeChecks) -> Result<(), Failure> {
        let survey = self.survey(&self.root, &mut Notes::default()).await?;
        self.add_dependencies(survey.dependencies).await?;
        self.remove_untracked(self.always_spared().chain(before.untracked.iter().cloned()).collect()).await?;
        Ok(())
    }
}
