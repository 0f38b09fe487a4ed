//! The submodules that are checked out in the user's clone.

use remuda_common::git::without_credentials;

use super::Repository;
use crate::exit::{Failure, Result};

const MAX_SUBMODULES: usize = 256;

pub(crate) struct Submodule {
    /// From the root of the outermost repository.
    pub path: String,
    pub commit: String,
    pub repository: Repository,
}

impl Submodule {
    pub(crate) fn url(&self) -> String {
        without_credentials(
            &self.repository.git(&["config", "remote.origin.url"]).answer().unwrap_or_default(),
        )
    }

    pub(crate) fn objects_path(&self) -> Result<String> {
        self.repository.git(&["rev-parse", "--path-format=absolute", "--git-path", "objects"]).run()
    }
}

impl Repository {
    /// Those of `commit` whose own commit is at hand, each before the ones inside it.
    pub(crate) fn submodules(&self, commit: &str) -> Result<Vec<Submodule>> {
        let mut found = self.direct_submodules(commit, "")?;
        let mut next = 0;
        while let Some(outer) = found.get(next) {
            found.extend(outer.repository.direct_submodules(&outer.commit, &format!("{}/", outer.path))?);
            if found.len() > MAX_SUBMODULES {
                return Err(Failure::usage(format!(
                    "the clone has over {MAX_SUBMODULES} submodules; `git submodule deinit` those that no check needs"
                )));
            }
            next += 1;
        }
        Ok(found)
    }

    pub(crate) fn direct_submodules(&self, commit: &str, prefix: &str) -> Result<Vec<Submodule>> {
        if self.git(&["cat-file", "-e", &format!("{commit}:.gitmodules")]).answer().is_none() {
            return Ok(Vec::new());
        }
        let entries = self.git(&["ls-tree", "-r", "-z", commit]).run()?;
        let submodule = |entry: &str| {
            let (commit, path) = entry.strip_prefix("160000 commit ")?.split_once('\t')?;
            let repository = Self { root: self.root.join(path) };
            let is_at_hand = repository.root.join(".git").exists() && repository.has_commit(commit);
            is_at_hand.then(|| Submodule {
                path: format!("{prefix}{path}"),
                commit: commit.to_owned(),
                repository,
            })
        };
        Ok(entries.split('\0').filter_map(submodule).collect())
    }
}
