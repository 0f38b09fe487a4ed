//! Where an assignment is to be done. It is checked once, so that everything after can trust it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use remuda_common::config::allows_repository;
use remuda_common::content::is_commit_id;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::git::{is_branch_name, is_ref_name};
use remuda_common::limits::{DEFAULT_MAX_FILE_BYTES, is_name};
use remuda_proto::v1 as pb;
use remuda_system::paths::RealPath;

use super::{files, git};

/// What the node's operator allows, whatever the controller sends.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    pub(crate) repositories: Vec<String>,
    pub(crate) local_paths: bool,
}

/// Where an attempt works.
pub(crate) struct Site {
    pub(super) project: String,
    pub(super) place: Place,
    /// The folder in which commands run. Empty for the root.
    pub(super) dir: PathBuf,
}

pub(super) enum Place {
    /// An empty directory.
    Scratch,
    /// A directory of the submitter's, used as it is.
    Directory(PathBuf),
    Repository(Box<Spec>),
}

pub(crate) struct CopiedPath<'a> {
    pub(crate) path: &'a Path,
    /// Where it leads, with links followed.
    pub(crate) source: PathBuf,
    pub(crate) is_in_checkout: bool,
}

impl Site {
    pub(crate) fn from_wire(assignment: &pb::Assignment, policy: &Policy) -> Result<Self, Failure> {
        if !is_name(&assignment.project) {
            return Err(refuse(Cause::Repository, "the project's name is malformed"));
        }
        let workspace = assignment.workspace.as_ref();
        let no_settings = pb::WorkspaceSettings::default();
        let settings = workspace.and_then(|workspace| workspace.settings.as_ref()).unwrap_or(&no_settings);
        let dir = working_folder(settings)?;
        let place = match workspace.and_then(|workspace| workspace.place.as_ref()) {
            None => Place::Scratch,
            Some(pb::workspace::Place::Directory(path)) => Place::Directory(policy.check_path(path)?),
            Some(pb::workspace::Place::Git(git)) => {
                let spec = Spec::new(git, settings, dir.clone(), assignment.caller.as_ref(), policy)?;
                Place::Repository(Box::new(spec))
            }
        };
        Ok(Self { project: assignment.project.clone(), place, dir })
    }

    pub(super) fn repository(&self) -> Option<&Spec> {
        match &self.place {
            Place::Repository(spec) => Some(spec),
            Place::Scratch | Place::Directory(_) => None,
        }
    }

    /// The paths of `copy` that exist in the submitter's checkout.
    pub(crate) fn copies(&self) -> Vec<CopiedPath<'_>> {
        let Some(Spec { origin: Origin::Local(root), copy, .. }) = self.repository() else {
            return Vec::new();
        };
        let found = copy.iter().filter_map(|path| {
            let source = root.join(path).real_path().ok()?;
            Some(CopiedPath { path, source, is_in_checkout: super::resolve_inside(root, path).is_some() })
        });
        found.collect()
    }

    /// A name that all runs in this project's repository share.
    pub(crate) fn repository_name(&self) -> Option<String> {
        self.repository().map(|spec| format!("{} {}", self.project, spec.key))
    }

    /// Each way to spell the path of the submitter's own checkout.
    pub(crate) fn submitters_paths(&self) -> &[String] {
        self.repository().and_then(|spec| spec.description.as_ref()).map_or(&[], |clone| &clone.paths)
    }

    /// What the submitter's checkout holds that its commit does not.
    pub(crate) fn uncommitted_paths(&self) -> &[String] {
        self.repository()
            .and_then(|spec| spec.description.as_ref())
            .map_or(&[], |clone| &clone.uncommitted_paths)
    }
}

#[derive(Clone)]
pub(super) enum Origin {
    /// The base is the first bundle of the run's history.
    History,
    Url(String),
    Local(PathBuf),
}

/// The repository to check out, and how.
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
    /// The folder in which commands run. Empty for the root.
    pub(super) dir: PathBuf,
    /// Whether the node readies the workspace for the projects that it recognises.
    pub(super) detects: bool,
    pub(super) max_file_bytes: u64,
    pub(super) base_branch: String,
    /// `None` for a URL, and from a client that says nothing of its clone.
    pub(super) description: Option<pb::CloneDescription>,
    /// Where a local caller's shell finds programs, such as git's filters.
    pub(super) search_path: Option<OsString>,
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
        match self.local_paths && Path::new(path).is_absolute() {
            true => Ok(path.into()),
            false => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
        }
    }
}

/// The settings' `dir`, which is empty for the root.
fn working_folder(settings: &pb::WorkspaceSettings) -> Result<PathBuf, Failure> {
    if settings.dir.is_empty() {
        return Ok(PathBuf::new());
    }
    files::plain_relative(&settings.dir)
        .ok_or_else(|| refuse(Cause::Setup, "`dir` is not inside the repository"))
}

impl Spec {
    fn new(
        workspace: &pb::GitWorkspace,
        settings: &pb::WorkspaceSettings,
        dir: PathBuf,
        caller: Option<&pb::LocalCaller>,
        policy: &Policy,
    ) -> Result<Self, Failure> {
        let pb::GitWorkspace { key, base, head, branches, base_branch, description, .. } = workspace.clone();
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
        if !branches.keys().chain([&branch]).all(|name| is_branch_name(name)) {
            return Err(refuse(Cause::Repository, "git does not allow a branch's name"));
        }
        let mut refs = description.iter().flat_map(|clone| &clone.refs);
        if !refs.all(|(name, id)| is_ref_name(name) && is_commit_id(id)) {
            return Err(refuse(Cause::Repository, "a ref of the submitter's clone is malformed"));
        }
        let paths = |paths: &[String]| {
            let plain: Option<Vec<_>> = paths.iter().map(|path| files::plain_relative(path)).collect();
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
            cache: paths(&settings.cache)?,
            copy: paths(&settings.copy)?,
            dir,
            detects: settings.setup.is_empty() && !settings.no_detection,
            max_file_bytes: Some(settings.max_file_bytes)
                .filter(|&bytes| bytes > 0)
                .unwrap_or(DEFAULT_MAX_FILE_BYTES),
            base_branch,
            description,
            search_path: caller
                .and_then(|caller| caller.environment.get("PATH"))
                .map(|path| git::path_of(path).into()),
        })
    }

    /// The paths that are never committed.
    pub(super) fn private_paths(&self) -> Vec<PathBuf> {
        self.cache.iter().chain(&self.copy).cloned().collect()
    }

    /// The submitter's own working tree and git directory, on a local run.
    pub(super) fn local_clone(&self) -> Option<(&PathBuf, PathBuf)> {
        match (&self.origin, &self.description) {
            (Origin::Local(root), Some(clone)) => Some((root, root.join(&clone.git_directory))),
            _ => None,
        }
    }

    pub(super) fn is_partial(&self) -> bool {
        self.description.as_ref().is_some_and(|clone| clone.partial)
    }

    pub(super) fn url(&self) -> Option<&str> {
        match &self.origin {
            Origin::Url(url) => Some(url),
            Origin::History | Origin::Local(_) => None,
        }
    }
}
