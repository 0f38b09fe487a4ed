//! The feed, `tell`, questions and the limit on repeats, with the real CLIs on the scripted model.

use remuda_common::binding::SHIPPED;
use serde_json::json;

use super::ASK;
use crate::faults::attempts;
use crate::support::{Vendor, beside_stub, of_steps, wait_until};

#[test]
#[ignore = "needs the real CLIs"]
fn with_each_cli_the_feed_shows_a_running_command_and_tell_changes_what_is_delivered() {
    if !beside_stub() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    for provider in SHIPPED {
        let sandbox = vendor.sandbox("");
        let prompt = "[[run: echo red | tee colour]] [[run: echo >$SANDBOX/held; sleep 999]] [[say: red]]";
        let mut step = sandbox.spawn(&[
            "step",
            prompt,
            "--provider",
            provider,
            "--repo",
            ".",
            "--branch",
            "work",
            "--json",
        ]);
        sandbox.wait_for_lines("held", 1);
        let follower = sandbox.spawn(&["logs", "last", "--follow", "--text"]);
        wait_until(provider, || follower.stdout().contains("echo red | tee colour → red"));
        // OpenCode says nothing of a call until it has ended.
        wait_until(provider, || provider == "opencode" || follower.stdout().contains("sleep 999 …"));

        sandbox.run(&["tell", "last", "1", "[[run: echo blue >>colour]] [[say: blue]]"]).exits(0);
        let run = step.wait().exits(0).json();
        assert_eq!(sandbox.git(&["show", "work:colour"]), "red\nblue", "{provider}");
        assert_eq!(of_steps(&run, "output"), ["blue"], "{provider}");
        assert_eq!(attempts(&run, "failure_category"), ["canceled", "null"], "{provider}");
        let raw = sandbox.run(&["logs", "last", "1"]).stdout;
        let session = of_steps(&run, "session_id").concat();
        let (first_turn, _) = raw.split_once("red | tee").unwrap();
        // Copilot prints its session's id only at the end, and is told the id by its flags.
        assert!(provider == "copilot" || first_turn.contains(&session), "{provider}: {raw}");
        assert!(sandbox.run(&["logs", "last", "--text"]).stdout.ends_with("\nblue\n"), "{provider}");
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_real_cli_asks_and_is_answered_and_one_that_loops_is_ended() {
    if !beside_stub() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox("");
    sandbox.run(&["step", &format!("[[say: {ASK} Which port?]]"), "--ask"]).exits(3).says("Which port?");
    sandbox.run(&["answer", "last", "1", "[[say: 8080 it is]]"]).exits(0);
    assert_eq!(of_steps(&sandbox.json(&["watch", "last"]), "output"), ["8080 it is"]);

    sandbox.write("repo/.remuda.toml", "max_repeats = 3");
    for provider in SHIPPED {
        let run = sandbox
            .run(&["step", "[[loop: echo same]]", "--provider", provider, "--attempts", "1", "--json"])
            .exits(1)
            .json();
        assert_eq!(attempts(&run, "failure_causes"), [r#"["repetition"]"#], "{provider}");
    }
}
