//! Where a run works, and the branch that it delivers.

use std::path::Path;

use remuda_common::content::{Blob, Commits, Content, is_commit_id};
use remuda_common::text::first_chars;
use remuda_proto::v1 as pb;
use remuda_proto::v1::repository::Source;
use tonic::Status;

use super::{Submission, identity};
use crate::api::{invalid, malformed};
use crate::model::{GitSpec, Landing, Origin, Place, Purpose};

const MAX_TEXT_BYTES: usize = 2048;

/// The rules of `git check-ref-format --branch`.
pub(super) fn check_branch(field: &str, name: &str) -> Result<(), Status> {
    let bad_part = |part: &str| part.is_empty() || part.starts_with('.') || part.ends_with(".lock");
    if name.len() > 200
        || name.split('/').any(bad_part)
        || name.starts_with('-')
        || name.ends_with('.')
        || ["@", "HEAD"].contains(&name)
        || ["..", "@{"].iter().any(|pattern| name.contains(pattern))
        || name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
    {
        let shown = first_chars(name, 80);
        return Err(invalid(
            field,
            format!("cannot be {shown:?}: git does not allow that as a branch's name"),
        ));
    }
    Ok(())
}

/// `remuda/` and the plan's file name, with whatever git would refuse turned into dashes.
fn default_branch(file_name: &str) -> String {
    let stem = Path::new(file_name).file_stem().map(|stem| stem.to_string_lossy()).unwrap_or_default();
    let words: Vec<_> = stem
        .split(|c: char| !c.is_alphanumeric() && !"_.".contains(c))
        .filter(|word| !word.is_empty())
        .collect();
    let name: String = words.join("-").chars().take(48).collect();
    let candidates =
        [name.clone(), name.replace('.', "-"), "plan".to_owned()].map(|name| format!("remuda/{name}"));
    candidates.into_iter().find(|name| check_branch("", name).is_ok()).unwrap_or_default()
}

fn check_text(field: &str, text: &str) -> Result<(), Status> {
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        return Err(invalid(field, "must be at most 2 KiB, with no control characters"));
    }
    Ok(())
}

fn check_url(url: &str) -> Result<(), Status> {
    check_text("repository.url", url)?;
    let authority = url.split_once("://").and_then(|(_, rest)| rest.split('/').next()).unwrap_or_default();
    if authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')) {
        return Err(invalid(
            "repository.url",
            "holds a password, which would be stored; nodes use their own git credentials",
        ));
    }
    if url.is_empty()
        || url.starts_with('-')
        || url.split('/').next().is_some_and(|start| start.contains("::"))
    {
        return Err(invalid("repository.url", "is not a repository's URL"));
    }
    Ok(())
}

impl Submission<'_> {
    pub(super) async fn read_repository(&mut self, repository: Option<pb::Repository>) -> Result<(), Status> {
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
                let bundle = self.stored_blob("repository.bundle", blob).await?;
                let commits = Commits { tip: repository.base.clone(), bundle };
                self.image.history.push(Landing { commits, at: self.image.spec.created });
                Some(Origin::Bundle)
            }
        };
        if let Some(origin) = origin {
            let description = repository.description.take();
            self.read_git(origin, repository)?;
            if let Some(description) = description {
                self.read_description(description).await?;
            }
        }
        self.check_place()
    }

    pub(super) async fn stored_blob(&self, field: &str, blob: pb::Blob) -> Result<Content, Status> {
        let blob = Blob::try_from(blob).map_err(|error| malformed(error.within(field)))?;
        if !self.api.store().has_blob(&self.image.spec.project, &blob).await? {
            return Err(invalid(field, "is not a blob of this project; store it with WriteBlob first"));
        }
        Ok(Content::Blob(blob))
    }

    pub(super) fn local_path(&self, field: &str, path: String) -> Result<String, Status> {
        if !self.api.is_local() {
            return Err(invalid(field, "is for local runs only; send a bundle or a URL"));
        }
        if !Path::new(&path).is_absolute() || path.contains('\0') {
            return Err(invalid(field, "must be an absolute path"));
        }
        Ok(path)
    }

    fn read_git(&mut self, origin: Origin, repository: pb::Repository) -> Result<(), Status> {
        let spec = &mut self.image.spec;
        let branch = match (repository.branch, spec.plan()) {
            (given, _) if !given.is_empty() => given,
            (_, Some(plan)) => default_branch(&plan.file_name),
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
    fn check_place(&mut self) -> Result<(), Status> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_file_name_gives_a_branch() {
        let names =
            ["docs/2026-05-12-csv.md", "My plan; $(x).md", "v1.2.md", "..md", "a.lock.md", "?.md", ""];
        let expected = ["2026-05-12-csv", "My-plan-x", "v1.2", "-", "a-lock", "plan", "plan"]
            .map(|name| format!("remuda/{name}"));
        assert_eq!(names.map(default_branch), expected);
    }

    #[test]
    fn urls_that_would_run_a_command_or_store_a_password_are_refused() {
        for url in ["--upload-pack=x", "ext::sh -c x", "https://me:secret@example.com/r.git", ""] {
            assert!(check_url(url).is_err(), "{url}");
        }
        for url in ["git@example.com:r.git", "ssh://git@[::1]/r.git", "file:///srv/r.git"] {
            assert!(check_url(url).is_ok(), "{url}");
        }
    }
}
