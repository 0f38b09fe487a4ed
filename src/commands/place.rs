//! Where a run works, as `--repo`, `--base` and `--include` say, and as the API is told it.

use std::env;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use remuda_common::limits::CHUNK_BYTES;
use remuda_proto::v1 as pb;
use remuda_proto::v1::repository::Source;
use tokio_stream::StreamExt;
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::start::Start;
use crate::args::WorkArgs;
use crate::exit::{Failure, Result};
use crate::git::{self, Repository};
use crate::session::Session;

pub(super) enum Place {
    Scratch,
    Directory(PathBuf),
    Url(String),
    /// With the commit that `--base` names.
    Git(Repository, String),
}

pub(super) fn current_dir() -> Result<PathBuf> {
    env::current_dir().map_err(|cause| Failure::usage(format!("cannot use the current directory: {cause}")))
}

/// The repository of the current directory, if there is one, and git to read it with.
pub(super) fn current_repository() -> Option<Repository> {
    Repository::around(&current_dir().ok()?).ok().flatten()
}

fn as_text(path: &Path) -> Result<String> {
    path.to_str()
        .map(str::to_owned)
        .ok_or_else(|| Failure::usage(format!("{} is not UTF-8; rename it", path.display())))
}

impl Place {
    /// `otherwise` is the place without `--repo`, when that is not the current repository.
    pub(super) fn find(args: &WorkArgs, otherwise: Option<Self>) -> Result<Self> {
        let is_url = |text: &str| {
            text.contains("://")
                || (text.split('/').next().is_some_and(|start| start.contains(':'))
                    && !Path::new(text).exists())
        };
        let place = match (args.repo.as_deref(), otherwise) {
            (Some("none"), _) => Self::Scratch,
            (Some(url), _) if is_url(url) => Self::Url(url.to_owned()),
            (None, Some(place)) => place,
            (path, _) => {
                let folder = path.map_or_else(current_dir, |path| Ok(path.into()))?;
                let repository = Repository::around(&folder)?.ok_or_else(|| {
                    Failure::usage(format!(
                        "{} is not a git repository; run `git init` and commit, or pass `--repo none`",
                        folder.display()
                    ))
                })?;
                let base = repository.commit_of(args.base.as_deref().unwrap_or("HEAD")).ok_or_else(|| match &args.base {
                    Some(base) => Failure::usage(format!("--base {base:?} is not a commit of this repository")),
                    None => Failure::usage("the repository has no commit yet; make one, even with `git commit --allow-empty`"),
                })?;
                Self::Git(repository, base)
            }
        };
        let delivery = &args.delivery;
        let misplaced = match &place {
            Self::Git(..) => None,
            _ if !args.include.is_empty() => Some("--include needs a local repository"),
            Self::Url(_) => delivery
                .sign
                .then_some("--sign needs a local repository; use `remuda fetch --sign` in a clone"),
            _ => (args.base.is_some()
                || args.branch.is_some()
                || delivery.push
                || delivery.pr
                || delivery.sign)
                .then_some(
                    "--base, --branch, --sign, --push and --pr need a repository; name one with --repo",
                ),
        };
        misplaced.map_or(Ok(place), |problem| Err(Failure::usage(problem)))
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
            _ => current_repository().map(|repository| repository.root).or_else(|| current_dir().ok()),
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
        session: &mut Session,
        args: &WorkArgs,
        title: &str,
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
                let (base, author) =
                    (args.base.clone().unwrap_or_default(), Some(git::identity(Path::new("."))));
                Some(pb::Repository {
                    source: Some(Source::Url(url.clone())),
                    base,
                    branch,
                    author,
                    ..Default::default()
                })
            }
            Self::Git(repository, source) => {
                let (base, continues) =
                    Start { repository, source, args, title }.commit(session, request).await?;
                let (origin, key) = if session.is_local() {
                    (Source::LocalPath(as_text(&repository.root)?), String::new())
                } else {
                    let against = request
                        .options
                        .iter()
                        .flat_map(|options| &options.review)
                        .map(|review| review.against_commit.as_str());
                    let bundle = repository.bundle(
                        &against
                            .filter(|commit| !commit.is_empty())
                            .chain([base.as_str()])
                            .collect::<Vec<_>>(),
                    )?;
                    (Source::Bundle(upload(session, bundle.path()).await?), repository.first_commit(source)?)
                };
                let author = Some(git::identity(&repository.root));
                Some(pb::Repository {
                    source: Some(origin),
                    base,
                    branch,
                    author,
                    key,
                    continues,
                    source_commit: source.clone(),
                })
            }
        };
        Ok(())
    }
}

async fn upload(session: &mut Session, path: &Path) -> Result<pb::Blob> {
    let project = session.project.clone();
    let unreadable = |cause| Status::aborted(format!("cannot read the bundle: {cause}"));
    let stored = session.call(async |c| {
        let file = tokio::fs::File::open(path).await.map_err(unreadable)?;
        let size = file.metadata().await.map_err(unreadable)?.len();
        let project = project.clone();
        let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).map_while(std::result::Result::ok);
        let blob = c
            .client
            .write_blob(
                chunks.map(move |data: Bytes| pb::WriteBlobRequest { project: project.clone(), data }),
            )
            .await?;
        blob.into_inner()
            .blob
            .filter(|blob| blob.size_bytes == size)
            .ok_or_else(|| Status::aborted("the bundle was cut short"))
    });
    stored.await
}
