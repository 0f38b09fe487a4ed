//! Vendors' limits, bad logins, and saying what a step waits for.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::{Fleet, Sandbox, each, of_steps, wait_for};

const BAD_LOGIN: &str = "echo 'OAuth token has expired. Please run /login' >&2; exit 1";

fn write_plan(sandbox: &Sandbox, steps: usize) {
    let steps: String = (0..steps).map(|step| format!("- part {step}\n")).collect();
    sandbox.write("repo/plan.md", &format!("# Limits\n\n{steps}"));
}

fn detach(sandbox: &Sandbox, arguments: &[&str]) -> String {
    sandbox.json(&[arguments, &["--detach"]].concat())["run_id"].as_str().unwrap().to_owned()
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

fn events(sandbox: &Sandbox, kind: &str) -> Vec<Value> {
    sandbox.events().into_iter().filter(|event| event["type"] == kind).collect()
}

/// The first wait of a run's steps whose detail holds `text`.
fn waiting_for(sandbox: &Sandbox, id: &str, text: &str) -> Value {
    wait_for(&format!("a step that waits for {text}"), || {
        let run = sandbox.json(&["status", id]);
        let mut waits = run["steps"].as_array().unwrap().iter().map(|step| &step["waiting"]);
        waits.find(|wait| wait["detail"].as_str().is_some_and(|detail| detail.contains(text))).cloned()
    })
}

#[test]
fn a_weekly_limit_parks_the_account_across_the_fleet_and_through_a_restart() {
    let mut sandbox = Sandbox::new();
    let reset = Timestamp::from_second(Timestamp::now().as_second() + 5 * 86_400).unwrap();
    let limit = format!("echo \"You've hit your weekly limit, resets {reset}\" >&2; exit 1");
    sandbox.agent(
        "limited",
        &format!("echo >>$SANDBOX/turns; [ -e $SANDBOX/lifted ] || {{ {limit}; }}; echo done"),
    );
    sandbox.configure("account = 'team'");
    sandbox.agent("spare", "echo done");
    write_plan(&sandbox, 30);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "1"]);
    let plan = ["run", "plan.md", "--repo", "none", "--attempts", "1"];
    let id = detach(&sandbox, &[&plan[..], &["--provider", "limited"]].concat());

    assert_eq!(time(&waiting_for(&sandbox, &id, "`team`, which is parked")["until"]), reset);
    fleet.restart_controller(&sandbox);
    fleet.add_node(&sandbox, "b", &["--slots", "4"]);
    sandbox.write("repo/pool.md", &sandbox.read("repo/plan.md"));
    let pooled = sandbox.json(&["run", "pool.md", "--repo", "none", "--provider", "limited,spare"]);
    assert_eq!(of_steps(&pooled, "state"), ["done"; 30]);
    assert_eq!(sandbox.lines("turns").len(), 1);
    assert_eq!(time(&waiting_for(&sandbox, &id, "parked")["until"]), reset);
    sandbox.run(&["status", &id]).exits(0).says(&format!("(until {}", reset.strftime("%Y-%m")));
    assert_eq!(each(&json!(events(&sandbox, "account.parked")), "subject"), ["team"]);

    sandbox.write("lifted", "");
    sandbox.run(&["accounts", "resume", "team"]).exits(0);
    assert_eq!(of_steps(&sandbox.json(&["watch", &id]), "state"), ["done"; 30]);
}

#[test]
fn after_the_reset_one_turn_probes_before_the_rest_follow() {
    let sandbox = Sandbox::new();
    // The first four turns meet, so that all of them are refused.
    sandbox.agent(
        "limited",
        "if [ $REMUDA_ATTEMPT = 1 ]; then
            echo >>$SANDBOX/first; until [ $(wc -l <$SANDBOX/first) = 4 ]; do sleep 0.05; done
            echo 'Rate limit reached. Please try again in 3s.' >&2; exit 1
        fi
        echo start >>$SANDBOX/log; sleep 0.5; echo end >>$SANDBOX/log; echo done",
    );
    write_plan(&sandbox, 4);
    let run = sandbox.json(&["run", "plan.md", "--repo", "none", "--provider", "limited", "--attempts", "1"]);
    assert_eq!(sandbox.lines("log")[..2], ["start", "end"]);
    let until = time(&events(&sandbox, "account.parked")[0]["until"]);
    assert!(
        run["steps"].as_array().unwrap().iter().all(|step| time(&step["attempts"][1]["started_at"]) >= until)
    );
    assert_eq!(events(&sandbox, "account.resumed").len(), 1);
}

#[test]
fn a_step_fails_over_within_its_pool_at_no_cost_in_attempts() {
    let sandbox = Sandbox::new();
    sandbox.agent("broke", "echo 'Credit balance is too low' >&2; exit 1");
    sandbox.agent("spare", "echo done");
    let run = sandbox.json(&["step", "go", "--provider", "broke,spare", "--attempts", "1"]);
    let attempts = &run["steps"][0]["attempts"];
    assert_eq!(each(attempts, "provider"), ["broke", "spare"]);
    assert_eq!(attempts[0]["failure_causes"], json!(["quota"]));
}

#[test]
fn a_deadline_ends_a_run_that_only_waits_for_a_vendor() {
    let sandbox = Sandbox::new();
    sandbox.agent("broke", "echo >>$SANDBOX/turns; echo 'Credit balance is too low' >&2; exit 1");
    sandbox
        .run(&["step", "go", "--provider", "broke", "--deadline", "5s"])
        .exits(1)
        .says("passed its deadline");
    assert_eq!(sandbox.lines("turns").len(), 1);
}

#[test]
fn a_cli_that_retries_in_silence_stalls_and_is_tried_again_with_back_off() {
    let sandbox = Sandbox::new();
    sandbox.agent("silent", "sleep 600");
    let arguments =
        ["--json", "step", "go", "--provider", "silent", "--stall-timeout", "300ms", "--attempts", "3"];
    let run = sandbox.run(&arguments).exits(1).json();
    let attempts = &run["steps"][0]["attempts"];
    assert_eq!(each(attempts, "failure_category"), ["stall_timeout"; 3]);
    for (failed, seconds) in [(0, 1), (1, 3)] {
        let (ended, retry) = (time(&attempts[failed]["ended_at"]), time(&attempts[failed]["retry_at"]));
        assert_eq!(retry.duration_since(ended), SignedDuration::from_secs(seconds));
        assert!(time(&attempts[failed + 1]["started_at"]) >= retry);
    }
}

#[test]
fn an_expired_login_sidelines_the_binding_on_that_node_only() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", &format!("[ \"$LOGIN\" != expired ] || {{ {BAD_LOGIN}; }}; echo done"));
    sandbox.write(
        "expired.toml",
        &format!("{}\nenv.LOGIN = 'expired'\n[bindings.shell]", sandbox.read("config.toml")),
    );
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--config", "$SANDBOX/expired.toml"]);
    let id = detach(&sandbox, &["step", "go", "--provider", "agent", "--attempts", "1"]);
    waiting_for(&sandbox, &id, "`agent` is sidelined on node `a`");
    sandbox.json(&["step", "```sh\ntrue\n```", "--provider", "shell"]);

    fleet.add_node(&sandbox, "b", &[]);
    let run = sandbox.json(&["watch", &id]);
    assert_eq!(each(&run["steps"][0]["attempts"], "node"), ["a", "a", "b"]);
    assert_eq!(each(&json!(events(&sandbox, "provider.sidelined")), "node"), ["a"]);
    assert!(events(&sandbox, "account.parked").is_empty());
}

#[test]
fn the_loser_of_a_race_to_refresh_a_login_is_tried_again_and_the_operator_is_told() {
    let sandbox = Sandbox::new();
    sandbox.agent(
        "agent",
        &format!(
            "if [ $REMUDA_ATTEMPT = 1 ]; then
                echo >>$SANDBOX/racing; until [ $(wc -l <$SANDBOX/racing) = 3 ]; do sleep 0.05; done
                mkdir $SANDBOX/refreshed 2>/dev/null || {{ {BAD_LOGIN}; }}
            fi; echo $HOME"
        ),
    );
    write_plan(&sandbox, 3);
    let run = sandbox.json(&["run", "plan.md", "--repo", "none", "--provider", "agent", "--attempts", "1"]);
    assert_eq!(events(&sandbox, "attempt.ended").len(), 5);
    assert_eq!(of_steps(&run, "output"), vec![sandbox.expand("$SANDBOX/home\n"); 3], "no login is copied");
    assert!(!events(&sandbox, "provider.needs_sign_in").is_empty());
    assert!(events(&sandbox, "provider.sidelined").is_empty());
}

#[test]
fn a_local_run_with_a_bad_login_pauses_and_goes_on_once_it_is_mended() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", &format!("[ -e $SANDBOX/signed-in ] || {{ {BAD_LOGIN}; }}; echo done"));
    write_plan(&sandbox, 1);
    let arguments = ["run", "plan.md", "--provider", "agent", "--attempts", "1"];
    sandbox.run(&arguments).exits(3).says("sign in");
    sandbox.write("signed-in", "");
    sandbox.run(&arguments).exits(0);
}

#[test]
fn repeated_instant_failures_sideline_the_binding_instead_of_failing_every_step() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo >>$SANDBOX/turns; exit 1");
    write_plan(&sandbox, 20);
    let arguments = ["--json", "run", "plan.md", "--repo", "none", "--provider", "agent", "--jobs", "1"];
    let run = sandbox.run(&arguments).exits(3).says("sidelined").json();
    assert_eq!(of_steps(&run, "state"), ["pending"; 20]);
    assert!(sandbox.lines("turns").len() < 10);
}

#[test]
fn max_concurrent_holds_for_an_account_across_nodes_and_bindings() {
    let mut sandbox = Sandbox::new();
    for name in ["one", "two"] {
        let held = "until [ -e $SANDBOX/go ]; do sleep 0.05; done";
        sandbox.agent(name, &format!("echo 1 >>$SANDBOX/log; {held}; echo -1 >>$SANDBOX/log; echo done"));
        sandbox.configure("account = 'team'\nmax_concurrent = 3");
    }
    write_plan(&sandbox, 12);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    for name in ["a", "b"] {
        fleet.add_node(&sandbox, name, &["--slots", "4"]);
    }
    let id = detach(&sandbox, &["run", "plan.md", "--repo", "none", "--provider", "one,two"]);
    sandbox.wait_for_lines("log", 3);
    assert_eq!(waiting_for(&sandbox, &id, "`team`, which is at `max_concurrent`")["reason"], "account");
    sandbox.write("go", "");
    sandbox.run(&["watch", &id]).exits(0);
    let running = sandbox.lines("log").into_iter().scan(0, |running, change| {
        *running += change.parse::<i32>().unwrap();
        Some(*running)
    });
    assert_eq!(running.max(), Some(3));
}

#[test]
fn status_says_what_each_waiting_step_waits_for() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "sleep 600");
    sandbox.configure("flat_usd = 1");
    sandbox
        .write("repo/plan.md", "# Waits\n\n## Now\n- one\n- two\n- three [approval]\n\n## Later\n- four\n");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    let id = detach(&sandbox, &["run", "plan.md", "--repo", "none", "--provider", "agent"]);
    let reason = |text| waiting_for(&sandbox, &id, text)["reason"].clone();
    assert_eq!(reason("a node that offers `agent`"), "node");
    assert_eq!(reason("remuda approve"), "approval");
    assert_eq!(reason("step 0.0.0, 0.0.1"), "steps");
    fleet.add_node(&sandbox, "a", &["--slots", "1"]);
    assert_eq!(reason("a free slot"), "node");
    sandbox.run(&["nodes", "drain", "a"]).exits(0);
    assert_eq!(reason("a node that takes work"), "node");
    sandbox.run(&["budget", "set", "--usd", "1.50"]).exits(0);
    fleet.add_node(&sandbox, "b", &[]);
    assert_eq!(reason("budget"), "budget");
}
