//! What says whether a cap is hard, what demands one, and where prices come from. No model is called.

use serde_json::json;

use super::{attempts, finding, write_plan};
use crate::support::{Fleet, Sandbox, each};

/// A `claude` that reports one request and asks nobody. Its upstream is never called.
fn with_claude(keys: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set_env("ANTHROPIC_API_KEY", "key");
    sandbox.script("claude", r#"echo '{"type":"result","subtype":"success","is_error":false,"num_turns":1,"result":"ok"'"${USAGE:-}"'}'"#);
    sandbox.configure(&format!("[bindings.claude]\nupstream = 'http://127.0.0.1:9'\n{keys}"));
    sandbox
}

const WITH_KEY: &str = "pass_env = ['ANTHROPIC_API_KEY']";

#[test]
fn doctor_nodes_and_a_capped_runs_first_lines_say_how_firm_the_cap_is() {
    for (keys, firmness) in [(WITH_KEY, "hard"), ("", "estimated")] {
        let mut sandbox = with_claude(keys);
        let report = sandbox.run(&["--json", "doctor"]).json();
        assert!(
            finding(&report, "claude", "cap")["detail"].as_str().unwrap().starts_with(firmness),
            "{report:#}"
        );
        sandbox
            .run(&["step", "go", "--budget", "1"])
            .exits(0)
            .says(&format!("The cap on `claude` is {firmness}"));
        assert!(!sandbox.run(&["step", "go"]).exits(0).stderr.contains("The cap"));

        let mut fleet = Fleet::start(&mut sandbox, &[]);
        fleet.add_node(&sandbox, "a", &[]);
        sandbox.run(&["nodes"]).says(&format!("{firmness}: claude"));
        assert_eq!(each(&sandbox.json(&["nodes"])["nodes"][0]["bindings"], "cap"), [firmness]);
    }
}

#[test]
fn a_budget_that_demands_a_hard_cap_starts_no_turn_without_the_gateway() {
    let by_flag = with_claude("");
    let run = by_flag.run(&["--json", "step", "go", "--budget", "1", "--hard-budget"]).exits(3).json();
    assert!(
        attempts(&run) == json!([]) && run["reason"].as_str().unwrap().contains("must be hard"),
        "{run:#}"
    );

    with_claude("[[budgets]]\nusd = 5").run(&["step", "go", "--hard-budget"]).exits(3).says("must be hard");

    with_claude("").run(&["step", "go", "--hard-budget"]).exits(2).says("needs a budget");

    let by_file = with_claude("[[budgets]]\nusd = 5\nhard = true");
    by_file.run(&["step", "go"]).exits(3).says("must be hard");

    let by_command = with_claude("");
    by_command.run(&["budget", "set", "--hard"]).exits(2).says("--usd");
    by_command.run(&["budget", "set", "--usd", "5", "--hard"]).exits(0).says("$5.00 (hard)");
    by_command.run(&["budget", "set", "--usd", "6"]).exits(0).says("$6.00 (hard)");
    by_command.run(&["step", "go"]).exits(3);
    by_command.run(&["budget", "set", "--hard=false"]).exits(0);
    by_command.run(&["step", "go"]).exits(0);
}

#[test]
fn a_hard_budgets_turns_go_to_the_nodes_that_have_a_key() {
    let mut sandbox = with_claude(WITH_KEY);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "with-key", &["--slots", "1"]);
    sandbox.set_env("ANTHROPIC_API_KEY", "");
    fleet.add_node(&sandbox, "with-login", &["--slots", "4"]);
    write_plan(&sandbox, 4, "");
    let arguments = ["--json", "run", "plan.md", "--budget", "9", "--hard-budget"];
    let run = sandbox.run(&arguments).exits(0).says("is hard").json();
    assert_eq!(each(&attempts(&run), "node"), ["with-key"; 4]);
}

#[test]
fn a_cli_that_finds_another_way_to_its_model_is_metered_by_its_reports_unless_the_cap_must_be_hard() {
    let usage = r#"env.USAGE = ',"usage":{"output_tokens":1000},"total_cost_usd":0.01'"#;
    let sandbox = with_claude(&format!("{WITH_KEY}\n{usage}"));
    assert_eq!(sandbox.json(&["step", "go", "--budget", "1"])["cost_usd"], 0.01);

    let run = sandbox.run(&["--json", "step", "go", "--budget", "1", "--hard-budget"]).exits(3).json();
    assert_eq!(
        (each(&attempts(&run), "failure_causes"), &run["cost_usd"]),
        (vec![r#"["no_gateway"]"#.into()], &json!(0.01))
    );
}

#[test]
fn a_budget_takes_the_names_that_users_type() {
    let sandbox = with_claude("");
    for model in [
        "claude-sonnet-5.5",
        "us.anthropic.claude-sonnet-5-5",
        "claude-sonnet-4-5@20250929",
        "opusplan",
        "flash",
    ] {
        sandbox.run(&["step", "go", "--budget", "5", "--model", model]).exits(0);
    }
}

#[test]
fn doctor_shows_the_price_from_the_operators_entry_or_table_or_else_the_shipped_one() {
    let litellm = json!({ "claude-sonnet-4-5": { "litellm_provider": "anthropic", "mode": "chat", "input_cost_per_token": 7e-6, "output_cost_per_token": 9e-6 } });
    let models_dev = json!({ "anthropic": { "models": { "claude-sonnet-4-5": { "cost": { "input": 7, "output": 9 } } } } });
    let entry = "[prices.'claude-sonnet-4.5']\ninput = 4\noutput = 8";
    for (table, entry, expected) in [
        (None, "", "the shipped table, per million tokens: $3.00 input, $15.00 output"),
        (Some(&litellm), "", "your prices, per million tokens: $7.00 input, $9.00 output"),
        (Some(&models_dev), "", "your prices, per million tokens: $7.00 input, $9.00 output"),
        (
            Some(&litellm),
            entry,
            "$4.00 cache read, $5.00 cache write; above 200000 tokens of input: $8.00 input",
        ),
    ] {
        let sandbox = with_claude(&format!("model = 'claude-sonnet-4-5'\n{entry}"));
        if let Some(table) = table {
            sandbox.write("prices.json", &format!("\u{feff}{table:#}").replace('\n', "\r\n"));
            sandbox.write(
                "config.toml",
                &format!("price_table = 'prices.json'\n{}", sandbox.read("config.toml")),
            );
        }
        sandbox.run(&["doctor"]).says(expected);
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_place_and_its_fix() {
    for (config, place, fix) in [
        ("\nprice_table = 'missing.json'", "config.toml:2", "correct `price_table`"),
        ("price_table = 'config.toml'", "config.toml:1", "not valid JSON"),
        ("[bindings.claude]\ngateway = 'on'", "config.toml:2", "\"auto\", true or false"),
        ("[bindings.claude]\ngateway = true", "binding `claude`", "name its variable in `pass_env`"),
    ] {
        let sandbox = with_claude("");
        sandbox.write("config.toml", config);
        sandbox.run(&["step", "go"]).exits(2).says(place).says(fix);
    }
    for shared in [
        "price_table = 'p.json'",
        "[bindings.claude]\nupstream = 'http://127.0.0.1:9'",
        "[bindings.claude]\ngateway = false",
    ] {
        let sandbox = with_claude(WITH_KEY);
        sandbox.write("repo/.remuda.toml", shared);
        sandbox.run(&["step", "go"]).exits(2).says("only in the operator's own config.toml");
    }
}

#[test]
fn a_model_that_only_its_cli_can_price_keeps_working_under_an_estimated_cap() {
    let sandbox = with_claude("");
    let reply = r#"{"type":"step_finish","part":{"reason":"stop","cost":0.02,"tokens":{"input":10}}}"#;
    let text = r#"{"type":"text","part":{"text":"ok"}}"#;
    sandbox.script("opencode", &format!("echo '{text}'; echo '{reply}'"));
    sandbox.configure(&format!("[bindings.opencode]\nupstream = 'http://127.0.0.1:9'\n{WITH_KEY}"));
    let arguments =
        ["--json", "step", "go", "--provider", "opencode", "--model", "anthropic/novel-9", "--budget", "1"];
    assert_eq!(sandbox.run(&arguments).exits(0).says("is estimated").json()["cost_usd"], 0.02);
}
