//! Submodules: filling them as the submitter has them, and judging what a turn did in them.
//!
//! The branch can carry a submodule's move to a published commit, and no other change to it.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::content::{Commits, Content, is_commit_id};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::note::NoteKind;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submodule::Source;

use super::checkout::Checkout;
use super::git::{self, Entry, Git};
use super::spec::{Policy, refuse};
use super::{files, remote};
use crate::disk::{disk_failure, off_thread};
use crate::notes::Notes;
use crate::transfer::Downloads;

/// Repositories in one tree of submodules, which may name itself.
pub(super) const MAX_SUBMODULES: usize = 256;

pub(super) struct Submodule {
    /// Its path from the root of the working tree.
    pub(super) path: PathBuf,
    /// The commit that the parent records for it, or nothing if the turn added it.
    commit: String,
    /// The node's own git directory for it.
    own: PathBuf,
    /// What set-up made or changed in it.
    prepared: BTreeSet<PathBuf>,
}

impl Checkout {
    /// Call it after [`Self::read_tracked_files`] and [`Self::present`].
    pub(crate) async fn fill_submodules(
        &mut self,
        policy: &Policy,
        downloads: Downloads<'_>,
        notes: &mut Notes,
    ) -> Result<(), Failure> {
        self.submodules.clear();
        let mut pending: VecDeque<_> = self.tracked.gitlinks.clone().into_iter().collect();
        let is_from_url = self.spec.url().is_some();
        if is_from_url && !pending.is_empty() {
            remote::check_out_submodules(&self.git, &self.root, policy, downloads.scope).await?;
        }
        while let Some((path, commit)) = pending.pop_front() {
            if self.submodules.len() == MAX_SUBMODULES {
                return Err(refuse(Cause::Repository, "the repository has more than 256 submodules"));
            }
            let submodule = self.new_submodule(path, commit);
            files::remove(&submodule.own).map_err(disk_failure)?;
            if !is_from_url && !self.fill_submodule(&submodule, policy, downloads).await? {
                notes.add(NoteKind::MissingSubmodule, &submodule.path);
            }
            if self.root.join(&submodule.path).join(".gitmodules").is_file()
                && let Some(git) = self.git_for(&submodule, &submodule.commit).await?
            {
                let listing = git.call(&["ls-files", "-z", "--stage"]).run().await?;
                let gitlinks =
                    git::fields(&listing).filter_map(Entry::parse).filter(|entry| entry.mode == git::GITLINK);
                pending.extend(gitlinks.map(|entry| (submodule.path.join(entry.path), entry.id.to_owned())));
            }
            self.submodules.push(submodule);
        }
        Ok(())
    }

    fn new_submodule(&self, path: PathBuf, commit: String) -> Submodule {
        let own = self.own.join("submodules").join(self.submodules.len().to_string());
        Submodule { path, commit, own, prepared: BTreeSet::new() }
    }

    /// Says whether its commit was at hand. If not, its folder is left empty.
    async fn fill_submodule(
        &self,
        submodule: &Submodule,
        policy: &Policy,
        downloads: Downloads<'_>,
    ) -> Result<bool, Failure> {
        let Submodule { path, commit, own, .. } = submodule;
        let folder = self.root.join(path);
        let empty = || {
            let folder = folder.clone();
            off_thread(move || files::remove(&folder).and_then(|()| fs::create_dir_all(&folder)))
        };
        // A kept tree still has the last attempt's files there.
        empty().await?;
        let described = self.spec.description.iter().flat_map(|clone| &clone.submodules);
        let is_source = |known: &&pb::Submodule| {
            Path::new(&known.path) == path
                && (known.commit == *commit || matches!(known.source, Some(Source::ObjectsPath(_))))
        };
        let Some(known) = described.into_iter().find(is_source) else { return Ok(false) };
        let (objects, shallow) = self.objects_of(known, policy, downloads).await?;
        let repository = folder.join(".git");
        let write = || {
            let origin = [b"[remote \"origin\"]\n".to_vec(), git::setting("url", &known.url)].concat();
            git::write_skeleton(&repository, commit, commit, &origin)?;
            git::borrow_objects(&repository.join("objects"), &objects)?;
            shallow.iter().try_for_each(|commits| fs::write(repository.join("shallow"), commits))
        };
        write().map_err(disk_failure)?;
        if !self.git.elsewhere(&folder).call(&["read-tree", "--reset", "-u", commit]).succeeds().await? {
            return empty().await.map(|()| false);
        }
        // With the times of its files, git need not read them all to find a change.
        let keep_index = fs::create_dir_all(own)
            .and_then(|()| files::copy_with_time(&repository.join("index"), &own.join("index")));
        keep_index.map(|()| true).map_err(disk_failure)
    }

    /// The folder with its objects, and the commits at which their history ends.
    async fn objects_of(
        &self,
        known: &pb::Submodule,
        policy: &Policy,
        downloads: Downloads<'_>,
    ) -> Result<(PathBuf, Option<Vec<u8>>), Failure> {
        match known.source.clone() {
            Some(Source::ObjectsPath(path)) => {
                let objects = policy.check_path(&path)?;
                let shallow = fs::read(objects.with_file_name("shallow")).ok();
                Ok((objects, shallow))
            }
            Some(Source::Bundle(blob)) if is_commit_id(&known.commit) => {
                let bundle = Content::Blob(blob.try_into().map_err(|_| Category::Workspace)?);
                self.modules.import_whole(&Commits { tip: known.commit.clone(), bundle }, downloads).await?;
                Ok((self.modules.path().join("objects"), Some(format!("{}\n", known.commit).into_bytes())))
            }
            _ => Err(refuse(Cause::Repository, "a submodule of the submitter's clone is malformed")),
        }
    }

    /// The node's own git for a submodule, with `commit` in its index. `None` if it is not checked out.
    async fn git_for(&self, submodule: &Submodule, commit: &str) -> Result<Option<Git>, Failure> {
        let folder = self.root.join(&submodule.path);
        let own = &submodule.own;
        let Some(theirs) = git::directory_of(&folder) else { return Ok(None) };
        let write = || {
            git::write_skeleton(own, commit, commit, &[])?;
            git::borrow_objects(&own.join("objects"), &theirs.join("objects"))?;
            fs::create_dir_all(own.join("info"))?;
            fs::write(own.join("info/exclude"), self.general_exclusions())
        };
        write().map_err(disk_failure)?;
        let git = self.git.elsewhere(&folder).with("GIT_DIR", own).with("GIT_WORK_TREE", &folder);
        Ok(git.call(&["read-tree", "--reset", commit]).succeeds().await?.then_some(git))
    }

    pub(super) async fn note_prepared_in_submodules(&mut self) -> Result<(), Failure> {
        for at in 0..self.submodules.len() {
            if let Some(git) = self.git_for(&self.submodules[at], &self.submodules[at].commit).await? {
                let differing =
                    git.call(&["ls-files", "-z", "--others", "--modified", "--directory"]).paths().await?;
                self.submodules[at].prepared = differing.into_iter().collect();
            }
        }
        Ok(())
    }

    /// Takes from `repositories` the submodules, what is inside them, and those that the turn has declared.
    pub(super) fn set_submodules_apart(&mut self, repositories: &mut Vec<PathBuf>) {
        let declared = files::read_small(&self.root.join(".gitmodules"), MESSAGE_BYTES).unwrap_or_default();
        let declared = String::from_utf8_lossy(&declared);
        let declared: Vec<_> =
            declared.lines().filter_map(|line| line.trim().strip_prefix("path = ")).map(Path::new).collect();
        for folder in repositories.iter().filter(|folder| declared.contains(&folder.as_path())) {
            if !self.submodules.iter().any(|known| known.path == *folder) {
                let commit = self.tracked.gitlinks.get(folder).cloned().unwrap_or_default();
                self.submodules.push(self.new_submodule(folder.clone(), commit));
            }
        }
        repositories.retain(|folder| !self.submodules.iter().any(|known| folder.starts_with(&known.path)));
    }

    /// Stages each move to a published commit, and notes any other change.
    pub(super) async fn stage_submodules(&mut self, notes: &mut Notes) -> Result<(), Failure> {
        for at in 0..self.submodules.len() {
            let submodule = &self.submodules[at];
            let folder = self.root.join(&submodule.path);
            if !files::is_real_directory(&folder) || files::children(&folder).next().is_none() {
                continue;
            }
            let head = git::directory_of(&folder).and_then(|theirs| git::head_in(&theirs, &theirs));
            match head {
                Some(head) if !self.can_carry(submodule, &head).await? => {
                    notes.add(NoteKind::SubmoduleChanged, &submodule.path)
                }
                Some(head) if head != submodule.commit => {
                    // A submodule inside another moves with that one.
                    if !self.submodules.iter().any(|outer| {
                        submodule.path.parent().is_some_and(|above| above.starts_with(&outer.path))
                    }) {
                        let entry = Entry { mode: git::GITLINK, id: &head, path: &submodule.path };
                        self.git
                            .call(&["update-index", "--replace", "-z", "--index-info"])
                            .stdin(entry.index_info())
                            .run()
                            .await?;
                    }
                    self.submodules[at].commit = head;
                }
                Some(_) => {}
                None => notes.add(NoteKind::SubmoduleChanged, &submodule.path),
            }
        }
        Ok(())
    }

    /// Whether a link to `head` says all there is to say of the submodule's files.
    async fn can_carry(&self, submodule: &Submodule, head: &str) -> Result<bool, Failure> {
        if head != submodule.commit {
            let theirs = self.git.elsewhere(&self.root.join(&submodule.path));
            let known = Some(&submodule.commit).filter(|commit| !commit.is_empty());
            let unpublished =
                theirs.call(&["rev-list", "-1", head, "--not", "--remotes"]).args(known).output().await?;
            if unpublished.code != 0 || !unpublished.stdout.is_empty() {
                return Ok(false);
            }
        }
        let Some(git) = self.git_for(submodule, head).await? else { return Ok(false) };
        let differing =
            git.call(&["ls-files", "-z", "--others", "--modified", "--exclude-standard"]).paths().await?;
        let private = [self.spec.private_paths(), self.dependencies.clone()].concat();
        Ok(differing.iter().all(|path| {
            path.ancestors().any(|around| submodule.prepared.contains(around))
                || files::is_under(&submodule.path.join(path), &private)
        }))
    }

    /// Removes what the turn left in submodules that git ignores.
    pub(super) async fn clean_submodules(&self, spared: &BTreeSet<PathBuf>) -> Result<(), Failure> {
        for submodule in self.submodules.iter().filter(|submodule| !submodule.commit.is_empty()) {
            let Some(git) = self.git_for(submodule, &submodule.commit).await? else { continue };
            let untracked = git.call(&["ls-files", "-z", "--others", "--directory"]).paths().await?;
            let untracked = untracked.iter().map(|path| submodule.path.join(path)).collect();
            let prepared = submodule.prepared.iter().map(|path| submodule.path.join(path));
            let root = self.root.clone();
            let spared = prepared.chain(spared.iter().cloned()).collect();
            off_thread(move || files::remove_all_but(&root, untracked, &spared)).await?;
        }
        Ok(())
    }
}
