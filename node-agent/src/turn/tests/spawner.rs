//! What only Linux's shims have: a spawner, and orphans to reap.

use remuda_common::failure::Category::{Canceled, TurnDeadline};
use rustix::process::{Pid, Signal, kill_process};

use super::BRIEF;
use crate::testing::{Rig, state_of, until};
use crate::turn::Control;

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
async fn orphans_are_reaped_as_they_exit_and_the_status_is_the_leader_s() {
    let script = "(sh -c 'echo $$ >orphan; exit 9' &); until [ -s orphan ] && [ ! -e /proc/$(cat orphan) ]; do sleep 0.01; done";
    assert_eq!(
        Rig::script("plain-stdout", &format!("{script}; echo hi"), "").run(|_| {}).await.output(),
        "hi\n"
    );
}
