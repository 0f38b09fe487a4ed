//! Runs git, and reads and writes the files of git directories directly, which is far cheaper than `git clone`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use remuda_common::content::is_commit_id;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::git::is_ref_name;
use remuda_common::limits::{CHECK_OUTPUT_BYTES, MESSAGE_BYTES};
use remuda_system::paths::{borrow_from_git, from_git, os_string, to_git};

use super::{files, names};
use crate::exec::{CancelScope, Capture, Command, Runner};

const TIMEOUT: Duration = Duration::from_mins(30);
const LOGGED_CHARS: usize = 400;
/// The most that git may print, which is enough to list some millions of files.
const LISTING_BYTES: usize = 256 << 20;
/// The mode of a submodule's entry in a tree.
pub(super) const GITLINK: &str = "160000";
/// Matches every `.gitattributes`. It is a pathspec, so its call needs `--no-literal-pathspecs`.
pub(super) const ATTRIBUTE_FILES: &str = ":(glob)**/.gitattributes";

/// Variables for calls that stay on the node's disk. They turn off the network and git's system and user
/// configuration, which a turn could have changed.
pub(super) const SEALED: [(&str, &str); 7] = [
    ("GIT_ALLOW_PROTOCOL", ""),
    ("GIT_ATTR_NOSYSTEM", "1"),
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_CONFIG_COUNT", "0"),
    ("GIT_CONFIG_PARAMETERS", ""),
    ("GIT_LITERAL_PATHSPECS", "1"),
];
/// For talking to an origin, with the operator's configuration and credentials.
const ONLINE: [(&str, &str); 2] =
    [("GIT_TERMINAL_PROMPT", "0"), ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh")];

/// Runs git in one directory, with a set of environment variables.
#[derive(Clone)]
pub(super) struct Git {
    runner: Arc<Runner>,
    directory: PathBuf,
    env: Vec<(OsString, OsString)>,
}

pub(super) struct Output {
    pub(super) code: i32,
    pub(super) stdout: Vec<u8>,
    pub(super) stderr: String,
}

/// One call being put together.
pub(super) struct Call<'a> {
    git: &'a Git,
    request: Command,
    /// Set for a call to an origin, which stops when this scope is cancelled. Other calls ignore a cancellation,
    /// because they are needed to save the attempt's work.
    online: Option<&'a CancelScope>,
}

impl Git {
    pub(super) fn new(runner: Arc<Runner>, directory: &Path) -> Self {
        Self { runner, directory: directory.to_owned(), env: Vec::new() }.with("LC_ALL", "C")
    }

    /// Git in another directory, with none of this one's variables.
    pub(super) fn elsewhere(&self, directory: &Path) -> Self {
        Self::new(self.runner.clone(), directory)
    }

    /// Git with another working tree, and all of this one's other variables.
    pub(super) fn in_tree(&self, tree: &Path) -> Self {
        Self { directory: tree.to_owned(), ..self.clone() }.with("GIT_WORK_TREE", tree)
    }

    pub(super) fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    pub(super) fn call<'a>(&'a self, arguments: &[&str]) -> Call<'a> {
        let mut request = self.runner.own_command(["git"].iter().chain(arguments), &self.directory, TIMEOUT);
        request.environment.extend(self.env.iter().cloned());
        request.capture = Capture::Separate { stdout: LISTING_BYTES, stderr: CHECK_OUTPUT_BYTES };
        Call { git: self, request, online: None }
    }
}

impl<'a> Call<'a> {
    pub(super) fn args<S: Into<OsString>>(mut self, arguments: impl IntoIterator<Item = S>) -> Self {
        self.request.argv.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub(super) fn stdin(mut self, bytes: impl Into<Bytes>) -> Self {
        self.request.stdin = Some(bytes.into());
        self
    }

    /// For a command that reads paths under `-z --stdin`.
    pub(super) fn path_input(self, paths: &[PathBuf]) -> Self {
        self.stdin(paths.iter().flat_map(|path| [&to_git(path)[..], b"\0"].concat()).collect::<Vec<_>>())
    }

    pub(super) fn online(mut self, scope: &'a CancelScope) -> Self {
        self.online = Some(scope);
        self
    }

    /// For a caller that runs it in its own way.
    pub(super) fn into_command(self) -> Command {
        self.request
    }

    /// Runs the call. An exit code other than 0 is not an error, unless git says that the disk is full.
    pub(super) async fn output(mut self) -> Result<Output, Failure> {
        let variables = if self.online.is_some() { &ONLINE[..] } else { &SEALED[..] };
        self.request.environment.extend(variables.iter().copied());
        let report =
            self.git.runner.run_command(self.request, self.online.unwrap_or(&CancelScope::default())).await;
        let code = report.result.map_err(|failure| match failure.category {
            Category::Canceled | Category::NodeLost | Category::ProcessCleanup => failure,
            _ => {
                tracing::error!(%failure, "cannot run git; check that it is installed");
                Failure { cleanup_failed: failure.cleanup_failed, ..Category::Workspace.into() }
            }
        })?;
        let stderr = String::from_utf8_lossy(&report.stderr).into_owned();
        if code != 0
            && ["No space left", "quota exceeded", "Out of diskspace"]
                .iter()
                .any(|text| stderr.contains(text))
        {
            return Err(Failure::because(Category::Workspace, Cause::DiskFull));
        }
        Ok(Output { code, stdout: report.output, stderr })
    }

    pub(super) async fn succeeds(self) -> Result<bool, Failure> {
        Ok(self.output().await?.code == 0)
    }

    /// Runs the call and returns its stdout. An exit code other than 0 is an error.
    pub(super) async fn run(self) -> Result<Vec<u8>, Failure> {
        let online = self.online.is_some();
        let is_verb =
            |word: &&OsString| word.as_encoded_bytes().iter().all(|b| b.is_ascii_lowercase() || *b == b'-');
        let verb = self.request.argv[1..]
            .iter()
            .filter(is_verb)
            .find(|word| !word.as_encoded_bytes().starts_with(b"-"))
            .cloned();
        let Output { code, stdout, stderr } = self.output().await?;
        if code == 0 {
            Ok(stdout)
        } else if online {
            tracing::warn!(
                ?verb,
                code,
                said = without_credentials(&stderr),
                "git could not use the repository"
            );
            Err(Failure::because(Category::Workspace, Cause::Repository))
        } else if is_filter_failure(&stderr) {
            Err(Failure::because(Category::Workspace, Cause::Filter))
        } else {
            // Git's message is not logged, because it can quote names that a provider chose.
            tracing::warn!(?verb, code, "git failed in a workspace");
            Err(Category::Workspace.into())
        }
    }

    /// The object id that it prints.
    pub(super) async fn id(self) -> Result<String, Failure> {
        object_id(&self.run().await?).ok_or(Category::Workspace.into())
    }

    /// The paths that it prints under `-z`.
    pub(super) async fn paths(self) -> Result<Vec<PathBuf>, Failure> {
        Ok(fields(&self.run().await?).map(path_of).collect())
    }
}

/// The parts of what git prints under `-z`.
pub(super) fn fields(printed: &[u8]) -> impl Iterator<Item = &[u8]> {
    printed.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}

pub(super) fn path_of(bytes: &[u8]) -> PathBuf {
    from_git(bytes).into_owned()
}

/// One line of `ls-files --stage`, or of the conflicts that `merge-tree` lists.
pub(super) struct Entry<'a> {
    pub(super) mode: &'a str,
    pub(super) id: &'a str,
    pub(super) path: &'a Path,
}

impl<'a> Entry<'a> {
    pub(super) fn parse(line: &'a [u8]) -> Option<Self> {
        let tab = line.iter().position(|&byte| byte == b'\t')?;
        let mut words = str::from_utf8(&line[..tab]).ok()?.split(' ');
        Some(Self { mode: words.next()?, id: words.next()?, path: borrow_from_git(&line[tab + 1..])? })
    }

    /// As `update-index -z --index-info` reads it. The mode `0` removes the path.
    pub(super) fn index_info(&self) -> Vec<u8> {
        [format!("{} {}\t", self.mode, self.id).as_bytes(), &to_git(self.path), b"\0"].concat()
    }
}

pub(super) fn is_filter_failure(stderr: &str) -> bool {
    ["clean filter '", "smudge filter ", "external filter '"].iter().any(|words| stderr.contains(words))
}

pub(super) fn object_id(printed: &[u8]) -> Option<String> {
    str::from_utf8(printed).ok().map(str::trim).filter(|id| is_commit_id(id)).map(str::to_owned)
}

fn without_credentials(message: &str) -> String {
    let words =
        message.split_whitespace().map(|word| match (word.split_once("://"), word.rsplit_once('@')) {
            (Some((scheme, _)), Some((_, host))) => format!("{scheme}://{host}"),
            _ => word.to_owned(),
        });
    words.collect::<Vec<_>>().join(" ").chars().take(LOGGED_CHARS).collect()
}

/// A line of a git configuration file.
pub(super) fn setting(name: &str, value: impl AsRef<OsStr>) -> Vec<u8> {
    [b"\t", name.as_bytes(), b" = ", &quoted(value), b"\n"].concat()
}

/// Lets the repository whose objects are in `objects` borrow those in `lender`.
pub(super) fn borrow_objects(objects: &Path, lender: &Path) -> io::Result<()> {
    files::ensure_directory(objects)?;
    files::ensure_directory(&objects.join("info"))?;
    let alternates = objects.join("info/alternates");
    files::remove(&alternates)?;
    // Libraries other than git's own read only the unquoted form.
    let bytes = to_git(lender);
    let line = if bytes.contains(&b'\n') { quoted(lender) } else { bytes.to_vec() };
    fs::write(alternates, [&line[..], b"\n"].concat())
}

/// The git directory of a working tree: its `.git`, or the one that a `.git` file names.
pub(super) fn directory_of(tree: &Path) -> Option<PathBuf> {
    let entry = tree.join(".git");
    if files::is_real_directory(&entry) {
        return Some(entry);
    }
    let link = files::read_small(&entry, MESSAGE_BYTES)?;
    Some(tree.join(path_of(link.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

/// The commit that a turn's git directory has checked out. This reads the files, because git must not run with
/// configuration that a turn wrote. `shared` holds the branches, and differs only for a linked worktree.
pub(super) fn head_in(directory: &Path, shared: &Path) -> Option<String> {
    let read = |file: PathBuf| String::from_utf8(files::read_small(&file, MESSAGE_BYTES)?).ok();
    let packed = |name: &str| {
        let refs = read(shared.join("packed-refs"))?;
        refs.lines().find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.to_owned()))
    };
    let head = read(directory.join("HEAD"))?;
    let id = match head.trim().strip_prefix("ref: ") {
        Some(name) if is_ref_name(name) => read(shared.join(name)).or_else(|| packed(name))?,
        _ => head,
    };
    object_id(id.as_bytes())
}

/// A value in a git configuration file, or a line of `alternates`.
pub(super) fn quoted(value: impl AsRef<OsStr>) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => vec![b'\\', byte],
        b'\n' => b"\\n".to_vec(),
        0 => Vec::new(),
        _ => vec![byte],
    };
    [b'"']
        .into_iter()
        .chain(value.as_ref().as_encoded_bytes().iter().flat_map(escape))
        .chain([b'"'])
        .collect()
}

/// A pattern for `info/exclude` that matches just this path.
pub(super) fn exact_pattern(path: &Path) -> OsString {
    let escape = |&byte: &u8| match byte {
        b'\\' | b'*' | b'?' | b'[' | b' ' => vec![b'\\', byte],
        b'\n' => vec![b'?'],
        _ => vec![byte],
    };
    let pattern: Vec<u8> = [b'/'].into_iter().chain(to_git(path).iter().flat_map(escape)).collect();
    os_string(pattern)
}

/// Makes `directory` a repository whose object ids are as long as `sample_id`.
pub(super) fn write_skeleton(
    directory: &Path,
    sample_id: &str,
    head: &str,
    settings: &[u8],
) -> io::Result<()> {
    let format = match sample_id.len() {
        64 => "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n",
        _ => "[core]\n\trepositoryformatversion = 0\n",
    };
    // Git's background maintenance would be killed when its command ends, and leave locks behind.
    let no_upkeep = "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n";
    // The ignore and attribute files of the node's user must not affect the submitter's repository.
    let no_rules = "[core]\n\texcludesFile = /dev/null\n\tattributesFile = /dev/null\n";
    // Windows has no modes, few of its users may make links, and a workspace's paths pass its old limit of 260.
    let system = if cfg!(windows) {
        "[core]\n\tfilemode = false\n\tsymlinks = false\n\tlongpaths = true\n"
    } else if cfg!(target_os = "macos") {
        // As `git init` sets it there, so that an accent in a new file's name is committed in its usual form.
        "[core]\n\tprecomposeunicode = true\n"
    } else {
        ""
    };
    fs::create_dir_all(directory.join("refs"))?;
    fs::write(directory.join("HEAD"), format!("{head}\n"))?;
    let case = if names::ignores_case(directory) { "[core]\n\tignorecase = true\n" } else { "" };
    fs::write(
        directory.join("config"),
        [[format, no_upkeep, no_rules, system, case].concat().as_bytes(), settings].concat(),
    )
}
