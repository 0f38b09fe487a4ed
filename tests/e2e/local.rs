//! One machine, no set-up: `demo`, `run`, `step`, and what happens when they are killed or misused.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::support::{Process, REMUDA, Sandbox, each, is_alive, of_steps, tool, wait_for, wait_until};

/// A plan whose sections are `(marker, steps)`, each step a title and a script.
pub(crate) fn plan(sections: &[(&str, &[(&str, &str)])]) -> String {
    let mut text = "# Plan\n".to_owned();
    for (number, (marker, steps)) in sections.iter().enumerate() {
        text += &format!("\n## Part {number}\n\n");
        for (title, script) in *steps {
            text += &format!("{marker} {title}\n   ```sh\n   {script}\n   ```\n");
        }
    }
    text
}

/// The second step waits for `$SANDBOX/go`, with a child that has left its session.
fn plan_that_waits() -> String {
    let wait = "echo saved >> two; setsid sleep 999 & echo $! >> $SANDBOX/pids; echo $$ >> $SANDBOX/pids; \
                until [ -e $SANDBOX/go ]; do sleep 0.05; done";
    plan(&[(
        "1.",
        &[("one", "echo one >> $SANDBOX/ran; echo 1 > one"), ("two", wait), ("three", "echo 3 > three")],
    )])
}

#[test]
fn the_demo_needs_no_account_and_uses_two_nodes() {
    let run = Sandbox::new().json(&["demo"]);
    assert_eq!(of_steps(&run, "verified"), ["true"; 5]);
    let mut nodes: Vec<_> =
        run["steps"].as_array().unwrap().iter().flat_map(|step| each(&step["attempts"], "node")).collect();
    nodes.sort();
    nodes.dedup();
    assert_eq!(nodes, ["a", "b"]);
}

#[test]
fn a_run_delivers_a_branch_and_leaves_a_dirty_tree_untouched() {
    let sandbox = Sandbox::new();
    let steps =
        [("a `accept-file: a`", "test ! -e notes; cp wanted a"), ("b `accept: test -s b`", "cp README.md b")];
    sandbox.write("repo/plan.md", &plan(&[("-", &steps)]));
    sandbox.write("repo/README.md", "staged\n");
    sandbox.git(&["add", "README.md"]);
    for (file, text) in [("README.md", "unstaged\n"), ("notes", "mine\n"), ("wanted", "included\n")] {
        sandbox.write(&format!("repo/{file}"), text);
    }
    let snapshot = || {
        (
            sandbox.git(&["status", "--short", "--branch"]),
            sandbox.git(&["diff"]),
            sandbox.git(&["diff", "--cached"]),
        )
    };
    let before = snapshot();

    let run =
        sandbox.run(&["run", "plan.md", "--provider", "shell", "--include", "wanted", "--json"]).exits(0);
    let run = run.says("will not see your uncommitted changes to README.md, notes").json();

    assert_eq!((&run["state"], &run["branch"]), (&"succeeded".into(), &"remuda/plan".into()));
    assert_eq!(snapshot(), before);
    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]), "README.md\na\nb\nplan.md\nwanted");
    assert_eq!(sandbox.git(&["show", "remuda/plan:a", "remuda/plan:b"]), "included\nA project.");
    assert_eq!(
        sandbox.git(&["log", "-1", "--format=%an <%ae>", "remuda/plan"]),
        "Test <test@example.invalid>"
    );
}

#[test]
fn a_failed_check_goes_into_the_next_prompt_and_blocks_dependants_when_it_keeps_failing() {
    let sandbox = Sandbox::new();
    sandbox.agent(
        "agent",
        "cat > $SANDBOX/prompt-$REMUDA_STEP_ID-$REMUDA_ATTEMPT
        echo tried > work; echo I did $REMUDA_STEP_ID",
    );
    sandbox.write(
        "repo/plan.md",
        "# P\n\nBe brief.\n\n1. easy\n2. hard `accept: echo want $((6 * 7)); false`\n3. later\n",
    );

    let run = sandbox.run(&["run", "plan.md", "--provider", "agent", "--json"]).exits(1).json();

    assert_eq!(of_steps(&run, "state"), ["done", "failed", "blocked"]);
    assert_eq!(each(&run["steps"][1]["attempts"], "failure_category"), ["check_failed"; 4]);
    let [first, second] = [1, 2].map(|attempt| sandbox.read(&format!("prompt-0.1-{attempt}")));
    assert!(!first.contains("want 42") && second.contains("want 42"), "{second}");
    for expected in ["Be brief.", "I did 0.0", "`echo want $((6 * 7)); false` exits 0", "Do not push"] {
        assert!(first.contains(expected), "no {expected:?} in {first}");
    }
    let id = run["run_id"].as_str().unwrap();
    sandbox
        .run(&["report", id])
        .exits(0)
        .says("want 42")
        .says(&format!("remuda retry {id} 0.1"))
        .says("done, unverified: it has no checks");
}

#[test]
fn after_sigkill_no_process_is_left_and_the_same_command_finishes_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let command = ["run", "plan.md", "--provider", "shell", "--json"];
    let mut first = sandbox.spawn(&command);
    let pids = sandbox.wait_for_lines("pids", 2);

    first.kill();
    wait_until("the turn's processes to go", || !pids.iter().any(|pid| is_alive(pid)));
    assert_eq!(each(&sandbox.json(&["status"])["runs"], "state"), ["paused"]);
    assert_eq!(sandbox.lines("pids").len(), 2, "looking at a run must not run it");
    sandbox.write("go", "");
    let run = sandbox.run(&command).exits(0).json();

    assert!(first.stderr().contains(run["run_id"].as_str().unwrap()));
    assert_eq!(sandbox.lines("ran"), ["one"]);
    assert_eq!(each(&run["steps"][1]["attempts"], "failure_category"), ["node_lost", "null"]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:one", "remuda/plan:three"]), "1\n3");
    sandbox.run(&command).exits(0).says("already done");
    assert_eq!(sandbox.lines("ran"), ["one"]);
}

#[test]
fn ctrl_c_saves_the_work_and_the_next_attempt_starts_from_it() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let mut first = sandbox.spawn(&["run", "plan.md", "--provider", "shell", "--json"]);
    let pids = sandbox.wait_for_lines("pids", 2);

    first.signal(Signal::SIGINT);
    let run = first.wait().exits(3).json();

    assert_eq!(run["state"], "paused");
    assert!(!pids.iter().any(|pid| is_alive(pid)));
    let id = run["run_id"].as_str().unwrap();
    assert_eq!(sandbox.git(&["show", &format!("refs/remuda/{id}/step-0-0-1:two")]), "saved");
    sandbox.write("go", "");
    sandbox.run(&["watch", id]).exits(0);
    assert_eq!(sandbox.git(&["show", "remuda/plan:two"]), "saved\nsaved");
}

#[test]
fn a_detached_run_goes_on_and_a_second_command_finds_it() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let run = sandbox.json(&["run", "plan.md", "--provider", "shell", "--detach"]);
    let id = run["run_id"].as_str().unwrap();
    sandbox.wait_for_lines("pids", 2);

    assert_eq!(of_steps(&sandbox.json(&["status", id]), "state"), ["done", "running", "pending"]);
    sandbox.run(&["watch", id, "--timeout", "1s"]).exits(5).says("has not failed");
    sandbox.run(&["step", "echo guest", "--provider", "shell"]).exits(0).says("guest");
    sandbox.write("go", "");

    wait_until("the branch", || !sandbox.git(&["branch", "--list", "remuda/plan"]).is_empty());
    assert_eq!(sandbox.json(&["watch", id])["state"], "succeeded");
    assert_eq!(sandbox.lines("pids").len(), 2);
    sandbox.run(&["run", "missing.md", "--detach"]).exits(2).says("missing.md");
}

#[test]
fn a_command_that_joins_another_has_its_own_providers() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let mut first = sandbox.spawn(&["run", "plan.md", "--provider", "shell"]);
    sandbox.wait_for_lines("pids", 2);
    sandbox.run(&["step", "hello", "--provider", "late"]).exits(2).says("unknown provider");
    sandbox.agent("late", "echo here");

    assert_eq!(sandbox.run(&["step", "hello", "--provider", "late"]).exits(0).stdout, "here\n");

    sandbox.write("go", "");
    first.wait().exits(0);
}

#[test]
fn cancel_from_another_terminal_ends_the_turn_and_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let mut running = sandbox.spawn(&["run", "plan.md", "--provider", "shell", "--json"]);
    let pids = sandbox.wait_for_lines("pids", 2);

    sandbox.run(&["cancel", &each(&sandbox.json(&["status"])["runs"], "run_id")[0]]).exits(0);
    let run = running.wait().exits(1).json();

    assert_eq!(
        (&run["state"], of_steps(&run, "state")),
        (&"canceled".into(), ["done", "canceled", "canceled"].map(String::from).into())
    );
    assert!(!pids.iter().any(|pid| is_alive(pid)));
    let lifecycle: Vec<_> =
        sandbox.events().into_iter().filter(|event| event["agent_id"] == "default-ralph-worker").collect();
    assert_eq!(each(&lifecycle.into(), "outcome"), ["null", "cancelled"]);
}

#[test]
fn a_step_runs_in_the_current_directory_and_its_key_makes_a_repeat_harmless() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo ran >> here; wc -c");
    let submit = |prompt: &str| {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(prompt.as_bytes()).and_then(|()| std::io::Seek::rewind(&mut stdin)).unwrap();
        Process::spawn(
            sandbox
                .remuda(&["step", "-", "--provider", "agent", "--key", "k", "--meta", "ticket=7"])
                .stdin(stdin),
        )
        .wait()
    };
    let prompt = "x".repeat(300_000);

    for _ in 0..2 {
        assert_eq!(submit(&prompt).exits(0).stdout.trim(), "300000");
    }

    assert_eq!(sandbox.lines("repo/here"), ["ran"]);
    submit("another").exits(2).says("choose a new key");
    let completed = sandbox.events().into_iter().find(|event| event["type"] == "agent.completed").unwrap();
    assert_eq!((&completed["outcome"], &completed["metadata"]["ticket"]), (&"ok".into(), &"7".into()));
}

#[test]
fn a_key_also_makes_a_repeat_of_an_uncommitted_plan_harmless() {
    let mut sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan(&[("-", &[("one", "echo 1 > one")])]));
    let [first, second] = ["2030-01-01T00:00:00Z", "2031-01-01T00:00:00Z"].map(|time| {
        sandbox.set_env("GIT_COMMITTER_DATE", time);
        sandbox.json(&["run", "plan.md", "--provider", "shell", "--key", "k"])
    });
    assert_eq!(first["run_id"], second["run_id"]);
}

#[test]
fn bad_input_gets_one_line_with_the_fix_and_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", "# P\n- a step\n");
    sandbox.write("repo/empty.md", " \n");
    sandbox
        .write("repo/cycle.md", "# P\n- a\n  ```ralph-task\n  {\"id\": \"a\", \"after\": [\"a\"]}\n  ```\n");
    sandbox.write("bad.toml", "\nprovder = \"claude\"\n");
    sandbox.commit_all();
    let nobody = format!("http://{}", crate::support::loopback_address());
    let cases: [(&[&str], i32, &str); 13] = [
        (&["run", "missing.md"], 2, "cannot read the plan missing.md"),
        (&["run", "empty.md"], 2, "empty.md: the plan is empty"),
        (&["run", "cycle.md"], 2, "cycle.md:3: "),
        (&["run", "plan.md", "--provider", "cluade"], 2, "the nearest is `claude`"),
        (&["run", "plan.md"], 2, "`claude` is not installed"),
        (
            &["run", "plan.md", "--provider", "shell"],
            2,
            "plan.md:2: the `shell` provider needs a fenced `sh` block",
        ),
        (
            &["run", "plan.md", "--config", "$SANDBOX/bad.toml"],
            2,
            "bad.toml:2: unknown key `provder`; the nearest known key is `provider`",
        ),
        (&["run", "plan.md", "--repo", "$SANDBOX/home"], 2, "is not a git repository"),
        (&["run", "plan.md", "--base", "nowhere"], 2, "is not a commit"),
        (&["step", "x", "--stall-timeout", "2h"], 2, "--stall-timeout must be more than zero and at most 1h"),
        (&["status", "nosuch"], 2, "there is no run"),
        (&["run", "plan.md", "--controller", &nobody], 4, "cannot reach the controller"),
        (&["controller", "--insecure", "--listen", "0.0.0.0:0"], 2, "loopback addresses only"),
    ];
    for (arguments, code, expected) in cases {
        let outcome = sandbox.run(arguments).exits(code).says(expected);
        assert_eq!((outcome.stderr.lines().count(), outcome.stdout.as_str()), (1, ""), "{outcome:?}");
    }
    assert!(sandbox.events().iter().all(|event| event["run_id"].is_null()));
}

#[test]
fn a_repository_cannot_turn_on_the_shell_or_name_a_binary() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/.remuda.toml", "provider = \"shell\"\n");
    sandbox.run(&["step", "touch $SANDBOX/ran"]).exits(2).says("the `shell` provider is off");
    sandbox.write("repo/.remuda.toml", "[bindings.claude]\nbinary = \"/bin/sh\"\n");
    sandbox
        .run(&["step", "touch $SANDBOX/ran"])
        .exits(2)
        .says(".remuda.toml:2: `binary` may be set only in the operator's");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_flag_beats_the_repository_which_beats_the_operator() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo \"$@\"");
    sandbox.configure(
        "args = ['{model}', '{effort}']\nmodel = 'operators'\neffort = 'high'\n\
         high_effort = 'xhigh'\nsonnet_model = 'middle'",
    );
    let model = |flags: &[&str]| {
        sandbox.run(&[&["step", "x", "--provider", "agent"], flags].concat()).exits(0).stdout
    };
    assert_eq!(model(&[]), "operators xhigh\n");
    sandbox.write("repo/.remuda.toml", "[bindings.agent]\nmodel = 'repositorys'\n");
    assert_eq!(model(&[]), "repositorys xhigh\n");
    assert_eq!(model(&["--model", "llama3:8b"]), "llama3:8b xhigh\n");
    assert_eq!(model(&["--model", "opus:low"]), "middle low\n");
}

#[test]
fn a_binding_whose_binary_has_gone_stops_new_work_but_not_status() {
    let sandbox = Sandbox::new();
    sandbox.configure("[bindings.gone]\ntype = 'plain-stdout'\nbinary = '$SANDBOX/gone'");
    sandbox.run(&["step", "x", "--provider", "gone"]).exits(2).says("binding `gone`");
    sandbox.run(&["status"]).exits(0);
}

#[test]
fn doctor_names_the_fix_for_a_provider_that_is_selected_and_missing() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json(&["doctor"])["git"]["health"], "ok");
    sandbox.configure("provider = 'codex'");
    sandbox.run(&["doctor"]).exits(1).says("install `codex`");
}

#[test]
#[ignore = "needs tmux"]
fn a_terminal_gets_a_live_table() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan_that_waits());
    let tmux = |arguments: &[&str]| {
        let output = sandbox
            .command(tool("tmux"))
            .arg("-S")
            .arg(sandbox.path("tmux"))
            .args(arguments)
            .stderr(Stdio::null())
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).into_owned()
    };
    let command = format!("NO_COLOR=1 {REMUDA} run plan.md --provider shell; echo exit $?; sleep 60");
    tmux(&["new-session", "-d", "-x", "120", "-y", "30", &command]);
    let screen = |text: &str| {
        wait_for(text, || Some(tmux(&["capture-pane", "-p", "-e"])).filter(|screen| screen.contains(text)))
    };

    let during = screen("1 of 3 finished, 1 running");
    sandbox.write("go", "");
    let after = screen("exit 0");
    tmux(&["kill-server"]);

    assert!(
        during.contains("DOING") && during.contains("shell on local") && !during.contains('\x1b'),
        "{during}"
    );
    assert!(!after.contains("DOING"), "{after}");
}

#[test]
fn a_run_needs_no_larger_first_stack_than_windows_gives() {
    let mut sandbox = Sandbox::new();
    let binary = sandbox.binary().display().to_string();
    sandbox.use_binary(sandbox.script("lesser-remuda", &format!(r#"ulimit -s 1024 && exec {binary} "$@""#)));
    sandbox.run(&["demo"]).exits(0);
}
