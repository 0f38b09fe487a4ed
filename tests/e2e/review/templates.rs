//! Prompts, reviewers, and the model of each phase.

use super::{review, reviewing, step};
use crate::support::of_steps;

#[test]
fn a_repositorys_templates_beat_the_operators_and_a_models_words_are_never_expanded() {
    let sandbox = reviewing("@review.style) echo 'I saw {{GOAL}}' ;;");
    sandbox.write("prompts/review_first.txt", "the operator's");
    sandbox.write("prompts/review_second.txt", "the operator's second");
    sandbox.write("repo/.remuda/prompts/review_second.txt", "# only\n# comments\n");
    sandbox.write(
        "repo/.remuda/prompts/review_first.txt",
        "# a\n# comment\n{{PLAN_FILE}} in {{PLANS_DIR}} on {{DEFAULT_BRANCH}} {{OTHER}} {{agent:nobody}} {{agent:style}}",
    );
    sandbox.write("agents/style.txt", "---\nmodel: haiku\n---\nMind the style of {{PLAN_FILE}}.");
    let run = review(&sandbox, &["--against", "main"]).exits(0).says("`nobody` that is not defined").json();

    let lead = sandbox.read("prompt-@review");
    assert!(lead.starts_with("plan.md in . on main {{OTHER}} {{agent:nobody}} "), "{lead}");
    assert!(lead.contains("I saw {{GOAL}}"), "{lead}");
    let reviewer = sandbox.read("prompt-@review.style");
    assert!(reviewer.contains("git diff main...HEAD") && reviewer.ends_with("Mind the style of plan.md."));
    assert_eq!(sandbox.read("prompt-@second.1"), "the operator's second");
    assert_eq!(of_steps(&run, "id")[1..4], ["@review.style", "@review", "@second.1"]);
}

#[test]
fn a_misnamed_prompt_is_refused_before_anything_runs() {
    let sandbox = reviewing("");
    sandbox.write("prompts/reveiw_first.txt", "text");
    review(&sandbox, &[]).exits(2).says("reveiw_first").says("review_first");
    assert_eq!(sandbox.read("prompt-0.0"), "");
}

#[test]
fn each_phase_has_its_own_model_and_effort() {
    let sandbox = reviewing("");
    let with_arguments = sandbox.read("config.toml").replace("type =", "args = ['{model}/{effort}']\ntype =");
    sandbox.write("config.toml", &with_arguments);
    for name in ["author", "outsider"] {
        sandbox.script(name, "touch work.txt; echo \"$1\"");
    }
    let flags = "--model big:high --review-model :low --external-model other:medium --finalize-model small \
        --finalize --max-external-iterations 1";
    let run = review(&sandbox, &flags.split(' ').collect::<Vec<_>>()).exits(0).json();
    for (id, expected) in [
        ("0.0", "big/high"),
        ("@review.quality", "big/low"),
        ("@second.1", "big/low"),
        ("@external.1", "other/medium"),
        ("@evaluate.1", "big/low"),
        ("@finalize", "small/low"),
    ] {
        assert_eq!(step(&run, id)["output"].as_str().unwrap().trim(), expected, "{id}");
    }
}
