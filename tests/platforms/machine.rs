//! A user's machine, with a scratch home, on which `remuda` is run as it is or under Wine.

use std::env::{self, consts};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);
const WINE: &str = "/usr/lib/wine/wine64";

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

pub(crate) struct Machine {
    pub(crate) system: &'static str,
    /// Where cargo put `remuda` for this machine.
    build: PathBuf,
    wine_prefix: Option<PathBuf>,
    home: TempDir,
}

impl Machine {
    pub(crate) fn native() -> Self {
        let build = Path::new(env!("CARGO_BIN_EXE_remuda")).parent().unwrap().to_owned();
        Self::new(consts::OS, build, None)
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn wine() -> Self {
        let path =
            |name| env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; .ci/cross sets it")).into();
        Self::new("windows", path("REMUDA_TEST_WINDOWS_BUILD"), Some(path("REMUDA_TEST_WINE_PREFIX")))
    }

    fn new(system: &'static str, build: PathBuf, wine_prefix: Option<PathBuf>) -> Self {
        // Real homes have spaces and accents.
        let home = tempfile::Builder::new().prefix("hôme of ").tempdir().unwrap();
        let machine = Self { system, build, wine_prefix, home };
        machine.write("config.toml", "");
        machine
    }

    fn program(&self, name: &str) -> PathBuf {
        let path = self.build.join(name).with_extension(if self.system == "windows" { "exe" } else { "" });
        assert!(path.exists(), "{} is missing; run `cargo build --examples`", path.display());
        path
    }

    /// The path as a program on this machine must be told it.
    fn spell(&self, path: &Path) -> String {
        let text = path.to_str().unwrap();
        if self.wine_prefix.is_some() { format!("Z:{}", text.replace('/', "\\")) } else { text.to_owned() }
    }

    pub(crate) fn toy_agent(&self) -> String {
        self.spell(&self.program("examples/toy-agent"))
    }

    /// Writes a file in the home folder, and gives its path.
    pub(crate) fn write(&self, name: &str, content: &str) -> String {
        let path = self.home.path().join(name);
        fs::write(&path, content).unwrap();
        self.spell(&path)
    }

    /// Makes `toy` a binding that runs `program`. `more` adds keys to its table.
    pub(crate) fn bind(&self, program: &str, arguments: &[&str], more: &str) {
        let table = format!(
            "[bindings.toy]\ntype = 'plain-stdout'\nbinary = {program:?}\nargs = {arguments:?}\n{more}"
        );
        self.write("config.toml", &table.replace('\n', if self.system == "windows" { "\r\n" } else { "\n" }));
    }

    pub(crate) fn start(&self, arguments: &[&str]) -> Running {
        let (home, remuda) = (self.home.path(), self.program("remuda"));
        let mut command = Command::new(if self.wine_prefix.is_some() { Path::new(WINE) } else { &remuda });
        command.env_clear().current_dir(home).env("PATH", path_with_git()).env("LANG", "C.UTF-8");
        command.envs(["HOME", "USERPROFILE", "TMPDIR", "TEMP"].map(|name| (name, home)));
        command
            .envs(["SYSTEMROOT", "PATHEXT"].into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.env("REMUDA_CONFIG", self.spell(&home.join("config.toml")));
        command.env("REMUDA_STATE_DIR", self.spell(&home.join("state")));
        if let Some(prefix) = &self.wine_prefix {
            // Wine finds its server through the temporary folder, so that must be the same for every test.
            command.arg(remuda).env("WINEPREFIX", prefix).env("WINEDEBUG", "-all").env_remove("TMPDIR");
        }
        // Files, since a pipe would stay open for as long as Wine's services run.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let reopen = |file: &NamedTempFile| -> File { file.reopen().unwrap() };
        command.args(arguments).stdin(Stdio::null()).stdout(reopen(&stdout)).stderr(reopen(&stderr));
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Runs a command that is to exit with `code`.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str], code: i32) -> Running {
        self.start(arguments).exits(code)
    }
}

/// The system's own programs, and git.
fn path_with_git() -> std::ffi::OsString {
    let git = which::which("git").unwrap().parent().unwrap().to_owned();
    let system = env::var_os("SYSTEMROOT").map(|root| vec![Path::new(&root).join("System32")]);
    env::join_paths([git].into_iter().chain(system.unwrap_or(vec!["/usr/bin".into(), "/bin".into()])))
        .unwrap()
}

/// Killed when dropped. If the test is failing, its output is shown then.
pub(crate) struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub(crate) fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout()).unwrap()
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub(crate) fn exits(mut self, code: i32) -> Self {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code));
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!((self.stdout() + &self.stderr()).contains(text), "it did not say {text:?}");
        self
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- stdout\n{}\n--- stderr\n{}", self.stdout(), self.stderr());
        }
    }
}
