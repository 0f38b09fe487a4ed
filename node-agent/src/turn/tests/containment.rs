//! What a turn can see, write, signal and allocate.

use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::failure::Category::{NodeLost, ProviderRuntime};
use remuda_common::failure::Cause;

use super::lifecycle::LEAVE_CHILD;
use crate::dialect::KINDS;
use crate::exec::{CancelScope, Capture, Command};
use crate::testing::{PATIENCE, Rig, state_of};
use crate::turn::Identity;

const NODE_VARIABLES: [(&str, &str); 9] = [
    ("ANTHROPIC_API_KEY", "key"),
    ("AWS_REGION", "here"),
    ("AWS_SECRET_ACCESS_KEY", "secret"),
    ("LC_ALL", "C"),
    ("https_proxy", "proxy"),
    ("REMUDA_TOKEN", "token"),
    ("SSH_AUTH_SOCK", "socket"),
    ("GIT_DIR", "elsewhere"),
    ("PI_THINKING", "high"),
];
const LIST_VARIABLES: &str = "env | cut -d= -f1 | grep -vxE 'PWD|SHLVL|_' | sort | xargs";

async fn check(rig: &Rig, binding: Option<&str>, line: &str) -> String {
    let mut environment = rig.providers.check_environment(&binding.map(str::to_owned));
    environment.extend(Identity::default().variables());
    let request = Command {
        isolation: Some(rig.providers.isolation_for(binding)),
        capture: Capture::Tail(4096),
        ..Command::new(["/bin/sh", "-c", line], rig.path("work"), PATIENCE, environment)
    };
    String::from_utf8(rig.runner().run_command(request, &CancelScope::default()).await.output).unwrap()
}

#[tokio::test]
async fn the_environment_is_an_allow_list_and_checks_get_no_keys() {
    let more = "pass_env = ['AWS_*', 'REMUDA_*', 'SSH_AUTH_SOCK']\nenv.FIXED = '1'";
    let rig = Rig::with("plain-stdout", LIST_VARIABLES, more, &NODE_VARIABLES, |_| {});
    let rest = "FIXED HOME LC_ALL PATH REMUDA_ATTEMPT REMUDA_RUN_ID REMUDA_STEP_ID https_proxy\n";
    assert_eq!(rig.run(|_| {}).await.output(), format!("AWS_REGION AWS_SECRET_ACCESS_KEY {rest}"));
    assert_eq!(check(&rig, Some("it"), LIST_VARIABLES).await, format!("AWS_REGION {rest}"));

    let git = rig.runner().own_command(["sh", "-c", "echo $SSH_AUTH_SOCK$GIT_DIR"], "/", PATIENCE);
    assert_eq!(rig.runner().run_command(git, &CancelScope::default()).await.output, b"socket\n");
}

#[tokio::test]
async fn a_wrapper_also_gets_its_documented_variables() {
    let rig = Rig::with("claude-wrapper", "echo $PI_THINKING$ANTHROPIC_API_KEY", "", &NODE_VARIABLES, |_| {});
    assert_eq!(rig.run(|_| {}).await.output(), "high\n");
}

#[tokio::test]
async fn provider_text_reaches_no_report_and_no_file() {
    let fields = r#""subtype":"M!","is_error":true,"result":"M!","errors":["M!"],"message":"M!","model":"M! ","session_id":"M! ",
        "error":{"name":"M!","message":"M!","data":{"message":"M!"}},"data":{"errorType":"M!","message":"M!"},
        "usage":{"input_tokens":1},"modelUsage":{"M! ":{"inputTokens":1}}"#
        .replace('\n', "");
    let frames = format!(
        r#"for type in error session.error turn.failed result; do echo '{{"type":"'$type'",{fields}}}'; done"#
    );
    let script = format!("echo M!; echo M! >&2; {frames}; exit 1").replace('M', "MARKER");
    for (kind, transcripts) in KINDS.iter().map(|kind| (kind.name, false)).chain([("claude", true)]) {
        let more = if kind == "last-message-file" { "output_file = 'out'" } else { "" };
        let rig = Rig::with(kind, &script, more, &[], |settings| settings.transcripts = transcripts);
        let report = rig.run(|request| request.script = Some(String::new())).await;
        let failure = report.result.unwrap_err();
        let shown =
            format!("{failure} {failure:?} {:?} {:?} {:?}", report.usage, report.session_id, report.model);
        assert!(!shown.contains("MARKER"), "{kind}: {shown}");
        let mut search = std::process::Command::new("/bin/grep");
        assert_eq!(
            search.args(["-rqs", "MARKER"]).arg(rig.path("state")).status().unwrap().success(),
            transcripts,
            "{kind}"
        );
    }
}

#[tokio::test]
async fn confinement_that_is_not_available_fails_closed() {
    let mut rig = Rig::script("plain-stdout", "echo >ran", "confine = true");
    rig.runner_mut().containment_mut().landlock = false;
    assert_eq!(rig.run(|_| {}).await.failed(), (ProviderRuntime, Some(Cause::Confinement)));
    check(&rig, None, "echo >ran").await;
    assert_eq!(rig.read("ran"), "");
}

#[tokio::test]
#[ignore = "needs Landlock"]
async fn a_confined_turn_or_check_writes_only_where_it_may_and_sees_no_token() {
    let attempts = r#"try() { (eval "$2") >/dev/null 2>&1 && printf '%s ' $1; }
        try workspace 'echo >file'; try temporary mktemp; try extra 'echo >../extra/file'; try reads 'cat ../program'
        try home 'echo >~/file'; try truncate ': >../program'; try token 'cat ../state/token'
        try link 'ln -sf ../state/token link && cat link'; true"#;
    let rig = Rig::with("plain-stdout", attempts, "confine = true", &[], |settings| {
        settings.secrets.from_confined = vec![settings.state_dir.join("token")];
    });
    ["state", "extra"].into_iter().for_each(|name| fs::create_dir(rig.path(name)).unwrap());
    fs::write(rig.path("state/token"), "secret").unwrap();
    let report = rig.run(|request| request.isolation.allow_writing([rig.path("extra")])).await;
    assert_eq!(report.output(), "workspace temporary extra reads ");
    for binding in [Some("it"), None] {
        assert_eq!(check(&rig, binding, attempts).await, "workspace temporary reads ");
    }
    assert!(check(&rig, Some("shell"), attempts).await.contains("token"));
}

#[tokio::test]
#[ignore = "needs Landlock's signal scoping"]
async fn a_turn_can_signal_only_its_own_processes() {
    let script = format!(
        "sleep 9 & for pid in $! $PPID {}; do kill -0 $pid 2>&- && echo yes || echo no; done",
        std::process::id()
    );
    assert_eq!(Rig::script("plain-stdout", &script, "").run(|_| {}).await.output(), "yes\nno\nno\n");
}

#[tokio::test]
async fn without_scoping_a_stray_kill_spares_the_shim_and_costs_no_attempt() {
    let at_shim =
        Rig::script("plain-stdout", "kill -TERM $PPID; kill -HUP $PPID; echo alive", "confine = false");
    assert_eq!(at_shim.run(|_| {}).await.output(), "alive\n");
    let mut at_cli = Rig::script("plain-stdout", "kill -TERM $$", "");
    at_cli.runner_mut().containment_mut().signal_scoping = false;
    assert_eq!(at_cli.run(|_| {}).await.failed(), (NodeLost, None));
}

#[tokio::test]
async fn only_the_turn_that_passes_its_memory_limit_fails() {
    // `tail` keeps a line with no end in memory; the bound is for the test's own sake.
    let script = r#"case $REMUDA_STEP_ID in
        hog) { head -c 300000000 /dev/zero; sleep 999; } | tail -n 1;;
        *) until [ -e go ]; do sleep 0.01; done; echo fine;; esac"#;
    let rig = Rig::script("plain-stdout", script, "memory_limit = '32M'");
    let hog = async {
        let report = rig.run(|request| request.identity.step_id = "hog".into()).await;
        rig.write("go", "");
        report
    };
    let (first, hog, second) = tokio::join!(rig.run(|_| {}), hog, rig.run(|_| {}));
    assert_eq!(hog.failed(), (ProviderRuntime, Some(Cause::OutOfMemory)));
    assert_eq!([first.output(), second.output()], ["fine\n"; 2]);
}

/// A cgroup of the test's own making, which this process never joins.
struct OwnCgroup(PathBuf);

impl Drop for OwnCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[tokio::test]
#[ignore = "needs root and cgroup v2"]
async fn a_cgroup_holds_each_turn_and_proves_cleanup_when_the_shim_is_killed() {
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let mount = mounts.into_iter().find(|mount| mount.join("cgroup.controllers").exists()).unwrap();
    let parent = OwnCgroup(mount.join(format!("remuda-test-{}", fastrand::u64(..))));
    fs::create_dir(&parent.0).unwrap();
    let rig = |script: &str| {
        Rig::with("plain-stdout", script, "confine = false", &[], |settings| {
            settings.cgroup = Some(parent.0.clone())
        })
    };
    let membership = rig("grep ^0:: /proc/self/cgroup").run(|_| {}).await;
    assert!(membership.output().contains(&format!("{}/turn-", parent.0.file_name().unwrap().display())));

    let orphaned = rig(&format!("{LEAVE_CHILD}; kill -KILL $PPID; exec sleep 9"));
    assert_eq!(orphaned.run(|_| {}).await.result, Err(NodeLost.into()));
    assert!(matches!(state_of(orphaned.read("child").trim()), None | Some('Z')));
    assert!(fs::read_dir(&parent.0).unwrap().flatten().all(|entry| !entry.path().is_dir()));
}
