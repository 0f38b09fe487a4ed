//! Putting a turn's files into the index: all that the user would have committed, and nothing else.
//!
//! Every file's content comes from the disk, through the node's own git. What is left out is noted.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io, iter, mem};

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_system::files::symlink;

use super::checkout::Checkout;
use super::filters::Filtering;
use super::{files, git, survey};
use crate::disk::{disk_failure, off_thread};
use crate::notes::Notes;

/// With more than this, it is git that has failed, and not these files.
const MAX_REFUSED: usize = 50;

/// What staging has done to a tree so far.
#[derive(Default)]
pub(super) struct Staging {
    /// The index no longer holds what the turn started from.
    pub(super) has_begun: bool,
    /// The files that the turn wrote.
    pub(super) written: Vec<PathBuf>,
    /// Those of them that must not be in any commit.
    pub(super) left_out: BTreeSet<PathBuf>,
}

/// The paths that differ from the index, as they are on the disk.
#[derive(Default)]
struct Differences {
    gone: Vec<PathBuf>,
    /// The files that exist, each with its size.
    present: Vec<(PathBuf, u64)>,
    mended: Vec<(NoteKind, PathBuf)>,
}

impl Checkout {
    /// A project generator may run `git init` in its new folder. Git would then commit a link to a
    /// repository that exists nowhere else, so such folders become ordinary ones.
    pub(super) async fn flatten(&self, repositories: Vec<PathBuf>, notes: &mut Notes) -> Result<(), Failure> {
        if repositories.is_empty() {
            return Ok(());
        }
        // With the dot, no name is read as a pattern's prefix.
        let dotted: Vec<_> = repositories.iter().map(|folder| Path::new(".").join(folder)).collect();
        let ignored =
            self.git.call(&["--no-literal-pathspecs", "check-ignore", "-z", "--stdin"]).path_input(&dotted);
        let ignored: Vec<_> = git::fields(&ignored.output().await?.stdout).map(git::path_of).collect();
        for (folder, _) in repositories.iter().zip(&dotted).filter(|(_, dotted)| !ignored.contains(dotted)) {
            let repository = self.root.join(folder).join(".git");
            off_thread(move || files::remove(&repository)).await?;
            notes.add(NoteKind::NestedRepository, folder);
        }
        Ok(())
    }

    /// Gives the tree that the index then holds. `last` is the turn's last commit.
    pub(super) async fn stage(&mut self, last: &str, notes: &mut Notes) -> Result<String, Failure> {
        let start = self.unfinished_merge.as_ref().map_or(&self.current, |merge| &merge.tree).clone();
        let is_second_time = mem::replace(&mut self.staging.has_begun, true);
        if is_second_time {
            self.git.call(&["read-tree", "--reset", &start]).run().await?;
        }
        let mut paths =
            if last == self.current { Vec::new() } else { self.follow_tracking(&start, last).await? };
        paths.extend(
            self.git
                .call(&["ls-files", "-z", "--others", "--modified", "--exclude-standard"])
                .paths()
                .await?,
        );
        let differences = self.inspect(paths).await?;
        differences.mended.iter().for_each(|(kind, path)| notes.add(*kind, path));
        self.untrack(&differences.gone).await?;
        self.staging.written = differences.present.iter().map(|(path, _)| path.clone()).collect();
        let wanted = self.screen(differences.present, notes).await?;
        self.add(&wanted, notes).await?;
        self.stage_submodules(notes).await?;
        self.git.call(&["write-tree"]).id().await
    }

    /// The turn may have committed a file that git ignores, or stopped tracking one. Gives those it added.
    async fn follow_tracking(&self, start: &str, last: &str) -> Result<Vec<PathBuf>, Failure> {
        let private = self.spec.private_paths();
        let changes = self.changes(start, last).await?;
        let with = |status| {
            let own = changes
                .iter()
                .filter(|change| change.status == status && !files::is_under(&change.path, &private));
            own.map(|change| change.path.clone()).collect::<Vec<_>>()
        };
        self.untrack(&with('D')).await?;
        Ok(with('A').into_iter().filter(|path| !files::is_under(path, &self.dependencies)).collect())
    }

    async fn untrack(&self, paths: &[PathBuf]) -> Result<(), Failure> {
        if !paths.is_empty() {
            self.git
                .call(&["update-index", "--force-remove", "-z", "--stdin"])
                .path_input(paths)
                .run()
                .await?;
        }
        Ok(())
    }

    async fn inspect(&self, paths: Vec<PathBuf>) -> Result<Differences, Failure> {
        let root = self.root.clone();
        let private = self.spec.private_paths();
        let is_judged_apart = |path: &PathBuf| {
            // Git ends with a slash the name of a folder that is a repository: a worktree, or a new submodule.
            path.as_os_str().as_encoded_bytes().ends_with(b"/")
                || (self.tracked.gitlinks.contains_key(path) && files::is_real_directory(&root.join(path)))
        };
        let paths: BTreeSet<_> = paths
            .into_iter()
            .filter(|path| !is_judged_apart(path) && !files::is_under(path, &private))
            .collect();
        let users = self.spec.description.iter().flat_map(|clone| &clone.paths).map(PathBuf::from);
        let own_names: Vec<_> =
            iter::once(root.clone()).chain(users.filter(|path| path.is_absolute())).collect();
        off_thread(move || {
            let mut differences = Differences::default();
            paths.into_iter().try_for_each(|path| differences.look_at(&root, path, &own_names))?;
            Ok(differences)
        })
        .await
    }

    /// Leaves out what is too large, and what needs a filter that cannot run here.
    async fn screen(
        &mut self,
        present: Vec<(PathBuf, u64)>,
        notes: &mut Notes,
    ) -> Result<Vec<PathBuf>, Failure> {
        let filtering = self.filtering_of(&self.staging.written).await?;
        let mut wanted = Vec::new();
        for ((path, size), filtering) in present.into_iter().zip(filtering) {
            match filtering {
                Filtering::Impossible => self.leave_out(path, NoteKind::Unfiltered, notes),
                Filtering::Possible if size > self.spec.max_file_bytes => {
                    self.leave_out(path, NoteKind::TooLarge, notes)
                }
                Filtering::Possible | Filtering::LargeFile => wanted.push(path),
            }
        }
        Ok(wanted)
    }

    fn leave_out(&mut self, path: PathBuf, why: NoteKind, notes: &mut Notes) {
        notes.add(why, &path);
        self.staging.left_out.insert(path);
    }

    /// Git takes all of a batch or none of it, so a batch that it refuses is tried again in halves.
    async fn add(&mut self, paths: &[PathBuf], notes: &mut Notes) -> Result<(), Failure> {
        let mut batches = vec![paths];
        let mut refused = 0;
        let mut some_were_passed_over = false;
        while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
            let add = self.git.call(&["update-index", "--add", "--replace", "-z", "--stdin"]);
            let output = add.path_input(batch).output().await?;
            let is_filter = git::is_filter_failure(&output.stderr);
            match batch {
                _ if output.code == 0 => some_were_passed_over |= output.stderr.contains("Ignoring path"),
                _ if refused == MAX_REFUSED && is_filter => {
                    return Err(Failure::because(Category::Workspace, Cause::Filter));
                }
                _ if refused == MAX_REFUSED => return Err(Category::Workspace.into()),
                [path] => {
                    refused += 1;
                    self.leave_out(
                        path.clone(),
                        if is_filter { NoteKind::Unfiltered } else { NoteKind::RefusedByGit },
                        notes,
                    );
                }
                _ => batches.extend(batch.chunks(batch.len().div_ceil(2))),
            }
        }
        if some_were_passed_over {
            let untracked =
                self.git.call(&["ls-files", "-z", "--others", "--exclude-standard"]).paths().await?;
            for path in untracked.into_iter().filter(|path| paths.binary_search(path).is_ok()) {
                if !self.staging.left_out.contains(&path) {
                    self.leave_out(path, NoteKind::RefusedByGit, notes);
                }
            }
        }
        Ok(())
    }

    /// Clears away the lock of a git that was killed, and has git ignore the dependencies that were found.
    pub(super) fn prepare_own_git_directory(&self) -> Result<(), Failure> {
        self.link_objects()
            .and_then(|()| files::remove(&self.own.join("index.lock")))
            .and_then(|()| self.write_exclusions(&self.own))
            .map_err(disk_failure)
    }
}

impl Differences {
    /// `own_names` are the absolute paths that stand for `root`, and would mean nothing in another clone.
    fn look_at(&mut self, root: &Path, path: PathBuf, own_names: &[PathBuf]) -> io::Result<()> {
        let place = root.join(&path);
        let about = fs::symlink_metadata(&place)
            .ok()
            .filter(|about| !about.is_dir() && files::is_reachable(root, &path));
        let Some(about) = about else {
            self.gone.push(path);
            return Ok(());
        };
        if about.is_symlink() {
            let target = fs::read_link(&place)?;
            if let Some(inside) = own_names.iter().find_map(|name| target.strip_prefix(name).ok()) {
                let way_up = iter::repeat_n(Path::new(".."), path.iter().count() - 1);
                let relative: PathBuf = way_up.chain([inside]).collect::<PathBuf>().components().collect();
                fs::remove_file(&place)?;
                symlink(if relative.as_os_str().is_empty() { Path::new(".") } else { &relative }, &place)?;
                self.mended.push((NoteKind::LinkMadeRelative, path.clone()));
            }
        } else if survey::make_readable(&place) {
            self.mended.push((NoteKind::MadeReadable, path.clone()));
        }
        self.present.push((path, about.len()));
        Ok(())
    }
}
