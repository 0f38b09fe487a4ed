//! Plans as graphs: ticks, merges, checks, workspaces and steering.

use crate::local::plan;
use crate::support::{Fleet, Sandbox, each, of_steps, tool, wait_until};

const RUN: [&str; 5] = ["run", "plan.md", "--provider", "shell", "--json"];

fn run_with<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [&RUN, flags].concat()
}

#[test]
fn remuda_ticks_the_boxes_and_a_ticked_task_keeps_its_place_in_the_order() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "cat > /dev/null; echo $REMUDA_STEP_ID | tee -a order $SANDBOX/ran");
    let text = "# T\n\n- [ ] a manual box\n\n## Validation Commands\n\n- `grep -c x] plan.md >> $SANDBOX/ticked`\n\n\
                ### Task 1: One\n- [ ] a\n  - [ ] b\n### Task 2: Two\n- [x] c\n### Task 3: Three\n- [ ] d\n";
    sandbox.write("repo/plan.md", &text.replace('\n', "\r\n").replace("x] plan", "'^ *- .x' plan"));

    let run =
        sandbox.run(&["run", "plan.md", "--provider", "agent", "--json"]).exits(0).says("plan.md:3: ").json();

    assert_eq!(of_steps(&run, "state"), ["done"; 3]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:order"]), "1\n3");
    // The first count is the base's.
    assert_eq!(
        sandbox.lines("ticked"),
        ["1", "3", "4"],
        "the boxes are ticked in the commit that is checked"
    );
    assert_eq!(sandbox.git(&["show", "remuda/plan:plan.md"]).matches("- [ ]").count(), 1);
    assert_eq!(sandbox.lines("ran"), ["1", "3"]);
}

#[test]
fn saying_done_is_not_doing_it() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    sandbox.write("repo/plan.md", "# P\n- checked `accept-file: made`\n- unchecked\n");
    let run = sandbox
        .run(&["run", "plan.md", "--provider", "agent", "--attempts", "1", "--check", "true", "--json"])
        .exits(1)
        .json();
    assert_eq!(
        (of_steps(&run, "state"), of_steps(&run, "verified")),
        (vec!["failed".into(), "done".into()], vec!["false".into(); 2])
    );
    assert_eq!(run["steps"][1]["reason"], "it changed nothing and has no check of its own");
}

/// Each step of a pair waits for the other to have started, so that both begin from one head.
pub(crate) fn meet(name: &str, count: usize) -> String {
    format!(
        "mkdir -p $SANDBOX/{name}; touch $SANDBOX/{name}/$REMUDA_STEP_ID; \
         until [ $(ls $SANDBOX/{name} | wc -l) -ge {count} ]; do sleep 0.05; done"
    )
}

#[test]
fn a_step_that_leaves_its_conflict_unresolved_is_redone_on_the_new_head() {
    let sandbox = Sandbox::new();
    sandbox.agent(
        "agent",
        &format!("cat >> $SANDBOX/prompts; {}; echo $REMUDA_STEP_ID >> 'the list'; echo ok", meet("both", 2)),
    );
    sandbox.write("repo/plan.md", "# P\n- one\n- two\n");

    let run = sandbox.json(&["run", "plan.md", "--provider", "agent", "--attempts", "1"]);

    let mut categories: Vec<_> =
        (0..2).flat_map(|step| each(&run["steps"][step]["attempts"], "failure_category")).collect();
    categories.sort();
    assert_eq!(categories, ["merge_conflict", "merge_conflict", "null", "null"]);
    assert!(sandbox.read("prompts").contains("in these files:\n- the list\n"));
    assert!(["0.0\n0.1", "0.1\n0.0"].contains(&sandbox.git(&["show", "remuda/plan:the list"]).as_str()));
}

#[test]
fn thirty_steps_on_three_nodes_never_give_the_branch_a_head_that_fails_its_checks() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    // The build breaks when two files claim one port, which no merge notices.
    sandbox.write(
        "repo/build",
        "! grep -rq '^<<<<<<<' --exclude-dir=.git . && [ -z \"$(cat *.port | sort | awk 'seen[$0]++')\" ]\n",
    );
    sandbox.write("repo/first.port", "1\n");
    sandbox.commit_all();
    let mut text = "# Thirty\n".to_owned();
    let mut step = |id: &str, after: &[String], script: &str| {
        text += &format!(
            "- {id}\n  ```ralph-task\n  {{\"id\": \"{id}\", \"after\": {after:?}}}\n  ```\n  \
             ```sh\n  {script}\n  ```\n"
        );
    };
    for diamond in 0..6 {
        let [top, left, right, bottom] =
            ["top", "left", "right", "bottom"].map(|corner| format!("{corner}{diamond}"));
        step(
            &top,
            &Vec::from_iter((diamond > 1).then(|| format!("bottom{}", diamond - 2))),
            &format!("echo t > {top}"),
        );
        [&left, &right]
            .iter()
            .for_each(|side| step(side, std::slice::from_ref(&top), &format!("cp {top} {side}")));
        step(&bottom, &[left.clone(), right.clone()], &format!("cat {left} {right} > {bottom}"));
    }
    (0..4).for_each(|n| {
        step(&format!("clash{n}"), &[], &format!("{}; echo {n} >> shared", meet("clashing", 4)))
    });
    (0..2).for_each(|n| {
        step(
            &format!("port{n}"),
            &[],
            &format!("n=$(ls *.port | wc -l); {}; echo $((n + 1)) > {n}.port", meet("ports", 2)),
        )
    });
    sandbox.write("repo/plan.md", &text);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    ["a", "b", "c"].iter().for_each(|name| fleet.add_node(&sandbox, name, &["--slots", "3"]));

    let run = sandbox.run(&run_with(&["--check", "sh build"])).exits(0).json();

    assert_eq!(of_steps(&run, "verified"), ["true"; 30]);
    let of_attempts = |field| {
        run["steps"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|step| each(&step["attempts"], field))
            .collect::<Vec<_>>()
    };
    for (field, expected) in [
        ("failure_category", "merge_conflict"),
        ("failure_category", "check_failed"),
        ("node", "a"),
        ("node", "b"),
        ("node", "c"),
    ] {
        assert!(of_attempts(field).iter().any(|value| value == expected), "no {expected}");
    }
    assert_eq!(sandbox.git(&["show", "remuda/plan:shared"]).lines().count(), 4);
    let heads: Vec<_> =
        sandbox.events().into_iter().filter_map(|event| Some(event["commit"].as_str()?.to_owned())).collect();
    assert_eq!(heads.last().unwrap(), run["head"].as_str().unwrap());
    for head in heads {
        sandbox.git(&["checkout", "--quiet", "--force", &head]);
        assert!(sandbox.command("sh").arg("build").status().unwrap().success(), "{head} fails its checks");
    }
}

#[test]
fn twenty_parallel_steps_share_their_merge_checks() {
    let sandbox = Sandbox::new();
    let script = format!("{}; echo x > $REMUDA_STEP_ID", meet("all", 20));
    sandbox.write("repo/plan.md", &plan(&[("-", &[("step", script.as_str()); 20])]));
    let run = sandbox
        .run(&run_with(&["--jobs", "20", "--check", "echo >> $SANDBOX/checks; sleep 2"]))
        .exits(0)
        .json();
    assert_eq!(of_steps(&run, "verified"), ["true"; 20]);
    assert!((22..30).contains(&sandbox.lines("checks").len()), "{} checks", sandbox.lines("checks").len());
}

#[test]
#[ignore = "needs npm"]
fn an_npm_project_builds_cold_once_per_slot_and_its_secrets_stay_out_of_git() {
    let sandbox = Sandbox::new();
    ["node", "npm"]
        .iter()
        .for_each(|name| std::os::unix::fs::symlink(tool(name), sandbox.path("bin").join(name)).unwrap());
    sandbox.write(
        "repo/dep/package.json",
        r#"{"name": "dep", "version": "1.0.0", "scripts": {"postinstall": "echo >> $SANDBOX/cold"}}"#,
    );
    sandbox.write("repo/dep/index.js", "");
    sandbox.write("repo/package.json", r#"{"dependencies": {"dep": "file:dep"}}"#);
    let setup =
        "npm install --offline --install-links --no-package-lock --no-audit --no-fund --ignore-scripts=false";
    sandbox.write(
        "repo/.remuda.toml",
        &format!("[workspace]\nsetup = ['{setup}']\ncache = ['node_modules']\ncopy = ['.env']\n"),
    );
    sandbox.commit_all();
    sandbox.write("repo/.env", "SECRET=1\n");
    sandbox.configure("[node]\nslots = 1");
    sandbox.write("repo/plan.md", &plan(&[("1.", &[("step", "test -s .env; echo x > $REMUDA_STEP_ID"); 3])]));

    sandbox.run(&run_with(&["--check", "node -e 'require(\"dep\")'"])).exits(0);

    assert_eq!(sandbox.lines("cold").len(), 1);
    let files = sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]);
    assert!(!files.contains("node_modules") && !files.contains(".env"), "{files}");
}

#[test]
fn names_paths_and_text_stay_data_in_every_git_call() {
    let sandbox = Sandbox::new();
    let (file, include, branch) =
        ("-p $(touch pwned) 'x'.md", "--a \"b\" *;touch pwned", "we'rd/$(touch${IFS}pwned);\"é\"");
    let steps = [
        ("--amend `touch pwned` $(touch pwned) \"q\" 'r'", "echo 1 > './-rf *'"),
        ("-m; touch pwned", "echo 2 > './$(x) y'"),
    ];
    sandbox.write(&format!("repo/{file}"), &plan(&[("-", &steps)]));
    sandbox.write(&format!("repo/{include}"), "3\n");
    sandbox.write("repo/--a \"b\" glob;touch pwned", "a glob would take this\n");

    sandbox
        .run(&["run", "--provider=shell", &format!("--include={include}"), "--branch", branch, "--", file])
        .exits(0);

    let files = sandbox.git(&["ls-tree", "-z", "--name-only", &format!("refs/heads/{branch}")]);
    assert_eq!(
        files.split_terminator('\0').collect::<Vec<_>>(),
        ["$(x) y", include, file, "-rf *", "README.md"]
    );
    assert!(
        sandbox.git(&["log", "--format=%s", &format!("refs/heads/{branch}")]).contains("-m; touch pwned")
    );
    assert_eq!(
        sandbox.command("find").arg(sandbox.path("")).args(["-name", "pwned"]).output().unwrap().stdout,
        b""
    );
    sandbox
        .run(&["run", "--provider=shell", "--branch=--force", "--", file])
        .exits(2)
        .says("git does not allow");
    sandbox.run(&["run", "--provider=shell", "--base=--all", "--", file]).exits(2).says("is not a commit");
}

#[test]
fn an_edited_plan_keeps_its_finished_steps_and_takes_in_new_commits() {
    let sandbox = Sandbox::new();
    let one = ("one", "echo one | tee one >> $SANDBOX/ran");
    sandbox.write("repo/plan.md", &plan(&[("1.", &[one, ("two", "cp fix two")])]));
    let first = sandbox.run(&run_with(&["--attempts", "1"])).exits(1).json();

    sandbox.write("repo/fix", "fixed\n");
    sandbox.write("repo/plan.md", &plan(&[("1.", &[("zero", "echo 0 > zero"), one, ("two", "cp fix two")])]));
    sandbox.commit_all();
    let second = sandbox.run(&RUN).exits(0).json();

    assert_eq!(second["previous_run_id"], first["run_id"]);
    assert_eq!(sandbox.lines("ran"), ["one"]);
    assert_eq!(
        sandbox.git(&["show", "remuda/plan:zero", "remuda/plan:one", "remuda/plan:two"]),
        "0\none\nfixed"
    );
    assert_eq!(sandbox.git(&["diff", "main", "remuda/plan", "--", "plan.md"]), "");
    sandbox.run(&run_with(&["--fresh"])).exits(0);
    assert_eq!(sandbox.lines("ran"), ["one", "one"]);
}

#[test]
fn approve_retry_and_skip_steer_a_run_and_an_ended_one_goes_on_as_a_linked_run() {
    let sandbox = Sandbox::new();
    let steps = [
        ("gate [approval]", "echo 1 > gate"),
        ("flaky", "cp $SANDBOX/mended flaky"),
        ("hopeless", "false"),
        ("last", "echo 4 > last"),
    ];
    sandbox.write("repo/plan.md", &plan(&[("1.", &steps)]));
    let id = |run: &serde_json::Value| run["run_id"].as_str().unwrap().to_owned();
    let run = sandbox.run(&run_with(&["--attempts", "1"])).exits(3).says("remuda approve").json();
    assert_eq!(of_steps(&run, "state"), ["awaiting_approval", "pending", "pending", "pending"]);

    sandbox.json(&["approve", &id(&run), "0.0.0"]);
    assert_eq!(
        of_steps(&sandbox.run(&["watch", &id(&run), "--json"]).exits(1).json(), "state"),
        ["done", "failed", "blocked", "blocked"]
    );
    sandbox.write("mended", "2\n");
    let retried = sandbox.json(&["retry", &id(&run), "0.0.1"]);
    assert_eq!(retried["previous_run_id"], run["run_id"]);
    assert_eq!(id(&sandbox.json(&["retry", &id(&run), "0.0.1"])), id(&retried));
    sandbox.run(&["watch", &id(&retried)]).exits(1);
    let skipped = sandbox.json(&["skip", &id(&retried), "0.0.2"]);

    assert_eq!(
        of_steps(&sandbox.json(&["watch", &id(&skipped)]), "state"),
        ["done", "done", "skipped", "done"]
    );
    assert_eq!(
        sandbox.git(&["show", "remuda/plan:gate", "remuda/plan:flaky", "remuda/plan:last"]),
        "1\n2\n4"
    );
    assert_eq!(sandbox.json(&["status", &id(&run)])["state"], "failed", "an ended run is final");
}

#[test]
fn pause_lets_the_turn_finish_and_labels_place_a_step() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let wait = "echo >> $SANDBOX/started; until [ -e $SANDBOX/go ]; do sleep 0.05; done";
    let gpu = "second\n   ```ralph-task\n   {\"id\": \"gpu\", \"labels\": {\"gpu\": \"yes\"}}\n   ```";
    sandbox.write("repo/plan.md", &plan(&[("1.", &[("first", wait), (gpu, "true")])]));
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "plain", &[]);
    let run = sandbox.run(&run_with(&["--detach"])).exits(0).json();
    let id = run["run_id"].as_str().unwrap();
    sandbox.wait_for_lines("started", 1);

    sandbox.json(&["pause", id]);
    sandbox.write("go", "");
    assert_eq!(
        of_steps(&sandbox.run(&["watch", id, "--json"]).exits(3).json(), "state"),
        ["done", "pending"]
    );
    sandbox.json(&["resume", id]);
    sandbox.run(&["status", id]).exits(0).says("has the label gpu=yes");
    fleet.add_node(&sandbox, "fast", &["--label", "gpu=yes"]);

    assert_eq!(each(&sandbox.json(&["watch", id])["steps"][1]["attempts"], "node"), ["fast"]);
}

#[test]
fn the_checks_are_tried_on_the_base_and_the_final_check_at_the_end() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "repo/plan.md",
        &plan(&[("1.", &[("make it", "echo >> $SANDBOX/ran; touch made"), ("more", "touch more")])]),
    );
    sandbox
        .run(&run_with(&["--check", "test -e made", "--require-passing-base"]))
        .exits(1)
        .says("step @base failed");
    assert_eq!(sandbox.read("ran"), "");

    let flags = ["--check", "test -e made", "--final-check", "ls more >> $SANDBOX/final; false"];
    let run = sandbox.run(&run_with(&flags)).exits(1).says("checks do not pass on the base").json();

    assert_eq!(
        (of_steps(&run, "state"), each(&run["chores"], "state")),
        (vec!["done".into(); 2], vec!["done".into(), "failed".into()])
    );
    assert_eq!(sandbox.lines("final"), ["more"; 2], "it ran only at the end, and once more when it failed");
    sandbox
        .run(&["plan", "check", "plan.md", "--mermaid"])
        .exits(0)
        .says("s0 --> s1")
        .says("nothing checks this plan's work");
}

#[test]
fn two_hundred_steps_leave_no_workspace_behind() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan(&[("-", &[("step", "touch litter"); 200])]));
    assert_eq!(
        of_steps(&sandbox.run(&run_with(&["--repo", "none"])).exits(0).json(), "state"),
        ["done"; 200]
    );
    wait_until("the workspaces to go", || {
        sandbox
            .command("find")
            .arg(sandbox.path("state"))
            .args(["-name", "litter"])
            .output()
            .unwrap()
            .stdout
            .is_empty()
    });
}

#[test]
fn a_plan_past_the_limits_is_refused() {
    let sandbox = Sandbox::new();
    let steps = |count| format!("# P\n{}", "- step\n".repeat(count));
    sandbox.write("repo/plan.md", &steps(10_000));
    assert_eq!(sandbox.json(&["plan", "check", "plan.md"])["steps"].as_array().unwrap().len(), 10_000);
    sandbox.write("repo/plan.md", &steps(10_001));
    sandbox
        .run(&["plan", "check", "plan.md"])
        .exits(2)
        .says("plan.md:10002: a plan holds at most 10000 steps");
    sandbox.write("repo/plan.md", &"x".repeat((8 << 20) + 1));
    sandbox.run(&["run", "plan.md"]).exits(2).says("at most 8 MiB");
}
