//! Which variables a process is given.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{self, Path, PathBuf};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use remuda_common::variables;
use remuda_system::files::is_executable;

/// Set when Remuda is started from a git hook; they would point its git at the caller's repository.
const GIT_LOCATION: &str = "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR \
    GIT_PREFIX GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_NAMESPACE";

/// It has no `Debug`, since it holds keys.
#[derive(Clone, Default)]
pub(crate) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    /// The node's own variables, but for those that would point git at another repository.
    pub(crate) fn of_node(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut all = Self::default();
        all.extend(variables);
        all.0.retain(|name, _| !is_listed(GIT_LOCATION.split(' '), name));
        all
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
        self.0.get(OsStr::new(&*variables::folded(name)))?.to_str().filter(|value| !value.is_empty())
    }

    pub(crate) fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        let name = name.into();
        let name = name.to_str().map(|text| variables::folded(text).into_owned().into()).unwrap_or(name);
        self.0.insert(name, value.into());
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

    fn home(&self) -> Option<&str> {
        self.get(if cfg!(windows) { "USERPROFILE" } else { "HOME" })
    }

    pub(crate) fn temporary_folder(&self) -> &Path {
        Path::new(self.get(if cfg!(windows) { "TEMP" } else { "TMPDIR" }).unwrap_or("/tmp"))
    }

    /// The directory that `variable` names, or else `default` under the home directory.
    pub(crate) fn directory(&self, variable: &str, default: &str) -> PathBuf {
        let in_home = || Path::new(self.home().unwrap_or("/")).join(default);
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
        match program.strip_prefix("~/") {
            Some(rest) => runnable(Path::new(self.home()?).join(rest)),
            None if program.contains(path::is_separator) => runnable(path::absolute(program).ok()?),
            // A relative entry would find a program in whatever repository the node was started in.
            None => std::env::split_paths(self.0.get(OsStr::new("PATH"))?)
                .filter(|directory| directory.is_absolute())
                .find_map(|directory| runnable(directory.join(program))),
        }
    }

    /// Whether a shell would find `name`. Git's shell for Windows adds the usual tools, such as `grep`, to its `PATH`.
    pub(crate) fn has_command(&self, name: &str) -> bool {
        self.find_program(name).is_some() || (cfg!(windows) && self.find_with_git("usr/bin", name).is_some())
    }

    /// A POSIX shell by its name. On Windows it is Git's, since a `bash` on `PATH` there leads into WSL.
    pub(crate) fn find_shell(&self, name: &str) -> Option<PathBuf> {
        if cfg!(windows) { self.find_with_git("bin", name) } else { self.find_program(name) }
    }

    /// A program in a folder of Git for Windows, whose `git` lies in its `cmd`, `bin` or `mingw64\bin`.
    fn find_with_git(&self, folder: &str, name: &str) -> Option<PathBuf> {
        let git = self.find_program("git")?;
        git.ancestors().skip(2).take(2).find_map(|root| runnable(root.join(folder).join(name)))
    }

    /// The shell for a command line that asks for no other.
    pub(crate) fn default_shell(&self) -> PathBuf {
        if cfg!(windows) {
            self.find_shell("sh").or_else(|| self.find_program("sh")).unwrap_or_else(|| "sh".into())
        } else {
            "/bin/sh".into()
        }
    }
}

/// `path`, with the extension that Windows would add to it, if that is a program.
fn runnable(path: PathBuf) -> Option<PathBuf> {
    which::which_all(path).ok()?.find(|found| is_executable(found))
}

fn is_listed<'a>(mut patterns: impl Iterator<Item = &'a str>, name: &OsStr) -> bool {
    patterns.any(|pattern| {
        let pattern = variables::folded(pattern);
        match pattern.strip_suffix('*') {
            Some(prefix) => name.as_encoded_bytes().starts_with(prefix.as_bytes()),
            None => name == &*pattern,
        }
    })
}
