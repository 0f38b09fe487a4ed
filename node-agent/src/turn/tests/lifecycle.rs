//! How processes end.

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
use rustix::process::{Pid, Signal, kill_process};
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
const WAIT_FOR_GO: &str = "echo $$ >pid; until [ -e go ]; do sleep 0.01; done";
const TURNS_PER_ROUTE: usize = 50;
/// Names the directory in which the agent that is to be killed runs its turns.
const DOOMED_AGENT: &str = "REMUDA_TEST_DOOMED_AGENT";
const NOBODY: u32 = 65534;

fn capped() -> Control {
    Control { allowance: watch::channel(Cap { usd: None, tokens: Some(1_000_000) }).1, ..Control::default() }
}

#[tokio::test]
async fn orphans_are_reaped_as_they_exit_and_the_status_is_the_leader_s() {
    let script = "(sh -c 'echo $$ >orphan; exit 9' &); until [ -s orphan ] && [ ! -e /proc/$(cat orphan) ]; do sleep 0.01; done";
    assert_eq!(
        Rig::script("plain-stdout", &format!("{script}; echo hi"), "").run(|_| {}).await.output(),
        "hi\n"
    );
}

#[tokio::test]
async fn a_cancel_after_the_exit_leaves_the_natural_status() {
    let rig = Rig::script("plain-stdout", &format!("{WAIT_FOR_GO}; echo finished"), "");
    let control = Control::default();
    let mut turn = pin!(rig.steer(control.clone(), |_| {}));
    let pid = tokio::select! { _ = &mut turn => panic!("it ended early"), pid = rig.line_in("pid") => pid };
    // The turn is not polled meanwhile, so it meets the cancel and the exit together.
    rig.write("go", "");
    until(|| state_of(&pid).is_none()).await;
    control.scope.cancel();
    assert_eq!(turn.await.output(), "finished\n");
}

#[tokio::test]
async fn a_closed_terminal_is_not_an_exit() {
    for (code, result) in [(0, Ok("done".to_owned())), (3, Err(ProviderRuntime.into()))] {
        let rig = Rig::script(
            "claude",
            &format!("echo '{DONE}'; exec <&- >&- 2>&-; sleep 0.3; echo >worked; exit {code}"),
            "",
        );
        assert_eq!((rig.run(|_| {}).await.result, rig.read("worked").len()), (result, 1));
    }
}

#[tokio::test]
async fn output_is_drained_though_a_descendant_holds_the_terminal() {
    let rig = Rig::script("claude", &format!("{LEAVE_CHILD}; seq 2000; printf '{DONE}'"), "");
    assert_eq!(rig.run(|_| {}).await.output(), "done");
    assert_eq!(state_of(rig.read("child").trim()), None);
}

#[tokio::test]
async fn a_failure_ends_the_turn_at_once_and_yields_no_output() {
    let rig = Rig::script(
        "claude",
        &format!("{LEAVE_CHILD}; echo '{}'; sleep 999", DONE.replace("false", "true")),
        "",
    );
    assert_eq!(rig.run(|_| {}).await.failed(), (ProviderRejected, Some(Cause::Generic)));
    assert_eq!(state_of(rig.read("child").trim()), None);
}

#[tokio::test]
async fn a_dropped_turn_takes_its_processes_with_it() {
    let rig = Rig::script("plain-stdout", &format!("{LEAVE_CHILD}; sleep 999"), "");
    let child = tokio::select! { _ = rig.run(|_| {}) => panic!("it ended early"), child = rig.line_in("child") => child };
    until(|| state_of(&child).is_none()).await;
}

#[tokio::test]
async fn a_turn_lives_as_long_as_its_lease() {
    let rig = Rig::script("plain-stdout", "echo $$ >pid; sleep 2.5; echo >outlived; sleep 999", "");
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

#[tokio::test]
async fn the_shim_freezes_and_then_kills_the_capped_turn_of_a_frozen_agent() {
    let rig = Rig::script("claude", "echo $$ >pid; exec sleep 999", "");
    let mut turn = pin!(rig.steer(capped(), |_| {}));
    let pid = tokio::select! { _ = &mut turn => panic!("it ended early"), pid = rig.line_in("pid") => pid };
    // An agent that does not poll is as good as frozen.
    until(|| state_of(&pid) == Some('T')).await;
    tokio::select! { _ = &mut turn => panic!("it ended early"), () = until(|| state_of(&pid) == Some('S')) => {} }
    until(|| state_of(&pid).is_none()).await;
    assert_eq!(turn.await.failed(), (NodeLost, None));
}

#[tokio::test]
async fn a_shim_that_is_killed_leaves_cleanup_unproven() {
    let rig = Rig::script("plain-stdout", "kill -KILL $PPID; exec sleep 9", "confine = false");
    assert_eq!(rig.run(|_| {}).await.failed(), (ProcessCleanup, None));
}

/// Prints the pids of its shim and of the spawner.
const NAME_ANCESTORS: &str = "echo $PPID $(cut -d ' ' -f 4 /proc/$PPID/stat)";

#[tokio::test]
async fn a_spawner_that_is_killed_costs_no_turn_and_is_replaced() {
    let script = format!("{NAME_ANCESTORS} | tee ancestors; until [ -e go ]; do sleep 0.01; done");
    let rig = Rig::script("plain-stdout", &script, "");
    let kill_spawner = async {
        let ancestors = rig.line_in("ancestors").await;
        let (_, spawner) = ancestors.split_once(' ').unwrap();
        // It is an unreaped child of this process, so the pid is still its own.
        kill_process(Pid::from_raw(spawner.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        until(|| state_of(spawner) == Some('Z')).await;
        rig.write("go", "");
        spawner.to_owned()
    };
    let (running, killed) = tokio::join!(rig.run(|_| {}), kill_spawner);
    assert!(running.output().ends_with(&format!(" {killed}\n")));
    assert!(!rig.run(|_| {}).await.output().ends_with(&format!(" {killed}\n")));
}

#[tokio::test]
async fn a_spawner_that_is_stopped_holds_up_neither_a_cancel_nor_a_deadline() {
    let rig = Rig::script("plain-stdout", NAME_ANCESTORS, "");
    let report = rig.run(|_| {}).await;
    let (_, spawner) = report.output().trim().split_once(' ').unwrap();
    kill_process(Pid::from_raw(spawner.parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    until(|| state_of(spawner) == Some('T')).await;

    assert_eq!(rig.run(|request| request.clocks.turn = BRIEF).await.failed(), (TurnDeadline, None));
    let control = Control::default();
    let cancel = async { control.scope.cancel() };
    let (report, ()) = tokio::join!(biased; rig.steer(control.clone(), |_| {}), cancel);
    assert_eq!(report.failed(), (Canceled, None));
    assert_eq!(state_of(spawner), Some('T'), "neither waited until the spawner was given up");
}

#[tokio::test]
async fn killing_the_agent_by_name_would_spare_its_shims() {
    let rig = Rig::script("plain-stdout", "cat /proc/$PPID/comm /proc/$PPID/cmdline", "confine = false");
    assert_eq!(rig.run(|_| {}).await.output(), "turn-shim\nturn-shim\0");
}

#[tokio::test]
async fn shims_are_reaped_and_the_spawner_goes_with_its_supervisor() {
    let rig = Rig::script("plain-stdout", NAME_ANCESTORS, "");
    let report = rig.run(|_| {}).await;
    let (shim, spawner) = report.output().trim().split_once(' ').unwrap();
    until(|| state_of(shim).is_none()).await;
    assert!(state_of(spawner).is_some());
    drop(rig);
    until(|| state_of(spawner).is_none()).await;
}

#[tokio::test]
async fn a_command_gets_its_arguments_whole_and_no_descriptor_but_stdio() {
    let rig = Rig::script("plain-stdout", "", "");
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

#[tokio::test]
async fn what_cannot_start_says_why_and_costs_nothing() {
    let rig = Rig::script("plain-stdout", "", "flat_usd = 1");
    assert_eq!(rig.run(|request| request.directory.push("missing")).await.failed(), (Workspace, None));
    fs::remove_file(rig.path("program")).unwrap();
    let report = rig.run(|_| {}).await;
    assert_eq!(
        (report.failed(), report.usage),
        ((ProviderRuntime, Some(Cause::NotRunnable)), Default::default())
    );
}

#[tokio::test]
async fn commands_are_supervised_and_bounded_like_turns() {
    let rig = Rig::script("plain-stdout", "", "");
    let run = async |line: &str, timeout, capture| {
        let request = rig.runner().own_command(["/bin/sh", "-c", line], rig.path("work"), timeout);
        let request = Command { capture, stdin: Some("in".into()), ..request };
        let report = rig.runner().run_command(request, &CancelScope::default()).await;
        (report.result, String::from_utf8(report.output).unwrap(), String::from_utf8(report.stderr).unwrap())
    };
    let line = format!("{LEAVE_CHILD}; [ ! -t 2 ] && cat && printf err >&2; exit 3");
    let separate = |stdout| Capture::Separate { stdout, stderr: 2 };
    assert_eq!(run(&line, PATIENCE, Capture::Tail(4)).await, (Ok(3), "nerr".into(), "".into()));
    assert_eq!(state_of(rig.read("child").trim()), None);
    assert_eq!(run(&line, PATIENCE, separate(2)).await, (Ok(3), "in".into(), "rr".into()));
    assert_eq!(run(&line, PATIENCE, separate(1)).await.0, Err(OutputLimit.into()));
    assert_eq!(run("yes", BRIEF, Capture::Tail(4)).await.0, Err(TurnDeadline.into()));
    assert_eq!(run("kill -TERM $$", PATIENCE, Capture::Tail(4)).await.0, Ok(143));
}

#[tokio::test]
async fn two_hundred_turns_leave_nothing_behind() {
    leave_nothing_behind(None).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn two_hundred_turns_leave_nothing_behind_without_privileges() {
    assert_eq!(is_root(), !is_alone());
    leave_nothing_behind(Some(NOBODY)).await;
}

async fn leave_nothing_behind(user: Option<u32>) {
    if !is_alone() {
        let mut command = alone();
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
        return assert_passes(&mut command);
    }
    let ending = r#"case $REMUDA_STEP_ID in exit*) echo ok;; stall*) echo '{"type":"assistant","message":{"content":[{"type":"tool_use"}]}}'; sleep 999;; *) sleep 999;; esac"#;
    let rig = Arc::new(Rig::script("claude", &format!("{LEAVE_CHILD}; echo '{DONE}'; {ending}"), ""));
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
        assert!(children(route).iter().all(|pid| state_of(pid).is_none()), "{route}");
    }
    assert_eq!(descriptors(), before);

    let mut agent =
        alone().env(DOOMED_AGENT, &work).env("TMPDIR", &work).stdout(Stdio::null()).spawn().unwrap();
    until(|| children("doomed").len() == TURNS_PER_ROUTE).await;
    agent.kill().unwrap();
    agent.wait().unwrap();
    // Every process of those turns, their shims included, had the workspace as its directory.
    let is_in_workspace =
        |entry: fs::DirEntry| fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd == work);
    until(|| !fs::read_dir("/proc").unwrap().flatten().any(is_in_workspace)).await;
    assert!(children("doomed").iter().all(|pid| state_of(pid).is_none()));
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
