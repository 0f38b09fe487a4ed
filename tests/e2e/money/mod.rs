//! Caps, what happens at them, and the ledger. A request costs one cent throughout.

mod real_clis;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Fleet, Sandbox, each, is_alive, of_steps, wait_for, wait_until};

/// `request` bills the vendor's own log before it reports, as a real model request does.
const VENDOR: &str = r#"
request() {
    echo "$REMUDA_STEP_ID" >>$SANDBOX/billed
    echo "{\"session_id\":\"s-$REMUDA_STEP_ID\",\"model\":\"${MODEL:-penny}\",\"in\":1000,\"usd\":${COST:-0}}"
    sleep 0.1
}
requests() { for _ in $(seq "$1"); do request; done; }
answer() { echo '{"type":"assistant","text":"done"}'; }
"#;
const PRICE: &str = "[prices.penny]\ninput = 10\noutput = 10";
const FOR_EVER: &str = "while :; do request; done";

fn add_metered(sandbox: &Sandbox, name: &str, body: &str, more: &str) {
    let binary = sandbox.script(name, &format!("{VENDOR}\n{body}"));
    sandbox.configure(&format!(
        "[bindings.{name}]\ntype = 'stream-json'\nbinary = {binary:?}\nargs = ['{{session_id}}']\n\
         first_request_usd = 0.01\nfirst_request_tokens = 1000\n\
         usage.input_tokens = '/in'\nusage.model = '/model'\n{more}"
    ));
}

/// A sandbox whose default provider is `paid`.
fn paying(body: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.configure(&format!("provider = 'paid'\n{PRICE}"));
    add_metered(&sandbox, "paid", body, "");
    sandbox
}

pub(crate) fn write_plan(sandbox: &Sandbox, steps: usize, text: &str) {
    let steps: String = (0..steps).map(|step| format!("- part {step} {text}\n")).collect();
    sandbox.write("repo/plan.md", &format!("# Spend\n\n{steps}"));
    sandbox.commit_all();
}

fn billed(sandbox: &Sandbox) -> usize {
    sandbox.lines("billed").len()
}

fn cents(dollars: &Value) -> usize {
    (dollars.as_f64().unwrap() * 100.0).round() as usize
}

pub(crate) fn attempts(run: &Value) -> Value {
    run["steps"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|step| step["attempts"].as_array().unwrap().clone())
        .collect()
}

fn budget_events(sandbox: &Sandbox) -> Vec<Value> {
    sandbox
        .events()
        .into_iter()
        .filter(|event| event["type"].as_str().unwrap().starts_with("budget."))
        .collect()
}

#[test]
fn eight_looping_steps_are_stopped_mid_turn_within_the_cap() {
    let sandbox = paying(FOR_EVER);
    write_plan(&sandbox, 8, "");
    let run = sandbox.run(&["--json", "run", "plan.md", "--budget", "0.50"]).exits(3).json();

    assert!(of_steps(&run, "attempts").iter().all(|attempts| attempts != "[]"), "{run:#}");
    assert!(each(&attempts(&run), "failure_category").iter().all(|category| category == "spend_cap"));
    let billed = billed(&sandbox);
    assert!((30..=50).contains(&billed), "{billed} cents were billed");
    assert!((billed..=50).contains(&cents(&run["cost_usd"])), "{billed} cents were billed: {run:#}");
    let events = budget_events(&sandbox);
    assert_eq!(each(&json!(events), "type"), ["budget.warning", "budget.reached"]);
    assert_eq!(cents(&events[0]["cost_usd"]), 40);
}

#[test]
fn a_killed_turn_is_charged_its_five_requests_and_a_marked_estimate() {
    let sandbox = paying("requests 5; sleep 600");
    let run =
        sandbox.run(&["--json", "step", "go", "--stall-timeout", "2s", "--attempts", "1"]).exits(1).json();
    let attempt = &attempts(&run)[0];
    assert_eq!(attempt["failure_category"], "stall_timeout");
    assert_eq!(attempt["usage"]["input_tokens"], 5000);
    assert_eq!((cents(&run["cost_usd"]), cents(&run["estimated_usd"])), (6, 1));

    let id = run["run_id"].as_str().unwrap();
    let ledger = &sandbox.json(&["budget", "list", "--run", id])["ledger"];
    assert_eq!(each(ledger, "cost_usd"), ["0.05", "0.01"]);
    assert_eq!(each(ledger, "estimated"), ["false", "true"]);
    sandbox
        .run(&["report", id])
        .exits(0)
        .says("$0.01 is an estimate")
        .says("| paid | penny | 5 | 5000 | $0.05 |");
}

#[test]
fn tokens_are_priced_from_the_table_and_an_unpriced_model_is_refused_under_a_dollar_cap() {
    let sandbox = Sandbox::new();
    add_metered(&sandbox, "known", "MODEL=claude-sonnet-4-5 requests 2; answer", "");
    add_metered(&sandbox, "novel", "MODEL=novel-9 requests 20; answer", "");
    let run = sandbox.json(&["step", "go", "--provider", "known", "--budget", "1"]);
    assert_eq!(run["cost_usd"], 0.006);
    assert_eq!(each(&sandbox.json(&["budget", "list"])["ledger"], "cost_basis"), ["shipped_price"]);

    let named = sandbox.run(&["step", "go", "--provider", "novel", "--model", "novel-9", "--budget", "1"]);
    named.exits(2).says("`novel-9`").says("[prices]");
    assert_eq!(billed(&sandbox), 2);
    sandbox.run(&["step", "go", "--provider", "novel", "--budget", "1"]).exits(3).says("`novel-9`");
    assert!(billed(&sandbox) <= 4, "the turn ends once its model is known");

    let uncapped = sandbox.json(&["step", "go", "--provider", "novel"]);
    assert_eq!(
        (&uncapped["cost_incomplete"], &attempts(&uncapped)[0]["cost_usd"]),
        (&json!(true), &Value::Null)
    );
}

#[test]
fn an_exported_key_reaches_only_the_binding_that_names_it() {
    let mut sandbox = Sandbox::new();
    sandbox.set_env("ANTHROPIC_API_KEY", "exported");
    sandbox.agent("plain", "echo \"key=$ANTHROPIC_API_KEY\"");
    sandbox.agent("keyed", "echo \"key=$ANTHROPIC_API_KEY\"");
    sandbox.configure("pass_env = ['ANTHROPIC_API_KEY']");
    for (provider, seen) in [("plain", "key=\n"), ("keyed", "key=exported\n")] {
        assert_eq!(sandbox.run(&["step", "go", "--provider", provider]).exits(0).stdout, seen);
    }
}

#[test]
fn the_operators_price_beats_the_clis_figure() {
    let sandbox = Sandbox::new();
    sandbox.configure(PRICE);
    add_metered(&sandbox, "proxied", "COST=0.08 requests 4; answer", "usage.cost_usd = '/usd'");
    add_metered(&sandbox, "direct", "MODEL=other COST=0.08 requests 4; answer", "usage.cost_usd = '/usd'");
    assert_eq!(sandbox.json(&["step", "go", "--provider", "proxied", "--budget", "0.10"])["cost_usd"], 0.04);
    assert_eq!(sandbox.json(&["step", "go", "--provider", "direct"])["cost_usd"], 0.32);
}

#[test]
fn a_subscription_that_turns_out_to_use_a_key_is_charged_to_the_cap() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "claude",
        r#"echo "{\"type\":\"system\",\"subtype\":\"init\",\"session_id\":\"s\",\"apiKeySource\":\"$(cat $SANDBOX/source)\"}"
        for n in $(seq 15); do
            echo >>$SANDBOX/billed
            echo "{\"type\":\"assistant\",\"message\":{\"id\":\"m$$-$n\",\"model\":\"penny\",\"content\":[],\"usage\":{\"input_tokens\":1000}}}"
            sleep 0.1
        done
        echo '{"type":"result","subtype":"success","is_error":false,"result":"done"}'"#,
    );
    sandbox.configure(&format!("{PRICE}\n[bindings.claude]\nsubscription = true\nfirst_request_usd = 0.01"));
    sandbox.write("source", "ANTHROPIC_API_KEY");
    let run = sandbox.run(&["--json", "step", "go", "--budget", "0.10"]).exits(3).json();
    assert!((5..=10).contains(&billed(&sandbox)) && cents(&run["cost_usd"]) >= billed(&sandbox), "{run:#}");

    sandbox.write("source", "none");
    let run = sandbox.json(&["step", "go", "--budget", "0.10"]);
    assert_eq!((cents(&run["cost_usd"]), &attempts(&run)[0]["usage"]["input_tokens"]), (0, &json!(15_000)));
}

#[test]
fn at_the_cap_the_run_pauses_and_goes_on_from_its_work_and_session_when_it_is_raised() {
    let sandbox = paying(
        "echo \"[$1]\" >>$SANDBOX/sessions; touch work.txt
        while [ $(wc -l <work.txt) -lt 24 ]; do echo line >>work.txt; request; done; answer",
    );
    write_plan(&sandbox, 1, "`accept-file: work.txt`");
    let paused =
        sandbox.run(&["--json", "run", "plan.md", "--budget", "0.10", "--attempts", "1"]).exits(3).json();
    let id = paused["run_id"].as_str().unwrap();
    assert_eq!(
        (&paused["state"], &paused["steps"][0]["waiting"]["reason"]),
        (&json!("paused"), &json!("budget"))
    );
    let saved = paused["steps"][0]["saved_commit"].as_str().unwrap();
    assert!(sandbox.git(&["show", &format!("{saved}:work.txt")]).lines().count() >= billed(&sandbox));
    sandbox.run(&["status", id]).exits(0).says(&format!("remuda budget set --run {id} --usd"));

    let before = billed(&sandbox);
    sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(3).says(id);
    assert_eq!(billed(&sandbox), before, "running it again lifts no cap");
    sandbox.run(&["budget", "set", "--run", id, "--usd", "0.20"]).exits(0);
    sandbox.run(&["watch", id]).exits(3);
    assert!((before + 1..=20).contains(&billed(&sandbox)));

    let done = sandbox.json(&["run", "plan.md", "--budget", "1", "--attempts", "1"]);
    assert_eq!((&done["run_id"], &done["state"]), (&paused["run_id"], &json!("succeeded")));
    assert_eq!(sandbox.git(&["show", "remuda/plan:work.txt"]).lines().count(), 24);
    assert!(billed(&sandbox) <= 24, "no work is paid for twice");
    let sessions = sandbox.lines("sessions");
    assert!(sessions.len() >= 3 && sessions[0] == "[]", "{sessions:?}");
    assert!(sessions[1..].iter().all(|session| session.starts_with("[s-")), "{sessions:?}");
}

#[test]
fn a_caller_can_ask_to_fail_at_the_cap_or_at_a_deadline() {
    let sandbox = paying(FOR_EVER);
    let run =
        sandbox.run(&["--json", "step", "go", "--budget", "0.06", "--on-budget", "fail"]).exits(1).json();
    assert!(run["state"] == "failed" && run["reason"].as_str().unwrap().contains("budget"), "{run:#}");
    assert!((1..=6).contains(&billed(&sandbox)));
    sandbox.run(&["step", "go", "--deadline", "1s"]).exits(1).says("passed its deadline");
}

#[test]
fn a_cap_in_tokens_needs_no_price() {
    let sandbox = Sandbox::new();
    add_metered(&sandbox, "novel", &format!("MODEL=novel-9; {FOR_EVER}"), "");
    sandbox
        .run(&["step", "go", "--provider", "novel", "--budget-tokens", "10000"])
        .exits(3)
        .says("--tokens N");
    assert!((6..=10).contains(&billed(&sandbox)), "{} requests", billed(&sandbox));
}

#[test]
fn a_binding_with_no_usage_is_refused_under_a_cap_unless_it_has_a_flat_charge() {
    let sandbox = Sandbox::new();
    sandbox.agent("mute", "echo >>$SANDBOX/billed; echo done");
    write_plan(&sandbox, 5, "");
    let arguments = ["--json", "run", "plan.md", "--provider", "mute", "--budget", "1"];
    sandbox.run(&arguments).exits(2).says("flat_usd");
    sandbox.configure("flat_usd = 0.30");
    assert_eq!(sandbox.run(&arguments).exits(3).json()["cost_usd"], 0.9);
    assert_eq!(billed(&sandbox), 3);
}

#[test]
fn one_runs_listing_has_the_shared_budgets_and_no_other_runs() {
    let sandbox = paying(FOR_EVER);
    sandbox.configure("[[budgets]]\nusd = 9");
    let pause_at = |cap| sandbox.run(&["--json", "step", "go", "--budget", cap]).exits(3).json();
    let (run, _other) = (pause_at("0.05"), pause_at("0.06"));
    let limits = |flags: &[&str]| {
        let mut limits = each(&sandbox.json(&[&["budget", "list"], flags].concat())["budgets"], "usd");
        limits.sort();
        limits
    };
    assert_eq!(limits(&[]), ["0.05", "0.06", "9.0"]);
    assert_eq!(limits(&["--run", run["run_id"].as_str().unwrap()]), ["0.05", "9.0"]);
}

#[test]
fn a_step_whose_cost_is_unknown_is_not_shown_as_free() {
    let sandbox = Sandbox::new();
    sandbox.agent("silent", "echo done");
    write_plan(&sandbox, 1, "");

    let table = sandbox.run(&["run", "plan.md", "--provider", "silent"]).exits(0).stdout;

    let row = table.lines().find(|line| line.contains("silent@local")).unwrap();
    assert!(row.contains("$0.00 + unknown"), "{table}");
}

#[test]
fn a_projects_daily_budget_outlasts_its_runs_and_spares_other_projects() {
    let sandbox = paying("requests 5; answer");
    sandbox.configure("[[budgets]]\nproject = 'web'\nusd = 0.09\nperiod = 'day'");
    sandbox.json(&["step", "go", "--project", "web"]);
    let run = sandbox.run(&["--json", "step", "go", "--project", "web", "--budget", "100"]).exits(3).json();
    assert!(billed(&sandbox) <= 9, "a run's own budget does not raise the operator's");
    let waiting = &run["steps"][0]["waiting"];
    assert!(waiting["until"].as_str().unwrap().ends_with("T00:00:00Z"), "{waiting}");
    assert!(waiting["detail"].as_str().unwrap().contains("--project web"), "{waiting}");
    sandbox.json(&["step", "go", "--project", "api"]);

    sandbox.run(&["budget", "set", "--project", "web", "--period", "day", "--usd", "1"]).exits(0);
    sandbox.run(&["watch", run["run_id"].as_str().unwrap()]).exits(0);
}

#[test]
fn a_capped_provider_gives_way_to_the_rest_of_its_pool() {
    let sandbox = paying(FOR_EVER);
    sandbox.agent("free", "echo done");
    sandbox.configure("[[budgets]]\nprovider = 'paid'\nusd = 0.10");
    write_plan(&sandbox, 4, "");
    let run = sandbox.json(&["run", "plan.md", "--provider", "paid,free"]);
    assert_eq!(of_steps(&run, "state"), ["done"; 4]);
    assert!((1..=10).contains(&billed(&sandbox)));
}

#[test]
fn a_steps_budget_holds_that_step_alone() {
    let sandbox = paying("requests 8; answer");
    let plan = "# Spend\n\n- thrifty\n  \
                ```ralph-task\n  {\"id\": \"thrifty\", \"budget_usd\": 0.05}\n  ```\n- lavish\n";
    sandbox.write("repo/plan.md", plan);
    let run = sandbox.run(&["--json", "run", "plan.md"]).exits(3).json();
    assert_eq!(of_steps(&run, "state"), ["pending", "done"]);
    assert!((1..=5).contains(&sandbox.lines("billed").iter().filter(|step| *step == "thrifty").count()));
    assert_eq!(each(&json!(budget_events(&sandbox)), "type"), ["budget.warning", "budget.reached"]);

    let id = run["run_id"].as_str().unwrap();
    sandbox.run(&["budget", "set", "--run", id, "--step", "thrifty", "--usd", "1"]).exits(0);
    sandbox.run(&["watch", id]).exits(0);
}

#[test]
fn a_budget_set_during_an_uncapped_turn_stops_it() {
    let mut sandbox = paying(FOR_EVER);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let mut step = sandbox.spawn(&["step", "go"]);
    wait_for("spend", || sandbox.json(&["status"])["runs"][0]["cost_usd"].as_f64().filter(|&usd| usd > 0.02));
    sandbox.run(&["budget", "set", "--usd", "0.01"]).exits(0);
    step.wait().exits(3).says("is reached");
    let budget = &sandbox.json(&["budget", "list"])["budgets"][0];
    assert_eq!(cents(&budget["reserved_usd"]), 0);
    assert!(cents(&budget["spent_usd"]) >= billed(&sandbox), "{budget}");
}

#[test]
fn a_node_that_is_cut_off_stops_within_its_allowance_and_is_charged_when_it_returns() {
    let mut sandbox = paying(&format!("echo $$ >>$SANDBOX/pids; {FOR_EVER}"));
    sandbox.configure("[[budgets]]\nusd = 0.60");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let mut step = sandbox.spawn(&["--json", "step", "go"]);
    sandbox.wait_for_lines("billed", 10);
    fleet.controller.signal(Signal::SIGSTOP);
    let before = billed(&sandbox);
    wait_until("the node to end the turn", || !sandbox.lines("pids").iter().any(|pid| is_alive(pid)));
    assert!(billed(&sandbox) <= before + 4, "{before} cents became {}", billed(&sandbox));

    fleet.controller.signal(Signal::SIGCONT);
    let run = step.wait().exits(3).json();
    assert!(billed(&sandbox) > 50 && (billed(&sandbox)..=60).contains(&cents(&run["cost_usd"])), "{run:#}");
}

#[test]
fn the_ledger_explains_every_dollar_as_a_table_as_json_and_as_csv() {
    let sandbox =
        paying("requests 2; [ $REMUDA_ATTEMPT = 2 ] || exit 1; MODEL=claude-sonnet-4-5 request; answer");
    let run = sandbox.json(&["step", "go"]);
    assert_eq!(run["cost_usd"], 0.043);

    let ledger = &sandbox.json(&["budget", "list"])["ledger"];
    let mut lines: Vec<_> =
        ledger.as_array().unwrap().iter().map(|l| format!("{} {}", l["model"], l["cost_usd"])).collect();
    lines.sort();
    assert_eq!(lines, ["\"claude-sonnet-4-5\" 0.003", "\"penny\" 0.02", "\"penny\" 0.02"]);
    let ids = each(&attempts(&run), "id");
    assert!(ids.len() == 2 && ids.iter().all(|id| each(ledger, "attempt_id").contains(id)));

    let exported = sandbox.run(&["budget", "list", "--csv"]).exits(0).stdout;
    let rows: Vec<std::collections::BTreeMap<String, String>> =
        csv::Reader::from_reader(exported.as_bytes()).deserialize().map(Result::unwrap).collect();
    for column in ["attempt_id", "provider", "model", "requests", "input_tokens", "cost_usd", "estimated"] {
        assert_eq!(each(&json!(rows), column), each(ledger, column));
    }
    let table = sandbox.run(&["budget", "list", "--run", run["run_id"].as_str().unwrap()]).exits(0).stdout;
    let rows: Vec<_> =
        table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(rows.iter().any(|row| row == "paid penny 4 4000 $0.04") && table.contains(&ids[1]), "{table}");
}

#[test]
fn a_killed_run_is_charged_one_more_request_for_each_turn_and_not_its_allowance() {
    let sandbox =
        paying("[ -e $SANDBOX/killed ] && { answer; exit; }; requests 3; echo >>$SANDBOX/resting; sleep 600");
    write_plan(&sandbox, 4, "");
    let mut run = sandbox.spawn(&["run", "plan.md", "--budget", "5"]);
    sandbox.wait_for_lines("resting", 4);
    wait_until("the usage", || cents(&sandbox.json(&["status", "last"])["cost_usd"]) == 12);
    run.kill();
    sandbox.write("killed", "");

    let run = sandbox.json(&["run", "plan.md", "--budget", "5"]);
    assert_eq!((billed(&sandbox), cents(&run["cost_usd"]), cents(&run["estimated_usd"])), (12, 16, 4));
}

#[test]
fn a_paused_run_says_what_was_spent_once_its_last_turn_had_ended() {
    let sandbox = paying(
        r#"echo >>$SANDBOX/began; until [ "$(wc -l <$SANDBOX/began)" = 2 ]; do sleep 0.1; done
        if mkdir $SANDBOX/first; then echo '{"model":"penny","in":8000}'; sleep 600; fi
        until [ -e $SANDBOX/go ]; do sleep 0.1; done; request; answer"#,
    );
    write_plan(&sandbox, 2, "");
    let mut run = sandbox.spawn(&["--json", "run", "plan.md", "--budget", "0.20"]);
    sandbox.wait_for_lines("began", 2);
    wait_until("one step to be held", || {
        sandbox.json(&["status", "last"]).to_string().contains("$0.16 of $0.20 is spent")
    });
    sandbox.write("go", "");
    let run = run.wait().exits(3).json();
    let spent = format!("$0.{} of $0.20 is spent", cents(&run["cost_usd"]));
    assert!(cents(&run["cost_usd"]) > 16 && run["reason"].as_str().unwrap().contains(&spent), "{run:#}");
}
