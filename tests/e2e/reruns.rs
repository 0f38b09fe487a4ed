//! Running a plan again never undoes, skips or overwrites work.

use std::fs;

use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use tonic::transport::Channel;

use crate::local::plan;
use crate::support::{Fleet, Sandbox, each, of_steps};

const RUN: [&str; 7] = ["run", "plan.md", "--provider", "shell", "--attempts", "1", "--json"];

#[test]
fn an_include_is_taken_again_only_where_the_user_has_changed_it() {
    let sandbox = Sandbox::new();
    let improve = "echo improved >> in/kept; echo new > in/made";
    sandbox
        .write("repo/plan.md", &plan(&[("1.", &[("improve", improve), ("use", "grep mended in/edited")])]));
    sandbox.write("repo/in/kept", "original\n");
    sandbox.write("repo/in/edited", "broken\n");
    let run = [&RUN[..], &["--include", "in"]].concat();
    sandbox.run(&run).exits(1);

    sandbox.write("repo/in/edited", "mended\n");
    sandbox.run(&run).exits(0);

    assert_eq!(
        sandbox.git(&["show", "remuda/plan:in/kept", "remuda/plan:in/made"]),
        "original\nimproved\nnew"
    );
}

#[test]
fn an_included_folder_brings_no_secret_or_cache_along() {
    let sandbox = Sandbox::new();
    sandbox.configure("[workspace]\ncopy = ['.env']\ncache = ['target']");
    sandbox.write("repo/plan.md", &plan(&[("-", &[("look", "test -s .env")])]));
    ["repo/.env", "repo/target/built", "repo/wanted"].iter().for_each(|file| _ = sandbox.write(file, "x"));

    sandbox.run(&[&RUN[..], &["--include", "."]].concat()).exits(0);

    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]), "README.md\nplan.md\nwanted");
    sandbox.run(&[&RUN[..], &["--include", "target/built"]].concat()).exits(2).says("never committed");
}

#[test]
fn another_plan_at_the_same_path_shares_nothing_and_the_first_ones_work_is_kept() {
    let sandbox = Sandbox::new();
    let steps = |file: &str| {
        plan(&[("1.", &[("own", &format!("touch {file}")), ("changelog", "echo >> $SANDBOX/ran")])])
    };
    sandbox.write("repo/plan.md", &steps("csv"));
    let first = sandbox.run(&RUN).exits(0).json();

    sandbox.write("repo/plan.md", &steps("dark").replace("# Plan", "# Dark mode"));
    sandbox.run(&RUN).exits(0).says("what it held before is at refs/remuda/");

    assert_eq!(sandbox.lines("ran").len(), 2);
    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]), "README.md\ndark\nplan.md");
    assert_ne!(sandbox.git(&["for-each-ref", "--points-at", first["head"].as_str().unwrap()]), "");
}

#[test]
fn a_fix_committed_during_a_pause_is_built_on_and_an_older_run_does_not_rewind_the_branch() {
    let sandbox = Sandbox::new();
    sandbox
        .write("repo/plan.md", &plan(&[("1.", &[("one", "touch one"), ("two [approval]", "cp fix two")])]));
    sandbox.commit_all();
    let paused = sandbox.run(&[&RUN[..], &["--budget", "3"]].concat()).exits(3).json();
    let id = paused["run_id"].as_str().unwrap();
    sandbox.git(&["switch", "--quiet", "remuda/plan"]);
    sandbox.write("repo/fix", "fixed\n");
    sandbox.commit_all();
    sandbox.git(&["switch", "--quiet", "main"]);

    let linked = sandbox.run(&RUN).exits(3).json();
    assert_eq!(sandbox.json(&["budget", "list"])["budgets"][0]["usd"], 3.0, "its cap goes with it");
    sandbox.json(&["approve", linked["run_id"].as_str().unwrap(), "0.0.1"]);
    assert_eq!(of_steps(&sandbox.run(&RUN).exits(0).json(), "state"), ["done"; 2]);

    sandbox.run(&["fetch", id]).exits(0).says("already holds");
    assert_eq!(sandbox.git(&["show", "remuda/plan:two"]), "fixed");
}

#[test]
fn an_edited_plan_that_is_refused_leaves_the_paused_run_to_be_finished() {
    let sandbox = Sandbox::new();
    sandbox.configure("[controller]\nmax_queued_steps = 2");
    let steps = [("one", "touch one"), ("two [approval]", "touch two"), ("three", "touch three")];
    sandbox.write("repo/plan.md", &plan(&[("1.", &steps[..2])]));
    let paused = sandbox.run(&RUN).exits(3).json();
    let id = paused["run_id"].as_str().unwrap();

    sandbox.write("repo/plan.md", &plan(&[("1.", &steps)]));
    let refused = sandbox.run(&RUN).says("max_queued_steps");

    assert_ne!(refused.code, Some(0));
    assert_eq!(sandbox.json(&["status", id])["state"], "paused");
    sandbox.json(&["approve", id, "0.0.1"]);
    assert_eq!(of_steps(&sandbox.json(&["watch", id]), "state"), ["done"; 2]);
}

#[test]
fn two_followers_that_move_the_branch_at_once_both_succeed() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan(&[("-", &[("one", "touch one")])]));
    // Neither moves the branch until both have found it missing.
    fs::create_dir(sandbox.path("real")).unwrap();
    fs::rename(sandbox.path("bin/git"), sandbox.path("real/git")).unwrap();
    sandbox.script(
        "git",
        r#"case "$*" in *update-ref*refs/heads/remuda/plan*)
            echo >> $SANDBOX/movers
            until [ $(wc -l < $SANDBOX/movers) -ge 2 ]; do sleep 0.05; done
        esac
        case "$*" in *update-ref*) set -- flock $SANDBOX/lock git "$@" ;; *) set -- git "$@" ;; esac
        PATH=$SANDBOX/real:$PATH exec "$@""#,
    );
    let mut first = sandbox.spawn(&RUN);
    sandbox.wait_for_lines("movers", 1);

    let second = sandbox.json(&["watch", &each(&sandbox.json(&["status"])["runs"], "run_id")[0]]);

    first.wait().exits(0);
    assert_eq!(second["head"], sandbox.git(&["rev-parse", "remuda/plan"]));
}

#[test]
fn steering_a_local_run_that_nobody_follows_starts_no_turn() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", &plan(&[("1.", &[("one", "false"), ("two", "true")])]));
    let failed = sandbox.run(&RUN).exits(1).json();
    let failed = failed["run_id"].as_str().unwrap();

    let retried = sandbox.json(&["retry", failed, "0.0.0"]);
    let id = retried["run_id"].as_str().unwrap();
    sandbox.json(&["resume", id]);
    sandbox.json(&["skip", id, "0.0.0"]);

    assert_eq!(of_steps(&sandbox.json(&["status", id]), "attempts"), ["[]"; 2]);
    assert_eq!(of_steps(&sandbox.json(&["watch", id]), "state"), ["skipped", "done"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn parsing_a_plan_says_how_it_would_follow_its_earlier_run() {
    use pb::Succession::{Fresh, Join, Link, Supersede};
    let mut sandbox = Sandbox::new();
    let fleet = Fleet::start(&mut sandbox, &[]);
    let mut client =
        ClientServiceClient::new(Channel::from_shared(fleet.url.clone()).unwrap().connect_lazy());
    let source = |text: &'static str| pb::PlanSource {
        markdown: text.into(),
        key: "key".into(),
        ..Default::default()
    };
    let parser = client.clone();
    let forecast = async |text| {
        let request = pb::ParsePlanRequest { plan: Some(source(text)), ..Default::default() };
        let mut replies = parser.clone().parse_plan(request).await.unwrap().into_inner();
        let parsed = replies.message().await.unwrap().unwrap();
        (parsed.succession(), parsed.earlier_run.map(|run| run.id))
    };
    let [original, edited, retitled] = ["# A\n## B\n- one\n", "# A\n## B\n- two\n", "# C\n## B\n- one\n"];
    assert_eq!(forecast(original).await, (Fresh, None));

    let plan = pb::submit_run_request::Source::Plan(source(original));
    let submitted =
        client.submit_run(pb::SubmitRunRequest { source: Some(plan), ..Default::default() }).await;
    let id = submitted.unwrap().into_inner().run.unwrap().id;
    assert_eq!(forecast(original).await, (Join, Some(id.clone())));
    assert_eq!(forecast(edited).await, (Supersede, Some(id.clone())));

    client.cancel_run(pb::CancelRunRequest { run_id: id.clone() }).await.unwrap();
    assert_eq!(forecast(edited).await, (Link, Some(id.clone())));
    assert_eq!(forecast(retitled).await, (Fresh, Some(id)));
}
