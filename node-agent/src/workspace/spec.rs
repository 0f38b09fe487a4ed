//! An assignment's repository, checked once so that everything after can trust it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use remuda_common::config::allows_repository;
use remuda_common::content::is_commit_id;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::is_name;
use remuda_proto::v1 as pb;

use super::{files, git};

/// What the node's operator allows, whatever the controller sends.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    pub(crate) repositories: Vec<String>,
    pub(crate) local_paths: bool,
}

#[derive(Clone)]
pub(super) enum Origin {
    /// The base is the first bundle of the run's history.
    History,
    Url(String),
    Local(PathBuf),
}

#[derive(Clone)]
pub(super) struct Spec {
    pub(super) key: String,
    pub(super) origin: Origin,
    pub(super) base: String,
    /// Empty until a base that is a name has been resolved.
    pub(super) head: String,
    pub(super) branch: String,
    pub(super) branches: BTreeMap<String, String>,
    pub(super) author: pb::GitIdentity,
    pub(super) cache: Vec<PathBuf>,
    pub(super) copy: Vec<PathBuf>,
}

pub(super) fn refuse(cause: Cause, why: &'static str) -> Failure {
    tracing::warn!("cannot make the workspace: {why}");
    Failure::because(Category::Workspace, cause)
}

impl Policy {
    pub(super) fn check_url(&self, url: &str) -> Result<(), Failure> {
        let is_plain = !url.starts_with('-') && !url.contains(char::is_control);
        match is_plain && allows_repository(&self.repositories, url) {
            true => Ok(()),
            false => Err(refuse(Cause::Repository, "a URL is not in this node's `repositories`")),
        }
    }

    pub(super) fn check_path(&self, path: &str) -> Result<PathBuf, Failure> {
        match self.local_paths && path.starts_with('/') {
            true => Ok(path.into()),
            false => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
        }
    }
}

impl Spec {
    pub(super) fn new(
        workspace: &pb::GitWorkspace,
        settings: Option<&pb::WorkspaceSettings>,
        policy: &Policy,
    ) -> Result<Self, Failure> {
        let pb::GitWorkspace { key, base, head, branches, .. } = workspace.clone();
        let origin = match &workspace.origin {
            None => Origin::History,
            Some(pb::git_workspace::Origin::Url(url)) => {
                policy.check_url(url).map(|()| Origin::Url(url.clone()))?
            }
            Some(pb::git_workspace::Origin::LocalPath(path)) => Origin::Local(policy.check_path(path)?),
        };
        let unresolved = head.is_empty() && matches!(origin, Origin::Url(_));
        let ids_are_sound = unresolved || (is_commit_id(&head) && (base.is_empty() || is_commit_id(&base)));
        if !is_name(&key) || !ids_are_sound || !branches.values().all(|id| is_commit_id(id)) {
            return Err(refuse(Cause::Repository, "the assignment's key or commit ids are malformed"));
        }
        let branch = if workspace.branch.is_empty() { "remuda".to_owned() } else { workspace.branch.clone() };
        if !branches.keys().chain([&branch]).all(|name| git::is_branch_name(name)) {
            return Err(refuse(Cause::Repository, "git does not allow a branch's name"));
        }
        let paths = |paths: Option<&Vec<String>>| {
            let plain = paths.into_iter().flatten().map(|path| files::plain_relative(path));
            let plain: Option<Vec<_>> = plain.collect();
            plain.ok_or_else(|| refuse(Cause::Setup, "a `cache` or `copy` path is not inside the repository"))
        };
        let author = workspace.author.clone().unwrap_or_default();
        let or = |given: String, default: &str| match given.contains(char::is_alphanumeric) {
            true => given.replace(char::is_control, " "),
            false => default.to_owned(),
        };
        Ok(Self {
            key,
            origin,
            base,
            head,
            branch,
            branches,
            author: pb::GitIdentity {
                name: or(author.name, "Remuda"),
                email: or(author.email, "remuda@localhost"),
            },
            cache: paths(settings.map(|settings| &settings.cache))?,
            copy: paths(settings.map(|settings| &settings.copy))?,
        })
    }

    /// The paths that are never committed.
    pub(super) fn private_paths(&self) -> Vec<PathBuf> {
        self.cache.iter().chain(&self.copy).cloned().collect()
    }

    pub(super) fn url(&self) -> Option<&str> {
        match &self.origin {
            Origin::Url(url) => Some(url),
            Origin::History | Origin::Local(_) => None,
        }
    }
}
