//! Which variables a process is given.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use remuda_common::variables;
use rustix::fs::{Access, access};

/// Set when Remuda is started from a git hook; they would point its git at the caller's repository.
const GIT_LOCATION: &str = "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR \
    GIT_PREFIX GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_NAMESPACE";

/// It has no `Debug`, since it holds keys.
#[derive(Clone, Default)]
pub(crate) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    /// The node's own variables, but for those that would point git at another repository.
    pub(crate) fn of_node(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        Self(variables.into_iter().filter(|(name, _)| !is_listed(GIT_LOCATION.split(' '), name)).collect())
    }

    /// What passes by default, and whatever `patterns` name. A pattern may end in `*`.
    pub(crate) fn allowed<'a>(&self, patterns: impl IntoIterator<Item = &'a str, IntoIter: Clone>) -> Self {
        let mut allowed = self.filter(variables::passes_by_default);
        allowed.extend(self.named(patterns).0);
        allowed
    }

    /// Only what `patterns` name.
    pub(crate) fn named<'a>(&self, patterns: impl IntoIterator<Item = &'a str, IntoIter: Clone>) -> Self {
        let patterns = patterns.into_iter();
        self.filter(|name, _| is_listed(patterns.clone(), name.as_ref()) && !variables::is_reserved(name))
    }

    /// `keep` is given each name and value.
    pub(crate) fn filter(&self, keep: impl Fn(&str, &str) -> bool) -> Self {
        Self(
            self.iter()
                .filter(|(name, value)| keep(&name.to_string_lossy(), &value.to_string_lossy()))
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

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|name| name.to_str())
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

    /// `path`, with the home directory in place of a leading `~`.
    pub(crate) fn expand(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| self.directory("", "").join(rest))
    }

    /// The proxy through which a program with these variables would reach `url`.
    pub(crate) fn proxy_for(&self, url: &Uri) -> Option<Intercept> {
        let variable = |name: &str| self.get(&name.to_lowercase()).or(self.get(name)).unwrap_or_default();
        let matcher = Matcher::builder()
            .all(variable("ALL_PROXY"))
            .http(variable("HTTP_PROXY"))
            .https(variable("HTTPS_PROXY"))
            .no(variable("NO_PROXY"));
        matcher.build().intercept(url)
    }

    /// The absolute path of an executable file. Links are kept, since a program may go by its name.
    pub(crate) fn find_program(&self, program: &str) -> Option<PathBuf> {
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
