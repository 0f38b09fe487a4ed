//! What a binding's CLI needs of the isolation that its turn runs in.

use std::fs;
use std::path::Path;

use remuda_system::files::is_executable;

use super::Binding;
use super::version::PROBE_TIMEOUT;
use crate::exec::{CancelScope, Command, Isolation, Level, Runner};

/// The entries of a CLI's state that make it run commands, or follow instructions. The user's own sessions use
/// them too, so through them a turn could act outside its sandbox.
const SETTINGS: &str = "settings.json settings.local.json config.toml opencode.json opencode.jsonc mcp-config.json \
    hooks hooks.json plugin plugins extensions commands agents skills rules policies prompts bin local packages \
    CLAUDE.md AGENTS.md GEMINI.md .env";

/// Any other entry with one of these extensions is a script that the settings may name.
const SCRIPTS: [&str; 6] = ["sh", "py", "js", "mjs", "cjs", "ts"];
/// The folders in which a CLI keeps scripts that its running sessions load, the user's own among them.
const LIVE_SCRIPTS: [&str; 4] = ["shell-snapshots", "shell_snapshots", "session-env", "ide"];

impl Binding {
    /// Lets a turn use its CLI's state, which holds the login and the sessions. Only folders that exist can be
    /// allowed, so they are made.
    pub(crate) fn allow_state(&self, isolation: &mut Isolation) {
        for path in self.state() {
            if path.extension().is_none_or(|extension| extension != "json") {
                let _ = fs::create_dir_all(&path);
            }
            if isolation.level == Level::Sandboxed {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
                isolation.sandbox.frozen.extend(entries.filter(|entry| is_setting(entry)));
                isolation.sandbox.temporary.extend(
                    LIVE_SCRIPTS
                        .map(|name| path.join(name))
                        .into_iter()
                        .filter(|folder| !folder.is_symlink()),
                );
            }
            isolation.allow_writing([path]);
        }
    }

    /// Lets a sandboxed turn that has no gateway reach its vendor, and renew its login.
    pub(crate) fn allow_vendor(&self, isolation: &mut Isolation) {
        let hosts = self.kind.shipped.iter().flat_map(|cli| cli.hosts.split_whitespace());
        isolation.sandbox.network.allowed.others.extend(hosts.filter_map(|host| host.parse().ok()));
    }

    /// Whether the CLI has a sandbox of its own for read-only turns, which cannot start under `isolation`. Such a
    /// CLI then fails each command, and still ends the turn as if all were well.
    pub(crate) async fn has_broken_sandbox(
        &self,
        runner: &Runner,
        isolation: &Isolation,
        directory: &Path,
        scope: &CancelScope,
    ) -> bool {
        let Some(args) = self.kind.shipped.as_ref().and_then(|cli| cli.sandbox_trial) else { return false };
        let try_it = async || {
            let argv = std::iter::once(self.binary.as_os_str()).chain(args.iter().map(AsRef::as_ref));
            let command = Command {
                isolation: Some(isolation.clone()),
                ..Command::new(argv, directory, PROBE_TIMEOUT, self.environment.clone())
            };
            if runner.run_command(command, scope).await.result == Ok(0) { Ok(()) } else { Err(()) }
        };
        self.own_sandbox_starts.get_or_try_init(try_it).await.is_err()
    }
}

fn is_setting(entry: &Path) -> bool {
    is_executable(entry)
        || SETTINGS.split_whitespace().any(|name| entry.ends_with(name))
        || entry.extension().is_some_and(|extension| SCRIPTS.iter().any(|script| extension == *script))
}
