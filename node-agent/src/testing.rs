//! What this crate's tests share.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed};
use remuda_common::binding::BindingConfig;
use remuda_common::failure::{Category, Cause};
use tempfile::TempDir;

use crate::exec::{Runner, RunnerSettings};
use crate::provider::{BindingError, Providers};
use crate::turn::{Clocks, Control, Supervisor, TurnReport, TurnRequest};

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Bindings from the tables of an operator's file, on a node with only these variables and a `PATH`.
pub(crate) fn providers(tables: &str, variables: &[(&str, &str)]) -> Result<Providers, BindingError> {
    let configs: BTreeMap<String, BindingConfig> = toml::from_str(tables).unwrap();
    let variables = [("PATH", "/usr/bin:/bin")].iter().chain(variables);
    Providers::new(&configs, variables.map(|&(name, value)| (OsString::from(name), OsString::from(value))))
}

/// A supervisor with a scratch home, state directory and workspace.
pub(crate) struct Rig {
    pub(crate) providers: Providers,
    pub(crate) supervisor: Supervisor,
    root: TempDir,
}

impl Rig {
    /// The binding `it`, of that type, whose program is a shell script. `more` adds keys to its table.
    pub(crate) fn script(kind: &str, script: &str, more: &str) -> Self {
        Self::with(kind, script, more, &[], |_| {})
    }

    pub(crate) fn with(
        kind: &str,
        script: &str,
        more: &str,
        variables: &[(&str, &str)],
        adjust: impl FnOnce(&mut RunnerSettings),
    ) -> Self {
        let root = tempfile::tempdir().unwrap();
        let [home, work, program] = ["home", "work", "program"].map(|name| root.path().join(name));
        [&home, &work].into_iter().for_each(|directory| fs::create_dir(directory).unwrap());
        // Written by a child: a file that this process had open for writing could be busy at exec.
        let install = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod 755 "$0""#;
        let mut installer = std::process::Command::new("/bin/sh");
        assert!(installer.args(["-c", install]).arg(&program).arg(script).status().unwrap().success());

        let tables = format!("[shell]\n[it]\ntype = {kind:?}\nbinary = {program:?}\n{more}");
        let variables = [&[("HOME", home.to_str().unwrap())], variables].concat();
        Self::new(providers(&tables, &variables).unwrap(), root, adjust)
    }

    pub(crate) fn new(providers: Providers, root: TempDir, adjust: impl FnOnce(&mut RunnerSettings)) -> Self {
        let state_dir = root.path().join("state");
        let mut settings = RunnerSettings::new(providers.node_environment().clone(), state_dir.clone());
        adjust(&mut settings);
        let supervisor = Supervisor::new(Arc::new(Runner::new(settings).unwrap()), &state_dir);
        Self { providers, supervisor, root }
    }

    pub(crate) fn runner(&self) -> &Runner {
        &self.supervisor.runner
    }

    pub(crate) fn runner_mut(&mut self) -> &mut Runner {
        Arc::get_mut(&mut self.supervisor.runner).unwrap()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// A file in the workspace.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path("work").join(name)).unwrap_or_default()
    }

    pub(crate) fn write(&self, name: &str, content: &str) {
        fs::write(self.path("work").join(name), content).unwrap();
    }

    /// Waits until a script has written a line to that file in the workspace.
    pub(crate) async fn line_in(&self, name: &str) -> String {
        until(|| self.read(name).ends_with('\n')).await;
        self.read(name).trim().to_owned()
    }

    pub(crate) fn request(&self) -> TurnRequest {
        TurnRequest {
            attempt_id: "attempt".into(),
            directory: self.path("work"),
            prompt: "Do it.".into(),
            clocks: Clocks { turn: PATIENCE, stall: PATIENCE, tool: PATIENCE },
            isolation: self.providers.isolation_for(Some("it")),
            ..TurnRequest::default()
        }
    }

    pub(crate) async fn run(&self, adjust: impl FnOnce(&mut TurnRequest)) -> TurnReport {
        self.steer(Control::default(), adjust).await
    }

    pub(crate) async fn steer(&self, control: Control, adjust: impl FnOnce(&mut TurnRequest)) -> TurnReport {
        let mut request = self.request();
        adjust(&mut request);
        self.run_as("it", request, control).await
    }

    pub(crate) async fn run_as(&self, binding: &str, request: TurnRequest, control: Control) -> TurnReport {
        self.supervisor.run_turn(self.providers.require(binding).unwrap(), request, control).await
    }
}

impl TurnReport {
    #[track_caller]
    pub(crate) fn failed(&self) -> (Category, Option<Cause>) {
        let failure = self.result.as_ref().map(String::len).unwrap_err();
        (failure.category, failure.cause())
    }

    #[track_caller]
    pub(crate) fn output(&self) -> &str {
        self.result.as_deref().unwrap()
    }
}

/// Polls for what only the file system can show.
pub(crate) async fn until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "the condition never held");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// The state letter of a process, or `None` once it is gone.
pub(crate) fn state_of(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// The bindings of a file in `examples/bindings`.
pub(crate) fn example(name: &str) -> BTreeMap<String, BindingConfig> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../examples/bindings/{name}.toml"));
    let mut file: BTreeMap<String, _> = toml::from_str(&fs::read_to_string(path).unwrap()).unwrap();
    file.remove("bindings").unwrap()
}
