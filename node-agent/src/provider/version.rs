//! A CLI's version, asked for only when something depends on it.

use std::fmt;
use std::time::Duration;

use remuda_common::failure::Failure;

use super::Binding;
use crate::dialect;
use crate::turn::{Access, CommandReport, CommandRequest, Leash, Supervisor, TurnRequest};

/// A first run may unpack hundreds of megabytes.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// An older Codex ignores overrides that it does not know, and would review with no reviewers.
const CODEX_WITH_OVERRIDES: Version = Version([0, 130, 0]);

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

impl Supervisor {
    /// Asks a CLI about itself, in the environment of its turns.
    pub(super) async fn probe(&self, binding: &Binding, args: &[&str], leash: &Leash) -> CommandReport {
        let argv = std::iter::once(binding.binary.as_os_str()).chain(args.iter().map(AsRef::as_ref));
        let access = Access::Provider(binding.environment.clone());
        self.run_command(CommandRequest { access, ..CommandRequest::argv(argv, "/", PROBE_TIMEOUT) }, leash)
            .await
    }

    pub(super) async fn version(&self, binding: &Binding, leash: &Leash) -> Option<Version> {
        let ask = async || {
            let report = self.probe(binding, &["--version"], leash).await;
            Version::find(&String::from_utf8_lossy(&report.output))
                .filter(|_| report.result == Ok(0))
                .ok_or(())
        };
        binding.version.get_or_try_init(ask).await.ok().copied()
    }

    pub(crate) async fn check_version(
        &self,
        binding: &Binding,
        request: &TurnRequest,
        leash: &Leash,
    ) -> Result<(), Failure> {
        let has_overrides =
            request.subagents || request.pass_claude_md || binding.config.pass_claude_md == Some(true);
        if binding.kind.name == "codex"
            && has_overrides
            && self.version(binding, leash).await.is_some_and(|version| version < CODEX_WITH_OVERRIDES)
        {
            return Err(dialect::unsupported());
        }
        Ok(())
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
