//! Which variables a process is given.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// What every turn and check gets: the path, home, locale, proxies and certificates.
const ALWAYS: &str = "PATH HOME LANG LANGUAGE LC_* TZ \
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE";
/// Remuda's own settings and the node's way into git, which `pass_env` cannot pass.
const NEVER: &str = "REMUDA_* GIT_ASKPASS GIT_CONFIG_* GIT_SSH GIT_SSH_COMMAND SSH_ASKPASS SSH_AUTH_SOCK";
/// Set when Remuda is started from a git hook; they would point its git at the caller's repository.
const GIT_LOCATION: &str = "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR \
    GIT_PREFIX GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_NAMESPACE";
const VENDORS: &str = "ANTHROPIC_* CLAUDE_* OPENAI_* CODEX_* OPENCODE_* GEMINI_* COPILOT_* PI_* OPENROUTER_*";
const CREDENTIAL_WORDS: [&str; 6] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "AUTH"];

/// It has no `Debug`, since it holds keys.
#[derive(Clone, Default)]
pub(crate) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub(super) fn of_node(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        Self(variables.into_iter().filter(|(name, _)| !is_listed(GIT_LOCATION.split(' '), name)).collect())
    }

    /// The allow-list, and whatever `patterns` name. A pattern may end in `*`.
    pub(super) fn allowed<'a>(&self, patterns: impl IntoIterator<Item = &'a str, IntoIter: Clone>) -> Self {
        let patterns = ALWAYS.split(' ').chain(patterns);
        self.filter(|name| is_listed(patterns.clone(), name) && !is_listed(NEVER.split(' '), name))
    }

    pub(super) fn without_credentials(&self) -> Self {
        self.filter(|name| {
            let upper = name.to_string_lossy().to_uppercase();
            !is_listed(VENDORS.split(' '), name) && !CREDENTIAL_WORDS.iter().any(|word| upper.contains(word))
        })
    }

    fn filter(&self, keep: impl Fn(&OsStr) -> bool) -> Self {
        Self(
            self.iter()
                .filter(|(name, _)| keep(name))
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
        )
    }

    /// An empty value counts as none.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str().filter(|value| !value.is_empty())
    }

    pub(crate) fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub(crate) fn extend(
        &mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) {
        variables.into_iter().for_each(|(name, value)| self.set(name, value));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// The directory that `variable` names, or else `default` under the home directory.
    pub(crate) fn directory(&self, variable: &str, default: &str) -> PathBuf {
        let in_home = || Path::new(self.get("HOME").unwrap_or("/")).join(default);
        self.get(variable).map_or_else(in_home, PathBuf::from)
    }

    /// The absolute path of an executable file. Links are kept, since a program may go by its name.
    pub(super) fn find_program(&self, program: &str) -> Option<PathBuf> {
        let is_runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
        match program.strip_prefix("~/") {
            Some(rest) => Some(Path::new(self.get("HOME")?).join(rest)).filter(is_runnable),
            None if program.contains('/') => std::path::absolute(program).ok().filter(is_runnable),
            // A relative entry would find a program in whatever repository the node was started in.
            None => std::env::split_paths(self.0.get(OsStr::new("PATH"))?)
                .filter(|directory| directory.is_absolute())
                .map(|directory| directory.join(program))
                .find(is_runnable),
        }
    }
}

fn is_listed<'a>(mut patterns: impl Iterator<Item = &'a str>, name: &OsStr) -> bool {
    patterns.any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_encoded_bytes().starts_with(prefix.as_bytes()),
        None => name == pattern,
    })
}
