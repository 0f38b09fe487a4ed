//! Finding out which namespaces this host allows, by trying them.
//!
//! Many things can forbid one, such as a sysctl, AppArmor, a seccomp filter or a systemd unit, so nothing short of a
//! trial tells. Each trial changes its process for good, so it runs in a new copy of this program.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{self, WaitOptions};

use super::view::View;
use super::{OWN_EXECUTABLE, mounts, namespaces, sys};
use crate::exec::Isolation;

/// The `argv[0]` of each trial.
const COVERS: &str = "turn-shim-covers";
const SANDBOX: &str = "turn-shim-sandbox";

/// Each error says what could not be done.
pub(super) struct Results {
    pub(super) covers: Result<(), String>,
    pub(super) sandbox: Result<(), String>,
}

/// The trials are made once, and take a few milliseconds.
pub(super) fn results() -> &'static Results {
    static RESULTS: LazyLock<Results> = LazyLock::new(|| {
        let [covers, sandbox] = [COVERS, SANDBOX].map(start).map(finish);
        Results { covers, sandbox }
    });
    &RESULTS
}

fn start(name: &str) -> io::Result<Child> {
    let mut command = Command::new(OWN_EXECUTABLE);
    command.arg0(name).env_clear().current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
}

fn finish(trial: io::Result<Child>) -> Result<(), String> {
    let output = trial.and_then(Child::wait_with_output).map_err(|error| format!("cannot try: {error}"))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        "" => Err(format!("the trial ended with {}", output.status)),
        reason => Err(reason.to_owned()),
    }
}

/// Makes a trial and exits if this process was started for one; otherwise returns at once.
pub(super) fn enter() {
    // A folder and a file that every Linux has.
    let hidden = || vec!["/usr/bin".into(), "/dev/zero".into()];
    let code = match std::env::args_os().next() {
        Some(name) if name == COVERS => {
            report(mounts::enter(&View::covering(&Isolation::default(), hidden())))
        }
        Some(name) if name == SANDBOX => try_sandbox(&View::sandbox(&Isolation::default(), hidden()))
            .unwrap_or_else(|error| report(Err(error))),
        _ => return,
    };
    std::process::exit(code);
}

/// Gives the exit code of a child that entered `view`.
fn try_sandbox(view: &View) -> io::Result<i32> {
    namespaces::enter_sandbox(&Isolation::default().sandbox.network.addresses())?;
    sys::fork(|| report(mounts::enter(view)))?;
    let ended = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?;
    Ok(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(1))
}

fn report(result: io::Result<()>) -> i32 {
    let Err(error) = result else { return 0 };
    let _ = writeln!(io::stderr(), "{error}");
    1
}
