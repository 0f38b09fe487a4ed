//! A CLI's version, asked for only when something depends on it.

use std::fmt;
use std::time::Duration;

use super::Binding;
use crate::exec::{CancelScope, Command, CommandReport, Runner};

/// A first run may unpack hundreds of megabytes.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) [u32; 3]);

impl Version {
    /// The first `X.Y.Z` in `text`.
    fn find(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
            let mut parts = word.split('.').map(|part| part.parse().ok());
            Some(Self([parts.next()??, parts.next()??, parts.next()??]))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

impl Binding {
    /// Asks the CLI about itself, in the environment of its turns.
    pub(super) async fn probe(&self, runner: &Runner, args: &[&str], scope: &CancelScope) -> CommandReport {
        let argv = std::iter::once(self.binary.as_os_str()).chain(args.iter().map(AsRef::as_ref));
        runner.run_command(Command::new(argv, "/", PROBE_TIMEOUT, self.environment.clone()), scope).await
    }

    /// An answer is remembered, and a failure to get one is not.
    pub(super) async fn version(&self, runner: &Runner, scope: &CancelScope) -> Option<Version> {
        let ask = async || {
            let report = self.probe(runner, &["--version"], scope).await;
            match report.result {
                Ok(0) => Version::find(&String::from_utf8_lossy(&report.output)).ok_or(()),
                _ => Err(()),
            }
        };
        self.version.get_or_try_init(ask).await.ok().copied()
    }

    /// Whether the CLI is so old that it would ignore a request for subagents or for `CLAUDE.md`.
    pub(crate) async fn ignores_overrides(&self, runner: &Runner, scope: &CancelScope) -> bool {
        let Some(since) = self.kind.shipped.as_ref().and_then(|cli| cli.takes_overrides_since) else {
            return false;
        };
        self.version(runner, scope).await.is_some_and(|version| version < Version(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cli_s_way_of_giving_its_version_is_read() {
        let found =
            ["2.1.358 (Claude Code)", "codex-cli 0.177.3", "GitHub Copilot CLI 1.0.102.\nmore", "v1.2"]
                .map(|text| Version::find(text).map(|version| version.0));
        assert_eq!(found, [Some([2, 1, 358]), Some([0, 177, 3]), Some([1, 0, 102]), None]);
    }
}
