//! A scratch HOME, a PATH of the test's own making, and a git repository to work on.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use super::{Outcome, Process, find_program, stub, user, wait_for};

/// All that a turn or a check can run, besides what a test adds. No provider of the machine's is here.
const PROGRAMS: &str = "awk basename bash cat chmod cmp cp cut date dd dirname env false find flock git grep head ln ls \
    mkdir mkfifo mktemp mv nohup printf readlink rm rmdir sed seq setsid sh sleep sort tail tee test touch tr true uname wc xargs yes";

/// Holds `home/`, `bin/`, `repo/` with one commit on `main`, `state/` and `config.toml`.
pub(crate) struct Sandbox {
    root: tempfile::TempDir,
    environment: Vec<(String, String)>,
    binary: PathBuf,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        let sandbox =
            Self { root: tempfile::tempdir().unwrap(), environment: Vec::new(), binary: user::binary() };
        ["home", "bin", "repo", "tmp"]
            .iter()
            .for_each(|folder| fs::create_dir(sandbox.path(folder)).unwrap());
        for name in PROGRAMS.split_whitespace() {
            find_program(name)
                .into_iter()
                .for_each(|program| symlink(program, sandbox.path("bin").join(name)).unwrap());
        }
        sandbox.write("config.toml", "");
        sandbox.write("home/.gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n");
        sandbox.git(&["init", "--quiet", "--initial-branch=main"]);
        sandbox.write("repo/README.md", "A project.\n");
        sandbox.commit_all();
        sandbox
    }

    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// `$SANDBOX` in the text becomes the sandbox's path, so that turns can leave notes outside their clone.
    pub(crate) fn write(&self, relative: &str, text: &str) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, self.expand(text)).unwrap();
        path
    }

    pub(crate) fn expand(&self, text: &str) -> String {
        text.replace("$SANDBOX", self.root.path().to_str().unwrap())
    }

    /// Empty when the file is missing.
    pub(crate) fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap_or_default()
    }

    pub(crate) fn lines(&self, relative: &str) -> Vec<String> {
        self.read(relative).lines().map(str::to_owned).collect()
    }

    /// Waits until a file has this many whole lines.
    #[track_caller]
    pub(crate) fn wait_for_lines(&self, relative: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{count} lines in {relative}"), || {
            (self.read(relative).matches('\n').count() >= count).then(|| self.lines(relative))
        })
    }

    /// Adds to the operator's configuration. Top-level keys must come before any table.
    pub(crate) fn configure(&self, toml: &str) {
        self.write("config.toml", &format!("{}\n{toml}\n", self.read("config.toml")));
    }

    /// Puts a shell script on the sandbox's PATH.
    pub(crate) fn script(&self, name: &str, body: &str) -> PathBuf {
        let path = self.path(&format!("bin/{name}"));
        // Written by a child: a descriptor open in this process could be inherited by another test's
        // fork, and make the script's own start fail with ETXTBSY.
        let mut writer = Command::new("/bin/sh")
            .args(["-c", "cat >\"$0\""])
            .arg(&path)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        writer
            .stdin
            .take()
            .unwrap()
            .write_all(self.expand(&format!("#!/bin/sh\n{body}\n")).as_bytes())
            .unwrap();
        assert!(writer.wait().unwrap().success());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Defines a `plain-stdout` binding that runs a script, with the prompt on its stdin.
    pub(crate) fn agent(&self, name: &str, body: &str) {
        let binary = self.script(name, body);
        self.configure(&format!("[bindings.{name}]\ntype = \"plain-stdout\"\nbinary = {binary:?}"));
    }

    /// Sets a variable for every later command.
    pub(crate) fn set_env(&mut self, name: &str, value: &str) {
        self.environment.push((name.to_owned(), value.to_owned()));
    }

    /// Chooses the `remuda` of every later command, controller and node.
    pub(crate) fn use_binary(&mut self, binary: impl Into<PathBuf>) {
        self.binary = binary.into();
    }

    /// The `remuda` that later commands run.
    pub(crate) fn binary(&self) -> &Path {
        &self.binary
    }

    /// Any program, in `repo/`. Beside the model stub it keeps the stub's HOME, variables and CLIs.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let mut path = self.path("bin").into_os_string();
        if stub::is_beside_stub() {
            path.push(format!(":{}", std::env::var("PATH").unwrap()));
        } else {
            command
                .env_clear()
                .env("HOME", self.path("home"))
                .env("TMPDIR", self.path("tmp"))
                .env("LANG", "C.UTF-8");
        }
        command.env("PATH", path).env("GIT_CONFIG_NOSYSTEM", "1").env("XDG_STATE_HOME", self.path("state"));
        command.env("REMUDA_CONFIG", self.path("config.toml")).envs(self.environment.iter().cloned());
        command.current_dir(self.path("repo")).stdin(Stdio::null());
        command
    }

    pub(crate) fn remuda(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.binary);
        command.args(arguments.iter().map(|argument| self.expand(argument)));
        command
    }

    pub(crate) fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.remuda(arguments))
    }

    /// Runs `remuda` to its end.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> Outcome {
        self.spawn(arguments).wait()
    }

    /// Runs `remuda --json`, which must succeed.
    #[track_caller]
    pub(crate) fn json(&self, arguments: &[&str]) -> Value {
        self.run(&[&["--json"], arguments].concat()).exits(0).json()
    }

    /// The whole event log.
    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        self.run(&["events"])
            .exits(0)
            .stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Runs git in `repo/`, which must succeed, and gives its trimmed output.
    #[track_caller]
    pub(crate) fn git(&self, arguments: &[&str]) -> String {
        let output = self
            .command("git")
            .args(arguments.iter().map(|argument| self.expand(argument)))
            .output()
            .unwrap();
        assert!(output.status.success(), "git {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    pub(crate) fn commit_all(&self) {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message=Work"]);
    }
}
