use remuda_proto::v1::link_request::Message as FromNode;
use remuda_proto::v1::link_response::Message as ToNode;
use tonic::Status;

use super::*;

const HANG: &str = "echo half >half; touch ~/started; sleep 600";
const WAIT: &str = "echo once >>~/started; until [ -e ~/go ]; do sleep 0.02; done";

#[tokio::test]
async fn a_reconnect_costs_no_turn() {
    let mut rig = Rig::new().await;
    let step = rig.step(WAIT);
    rig.controller.assign(step.clone());
    rig.wait_for_file("started").await;
    assert_eq!(rig.controller.accept().await.attempt_ids, ["a1"]);
    rig.sh("touch go");
    assert_succeeded(&rig.run(step).await);
    assert_eq!(rig.sh("cat started"), "once");
}

#[tokio::test]
async fn a_report_waits_for_its_blobs_unless_it_no_longer_counts() {
    let mut rig = Rig::new().await;
    let script = "head -c 600000 /dev/urandom >big; seq 20000";
    rig.controller.store.lock().unwrap().upload_errors = vec![Status::unavailable("later"); 3];
    let report = rig.run_script(script).await;
    assert_eq!(rig.changes(&report), "big");
    assert!(rig.controller.bytes(report.output.unwrap()).len() > 100_000 && report.summary.len() == 2048);

    rig.controller.store.lock().unwrap().upload_errors = vec![Status::not_found("revoked"); 2];
    let report = rig.run_script(script).await;
    assert!(!report.succeeded && report.commits.is_none() && report.usage.is_some());
    until(|| rig.sh("ls 'the state/spool/blobs'").is_empty()).await;
}

#[tokio::test]
async fn a_cancel_and_a_stop_both_save_the_work() {
    let mut rig = Rig::new().await;
    let step = rig.step(HANG);
    rig.controller.assign(step);
    rig.wait_for_file("started").await;
    rig.controller.send(ToNode::Cancel(pb::CancelAttempt { attempt_id: "a1".into() }));
    let report = rig.controller.report().await;
    assert_eq!((failure(&report), rig.changes(&report)), (Some((Category::Canceled, None)), "half".into()));

    rig.sh("rm started");
    let mut step = rig.step(&format!("cp half more; {HANG}"));
    turn(&mut step).resume_from = report.commits;
    rig.controller.assign(step);
    rig.wait_for_file("started").await;
    let (stopped, report) = tokio::join!(rig.node.stop(), rig.controller.report());
    assert_eq!((stopped, failure(&report)), (Ok(()), Some((Category::NodeLost, None))));
    assert_eq!(rig.changes(&report), "half,more");
}

#[tokio::test]
async fn work_is_saved_after_a_crash() {
    let mut rig = Rig::new().await;
    let step = rig.step(HANG);
    rig.controller.assign(step);
    rig.wait_for_file("started").await;
    // The state directory as a crash at this moment would leave it.
    rig.sh("cp -a 'the state' crashed");
    tokio::join!(rig.node.stop(), rig.controller.report()).0.unwrap();
    rig.sh("rm -r 'the state'; mv crashed 'the state'");
    rig.node = Node::start(options(rig.root.path())).unwrap();
    assert_eq!(rig.controller.accept().await.attempt_ids, ["a1"]);
    let report = rig.controller.report().await;
    assert_eq!((failure(&report), report.usage_incomplete), (Some((Category::NodeLost, None)), true));
    assert_eq!(rig.changes(&report), "half");
}

#[tokio::test]
async fn a_drain_lets_turns_finish() {
    let mut rig = Rig::new().await;
    let step = rig.step(WAIT);
    rig.controller.assign(step);
    rig.wait_for_file("started").await;
    let (drained, report) = tokio::join!(rig.node.drain(), async {
        while !matches!(rig.controller.next().await, FromNode::Status(status) if status.draining) {}
        sh(rig.root.path(), "touch go");
        rig.controller.report().await
    });
    assert!(drained.is_ok() && report.succeeded);
}

#[tokio::test]
async fn a_locked_directory_and_a_bad_token_are_clear_errors() {
    let rig = Rig::new().await;
    assert!(matches!(Node::start(options(rig.root.path())), Err(NodeError::Locked(_))));
    rig.controller.refuse(Status::unauthenticated("the token is revoked"));
    assert!(
        rig.node.ended().await.unwrap_err().to_string().ends_with("refused this node: the token is revoked")
    );
}

#[tokio::test]
async fn scratch_folders_go_as_their_attempts_end_and_no_attempt_sees_anothers_files() {
    let mut rig = Rig::new().await;
    for index in 0..8 {
        let mut step = rig.step("test ! -e mark; mkdir -p mark/x; chmod 500 mark");
        step.workspace.take_if(|_| index % 2 == 0);
        rig.controller.assign(step);
    }
    for _ in 0..8 {
        assert_succeeded(&rig.controller.report().await);
    }
    let folders = ["workspaces/default/scratch", "trash"];
    let is_empty =
        |folder| fs::read_dir(rig.root.path().join("the state").join(folder)).unwrap().count() == 0;
    until(|| folders.into_iter().all(is_empty)).await;
}

#[tokio::test]
async fn an_unused_repository_is_removed_after_its_retention() {
    let mut rig = Rig::new().await;
    assert_succeeded(&rig.run_script("true").await);
    tokio::join!(rig.node.stop(), async {
        while !matches!(rig.controller.next().await, FromNode::Heartbeat(_)) {}
    })
    .0
    .unwrap();
    rig.sh("touch -d '30 days ago' 'the state/workspaces/default/repo-k'");
    rig.node = Node::start(options(rig.root.path())).unwrap();
    until(|| rig.sh("ls 'the state/workspaces/default'").is_empty()).await;
}

/// Unmounts when dropped.
struct SmallDisk(PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[tokio::test]
#[ignore = "needs to mount a tmpfs"]
async fn a_full_disk_is_announced_and_loses_nothing() {
    let mut rig = Rig::new().await;
    tokio::join!(rig.node.stop(), async {
        while !matches!(rig.controller.next().await, FromNode::Heartbeat(_)) {}
    })
    .0
    .unwrap();
    rig.sh("mount -t tmpfs -o size=8m tmpfs 'the state'");
    let _disk = SmallDisk(rig.root.path().join("the state"));
    rig.node = Node::start(options(rig.root.path())).unwrap();
    rig.controller.accept().await;
    let step = rig.step("echo paid >b; seq 20000; cat /dev/zero >~/'the state/filler' || :");
    rig.controller.assign(step);
    let full = Some(Failure::because(Category::Workspace, Cause::DiskFull).into());
    while !matches!(rig.controller.next().await, FromNode::Status(status) if status.unavailable == full) {}
    rig.sh("rm 'the state/filler'");
    let (mut report, mut recovered) = (None, false);
    while report.is_none() || !recovered {
        match rig.controller.next().await {
            FromNode::Report(sent) => report = Some(sent),
            FromNode::Status(status) => recovered = status.unavailable.is_none(),
            _ => {}
        }
    }
    let report = report.unwrap();
    assert_succeeded(&report);
    assert_eq!(rig.changes(&report), "b");
}
