//! Patches for people to read, between two commits of a run.

use remuda_common::content::Commits;
use remuda_common::failure::Category;
use remuda_common::limits::PATCH_BYTES;

use super::{Site, Workspaces, git};
use crate::exec::{CancelScope, Capture, Command, Runner};
use crate::transfer::Downloads;

pub(crate) struct Patch {
    pub(crate) text: Vec<u8>,
    pub(crate) is_truncated: bool,
}

impl Patch {
    /// The arguments of git before the commits. They override any setting that would change the format.
    pub(crate) fn arguments(stat: bool) -> Vec<&'static str> {
        let format = if stat { "--stat" } else { "--patch" };
        let diff =
            ["diff", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"];
        [&["-c", "core.quotePath=false"][..], &diff, &[format]].concat()
    }

    /// Runs `git diff`, and stops it once it has printed all that can be sent.
    pub(crate) async fn read(runner: &Runner, command: Command) -> Option<Self> {
        let capture = Capture::Separate { stdout: PATCH_BYTES, stderr: 0 };
        let report = runner.run_command(Command { capture, ..command }, &CancelScope::default()).await;
        let mut text = report.output;
        match report.result {
            Ok(0) => Some(Self { text, is_truncated: false }),
            Err(failure) if failure.category == Category::OutputLimit => {
                text.truncate(memchr::memrchr(b'\n', &text).map_or(text.len(), |end| end + 1));
                Some(Self { text, is_truncated: true })
            }
            Ok(_) | Err(_) => None,
        }
    }
}

impl Workspaces {
    /// The patch for a `range` such as `A...B`, of commits that are under the site's head or in `unfinished`. `None`
    /// if they cannot be had.
    pub(crate) async fn patch(
        &self,
        site: &Site,
        range: &str,
        unfinished: Option<&Commits>,
        stat: bool,
        downloads: Downloads<'_>,
    ) -> Option<Patch> {
        let spec = site.repository().filter(|spec| !spec.head.is_empty())?;
        let storage = self.storage(&site.project, Some(spec));
        storage.mirror.obtain(spec, downloads).await.ok()?;
        if let Some(commits) = unfinished {
            storage.mirror.import(commits, downloads).await.ok()?;
        }
        let mut command =
            storage.mirror.git().call(&Patch::arguments(stat)).args([range, "--"]).into_command();
        command.environment.extend(git::SEALED);
        Patch::read(&self.runner, command).await
    }
}
