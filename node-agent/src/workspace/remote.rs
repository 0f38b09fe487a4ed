//! What a repository at a URL keeps outside its commits: submodules and LFS files.

use std::path::{Path, PathBuf};

use remuda_common::content::is_sha256;
use remuda_common::failure::{Cause, Failure};

use super::files;
use super::git::Git;
use super::mirror::Mirror;
use super::spec::{Policy, refuse};
use super::submodules::MAX_SUBMODULES;
use crate::disk::off_thread;
use crate::exec::CancelScope;

const OBJECTS_PER_PUSH: usize = 500;

/// Checks out the submodules under `root`. Each URL is fetched with the node's credentials, so each
/// must be one that the operator allows.
pub(super) async fn check_out_submodules(
    git: &Git,
    root: &Path,
    policy: &Policy,
    scope: &CancelScope,
) -> Result<(), Failure> {
    let mut pending = vec![root.to_owned()];
    let mut count = 0;
    while let Some(folder) = pending.pop() {
        if !folder.join(".gitmodules").is_file() {
            continue;
        }
        let git = git.elsewhere(&folder);
        git.call(&["submodule", "init", "-q"]).online(scope).run().await?;
        let urls =
            git.call(&["config", "--local", "-z", "--get-regexp", r"^submodule\..*\.url$"]).output().await?;
        for entry in String::from_utf8_lossy(&urls.stdout).split_terminator('\0') {
            policy.check_url(entry.split_once('\n').map_or("", |(_, url)| url))?;
        }
        let entries = git.call(&["ls-files", "-z", "--format=%(objectmode)/%(path)"]).paths().await?;
        let inner: Vec<PathBuf> = entries
            .iter()
            .filter_map(|entry| Some(folder.join(entry.strip_prefix("160000").ok()?)))
            .collect();
        count += inner.len();
        if count > MAX_SUBMODULES {
            return Err(refuse(Cause::Repository, "the repository has more than 256 submodules"));
        }
        pending.extend(inner.iter().cloned());
        // A kept tree still has the last attempt's files there, without their repository.
        off_thread(move || {
            inner.iter().try_for_each(|path| files::remove(path).and_then(|()| files::ensure_directory(path)))
        })
        .await?;
        let update = ["-c", "submodule.recurse=false", "submodule", "update", "-q", "--checkout"];
        git.call(&update).online(scope).run().await?;
    }
    Ok(())
}

/// Fetches the commit's LFS files into the mirror.
pub(super) async fn fetch_large_files(
    mirror: &Mirror,
    url: &str,
    commit: &str,
    scope: &CancelScope,
) -> Result<(), Failure> {
    let remote = format!("remote.origin.url={url}");
    mirror.git().call(&["-c", &remote, "lfs", "fetch", "origin", commit]).online(scope).run().await.map(drop)
}

/// Bundles carry only pointers, so new LFS files reach other nodes through the origin's store.
pub(super) async fn push_large_files(
    git: &Git,
    mirror: &Mirror,
    url: &str,
    from: &str,
    to: &str,
) -> Result<(), Failure> {
    let listed = git.call(&["lfs", "ls-files", "--long", from, to]).run().await?;
    let listed = String::from_utf8_lossy(&listed).into_owned();
    let objects: Vec<_> =
        listed.lines().filter_map(|line| line.split(' ').next()).filter(|id| is_sha256(id)).collect();
    let remote = format!("remote.origin.url={url}");
    for objects in objects.chunks(OBJECTS_PER_PUSH) {
        let push = mirror.git().call(&["-c", &remote, "lfs", "push", "--object-id", "origin"]);
        push.args(objects).online(&CancelScope::default()).run().await?;
    }
    Ok(())
}
