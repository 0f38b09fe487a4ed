//! Bundles for the controller. They are written by hand, because `git bundle` takes only what a ref
//! names, and would fetch all that a partial clone lacks.

use std::fs::File;
use std::io::Write;

use remuda_common::git::PACK_WHAT_IS_PRESENT;
use remuda_common::limits::BLOB_BYTES;

use super::{Repository, scratch};
use crate::exit::{Failure, Result};

const SHA256_DIGITS: usize = 64;
const PACK_EVERYTHING: [&str; 2] = ["pack-objects", "--revs"];

pub(super) fn is_sha256(id: &str) -> bool {
    id.len() == SHA256_DIGITS
}

/// What stands before a bundle's pack.
fn header(tip: &str, prerequisites: &[&str]) -> String {
    let version = if is_sha256(tip) { "# v3 git bundle\n@object-format=sha256" } else { "# v2 git bundle" };
    let prerequisites: String = prerequisites.iter().map(|commit| format!("-{commit}\n")).collect();
    format!("{version}\n{prerequisites}{tip} refs/remuda/sent\n\n")
}

impl Repository {
    /// The history of `objects`, which are commits or tags, less that of the commits in `known`.
    pub(crate) fn bundle(&self, objects: &[&str], known: &[&str]) -> Result<File> {
        if self.git(&["rev-parse", "--is-shallow-repository"]).run()? == "true" {
            return Err(Failure::usage(
                "a shallow clone cannot be sent to a fleet; run `git fetch --unshallow`, or use `--repo URL`",
            ));
        }
        let excluded = known.iter().map(|commit| format!("\n^{commit}"));
        let revisions = objects.join("\n") + &excluded.collect::<String>();
        self.write_bundle(objects[0], known, self.history_packer(), &revisions)
    }

    /// What leads to `commit` from the history of `known`.
    pub(crate) fn bundle_since(&self, known: &str, commit: &str) -> Result<File> {
        self.write_bundle(commit, &[], self.history_packer(), &format!("{commit}\n^{known}"))
    }

    /// One commit and its files, with no history.
    pub(crate) fn bundle_without_history(&self, commit: &str) -> Result<File> {
        self.write_bundle(commit, &[], &PACK_EVERYTHING, &format!("--shallow {commit}\n{commit}"))
    }

    fn history_packer(&self) -> &'static [&'static str] {
        if self.is_partial() { &PACK_WHAT_IS_PRESENT } else { &PACK_EVERYTHING }
    }

    /// The file has no name, so nothing is left of it however this process ends.
    fn write_bundle(
        &self,
        tip: &str,
        prerequisites: &[&str],
        packer: &[&str],
        revisions: &str,
    ) -> Result<File> {
        let mut file = tempfile::tempfile().map_err(scratch)?;
        file.write_all(header(tip, prerequisites).as_bytes()).map_err(scratch)?;
        let pack = self.git(packer).args(["--stdout", "--quiet", "--delta-base-offset"]);
        pack.input(format!("{revisions}\n")).write_to(file.try_clone().map_err(scratch)?).run()?;
        if file.metadata().map_err(scratch)?.len() > BLOB_BYTES {
            return Err(Failure::usage(
                "the repository's history is over 512 MiB, too much to send; let nodes fetch it with `--repo URL`",
            ));
        }
        Ok(file)
    }

    /// Whether it fetches objects only as it needs them, as after `git clone --filter`.
    pub(crate) fn is_partial(&self) -> bool {
        let keys = r"^(remote\..*\.promisor|extensions\.partialclone)$";
        self.git(&["config", "--get-regexp", keys]).answer().is_some()
    }

    /// Has a partial clone fetch whichever of a commit's files it lacks.
    pub(crate) fn fetch_missing_files(&self, commit: &str) -> Result<()> {
        if !self.is_partial() {
            return Ok(());
        }
        let objects = self.git(&["rev-list", "--objects", "--no-walk", "--missing=print", commit]).run()?;
        if objects.lines().any(|line| line.starts_with('?')) {
            // Git fetches all that a comparison needs in one request.
            let empty = self.git(&["hash-object", "-t", "tree", "--stdin"]).run()?;
            self.git(&["diff", "--shortstat", &empty, commit]).run()?;
        }
        Ok(())
    }
}
