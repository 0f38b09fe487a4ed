//! How processes end, with a subreaper as on Linux and with tracking as on macOS.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::failure::Category::{
    Canceled, NodeLost, OutputLimit, ProcessCleanup, ProviderRejected, ProviderRuntime, StallTimeout,
    TurnDeadline, Workspace,
};
use remuda_common::failure::{Cause, Failure};
use remuda_common::usage::Cap;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{BRIEF, DONE, alone, assert_passes, is_alone};
use crate::exec::{CancelScope, Capture, Command, EndReason, Outcome, is_root, uptime};
use crate::testing::{PATIENCE, Rig, state_of, until};
use crate::turn::Control;

/// Leaves a double-forked child in a session of its own, and returns once it has written its pid.
pub(super) const LEAVE_CHILD: &str = r#"file=$PWD/child$REMUDA_STEP_ID
    (setsid sh -c 'sh -c "trap \"\" HUP TERM; echo \$\$ >$0; exec sleep 999" &' "$file" &)
    until [ -s "$file" ]; do sleep 0.01; done"#;
/// The same, but in a process group of its own. With a session too, it would be the escape that tracking admits.
const LEAVE_CHILD_IN_SESSION: &str = r#"file=$PWD/child$REMUDA_STEP_ID
    (timeout 999 sh -c 'sh -c "trap \"\" HUP TERM; echo \$\$ >$0; exec sleep 999" &' "$file" &)
    until [ -s "$file" ]; do sleep 0.01; done"#;
const WAIT_FOR_GO: &str = "echo $$ >pid; until [ -e go ]; do sleep 0.01; done";
const TURNS_PER_ROUTE: usize = 50;
/// Names the directory in which the agent that is to be killed runs its turns.
const DOOMED_AGENT: &str = "REMUDA_TEST_DOOMED_AGENT";
const NOBODY: u32 = 65534;

/// How a shim knows the processes of its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    Subreaper,
    Tracking,
}

impl Hold {
    fn rig(self, kind: &str, script: &str, more: &str) -> Rig {
        let mut rig = Rig::script(kind, script, more);
        if self == Self::Tracking {
            rig.runner_mut().track_as_on_macos();
        }
        rig
    }

    fn leave_child(self) -> &'static str {
        if self == Self::Tracking { LEAVE_CHILD_IN_SESSION } else { LEAVE_CHILD }
    }

    /// With no subreaper, reaping a dead orphan is up to the machine's first process.
    fn is_gone(self, pid: &str) -> bool {
        state_of(pid).is_none_or(|state| self == Self::Tracking && matches!(state, 'Z' | 'X'))
    }
}

/// Makes two tests of each function.
macro_rules! with_each_hold {
    ($($name:ident,)*) => {
        mod with_a_subreaper {
            $(#[tokio::test] async fn $name() { super::$name(super::Hold::Subreaper).await })*
        }
        mod with_tracking {
            $(#[tokio::test] async fn $name() { super::$name(super::Hold::Tracking).await })*
        }
    };
}

with_each_hold! {
    a_cancel_after_the_exit_leaves_the_natural_status,
    a_closed_terminal_is_not_an_exit,
    output_is_drained_though_a_descendant_holds_the_terminal,
    a_failure_ends_the_turn_at_once_and_yields_no_output,
    a_dropped_turn_takes_its_processes_with_it,
    a_turn_lives_as_long_as_its_lease,
    the_shim_freezes_and_then_kills_the_capped_turn_of_a_frozen_agent,
    a_shim_that_is_killed_leaves_cleanup_unproven,
    a_command_gets_its_arguments_whole_and_no_descriptor_but_stdio,
    what_cannot_start_says_why_and_costs_nothing,
    commands_are_supervised_and_bounded_like_turns,
    two_hundred_turns_leave_nothing_behind,
    a_session_that_has_been_seen_is_ended_though_its_parent_has_gone,
    a_turn_that_forks_without_end_is_ended,
    a_turn_that_passes_its_memory_limit_is_ended,
    a_turn_has_a_terminal_and_its_output_arrives_whole,
    the_self_test_passes,
}

fn is_any_process_in(folder: &Path) -> bool {
    let is_there =
        |entry: fs::DirEntry| fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd == folder);
    fs::read_dir("/proc").unwrap().flatten().any(is_there)
}

fn capped() -> Control {
    Control { allowance: watch::channel(Cap { usd: None, tokens: Some(1_000_000) }).1, ..Control::default() }
}

async fn a_cancel_after_the_exit_leaves_the_natural_status(hold: Hold) {
    let rig = hold.rig("plain-stdout", &format!("{WAIT_FOR_GO}; echo finished"), "");
    let control = Control::default();
    let mut turn = pin!(rig.steer(control.clone(), |_| {}));
    let pid = tokio::select! { _ = &mut turn => panic!("it ended early"), pid = rig.line_in("pid") => pid };
    // The turn is not polled meanwhile, so it meets the cancel and the exit together.
    rig.write("go", "");
    until(|| state_of(&pid).is_none()).await;
    control.scope.cancel();
    assert_eq!(turn.await.output(), "finished\n");
}

async fn a_closed_terminal_is_not_an_exit(hold: Hold) {
    for (code, result) in [(0, Ok("done".to_owned())), (3, Err(ProviderRuntime.into()))] {
        let rig = hold.rig(
            "claude",
            &format!("echo '{DONE}'; exec <&- >&- 2>&-; sleep 0.3; echo >worked; exit {code}"),
            "",
        );
        assert_eq!((rig.run(|_| {}).await.result, rig.read("worked").len()), (result, 1));
    }
}

async fn output_is_drained_though_a_descendant_holds_the_terminal(hold: Hold) {
    let leave_child = hold.leave_child();
    let rig = hold.rig("claude", &format!("{leave_child}; seq 2000; printf '{DONE}'"), "");
    assert_eq!(rig.run(|_| {}).await.output(), "done");
    assert!(hold.is_gone(rig.read("child").trim()));
}

async fn a_failure_ends_the_turn_at_once_and_yields_no_output(hold: Hold) {
    let leave_child = hold.leave_child();
    let rig = hold.rig(
        "claude",
        &format!("{leave_child}; echo '{}'; sleep 999", DONE.replace("false", "true")),
        "",
    );
    assert_eq!(rig.run(|_| {}).await.failed(), (ProviderRejected, Some(Cause::Generic)));
    assert!(hold.is_gone(rig.read("child").trim()));
}

async fn a_dropped_turn_takes_its_processes_with_it(hold: Hold) {
    let leave_child = hold.leave_child();
    let rig = hold.rig("plain-stdout", &format!("{leave_child}; sleep 999"), "");
    let child = tokio::select! { _ = rig.run(|_| {}) => panic!("it ended early"), child = rig.line_in("child") => child };
    until(|| hold.is_gone(&child)).await;
}

async fn a_turn_lives_as_long_as_its_lease(hold: Hold) {
    let rig = hold.rig("plain-stdout", "echo $$ >pid; sleep 2.5; echo >outlived; sleep 999", "");
    let (lease, receiver) = watch::channel(uptime() + Duration::from_secs(2));
    let control =
        Control { scope: CancelScope { lease: receiver, ..CancelScope::default() }, ..Control::default() };
    let renew_then_expire = async {
        lease.send_replace(uptime() + PATIENCE);
        rig.line_in("outlived").await;
        lease.send_replace(uptime() + BRIEF);
    };
    let (report, ()) = tokio::join!(biased; rig.steer(control, |_| {}), renew_then_expire);
    assert_eq!((report.failed(), state_of(rig.read("pid").trim())), ((NodeLost, None), None));
}

async fn the_shim_freezes_and_then_kills_the_capped_turn_of_a_frozen_agent(hold: Hold) {
    let rig = hold.rig("claude", "echo $$ >pid; exec sleep 999", "");
    let mut turn = pin!(rig.steer(capped(), |_| {}));
    let pid = tokio::select! { _ = &mut turn => panic!("it ended early"), pid = rig.line_in("pid") => pid };
    // An agent that does not poll is as good as frozen.
    until(|| state_of(&pid) == Some('T')).await;
    tokio::select! { _ = &mut turn => panic!("it ended early"), () = until(|| state_of(&pid) == Some('S')) => {} }
    until(|| state_of(&pid).is_none()).await;
    assert_eq!(turn.await.failed(), (NodeLost, None));
}

async fn a_shim_that_is_killed_leaves_cleanup_unproven(hold: Hold) {
    let rig = hold.rig("plain-stdout", "kill -KILL $PPID; exec sleep 9", "confine = false");
    assert_eq!(rig.run(|_| {}).await.failed(), (ProcessCleanup, None));
}

async fn a_command_gets_its_arguments_whole_and_no_descriptor_but_stdio(hold: Hold) {
    let rig = hold.rig("plain-stdout", "", "");
    let run = async |line: &str, arguments: Vec<String>| {
        let argv = ["sh", "-c", line, "sh"].map(String::from).into_iter().chain(arguments);
        let request = rig.runner().own_command(argv, rig.path("work"), PATIENCE);
        let report = rig.runner().run_command(request, &CancelScope::default()).await;
        report.result.map(|_| String::from_utf8(report.output).unwrap())
    };
    assert_eq!(run("ls /proc/$$/fd; :", vec![]).await.unwrap(), "0\n1\n2\n");
    let more_than_a_socket_holds = vec!["x".repeat(100_000); 8];
    assert_eq!(run("printf %s \"$@\" | wc -c", more_than_a_socket_holds).await.unwrap(), "800000\n");
    for argument in ["x".repeat(200_000), "a\0b".to_owned()] {
        let refusal = Failure::because(ProviderRejected, Cause::InvalidRequest);
        assert_eq!(run(":", vec![argument]).await, Err(refusal));
    }
}

#[test]
fn a_cleanup_failure_is_reported_along_with_the_first() {
    let unclean = Outcome { reason: EndReason::Stopped, clean: false };
    assert_eq!(unclean.qualify(Ok(())), Err(ProcessCleanup.into()));
    let expected = Failure { cleanup_failed: true, ..StallTimeout.into() };
    assert_eq!(unclean.qualify::<()>(Err(StallTimeout.into())), Err(expected));
}

async fn what_cannot_start_says_why_and_costs_nothing(hold: Hold) {
    let rig = hold.rig("plain-stdout", "", "flat_usd = 1");
    assert_eq!(rig.run(|request| request.directory.push("missing")).await.failed(), (Workspace, None));
    fs::remove_file(rig.path("program")).unwrap();
    let report = rig.run(|_| {}).await;
    assert_eq!(
        (report.failed(), report.usage),
        ((ProviderRuntime, Some(Cause::NotRunnable)), Default::default())
    );
}

async fn commands_are_supervised_and_bounded_like_turns(hold: Hold) {
    let leave_child = hold.leave_child();
    let rig = hold.rig("plain-stdout", "", "");
    let run = async |line: &str, timeout, capture| {
        let request = rig.runner().own_command(["/bin/sh", "-c", line], rig.path("work"), timeout);
        let request = Command { capture, stdin: Some("in".into()), ..request };
        let report = rig.runner().run_command(request, &CancelScope::default()).await;
        (report.result, String::from_utf8(report.output).unwrap(), String::from_utf8(report.stderr).unwrap())
    };
    let line = format!("{leave_child}; [ ! -t 2 ] && cat && printf err >&2; exit 3");
    let separate = |stdout| Capture::Separate { stdout, stderr: 2 };
    assert_eq!(run(&line, PATIENCE, Capture::Tail(4)).await, (Ok(3), "nerr".into(), "".into()));
    assert!(hold.is_gone(rig.read("child").trim()));
    assert_eq!(run(&line, PATIENCE, separate(2)).await, (Ok(3), "in".into(), "rr".into()));
    assert_eq!(run(&line, PATIENCE, separate(1)).await.0, Err(OutputLimit.into()));
    assert_eq!(run("yes", BRIEF, Capture::Tail(4)).await.0, Err(TurnDeadline.into()));
    assert_eq!(run("kill -TERM $$", PATIENCE, Capture::Tail(4)).await.0, Ok(143));
}

async fn a_session_that_has_been_seen_is_ended_though_its_parent_has_gone(hold: Hold) {
    let script = format!(
        r#"(setsid sh -c 'trap "" HUP; echo $$ >child; exec sleep 999' & until [ -e go ]; do sleep 0.01; done); echo '{DONE}'"#
    );
    let rig = hold.rig("claude", &script, "");
    let mut turn = pin!(rig.steer(capped(), |_| {}));
    let child =
        tokio::select! { _ = &mut turn => panic!("it ended early"), child = rig.line_in("child") => child };
    // The turn is not polled, so the shim freezes it, which shows that it has seen the child.
    until(|| state_of(&child) == Some('T')).await;
    rig.write("go", "");
    turn.await;
    assert!(hold.is_gone(&child));
}

async fn a_turn_that_forks_without_end_is_ended(hold: Hold) {
    let rig =
        hold.rig("plain-stdout", "trap '' HUP; echo $$ >pid; while :; do sleep 999 & sleep 0.001; done", "");
    let control = Control::default();
    let cancel = async {
        rig.line_in("pid").await;
        control.scope.cancel();
    };
    let (report, ()) = tokio::join!(rig.steer(control.clone(), |_| {}), cancel);
    assert_eq!(report.result, Err(Canceled.into()));
    until(|| !is_any_process_in(&rig.path("work"))).await;
}

async fn a_turn_that_passes_its_memory_limit_is_ended(hold: Hold) {
    let script = "{ head -c 300000000 /dev/zero; sleep 999; } | tail -n 1";
    let report = hold.rig("plain-stdout", script, "memory_limit = '32M'").run(|_| {}).await;
    assert_eq!(report.failed(), (ProviderRuntime, Some(Cause::OutOfMemory)));
}

async fn a_turn_has_a_terminal_and_its_output_arrives_whole(hold: Hold) {
    let report = hold.rig("plain-stdout", "[ -t 2 ] && : </dev/tty && seq 200000", "").run(|_| {}).await;
    assert!(report.output().lines().map(|line| line.parse().ok()).eq((1..=200_000).map(Some)));
}

async fn the_self_test_passes(hold: Hold) {
    hold.rig("plain-stdout", "", "").runner().test_self().await.unwrap();
}

#[tokio::test]
async fn tracking_admits_its_escape_and_refuses_to_confine() {
    for setting in ["confine = true", "sandbox = true", "hidden_paths = ['/usr/share']"] {
        let rig = Hold::Tracking.rig("plain-stdout", "echo >ran", setting);
        assert_eq!(rig.runner().containment().names(), ["process_tracking", "descendants_may_escape"]);
        assert_eq!(rig.run(|_| {}).await.failed(), (ProviderRuntime, Some(Cause::Confinement)), "{setting}");
        assert_eq!(rig.read("ran"), "");
    }
}

async fn two_hundred_turns_leave_nothing_behind(hold: Hold) {
    leave_nothing_behind(hold, None).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn two_hundred_turns_leave_nothing_behind_without_privileges() {
    assert_eq!(is_root(), !is_alone());
    leave_nothing_behind(Hold::Subreaper, Some(NOBODY)).await;
}

async fn leave_nothing_behind(hold: Hold, user: Option<u32>) {
    if !is_alone() {
        let mut command = alone();
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
        return assert_passes(&mut command);
    }
    let leave_child = hold.leave_child();
    let ending = r#"case $REMUDA_STEP_ID in exit*) echo ok;; stall*) echo '{"type":"assistant","message":{"content":[{"type":"tool_use"}]}}'; sleep 999;; *) sleep 999;; esac"#;
    let rig = Arc::new(hold.rig("claude", &format!("{leave_child}; echo '{DONE}'; {ending}"), ""));
    if let Some(directory) = std::env::var_os(DOOMED_AGENT) {
        start_turns(&rig, "doomed", Path::new(&directory), &Control::default()).join_all().await;
        panic!("the agent was to be killed");
    }
    let work = rig.path("work");
    let children = |route: &str| -> Vec<String> {
        let pids = (0..TURNS_PER_ROUTE).map(|index| rig.read(&format!("child{route}{index}")));
        pids.filter_map(|pid| Some(pid.strip_suffix('\n')?.to_owned())).collect()
    };
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    // The first turn starts the spawner, which stays.
    rig.run(|request| request.identity.step_id = "exit".into()).await.output();
    let before = descriptors();

    for (route, expected) in [("exit", None), ("stall", Some(StallTimeout)), ("cancel", Some(Canceled))] {
        let control = Control::default();
        let turns = start_turns(&rig, route, &work, &control);
        until(|| children(route).len() == TURNS_PER_ROUTE).await;
        if route == "cancel" {
            control.scope.cancel();
        }
        assert_eq!(turns.join_all().await, [expected.map(Failure::new); TURNS_PER_ROUTE]);
        assert!(children(route).iter().all(|pid| hold.is_gone(pid)), "{route}");
    }
    until(|| descriptors() <= before).await;

    let mut agent =
        alone().env(DOOMED_AGENT, &work).env("TMPDIR", &work).stdout(Stdio::null()).spawn().unwrap();
    until(|| children("doomed").len() == TURNS_PER_ROUTE).await;
    agent.kill().unwrap();
    agent.wait().unwrap();
    // Every process of those turns, their shims included, had the workspace as its directory.
    until(|| !is_any_process_in(&work)).await;
    assert!(children("doomed").iter().all(|pid| hold.is_gone(pid)));
}

fn start_turns(rig: &Arc<Rig>, route: &str, directory: &Path, control: &Control) -> JoinSet<Option<Failure>> {
    let turns = (0..TURNS_PER_ROUTE).map(|index| {
        let (rig, control, mut request) = (rig.clone(), control.clone(), rig.request());
        request.identity.step_id = format!("{route}{index}");
        request.directory = directory.to_owned();
        request.clocks.tool = BRIEF;
        async move { rig.run_as("it", request, control).await.result.err() }
    });
    turns.collect()
}
