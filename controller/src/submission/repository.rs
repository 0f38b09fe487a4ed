//! Reads where a run works, and the branch that it delivers.

use std::path::Path;

use remuda_common::content::{Blob, Content, is_commit_id};
use remuda_common::text::first_chars;
use remuda_common::{branch, git};
use remuda_proto::v1 as pb;
use remuda_proto::v1::repository::Source;

use super::error::{invalid, malformed};
use super::{Submission, SubmitError, identity};
use crate::model::{GitSpec, Origin, Place, Purpose};

const MAX_TEXT_BYTES: usize = 2048;

pub(super) fn check_branch(field: &str, name: &str) -> Result<(), SubmitError> {
    if !branch::is_allowed(name) {
        let shown = first_chars(name, 80);
        return Err(invalid(
            field,
            format!("cannot be {shown:?}: git does not allow that as a branch's name"),
        ));
    }
    Ok(())
}

fn check_text(field: &str, text: &str) -> Result<(), SubmitError> {
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        return Err(invalid(field, "must be at most 2 KiB, with no control characters"));
    }
    Ok(())
}

fn check_url(url: &str) -> Result<(), SubmitError> {
    check_text("repository.url", url)?;
    git::check_url(url).map_err(|problem| invalid("repository.url", problem))
}

impl Submission<'_> {
    pub(super) async fn read_repository(
        &mut self,
        repository: Option<pb::Repository>,
    ) -> Result<(), SubmitError> {
        let mut repository = repository.unwrap_or_default();
        let origin = match repository.source.take() {
            None if repository != pb::Repository::default() => {
                return Err(invalid("repository.source", "is missing"));
            }
            None => None,
            Some(Source::Directory(path)) => {
                self.image.spec.place = Place::Directory(self.local_path("repository.directory", path)?);
                None
            }
            Some(Source::LocalPath(path)) => {
                Some(Origin::LocalPath(self.local_path("repository.local_path", path)?))
            }
            Some(Source::Url(url)) => {
                check_url(&url)?;
                Some(Origin::Url(url))
            }
            Some(Source::Bundle(blob)) => {
                self.read_bundles(&repository, blob).await?;
                Some(Origin::Bundle)
            }
        };
        if origin != Some(Origin::Bundle) && !repository.earlier_bundles.is_empty() {
            return Err(invalid("repository.earlier_bundles", "needs `repository.bundle`"));
        }
        if let Some(origin) = origin {
            let description = repository.description.take();
            self.read_git(origin, repository)?;
            if let Some(description) = description {
                self.read_description(description).await?;
            }
        }
        self.check_place()
    }

    pub(super) async fn stored_blob(&self, field: &str, blob: pb::Blob) -> Result<Content, SubmitError> {
        let blob = Blob::try_from(blob).map_err(|error| malformed(error.within(field)))?;
        if !self.service.store.has_blob(&self.image.spec.project, &blob).await? {
            return Err(invalid(field, "is not a blob of this project; store it with WriteBlob first"));
        }
        Ok(Content::Blob(blob))
    }

    pub(super) fn local_path(&self, field: &str, path: String) -> Result<String, SubmitError> {
        if !self.service.is_local {
            return Err(invalid(field, "is for local runs only; send a bundle or a URL"));
        }
        if !Path::new(&path).is_absolute() || path.contains('\0') {
            return Err(invalid(field, "must be an absolute path"));
        }
        Ok(path)
    }

    fn read_git(&mut self, origin: Origin, repository: pb::Repository) -> Result<(), SubmitError> {
        let spec = &mut self.image.spec;
        let branch = match (repository.branch, spec.plan()) {
            (given, _) if !given.is_empty() => given,
            (_, Some(plan)) => plan.identity().plain_branch(),
            (_, None) => format!("remuda/{}", spec.id),
        };
        check_branch("repository.branch", &branch)?;
        match (&origin, repository.base.as_str()) {
            (Origin::Url(_), "" | "HEAD") => {}
            (Origin::Url(_), name) => {
                check_branch("repository.base", name)?;
                self.image.state.base = name.to_owned();
            }
            (_, commit) if is_commit_id(commit) => {
                self.image.state.base = commit.to_owned();
                self.image.state.head = commit.to_owned();
            }
            _ => return Err(invalid("repository.base", "must be a full commit id")),
        }
        // A URL's base is a name, unless it is a commit's id.
        let base_branch =
            Some(self.image.state.base.clone()).filter(|base| !is_commit_id(base)).unwrap_or_default();
        let author = repository.author.unwrap_or_default();
        for (field, text) in [
            ("author.name", &author.name),
            ("author.email", &author.email),
            ("source_commit", &repository.source_commit),
        ] {
            check_text(&format!("repository.{field}"), text)?;
        }
        let or =
            |given: String, default: &str| if given.trim().is_empty() { default.to_owned() } else { given };
        spec.place = Place::Git(GitSpec {
            key: identity::repository_key(&origin, &repository.key, &repository.base),
            origin,
            branch,
            author_name: or(author.name, "Remuda"),
            author_email: or(author.email, "remuda@localhost"),
            source_commit: repository.source_commit,
            base_branch,
            description: None,
            submodule_bundles: Vec::new(),
        });
        Ok(())
    }

    /// Options that make sense only in some places.
    fn check_place(&mut self) -> Result<(), SubmitError> {
        let spec = &self.image.spec;
        if spec.options.push && spec.url().is_none() {
            return Err(invalid(
                "options.push",
                "needs `repository.url`; any other branch is pushed by the client",
            ));
        }
        if matches!(spec.purpose, Purpose::Base | Purpose::Sync(_)) && spec.git().is_none() {
            return Err(invalid("repository", "must be a git repository for a sync or a trial of the base"));
        }
        match (&spec.options.review, spec.git()) {
            (Some(_), None) => return Err(invalid("options.review", "needs a repository")),
            (Some(review), Some(git)) if review.against_branch == git.branch => {
                return Err(invalid(
                    "options.review.against_branch",
                    "is the run's own branch; choose another --branch",
                ));
            }
            _ => {}
        }
        if matches!(spec.place, Place::Directory(_)) && !spec.options.protect.is_empty() {
            self.warn("`protect` needs a repository, so it does not hold here; pass `--repo .`");
        }
        if !matches!(self.image.spec.git(), Some(GitSpec { origin: Origin::LocalPath(_), .. })) {
            let dropped = !std::mem::take(&mut self.image.spec.options.workspace.copy).is_empty();
            if dropped && self.image.spec.git().is_some() {
                self.warn("`copy` is for local runs only, so its files are not in this run's workspaces");
            }
        }
        Ok(())
    }
}
