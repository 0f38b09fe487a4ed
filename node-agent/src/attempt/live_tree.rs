//! What a turn has changed so far, while it is still running.

use std::path::PathBuf;
use std::time::Duration;

use super::Attempt;
use crate::exec::{CancelScope, Command, Environment, Isolation, Runner};
use crate::workspace::{Patch, Workspace, files};

const GIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A working tree that a turn is changing.
pub(crate) struct LiveTree {
    root: PathBuf,
    /// The commit that the attempt started from.
    head: String,
    environment: Environment,
    /// The turn's own. It may have set its repository up to run anything, so git gets no more than the turn has.
    isolation: Isolation,
}

impl Attempt<'_> {
    pub(super) fn live_tree(&self, workspace: &Workspace, isolation: &Isolation) -> Option<LiveTree> {
        Some(LiveTree {
            head: workspace.checkout.as_ref()?.head().to_owned(),
            root: workspace.root.clone(),
            environment: self.command_environment(workspace),
            isolation: isolation.clone(),
        })
    }
}

impl LiveTree {
    /// It uses an index of its own, so the turn notices nothing. `None` if git fails, as when the turn ends meanwhile.
    pub(crate) async fn patch(&self, runner: &Runner, stat: bool) -> Option<Patch> {
        let index = format!(".git/diff-index-{}", fastrand::u64(..));
        let git = |arguments: &[&str]| {
            let mut environment = self.environment.clone();
            environment.set("GIT_INDEX_FILE", self.root.join(&index));
            let command = Command::new(["git"].iter().chain(arguments), &self.root, GIT_TIMEOUT, environment);
            Command { isolation: Some(self.isolation.clone()), ..command }
        };
        let read = async {
            for arguments in [&["read-tree", &self.head][..], &["add", "--all", "--intent-to-add"]] {
                runner
                    .run_command(git(arguments), &CancelScope::default())
                    .await
                    .result
                    .ok()
                    .filter(|&code| code == 0)?;
            }
            Patch::read(runner, git(&[Patch::arguments(stat), vec![&self.head, "--"]].concat())).await
        };
        let patch = read.await;
        if files::is_real_directory(&self.root.join(".git")) {
            let _ = files::remove(&self.root.join(index));
        }
        patch
    }
}
