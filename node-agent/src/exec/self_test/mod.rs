//! The self-test: real processes are put through what a node promises of every turn, on the host that is to run them.
//!
//! Its processes are copies of this program, each playing a [`role`]. One shows that it is alive by holding a lock on
//! a file, which every system releases at a process's death, and which no reused pid can be mistaken for.

mod role;

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io, thread};

use tokio::time::{sleep, timeout};

pub(super) use self::role::enter;
use self::role::{EXIT_CODE, READY, Role};
use super::{
    CancelScope, EndReason, Environment, Event, ExitStatus, Job, Process, Runner, Watchdog, Wiring, uptime,
};

/// For each part. Only a host that fails takes this long.
const PATIENCE: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The file in a node's state directory that names what has passed there.
const RECORD: &str = "self-test";

/// The parts, in the order in which they are reported.
pub(crate) const PARTS: [&str; 5] =
    ["exit status", "grandchild", "new process group", "stall", "agent's death"];

pub(crate) const FIX: &str = "let this program open terminals, lock files, start itself and kill what it starts, or use \
    another host; docs/platforms.md describes each part";

#[derive(Clone, Debug, thiserror::Error)]
#[error("the part \"{part}\" failed: {problem}")]
pub(crate) struct Failed {
    part: &'static str,
    problem: String,
}

type Verdict<T = ()> = Result<T, String>;

impl Runner {
    pub(crate) async fn test_self(&self) -> Result<(), Failed> {
        let verdicts = tokio::join!(
            self.part(async |folder| self.runs_to_its_end(Role::Exit, folder).await),
            self.part(async |folder| self.leaves_nothing(Role::LeaveGrandchild, folder).await),
            self.part(async |folder| self.leaves_nothing(Role::LeaveGroup, folder).await),
            self.part(async |folder| self.ends_a_stall(folder).await),
            self.part(outlives_no_agent),
        );
        let mut verdicts = PARTS.into_iter().zip(<[Verdict; 5]>::from(verdicts));
        verdicts.try_for_each(|(part, verdict)| verdict.map_err(|problem| Failed { part, problem }))
    }

    /// Runs `part` with a folder of its own, and within its time.
    async fn part(&self, part: impl AsyncFnOnce(&Path) -> Verdict) -> Verdict {
        let mut scratch = self.scratch();
        let folder = scratch
            .create()
            .map_err(|_| format!("no folder can be made in {}", self.scratch_root.display()))?;
        timeout(PATIENCE, part(folder))
            .await
            .map_err(|_| format!("it was not over after {} s", PATIENCE.as_secs()))?
    }

    async fn runs_to_its_end(&self, role: Role, folder: &Path) -> Verdict {
        let mut process = self.start_role(role, folder).await?;
        let mut output = Output::default();
        while output.follow(&mut process).await {}
        output.expect(&mut process, EndReason::Natural(ExitStatus::Exited(EXIT_CODE))).await
    }

    async fn leaves_nothing(&self, role: Role, folder: &Path) -> Verdict {
        self.runs_to_its_end(role, folder).await?;
        until_released(folder).await
    }

    async fn ends_a_stall(&self, folder: &Path) -> Verdict {
        let mut process = self.start_role(Role::Stall, folder).await?;
        let mut output = Output::default();
        while !output.is_ready() && output.follow(&mut process).await {}
        output.expect(&mut process, EndReason::Stopped).await?;
        until_released(folder).await
    }

    async fn start_role(&self, role: Role, folder: &Path) -> Verdict<Process> {
        let job = Job {
            argv: role.argv(folder).map_err(|error| format!("this program cannot be found: {error}"))?,
            directory: folder,
            environment: Environment::of_node(env::vars_os()).allowed([]),
            stdin: None,
            wiring: Wiring::Terminal,
            deadline: uptime() + PATIENCE,
            watchdog: Watchdog::RELAXED,
            isolation: None,
        };
        let started = self.start(job, &mut self.scratch(), &CancelScope::default()).await;
        started.map_err(|_| "no process can be started on a terminal".to_owned())
    }

    /// Tests the host, unless this build has passed with this state directory and the same mechanisms. It blocks.
    pub(crate) fn test_self_once(&self, state_dir: &Path) -> Result<(), Failed> {
        let subject = format!("{} {}\n", env!("CARGO_PKG_VERSION"), self.containment().names().join(" "));
        let record = state_dir.join(RECORD);
        if fs::read_to_string(&record).is_ok_and(|passed| passed == subject) {
            return Ok(());
        }
        // The caller may be a runtime's only thread, so the test has a thread, a runtime and a runner of its own.
        let test = || -> io::Result<_> {
            let runner = Self {
                scratch_root: self.scratch_root.clone(),
                ..Self::without_state(None).map_err(io::Error::other)?
            };
            Ok(runtime()?.block_on(async move { runner.test_self().await }))
        };
        let ran = thread::scope(|scope| {
            thread::Builder::new()
                .spawn_scoped(scope, test)?
                .join()
                .unwrap_or(Err(io::ErrorKind::Other.into()))
        });
        ran.map_err(|error| Failed { part: PARTS[0], problem: format!("it cannot be run: {error}") })??;
        // If this fails, the next start only tests again.
        let _ = fs::write(record, subject);
        Ok(())
    }
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn outlives_no_agent(folder: &Path) -> Verdict {
    let cannot = |error: io::Error| format!("an agent cannot be started and killed: {error}");
    let mut command = tokio::process::Command::from(Role::Agent.command(folder).map_err(cannot)?);
    let mut agent =
        command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().map_err(cannot)?;
    while !role::is_held(folder) {
        if agent.try_wait().map_err(cannot)?.is_some() {
            return Err("the agent could not start its turn".to_owned());
        }
        sleep(POLL_INTERVAL).await;
    }
    agent.kill().await.map_err(cannot)?;
    until_released(folder).await
}

/// Waits for the death of the process that holds the folder's lock.
async fn until_released(folder: &Path) -> Verdict {
    let lock = File::open(role::lock_in(folder)).map_err(|_| "its descendant never started")?;
    let released = timeout(PATIENCE / 3, async {
        while lock.try_lock().is_err() {
            sleep(POLL_INTERVAL).await;
        }
    });
    released.await.map_err(|_| "a descendant was left running".to_owned())
}

/// The first of what a role prints.
#[derive(Default)]
struct Output(Vec<u8>);

impl Output {
    const BYTES: usize = 4096;

    /// Takes more, and says whether the process is still running.
    async fn follow(&mut self, process: &mut Process) -> bool {
        let mut buffer = [0; Self::BYTES];
        let Event::Read(_, count) = process.next(&mut buffer).await else { return false };
        self.push(&buffer[..count]);
        true
    }

    fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.truncate(Self::BYTES);
    }

    fn is_ready(&self) -> bool {
        memchr::memmem::find(&self.0, READY.as_bytes()).is_some()
    }

    async fn expect(mut self, process: &mut Process, expected: EndReason) -> Verdict {
        let outcome = process.finish().await;
        let mut buffer = [0; Self::BYTES];
        while let Some((_, count)) = process.drain(&mut buffer) {
            self.push(&buffer[..count]);
        }
        if outcome.reason != expected {
            Err(format!(
                "its process was {}, and should have been {}",
                describe(outcome.reason),
                describe(expected)
            ))
        } else if !self.is_ready() {
            Err("what a process printed did not arrive".to_owned())
        } else if !outcome.clean {
            Err("not every process could be shown to be gone".to_owned())
        } else {
            Ok(())
        }
    }
}

fn describe(reason: EndReason) -> String {
    match reason {
        EndReason::Natural(ExitStatus::Exited(code)) => format!("seen to exit with {code}"),
        EndReason::Natural(ExitStatus::Signaled(signal)) => format!("ended by signal {signal}"),
        EndReason::Stopped => "stopped".to_owned(),
        EndReason::NotStarted(_) => "never started".to_owned(),
        EndReason::Lost => "lost with its shim".to_owned(),
        EndReason::Deadline | EndReason::AgentSilent | EndReason::OutOfMemory => {
            "killed by its shim".to_owned()
        }
    }
}
