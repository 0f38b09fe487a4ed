//! `remuda import`.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use super::{words, wrapped};
use crate::support::{Sandbox, of_steps};

fn keys(report: &Value, outcome: &str) -> Vec<String> {
    let entries = report["entries"].as_array().unwrap().iter().filter(|entry| entry["outcome"] == outcome);
    entries.map(|entry| entry["key"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_toml(sandbox: &Sandbox, file: &str, expected: &str) {
    let parse = |text: String| text.parse::<toml::Table>().unwrap();
    assert_eq!(parse(sandbox.read(file)), parse(sandbox.expand(expected)), "{}", sandbox.read(file));
}

#[test]
fn a_global_configuration_is_translated_and_then_runs_a_plan() {
    let sandbox = wrapped("delta '<<<RALPHEX:REVIEW_DONE>>>'");
    sandbox.script("lint", "true");
    sandbox.write(
        "home/.config/ralphex/config",
        "# mine\r\nclaude_command = wrapper\nclaude_args = --tag \"a #1\"\npreserve_anthropic_api_key = true\n\
         task_model = opus:high\nreview_model = :low\nplan_model = haiku\nexternal_review_tool = custom\n\
         custom_review_script = $SANDBOX/bin/lint\ncodex_model = gpt-5.5\ncodex_reasoning_effort = high\n\
         codex_timeout_ms = 600000\npass_claude_md = true\nmax_iterations = 80\nmax_external_iterations = 0\n\
         review_patience = 2\ntask_retry_count = 1\nsession_timeout = 1h30m\nidle_timeout = 5m\n\
         finalize_enabled = false\nplans_dir = \"plans\"\ndefault_branch = main\ncommit_trailer =\n\
         notify_telegram_token = hunter2\nuse_worktree = true\nmade_up = 1\n",
    );
    sandbox.write("home/.config/ralphex/prompts/review_first.txt", "{{agent:style}}");
    sandbox.write("home/.config/ralphex/prompts/task.txt", "# all\n# comments\n");
    sandbox.write("home/.config/ralphex/prompts/notes.txt", "not a prompt");
    sandbox.write("home/.config/ralphex/agents/style.txt", "Mind the style.");
    fs::remove_file(sandbox.path("config.toml")).unwrap();

    let dry = sandbox
        .run(&["import", "--dry-run"])
        .exits(0)
        .says("Would be imported")
        .says("notify_telegram_token");
    assert!(
        !dry.stdout.contains("hunter2")
            && !sandbox.path("config.toml").exists()
            && !sandbox.path("agents").exists()
    );
    let report = sandbox.json(&["import"]);
    assert_eq!(keys(&report, "no_equivalent"), ["made_up", "notify_telegram_token", "use_worktree"]);
    assert_eq!(keys(&report, "not_imported"), ["notes.txt"]);
    assert_toml(
        &sandbox,
        "config.toml",
        "attempts = 2\nturn_timeout = '1h30m'\nstall_timeout = '5m'\nplan_model = 'haiku'\nplans_dir = 'plans'
        [review]\nexternal_provider = 'custom-review'\nmodel = ':low'\nmax_iterations = 8\nmax_external_iterations = 16
        patience = 2\nfinalize = false\ndefault_branch = 'main'
        [bindings.claude]\ntype = 'claude-wrapper'\nbinary = 'wrapper'\nargs = ['--tag', 'a #1']
        pass_env = ['ANTHROPIC_API_KEY']\nmodel = 'opus'\neffort = 'high'
        [bindings.codex]\nmodel = 'gpt-5.5'\neffort = 'high'\nstall_timeout = '600s'\npass_claude_md = true
        [bindings.custom-review]\ntype = 'review-script'\nbinary = '$SANDBOX/bin/lint'",
    );
    assert!(!sandbox.path("prompts/task.txt").exists());

    let run = sandbox.json(&words("run plan.md --review"));
    let ids = of_steps(&run, "id");
    assert_eq!(
        (&*ids[2], &**ids.last().unwrap(), &run["review"]),
        ("@review.style", "@external.1", &"passed".into())
    );
    assert_eq!(sandbox.read("arguments"), "[--tag][a #1][--model][opus][--effort][low][--print]");

    let written = sandbox.read("config.toml");
    assert!(keys(&sandbox.json(&["import"]), "imported").is_empty());
    assert_eq!(sandbox.read("config.toml"), written);
}

#[test]
fn what_is_there_is_kept_and_what_would_not_work_is_left_out() {
    let sandbox = Sandbox::new();
    let own = "# my notes\nattempts = 9 # many\nproviders = ['pi']\n\
               review = { patience = 1 }\n\n[bindings.pi] # mine\nmodel = 'x'\n";
    sandbox.write("dotfiles/config.toml", own);
    fs::remove_file(sandbox.path("config.toml")).unwrap();
    symlink(sandbox.path("dotfiles/config.toml"), sandbox.path("config.toml")).unwrap();
    sandbox.write("agents/style.txt", "mine");
    sandbox.write("theirs/agents/style.txt", "theirs");
    sandbox.write(
        "theirs/config",
        "task_retry_count = 1\nexecutor = codex\nidle_timeout = 9h\nclaude_command = /no/such\nmax_iterations = many\n\
         plans_dir = plans\nfinalize_enabled = true\n",
    );
    let report = sandbox.json(&words("import --ralphex-dir $SANDBOX/theirs"));
    let left_out = "claude_command executor idle_timeout max_iterations task_retry_count style.txt";
    assert_eq!(keys(&report, "not_imported"), words(left_out));
    let merged = own.replace("1 }", "1, finalize = true }\nplans_dir = 'plans'");
    assert_toml(&sandbox, "dotfiles/config.toml", &merged);
    assert!(
        ["# my notes", "# many", "# mine"]
            .iter()
            .all(|comment| sandbox.read("config.toml").contains(comment))
    );
    assert!(sandbox.path("config.toml").is_symlink());
    assert_eq!(sandbox.read("agents/style.txt"), "mine");
}

#[test]
fn a_repositorys_command_is_shown_and_runs_only_once_accepted_and_only_there() {
    let sandbox = wrapped("delta done");
    sandbox.write("repo/.ralphex/config", "claude_command = ../bin/wrapper\nreview_patience = 3\n");
    sandbox.write("repo/.ralphex/prompts/finalize.txt", "Tidy up.");
    symlink(sandbox.write("secret", "private"), sandbox.path("repo/.ralphex/prompts/task.txt")).unwrap();

    sandbox
        .run(&["import"])
        .exits(0)
        .says("--accept-commands")
        .says("bin/wrapper")
        .says("leads out of the repository");
    assert_eq!(sandbox.read("config.toml"), "");
    assert_toml(&sandbox, "repo/.remuda.toml", "review.patience = 3");
    assert_eq!(sandbox.read("repo/.remuda/prompts/finalize.txt"), "Tidy up.");
    assert!(!sandbox.path("repo/.remuda/prompts/task.txt").exists());
    sandbox.run(&["run", "plan.md"]).exits(2).says("`claude` is not installed");

    sandbox.run(&["import", "--accept-commands"]).exits(0);
    assert_eq!(sandbox.json(&["run", "plan.md"])["steps"][0]["attempts"][0]["provider"], "claude-repo");
    assert!(keys(&sandbox.json(&["import"]), "needs_acceptance").is_empty());
    fs::remove_file(sandbox.path("repo/.remuda.toml")).unwrap();
    sandbox.run(&["step", "go"]).exits(2).says("`claude` is not installed");
}

#[test]
fn a_repository_that_turns_a_global_setting_off_is_followed_or_told() {
    let sandbox = Sandbox::new();
    sandbox.write("home/.config/ralphex/config", "review_patience = 3\nidle_timeout = 5m\n");
    sandbox.write("repo/.ralphex/config", "review_patience = 0\nidle_timeout = 0\nsession_timeout = 0\n");
    assert_eq!(keys(&sandbox.json(&["import"]), "not_imported"), ["idle_timeout"]);
    assert_toml(&sandbox, "repo/.remuda.toml", "review.patience = 0");
}

#[test]
fn radioactive_ralphs_providers_are_translated() {
    let sandbox = Sandbox::new();
    sandbox.script("agent", "echo \"$1\"");
    sandbox.write(
        "ralph.toml",
        "providers = ['mine', 'claude']\nturn_timeout = '45m'\n[provider_config.claude]\nsonnet_model = 'claude-x'
        supports_containment = true\n[provider_config.mine]\ntype = 'plain-stdout'\nbinary = 'agent'\nargs = ['{model}']
        sonnet_model = 'local-7b'\n[projects.abc]\nprovider = 'codex'",
    );
    let arguments = words("import --radioactive-ralph $SANDBOX/ralph.toml");
    let report = sandbox.json(&arguments);
    assert_eq!(keys(&report, "needs_acceptance"), ["provider_config.mine"]);
    assert_eq!(keys(&report, "no_equivalent"), ["provider_config.claude.supports_containment", "projects"]);
    assert_toml(&sandbox, "config.toml", "turn_timeout = '45m'\nbindings.claude.sonnet_model = 'claude-x'");

    assert!(
        keys(&sandbox.json(&[&arguments[..], &["--accept-commands"]].concat()), "not_imported").is_empty()
    );
    assert!(sandbox.read("config.toml").contains("providers = ['mine', 'claude']"));
    assert_eq!(sandbox.run(&words("step go --provider mine")).exits(0).stdout, "local-7b\n");
}

#[test]
fn bad_input_is_named_and_nothing_is_written() {
    let sandbox = Sandbox::new();
    sandbox.run(&["import"]).exits(2).says("--ralphex-dir");
    sandbox.run(&words("import --ralphex-dir nowhere")).exits(2).says("nowhere");
    sandbox.write("ralph.toml", "\nprovider = ");
    sandbox
        .run(&words("import --radioactive-ralph $SANDBOX/ralph.toml"))
        .exits(2)
        .says("ralph.toml")
        .says("line 2");
    sandbox.write("home/.config/ralphex/config", "plans_dir = plans\n");
    sandbox.write("repo/.ralphex/config", "# fine\nnot fine\n");
    sandbox.run(&["import"]).exits(2).says(".ralphex/config:2");
    assert_eq!(sandbox.read("config.toml"), "");
}
