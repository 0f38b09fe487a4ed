//! The commits that runs have left under `refs/remuda/<run>/`.

use super::Repository;
use crate::exit::Result;

/// These hold Remuda's records of branches, and belong to no run.
const RECORDS: [&str; 2] = ["delivered", "pushed"];

pub(crate) struct KeptRef {
    pub name: String,
    pub run: String,
    commit: String,
    /// Some branch, here or at a remote, contains its commit.
    pub is_delivered: bool,
}

impl Repository {
    pub(crate) fn kept_refs(&self) -> Result<Vec<KeptRef>> {
        let listing =
            self.git(&["for-each-ref", "--format=%(objectname) %(refname)", "refs/remuda/"]).run()?;
        let mut kept = Vec::new();
        for (commit, name) in listing.lines().filter_map(|line| line.split_once(' ')) {
            let Some((run, _)) = name.trim_start_matches("refs/remuda/").split_once('/') else { continue };
            if !RECORDS.contains(&run) {
                let holder = self
                    .git(&["for-each-ref", "--count=1", "--contains", commit, "refs/heads/", "refs/remotes/"])
                    .run()?;
                kept.push(KeptRef {
                    name: name.to_owned(),
                    run: run.to_owned(),
                    commit: commit.to_owned(),
                    is_delivered: !holder.is_empty(),
                });
            }
        }
        Ok(kept)
    }

    /// It fails if the ref has moved since it was listed.
    pub(crate) fn remove_kept(&self, kept: &KeptRef) -> Result<()> {
        self.git(&["update-ref", "-d", &kept.name, &kept.commit]).run().map(drop)
    }
}
