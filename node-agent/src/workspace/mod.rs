//! Opens a workspace for each attempt, and cleans up afterwards.
//!
//! A *slot* here is a numbered folder that one attempt uses at a time. The layout under the state directory is:
//!
//! ```text
//! workspaces/PROJECT/scratch/SLOT             an empty directory
//! workspaces/PROJECT/repo-KEY/mirror.git      the repository's objects
//! workspaces/PROJECT/repo-KEY/modules.git     those of its submodules
//! workspaces/PROJECT/repo-KEY/slots/SLOT/work a working tree, which the slot's next attempt reuses
//! workspaces/PROJECT/repo-KEY/merges/SLOT     where a merge with no checks is made
//! workspaces/PROJECT/repo-KEY/sandbox         the home folder and the caches of its sandboxes
//! workspaces/PROJECT/no-repo/sandbox          the same, for work with no repository
//! trash/                                      what is being removed
//! ```

mod changes;
mod checking;
mod checkout;
mod commit;
pub(crate) mod files;
mod filters;
mod git;
mod git_directory;
mod leftovers;
mod merge;
mod merge_boxes;
mod mirror;
mod names;
mod patch;
mod projects;
mod remote;
#[cfg(target_os = "linux")]
mod scrub;
mod slots;
mod spec;
mod stage;
mod submodules;
mod survey;
pub(crate) mod ticks;
mod trash;
mod worktrees;

use std::collections::HashMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use remuda_common::failure::{Category, Cause, Failure};
use remuda_system::files::{Disk, disk_of, set_modified, size_on_disk};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(crate) use self::checking::BeforeChecks;
pub(crate) use self::checkout::Checkout;
pub(crate) use self::commit::{ChangeList, CommitRules, Snapshot};
pub(crate) use self::files::{hash_file, resolve_inside};
pub(crate) use self::merge::Merge;
use self::mirror::Mirror;
pub(crate) use self::patch::Patch;
use self::slots::{Slot, Slots};
pub(crate) use self::spec::{CopiedPath, Policy, Site};
use self::spec::{Place, Spec, refuse};
use self::trash::Trash;
use crate::disk::{disk_failure, off_thread};
use crate::exec::Runner;
use crate::transfer::Downloads;

/// The node takes no work when less than this is free. On a small disk, the reserve is a twentieth of its size.
const RESERVE_BYTES: u64 = 64 << 20;
/// How long a checkout waits for a permit before it starts anyway, so that a huge one cannot hold up the others.
const CHECKOUT_PATIENCE: Duration = Duration::from_secs(10);
const SCRATCH: &str = "scratch";
const NO_REPOSITORY: &str = "no-repo";
const SLOTS: &str = "slots";
const MERGES: &str = "merges";

/// All the workspaces on a node, and the mirrors of the repositories that they are made from.
pub(crate) struct Workspaces {
    root: PathBuf,
    trash: Trash,
    /// Has a permit for each core. More checkouts at once would only make all of their turns start late.
    checkouts: Semaphore,
    runner: Arc<Runner>,
    policy: Policy,
    storages: Mutex<HashMap<PathBuf, Arc<Storage>>>,
}

/// The folders of one repository in one project, or of a project's scratch space.
struct Storage {
    slots: Arc<Slots>,
    /// Folders for merges that need no files. They are separate, so as not to disturb the caches kept in `slots`.
    merges: Arc<Slots>,
    mirror: Arc<Mirror>,
    /// The objects of the repository's submodules.
    modules: Arc<Mirror>,
}

impl Storage {
    fn is_in_use(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1 || !self.slots.is_idle() || !self.merges.is_idle()
    }
}

/// What a workspace is opened for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// Running a turn or checks. A `session` that is resumed gets the directory in which it began, if it can.
    Files { session: Option<&'a str> },
    /// A merge that has nothing to check, and so needs none of the files.
    MergeOnly,
}

/// One attempt's directory. Give it back with [`Workspaces::release`].
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    /// Where commands run: the root, or a folder in it.
    pub(crate) directory: PathBuf,
    pub(crate) checkout: Option<Checkout>,
    /// `None` when the attempt works directly in a directory that the submitter named.
    slot: Option<Slot>,
    /// The workspace must be deleted on release, even if it has caches that the next attempt could use.
    pub(crate) is_spoiled: bool,
}

impl Workspace {
    fn new(root: PathBuf, dir: &Path, checkout: Option<Checkout>, slot: Option<Slot>) -> Self {
        Self { directory: root.join(dir).components().collect(), root, checkout, slot, is_spoiled: false }
    }

    fn of(slot: Slot, checkout: Checkout) -> Self {
        Self::new(slot.tree(), &checkout.spec.dir.clone(), Some(checkout), Some(slot))
    }

    async fn empty(slot: Slot, dir: &Path) -> Result<Self, Failure> {
        let root = slot.folder().to_owned();
        if fs::create_dir(&root).is_err() {
            let stale = root.clone();
            off_thread(move || files::remove(&stale).and_then(|()| fs::create_dir_all(&stale))).await?;
        }
        Ok(Self::new(root, dir, None, Some(slot)))
    }

    /// Git keeps no empty folder, so the one in which commands run may be missing.
    pub(crate) fn ensure_directory(&self) -> Result<(), Failure> {
        if self.directory == self.root {
            return Ok(());
        }
        let inside = resolve_inside(&self.root, &self.directory);
        fs::create_dir_all(inside.ok_or_else(|| refuse(Cause::Setup, "`dir` leads out of the workspace"))?)
            .map_err(disk_failure)
    }

    /// Records which attempt uses this workspace, so that [`Workspaces::reclaim`] finds its work after a crash.
    pub(crate) fn mark(&self, attempt_id: &str) -> Result<(), Failure> {
        match (&self.slot, &self.checkout) {
            (Some(slot), Some(_)) => {
                fs::write(slots::marker(slot.folder()), attempt_id).map_err(disk_failure)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn note_session(&self, session: &str) {
        self.slot.iter().for_each(|slot| slot.note_session(session));
    }

    /// Where a confined command may write, besides the directory.
    pub(crate) fn writable(&self) -> Vec<PathBuf> {
        let tools = self.checkout.iter().map(|checkout| checkout.tools.clone());
        tools.chain([self.root.clone()]).collect()
    }

    /// The folder in which git-lfs keeps the workspace's large files, if it may have any.
    pub(crate) fn large_file_store(&self) -> Option<PathBuf> {
        self.checkout.as_ref()?.large_file_store()
    }

    /// The folders from which its git borrows objects, which a confined command must be able to read.
    pub(crate) fn readable(&self) -> Vec<PathBuf> {
        self.checkout.iter().flat_map(Checkout::lenders).collect()
    }
}

impl Workspaces {
    /// `state_dir` must be canonical, and locked by the caller.
    pub(crate) fn new(state_dir: &Path, runner: Arc<Runner>, policy: Policy) -> io::Result<Self> {
        let root = state_dir.join("workspaces");
        fs::create_dir_all(&root)?;
        Ok(Self {
            root,
            trash: Trash::new(state_dir.join("trash"))?,
            checkouts: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)),
            runner,
            policy,
            storages: Mutex::default(),
        })
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The folder that holds every workspace.
    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn has_room(&self) -> bool {
        disk_of(&self.root).map_or(true, |disk| disk.has_inodes && disk.available_bytes >= reserve_of(&disk))
    }

    /// If the disk is full, removes the largest files that were written in `workspace` since `since`, and returns
    /// their paths. It removes nothing unless the large new files add up to the disk's reserve.
    pub(crate) async fn remove_large_new_files(
        &self,
        workspace: &Workspace,
        since: SystemTime,
    ) -> Result<Vec<PathBuf>, Failure> {
        // Nothing is removed from a directory that the submitter named.
        let (Some(slot), false) = (&workspace.slot, self.has_room()) else { return Ok(Vec::new()) };
        let folder = slot.folder().to_owned();
        let root = workspace.root.clone();
        off_thread(move || {
            let reserve = reserve_of(&disk_of(&folder)?);
            let is_new =
                |about: &fs::Metadata| about.is_file() && about.modified().is_ok_and(|time| time >= since);
            let new = files::descendants(&folder).filter(|(_, about)| is_new(about));
            let mut large: Vec<_> = new
                .map(|(file, about)| (size_on_disk(&about), file))
                .filter(|(size, _)| *size >= reserve / 64)
                .collect();
            if large.iter().map(|(size, _)| size).sum::<u64>() < reserve {
                return Ok(Vec::new());
            }
            large.sort();
            let mut removed = Vec::new();
            let mut freed = 0;
            while freed < 4 * reserve
                && let Some((size, file)) = large.pop()
            {
                files::remove(&file)?;
                freed += size;
                removed.push(file.strip_prefix(&root).unwrap_or(&file).to_owned());
            }
            Ok(removed)
        })
        .await
    }

    fn storages(&self) -> MutexGuard<'_, HashMap<PathBuf, Arc<Storage>>> {
        self.storages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn storage(&self, project: &str, spec: Option<&Spec>) -> Arc<Storage> {
        let folder = self.folder_of(project, spec, SCRATCH);
        let mut storages = self.storages();
        if spec.is_some() {
            mark_as_used(&folder);
        }
        let storage = storages.entry(folder).or_insert_with_key(|folder| {
            let slots = Slots::new(if spec.is_some() { folder.join(SLOTS) } else { folder.clone() });
            Arc::new(Storage {
                slots,
                merges: Slots::new(folder.join(MERGES)),
                mirror: Arc::new(Mirror::new(self.runner.clone(), folder.join("mirror.git"))),
                modules: Arc::new(Mirror::new(self.runner.clone(), folder.join("modules.git"))),
            })
        });
        storage.clone()
    }

    /// The folder that the sandboxes of a site's repository keep their home and caches in.
    pub(crate) fn sandbox_storage(&self, site: &Site) -> PathBuf {
        let folder = self.folder_of(&site.project, site.repository(), NO_REPOSITORY);
        mark_as_used(&folder);
        folder.join("sandbox")
    }

    fn folder_of(&self, project: &str, spec: Option<&Spec>, otherwise: &str) -> PathBuf {
        self.root.join(project).join(spec.map_or(otherwise.to_owned(), |spec| format!("repo-{}", spec.key)))
    }

    /// Opens the workspace that `site` describes: a named directory, an empty one, or a clone at the run's head.
    pub(crate) async fn open(
        &self,
        site: &Site,
        purpose: Purpose<'_>,
        downloads: Downloads<'_>,
    ) -> Result<Workspace, Failure> {
        let Some(spec) = site.repository() else { return self.try_to_open(site, purpose, downloads).await };
        let storage = self.storage(&site.project, Some(spec));
        let repairs_before = storage.mirror.repairs();
        let opened = self.try_to_open(site, purpose, downloads).await;
        if opened.as_ref().is_err_and(|failure| failure.category == Category::Workspace) {
            storage.mirror.repair(&spec.head, downloads.scope).await?;
            // Another attempt may have been the one to repair it.
            if storage.mirror.repairs() > repairs_before {
                return self.try_to_open(site, purpose, downloads).await;
            }
        }
        opened
    }

    async fn try_to_open(
        &self,
        site: &Site,
        purpose: Purpose<'_>,
        downloads: Downloads<'_>,
    ) -> Result<Workspace, Failure> {
        if let Place::Directory(path) = &site.place {
            return Ok(Workspace::new(path.clone(), &site.dir, None, None));
        }
        let session = match purpose {
            Purpose::Files { session } => session,
            Purpose::MergeOnly => None,
        };
        let storage = self.storage(&site.project, site.repository());
        let Some(mut spec) = site.repository().cloned() else {
            return Workspace::empty(storage.slots.take(session), &site.dir).await;
        };
        if spec.head.is_empty()
            && let Some(url) = spec.url()
        {
            spec.head = storage.mirror.resolve(url, &spec.base, downloads.scope).await?;
            spec.base.clone_from(&spec.head);
        }
        storage.mirror.obtain(&spec, downloads).await?;
        let only_merges = matches!(purpose, Purpose::MergeOnly);
        let slot = if only_merges {
            spec.cache.clear();
            storage.merges.take(None)
        } else {
            storage.slots.take(session)
        };
        let mut checkout = Checkout::at(&slot, spec, &storage);
        let filled = if only_merges {
            checkout.fill_for_merging().await
        } else {
            self.fill(&mut checkout, downloads).await
        };
        let mut workspace = Workspace::of(slot, checkout);
        if let Err(failure) = filled {
            workspace.is_spoiled = true;
            if let Some(place) = self.release(workspace) {
                let _ = off_thread(move || files::remove(&place)).await;
            }
            return Err(failure);
        }
        Ok(workspace)
    }

    async fn fill(&self, checkout: &mut Checkout, downloads: Downloads<'_>) -> Result<(), Failure> {
        let scope = downloads.scope;
        checkout.refs = checkout.mirror.obtain_refs(&checkout.spec, downloads).await?;
        checkout.define_filters(scope).await?;
        let turn = timeout(CHECKOUT_PATIENCE, self.checkouts.acquire());
        let _core = scope.token.run_until_cancelled(turn).await.ok_or(Category::Canceled)?;
        checkout.fill().await
    }

    /// Pushes the site's head, which needs no working tree.
    pub(crate) async fn push(
        &self,
        site: &Site,
        replaces: &str,
        downloads: Downloads<'_>,
    ) -> Result<(), Failure> {
        let spec = site.repository().filter(|spec| !spec.head.is_empty()).ok_or(Category::Workspace)?;
        let storage = self.storage(&site.project, Some(spec));
        storage.mirror.obtain(spec, downloads).await?;
        storage.mirror.push(spec, replaces, downloads.scope).await
    }

    /// The workspace that this attempt was using when the node agent last stopped, if it is still there.
    pub(crate) fn reclaim(&self, attempt_id: &str, site: &Site) -> Option<Workspace> {
        let spec = site.repository()?.clone();
        let storage = self.storage(&site.project, Some(&spec));
        let slot = storage.slots.take_marked(attempt_id)?;
        let mut checkout = Checkout::at(&slot, spec, &storage);
        checkout.staging.has_begun = true;
        Some(Workspace::of(slot, checkout))
    }

    /// Frees the slot at once. Pass the returned path to [`Self::remove`], which can be slow.
    #[must_use]
    pub(crate) fn release(&self, workspace: Workspace) -> Option<PathBuf> {
        let slot = workspace.slot?;
        match workspace.checkout {
            None if fs::remove_dir(slot.folder()).is_ok() => None,
            Some(checkout) if !workspace.is_spoiled && self.set_aside(&checkout) => {
                let _ = files::remove(&slots::marker(slot.folder()));
                let copies =
                    checkout.spec.copy.iter().filter_map(|path| files::entry_inside(&checkout.root, path));
                copies.for_each(|copy| drop(files::remove(&copy)));
                self.trash.take(&checkout.root.join(".git"))
            }
            _ => self.trash.take(slot.folder()),
        }
    }

    /// Whether the tree stays for the next attempt in its slot. One with no caches only saves a checkout, which is
    /// not worth a disk that is filling up.
    fn set_aside(&self, checkout: &Checkout) -> bool {
        checkout.has_caches() || (self.trash.has_ample_room() && checkout.mark_for_scrubbing())
    }

    /// Removes what [`Self::release`] returned. Unless `hurry` is cancelled, other attempts go first.
    pub(crate) async fn remove(&self, released: Option<PathBuf>, hurry: &CancellationToken) {
        if let Some(place) = released {
            self.trash.remove(place, hurry).await;
        }
    }

    /// Removes the trash, what a crash left, and repositories unused for `retention`. It blocks.
    pub(crate) fn sweep(&self, retention: Duration) {
        for folder in files::children(&self.root).flat_map(|project| files::children(&project)) {
            let mut storages = self.storages();
            if storages.get(&folder).is_some_and(Storage::is_in_use) {
                continue;
            }
            let age = fs::metadata(&folder)
                .and_then(|about| about.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if folder.ends_with(SCRATCH) {
                files::children(&folder).for_each(|slot| drop(self.trash.take(&slot)));
            } else if age.is_some_and(|age| age > retention) {
                storages.remove(&folder);
                self.trash.take(&folder);
            } else {
                // A tree that was kept has no `.git`.
                let was_in_use = |slot: &PathBuf| slot.join("work/.git").exists();
                files::children(&folder.join(SLOTS))
                    .filter(was_in_use)
                    .chain(files::children(&folder.join(MERGES)))
                    .for_each(|slot| drop(self.trash.take(&slot)));
            }
        }
        self.trash.sweep();
    }
}

/// A folder's time says when it was last used.
fn mark_as_used(folder: &Path) {
    let _ = set_modified(folder, SystemTime::now());
}

fn reserve_of(disk: &Disk) -> u64 {
    RESERVE_BYTES.min(disk.total_bytes / 20)
}
