//! How `doctor` proves the sandbox: it makes one, tries to get out of it, and starts each CLI in it.

use std::ffi::OsString;
use std::path::Path;

use super::version::PROBE_TIMEOUT;
use super::{Binding, Diagnosis, Finding, Health, Providers};
use crate::access::{self, home, toolchains};
use crate::exec::{
    CancelScope, Capture, Command, Environment, Isolation, Level, Runner, UnsupportedPlatform,
};

const CHECK: &str = "sandbox";
const OUTPUT_BYTES: usize = 300;
const ALLOW_NAMESPACES: &str = if cfg!(target_os = "linux") {
    "allow user namespaces for this program, on Linux 5.12 or later; \
    docs/sandbox.md says how under AppArmor, in a container and in a pod"
} else {
    "send the runs that need one to a Linux node"
};
/// `$0` is a file outside the sandbox. In a PID namespace of its own, the shell comes right after the first process.
const WAYS_OUT: &str = r#"
    fail() { echo "$1"; exit 1; }
    true >written || fail "it could not write to its workspace"
    [ ! -e "$0" ] || fail "it saw a file outside"
    [ ! -w /usr ] || fail "it could write to the system"
    [ $$ = 2 ] || fail "it shared the host's processes"
    while read -r device rest; do
        case $device in eth*|en*|wl*) fail "it shared the host's network";; esac
    done </proc/self/net/dev"#;

impl Diagnosis {
    /// Tries the sandbox. `is_for_all` says that every binding is to run in it, so that a failure is a problem.
    #[doc(hidden)]
    pub async fn add_sandbox(
        &mut self,
        providers: &Providers,
        is_for_all: bool,
    ) -> Result<(), UnsupportedPlatform> {
        let runner = Runner::without_state(None)?;
        let is_sandboxed = |binding: &&Binding| is_for_all || binding.isolation.level == Level::Sandboxed;
        let is_needed = is_for_all || providers.bindings.values().any(|binding| is_sandboxed(&binding));
        if let Err(reason) = try_ways_out(&runner, &providers.environment.allowed([])).await {
            let health = if is_needed { Health::Problem } else { Health::Warning };
            let finding = Finding::problem(CHECK, format!("none can be made: {reason}"), ALLOW_NAMESPACES);
            self.containment.push(Finding { health, ..finding });
            return Ok(());
        }
        let proved = "a command in one had its own processes and network, and saw no file outside";
        self.containment.push(Finding::ok(CHECK, proved));
        for file in home::settings(&providers.environment).withheld.iter().filter(|_| is_needed) {
            let detail = format!("{} may hold a credential, so sandboxes do not see it", file.display());
            let fix = "if they need it, list it in the binding's `read_paths`";
            self.containment.push(Finding::warning(CHECK, detail, fix));
        }
        for diagnosis in &mut self.bindings {
            // An operator's own program is never run.
            let binding = providers.binding(&diagnosis.name).filter(|binding| binding.kind.shipped.is_some());
            if let Some(binding) = binding.filter(is_sandboxed) {
                diagnosis.findings.push(try_cli(&runner, binding).await);
            }
        }
        Ok(())
    }
}

async fn try_ways_out(runner: &Runner, environment: &Environment) -> Result<(), String> {
    runner.containment().sandbox.clone()?;
    let mut outside = runner.scratch();
    let file = outside.path().join("outside");
    outside.write(&file, "").map_err(|failure| failure.to_string())?;
    let argv = vec!["/bin/sh".into(), "-c".into(), WAYS_OUT.into(), file.into()];
    run_sandboxed(runner, argv, environment, Isolation::default()).await
}

async fn try_cli(runner: &Runner, binding: &Binding) -> Finding {
    let mut isolation = Isolation { level: Level::Sandboxed, ..binding.isolation.clone() };
    isolation.readable.extend(toolchains::of_program(&binding.binary, &binding.environment));
    binding.allow_state(&mut isolation);
    let argv = vec![binding.binary.clone().into(), "--version".into()];
    match run_sandboxed(runner, argv, &binding.environment, isolation).await {
        Ok(()) => Finding::ok(CHECK, "it starts in the sandbox"),
        Err(_) => Finding::problem(
            CHECK,
            "it does not start in the sandbox",
            "list the folders that it is installed in under the binding's `read_paths`",
        ),
    }
}

/// The error is the end of what the command printed, or why it did not start.
async fn run_sandboxed(
    runner: &Runner,
    argv: Vec<OsString>,
    environment: &Environment,
    mut isolation: Isolation,
) -> Result<(), String> {
    let mut workspace = runner.scratch();
    let directory = workspace.create().map(Path::to_owned).map_err(|failure| failure.to_string())?;
    isolation.level = Level::Sandboxed;
    isolation.sandbox.stand_ins = home::stand_ins(environment, &directory);
    access::allow_toolchains(&mut isolation, environment);
    let command = Command {
        isolation: Some(isolation),
        capture: Capture::Tail(OUTPUT_BYTES),
        ..Command::new(argv, directory, PROBE_TIMEOUT, environment.clone())
    };
    let report = runner.run_command(command, &CancelScope::default()).await;
    match report.result {
        Ok(0) => Ok(()),
        Err(failure) if report.output.is_empty() => Err(failure.to_string()),
        _ => Err(String::from_utf8_lossy(&report.output).trim().to_owned()),
    }
}
