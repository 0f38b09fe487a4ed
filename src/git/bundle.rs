//! Bundles for the controller. They are written by hand, because `git bundle` takes only what a ref
//! names, and would fetch all that a partial clone lacks.

use std::io::Write;

use remuda_common::git::PACK_WHAT_IS_PRESENT;
use remuda_common::limits::BLOB_BYTES;
use tempfile::NamedTempFile;

use super::{Repository, scratch};
use crate::exit::{Failure, Result};

const SHA256_DIGITS: usize = 64;
const PACK_EVERYTHING: [&str; 2] = ["pack-objects", "--revs"];

impl Repository {
    /// The whole history of `objects`, which are commits or tags.
    pub(crate) fn bundle(&self, objects: &[&str]) -> Result<NamedTempFile> {
        if self.git(&["rev-parse", "--is-shallow-repository"]).run()? == "true" {
            return Err(Failure::usage(
                "a shallow clone cannot be sent to a fleet; run `git fetch --unshallow`, or use `--repo URL`",
            ));
        }
        self.write_bundle(objects[0], self.history_packer(), &objects.join("\n"))
    }

    /// What leads to `commit` from the history of `known`.
    pub(crate) fn bundle_since(&self, known: &str, commit: &str) -> Result<NamedTempFile> {
        self.write_bundle(commit, self.history_packer(), &format!("{commit}\n^{known}"))
    }

    /// One commit and its files, with no history.
    pub(crate) fn bundle_without_history(&self, commit: &str) -> Result<NamedTempFile> {
        self.write_bundle(commit, &PACK_EVERYTHING, &format!("--shallow {commit}\n{commit}"))
    }

    fn history_packer(&self) -> &'static [&'static str] {
        if self.is_partial() { &PACK_WHAT_IS_PRESENT } else { &PACK_EVERYTHING }
    }

    fn write_bundle(&self, tip: &str, packer: &[&str], revisions: &str) -> Result<NamedTempFile> {
        let version = match tip.len() {
            SHA256_DIGITS => "# v3 git bundle\n@object-format=sha256",
            _ => "# v2 git bundle",
        };
        let mut file = NamedTempFile::new().map_err(scratch)?;
        write!(file, "{version}\n{tip} refs/remuda/sent\n\n").map_err(scratch)?;
        let pack = self.git(packer).args(["--stdout", "--quiet", "--delta-base-offset"]);
        pack.input(format!("{revisions}\n")).write_to(file.as_file().try_clone().map_err(scratch)?).run()?;
        if file.as_file().metadata().map_err(scratch)?.len() > BLOB_BYTES {
            return Err(Failure::usage(
                "the repository's history is over 512 MiB, too much to send; let nodes fetch it with `--repo URL`",
            ));
        }
        Ok(file)
    }

    /// Whether it fetches objects only as it needs them, as after `git clone --filter`.
    pub(super) fn is_partial(&self) -> bool {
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
