//! Finding runs, clearing up after them, and `doctor`.

use super::{GIVE_UP, claude, delivered, plan};
use crate::support::{Sandbox, each, locally_and_on_a_fleet};

#[test]
fn status_finds_runs_by_state_and_metadata() {
    let sandbox = Sandbox::new();
    for (script, team) in [("false", "team=a"), ("true", "team=a"), ("false;", "team=b")] {
        sandbox.run(&["step", script, "--provider", "shell", "--attempts", "1", "--meta", team]);
    }
    let titles = |flags: &[&str]| each(&sandbox.json(&[&["status"], flags].concat())["runs"], "title");
    assert_eq!(titles(&["--state", "failed"]), ["false;", "false"]);
    assert_eq!(titles(&["--state", "failed,paused", "--meta", "team=a"]), ["false"]);
    assert_eq!(titles(&["--meta", "team=a", "--limit", "1"]), ["true"]);
    sandbox.run(&["status", "--state", "running"]).exits(0).says("No run matches");
    sandbox.run(&["status", "--state", "broken"]).exits(2).says("succeeded");
}

#[test]
fn clean_lists_first_and_spares_undelivered_work_and_open_runs() {
    let prepare = |sandbox: &Sandbox| {
        sandbox.configure("[node]\ntranscripts = true");
        claude(sandbox, &format!("echo work >>work; heard better && reply ok; reply '{GIVE_UP}'"));
        plan(sandbox, "1. Try [sign-off]");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let kept = || sandbox.git(&["for-each-ref", "refs/remuda/*/step-1"]).lines().count();
        let failed = sandbox.run(&["run", "plan.md", "--attempts", "1", "--json"]).exits(1).json();
        let failed = failed["run_id"].as_str().unwrap();
        sandbox.run(&["clean", "--nodes"]).exits(0).says("logs of 1 attempt").says("caches of 1 repository");
        sandbox.run(&["logs", failed]).exits(0);
        sandbox.run(&["clean", "--nodes", "--yes"]).exits(0).says("only with --undelivered");
        sandbox.run(&["logs", failed]).exits(2);
        assert_eq!(kept(), 1);

        sandbox.run(&["retry", "last", "1", "--note", "do better"]).exits(0);
        sandbox.run(&["watch", "last"]).exits(3);
        sandbox.run(&["clean", "--nodes", "--yes", "--undelivered"]).exits(0);
        sandbox.run(&["logs", "last"]).exits(0);
        assert_eq!(kept(), 1, "only that of the open run");

        sandbox.run(&["approve", "last", "1"]).exits(0);
        sandbox.run(&["watch", "last"]).exits(0);
        sandbox.run(&["clean", "--nodes", "--yes"]).exits(0);
        sandbox.run(&["clean", "--nodes"]).exits(0).says("There is nothing to remove");
        assert_eq!((kept(), delivered(sandbox, "work").as_str()), (0, "work\nwork"));
    });
}

#[test]
fn doctor_starts_only_the_providers_in_use_and_gives_a_verdict() {
    let sandbox = Sandbox::new();
    for name in ["codex", "gemini"] {
        sandbox.script(name, &format!("echo {name} >>$SANDBOX/started; echo 1.0.0"));
    }
    sandbox.configure("provider = 'codex'");
    let text =
        sandbox.run(&["doctor"]).exits(0).says("Also installed: gemini").says("No problem was found").stdout;
    assert!(!text.contains("copilot") && !sandbox.read("started").contains("gemini"), "{text}");
    sandbox.run(&["doctor", "--all"]).says("copilot");
    assert!(sandbox.read("started").contains("gemini"));
}
