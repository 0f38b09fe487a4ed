//! Works out where a run works from `--repo`, `--base` and `--include`, and describes that in the request.

use std::path::{Path, PathBuf};

use remuda_common::git::check_url;
use remuda_proto::v1 as pb;
use remuda_proto::v1::repository::Source;

use super::start::{Base, Start};
use super::surroundings;
use super::upload::History;
use crate::args::{DeliveryArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::{self, Repository, current_dir, current_root};

pub(super) enum Place {
    Scratch,
    Directory(PathBuf),
    Url(String),
    /// With the commit that `--base` names.
    Git(Repository, String),
}

/// `scheme://…`, or git's `host:path` unless a folder has that name.
fn is_url(text: &str) -> bool {
    text.contains("://") || (remuda_common::git::is_url(text) && !Path::new(text).exists())
}

fn as_text(path: &Path) -> Result<String> {
    path.to_str()
        .map(str::to_owned)
        .ok_or_else(|| Failure::usage(format!("{} is not UTF-8; rename it", path.display())))
}

impl Place {
    /// `otherwise` is the place without `--repo`, when that is not the current repository.
    pub(super) fn find(args: &WorkArgs, otherwise: Option<Self>) -> Result<Self> {
        let place = match (args.repo.as_deref(), otherwise) {
            (Some("none"), _) => Self::Scratch,
            (Some(url), _) if is_url(url) => {
                check_url(url).map_err(|problem| Failure::usage(format!("--repo {problem}")))?;
                Self::Url(url.to_owned())
            }
            (Some(path), _) => Self::git(Path::new(path), args.base.as_deref())?,
            (None, Some(place)) => place,
            (None, None) => Self::git(&current_dir()?, args.base.as_deref())?,
        };
        match place.misplaced_flag(args) {
            Some(problem) => Err(Failure::usage(problem)),
            None => Ok(place),
        }
    }

    fn git(folder: &Path, base: Option<&str>) -> Result<Self> {
        let repository = Repository::around(folder)?.ok_or_else(|| {
            Failure::usage(format!(
                "{} is not a git repository; run `git init` and commit, or pass `--repo none`",
                folder.display()
            ))
        })?;
        match (repository.commit_of(base.unwrap_or("HEAD")), base) {
            (Some(commit), _) => Ok(Self::Git(repository, commit)),
            (None, Some(base)) => {
                Err(Failure::usage(format!("--base {base:?} is not a commit of this repository")))
            }
            (None, None) => Err(Failure::usage(
                "the repository has no commit yet; make one, even with `git commit --allow-empty`",
            )),
        }
    }

    fn misplaced_flag(&self, args: &WorkArgs) -> Option<&'static str> {
        let DeliveryArgs { sign, push, pr } = args.delivery;
        let needs_repository = args.base.is_some() || args.branch.is_some() || sign || push || pr;
        match self {
            Self::Git(..) => None,
            _ if !args.include.is_empty() => Some("--include needs a local repository"),
            Self::Url(_) => {
                sign.then_some("--sign needs a local repository; use `remuda fetch --sign` in a clone")
            }
            Self::Scratch | Self::Directory(_) => needs_repository.then_some(
                "--base, --branch, --sign, --push and --pr need a repository; name one with --repo",
            ),
        }
    }

    pub(super) fn repository(&self) -> Option<&Repository> {
        match self {
            Self::Git(repository, _) => Some(repository),
            Self::Scratch | Self::Directory(_) | Self::Url(_) => None,
        }
    }

    /// The folder whose `.remuda.toml` applies.
    pub(super) fn settings_root(&self) -> Option<PathBuf> {
        match self {
            Self::Git(repository, _) => Some(repository.root.clone()),
            _ => current_root(),
        }
    }

    /// What tells this place from any other, for a plan's key.
    pub(super) fn identity(&self) -> Result<String> {
        match self {
            Self::Git(repository, base) => {
                Ok(format!("{} {}", repository.root.display(), repository.first_commit(base)?))
            }
            Self::Url(url) => Ok(url.clone()),
            Self::Scratch | Self::Directory(_) => Ok(String::new()),
        }
    }

    /// Fills in the request's repository, building and uploading whatever that takes.
    pub(super) async fn describe(
        &self,
        client: &mut Client,
        args: &WorkArgs,
        parsed: &pb::ParsePlanResponse,
        request: &mut pb::SubmitRunRequest,
    ) -> Result<()> {
        let branch = args.branch.clone().unwrap_or_default();
        request.repository = match self {
            Self::Scratch => None,
            Self::Directory(path) => {
                Some(pb::Repository { source: Some(Source::Directory(as_text(path)?)), ..Default::default() })
            }
            Self::Url(url) => {
                request.options.get_or_insert_default().push = args.delivery.push || args.delivery.pr;
                Some(pb::Repository {
                    source: Some(Source::Url(url.clone())),
                    base: args.base.clone().unwrap_or_default(),
                    branch,
                    author: Some(git::identity(Path::new("."))),
                    ..Default::default()
                })
            }
            Self::Git(repository, source) => {
                let start = Start { repository, source, args, parsed };
                let Base { commit, continues } = start.base(client, request).await?;
                let description = surroundings::clone(client, repository, &commit, args, request).await?;
                let (origin, key, earlier_bundles) = if client.is_local() {
                    (Source::LocalPath(as_text(&repository.root)?), String::new(), Vec::new())
                } else {
                    let refs = description.refs.values().map(String::as_str);
                    let commits: Vec<_> =
                        [commit.as_str()].into_iter().chain(compared_with(request)).chain(refs).collect();
                    let key = repository.first_commit(source)?;
                    let history = History { repository, key: &key, source, objects: &commits };
                    let (earlier, last) = history.upload(client).await?;
                    (Source::Bundle(last), key, earlier)
                };
                Some(pb::Repository {
                    source: Some(origin),
                    base: commit,
                    branch,
                    author: Some(git::identity(&repository.root)),
                    key,
                    continues: continues.unwrap_or_default(),
                    source_commit: source.clone(),
                    description: Some(description),
                    taken_branches: Vec::new(),
                    earlier_bundles,
                })
            }
        };
        Ok(())
    }
}

/// The commit that the request's review compares with, which nodes need besides the base.
fn compared_with(request: &pb::SubmitRunRequest) -> Option<&str> {
    let commit = &request.options.as_ref()?.review.as_ref()?.against_commit;
    (!commit.is_empty()).then_some(commit)
}
