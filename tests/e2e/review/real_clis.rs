//! The whole pipeline on real Claude and Codex. The templates hold the scripted model's directives.

use std::fs;

use super::{phases, step};
use crate::support::{REAL_BINDINGS, Sandbox, beside_stub, each, model_requests};

const PLAN: &str = "# Greeting\n\n## Validation Commands\n- `test -e README.md`\n\n\
    ### Task 1: Greet\n- [ ] write it [[run: echo helo >greeting.txt]] [[say: Written.]]\n";

/// The bodies of the model's requests that hold `text`.
fn requests_with(text: &str) -> Vec<String> {
    model_requests().iter().map(|request| request.to_string()).filter(|body| body.contains(text)).collect()
}

/// All that Claude's tools have answered.
fn tool_results() -> String {
    let requests = model_requests();
    let messages = requests.iter().filter_map(|request| request["body"]["messages"].as_array()).flatten();
    let parts = messages.filter_map(|message| message["content"].as_array()).flatten();
    parts.filter(|part| part["type"] == "tool_result").map(|part| part["content"].to_string()).collect()
}

fn scripted(prompts: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.configure(REAL_BINDINGS);
    sandbox.write("repo/plan.md", PLAN);
    sandbox.write("repo/CLAUDE.md", "The house rule is brevity.\n");
    sandbox.commit_all();
    for (name, text) in prompts {
        sandbox.write(&format!("prompts/{name}.txt"), text);
    }
    sandbox
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_plan_goes_through_every_phase_and_resumes_in_the_review_where_it_was_killed() {
    if !beside_stub() {
        return;
    }
    let sandbox = scripted(&[
        (
            "review_first",
            r#"{{agent:quality}}
            [[tool: Agent {"description": "quality", "prompt": "[[say: A word is misspelt.]\u005d"}]]
            [[run: sed -i s/helo/hello/ greeting.txt]] [[say: Fixed a misspelling.]]"#,
        ),
        (
            "review_second",
            "[[run: cat greeting.txt >>$SANDBOX/rechecked; [ -e $SANDBOX/go ] || tail -f /dev/null]] \
             [[say: <<<RALPHEX:REVIEW_DONE>>>]]",
        ),
        // Each reply carries the directive for the one that answers it.
        (
            "codex_review",
            "[[say: It lacks a full stop. [[say: Greetings need none. [[say: NO ISSUES FOUND]]]]]] {{PREVIOUS_REVIEW_CONTEXT}}",
        ),
        ("codex", "[[say: <<<RALPHEX:CODEX_REVIEW_DONE>>>]] {{CODEX_OUTPUT}}"),
        (
            "finalize",
            "[[run: git reset --soft {{DEFAULT_BRANCH}} && git commit -m 'Add the greeting']] [[say: Squashed.]]",
        ),
    ]);
    sandbox.write("agents/quality.txt", "---\nmodel: haiku\n---\nLook for misspellings.");
    let arguments = ["--json", "run", "plan.md", "--review", "--finalize"];
    let mut first = sandbox.spawn(&arguments);
    assert_eq!(sandbox.wait_for_lines("rechecked", 1), ["hello"]);
    first.kill();
    sandbox.write("go", "");

    let run = sandbox.run(&arguments).exits(0).json();
    let expected = "@review @second.1 @external.1 @evaluate.1 @external.2 @evaluate.2 @closing.1 @finalize";
    assert_eq!((phases(&run).as_str(), &run["review"]), (expected, &"passed".into()));
    let providers = |id| each(&step(&run, id)["attempts"], "provider").join(" ");
    let tried = ["1", "@review", "@second.1", "@external.1"].map(providers);
    assert_eq!(tried, ["claude", "claude", "claude claude", "codex"]);
    assert!(step(&run, "@evaluate.1")["output"].as_str().unwrap().starts_with("Greetings need none."));
    assert_eq!(step(&run, "@external.2")["output"], "NO ISSUES FOUND");
    assert!(!requests_with("general-purpose subagent on the haiku model").is_empty());
    assert!(tool_results().contains("A word is misspelt."), "the lead was told {}", tool_results());
    assert_eq!(sandbox.git(&["log", "--format=%s", "main..remuda/plan"]), "Add the greeting");
    assert_eq!(sandbox.git(&["show", "remuda/plan:greeting.txt"]), "hello");
    assert!(sandbox.git(&["show", "remuda/plan:plan.md"]).contains("- [x] write it"));
    sandbox.run(&["report", run["run_id"].as_str().unwrap()]).exits(0).says("It lacks a full stop.");
}

#[test]
#[ignore = "needs the real CLIs"]
fn codex_executes_with_its_own_reviewers_and_claude_md_and_its_settings_untouched() {
    if !beside_stub() {
        return;
    }
    let done = "[[say: <<<RALPHEX:REVIEW_DONE>>>]]";
    let sandbox =
        scripted(&[("review_first", &format!("{{{{agent:quality}}}} {done}")), ("review_second", done)]);
    sandbox.write("agents/quality.txt", "---\nmodel: haiku\n---\nMind the author's\ncommas.");
    let home = std::env::home_dir().unwrap();
    let settings = fs::read_to_string(home.join(".codex/config.toml")).unwrap();

    let outcome = sandbox.run(&["--json", "run", "plan.md", "--review", "--codex", "--pass-claude-md"]);
    let run = outcome.exits(0).says("`quality`: its front matter is for Claude").json();
    assert_eq!((phases(&run).as_str(), &run["review"]), ("@review @second.1", &"passed".into()));
    assert_eq!(requests_with("The house rule is brevity.").len(), model_requests().len());
    let [first] = &requests_with("spawn_agent(agent='reviewer'")[..] else { panic!("no reviewer was named") };
    assert!(first.contains(r"author\\'s\\ncommas.')") && first.contains("never pass fork_context"));
    assert!(first.contains("Reviews a change as its task describes"), "Codex offers the reviewer's role");
    assert_eq!(fs::read_to_string(home.join(".codex/config.toml")).unwrap(), settings);
}

#[test]
#[ignore = "needs the real CLIs"]
fn under_a_cap_claudes_reviewers_are_steps_on_the_models_that_they_name() {
    if !beside_stub() {
        return;
    }
    let done = "[[say: <<<RALPHEX:REVIEW_DONE>>>]]";
    let sandbox =
        scripted(&[("review_first", &format!("{{{{agent:quality}}}} {done}")), ("review_second", done)]);
    sandbox.write("agents/quality.txt", "---\nmodel: haiku\n---\nLook for misspellings.");
    let run = sandbox.json(&["run", "plan.md", "--review", "--budget", "5", "--external-provider", "none"]);
    let model = |id| each(&step(&run, id)["attempts"], "model").concat();
    assert!(model("@review.quality").contains("haiku") && model("@review").contains("sonnet"), "{run:#}");
}
