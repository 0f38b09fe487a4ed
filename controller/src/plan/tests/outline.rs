use super::*;

fn with_block(json: &str) -> String {
    format!("# T\n- a\n  ```ralph-task\n  {json}\n  ```\n- b\n")
}

#[test]
fn bullets_run_together_and_numbers_in_order() {
    let plan = plan(OUTLINE);
    assert_eq!((plan.format, plan.title.as_str()), (Format::Outline, "Importer"));
    assert_eq!(plan.context, "Import the café's CSV files.");
    assert_eq!(each(&plan, |step| step.id.as_str()), ["0.0.0", "0.0.1", "notes", "0.1.1"]);
    assert_eq!(each(&plan, |step| step.after.clone()), [vec![], vec![], vec![], vec![2]]);
    assert_eq!(each(&plan, |step| step.approval), [false, false, false, true]);
    assert_eq!(plan.steps[0].title, "write the CSV reader");
    assert_eq!(plan.steps[0].text, "write the CSV reader `accept: cargo test csv`\n  - keep quoted fields");
    assert_eq!(plan.steps[1].checks, [Check::File("db/schema.sql".to_owned())]);
    assert_eq!(plan.steps[2].text, "update the changelog");
    assert_eq!(plan.steps[3].text, "publish `accept: ./smoke.sh`");
    assert_eq!(plan.groups[0].detail, "Use the existing error type.");
    assert_eq!(plan.warnings, []);
}

#[test]
fn a_section_waits_for_the_end_of_the_one_before() {
    let plan = plan("A\n=\n- a\n- b\n\n# B\n#### C\n1. c\n2. d\n## D\n- e\n- f\n");
    assert_eq!(each(&plan, |step| step.id.as_str()), ["0.0", "0.1", "1.0.0", "1.0.1", "1.1.0", "1.1.1"]);
    assert_eq!(
        each(&plan, |step| step.after.clone()),
        [vec![], vec![], vec![0, 1], vec![2], vec![3], vec![3]]
    );
}

#[test]
fn a_span_in_the_detail_serves_the_steps_that_lack_their_own() {
    let plan =
        plan("# T\n- a `accept: own` `accept: second`\n- b\n\nAll: `accept: shared` `accept-file: f`\n");
    assert_eq!(each(&plan, commands), [["f", "own"], ["f", "shared"]]);
    assert_warns(&plan, 2, "only the first span");
}

#[test]
fn shell_blocks_become_the_script() {
    let plan =
        plan("# T\n1. a\n   ```sh\n   if x; then\n     y\n   fi\n   ```\n   ```rust\n   no\n   ```\n2. b\n");
    assert_eq!(each(&plan, |step| step.script.as_deref()), [Some("if x; then\n  y\nfi\n"), None]);
}

#[test]
fn every_key_with_an_effect_is_read_in_any_case() {
    let hash = "ab".repeat(32);
    let plan = plan(&with_block(&format!(
        r#"{{"ID": "a", "team": "x/y", "providers": ["codex"], "binding": {{"Provider": "codex"}},
  "requires": ["resume"], "differentfrom": ["0.1"], "inputs": [{{"path": "./a//b", "sha256": "{hash}"}}],
  "outputs": [{{"path": "o", "mode": "exclusive"}}], "labels": {{"gpu": "yes"}}, "budget_usd": 0.5}}"#
    )));
    let step = &plan.steps[0];
    assert_eq!((step.id.as_str(), step.provider_type.as_deref()), ("a", Some("codex")));
    assert_eq!([&step.providers, &step.requires, &step.outputs], [&["codex"], &["resume"], &["o"]]);
    assert_eq!(step.different_from, [1]);
    assert_eq!(step.inputs, [Input { path: "a/b".to_owned(), sha256: Some(hash) }]);
    assert_eq!((step.labels["gpu"].as_str(), step.budget), ("yes", Some(Usd::from_micros(500_000))));
}

#[test]
fn a_bad_block_is_refused_with_its_line() {
    for (json, line, cause) in [
        (r#"{"id": "a",}"#, 4, "trailing comma"),
        (r#"{"id": "a"} {}"#, 4, "trailing characters"),
        ("null", 4, "expected an object"),
        ("{}", 3, "`id` is missing"),
        (r#"{"id": "a", "Id": "b"}"#, 3, "given twice"),
        (r#"{"id": "a", "afer": []}"#, 3, "did you mean `after`"),
        (r#"{"id": "a", "after": null}"#, 3, "must be a list"),
        (r#"{"id": "a", "binding": {"model": null}}"#, 3, "must be a string"),
        (r#"{"id": "a", "inputs": [{"path": "a", "path": "b"}]}"#, 3, "given twice"),
        (r#"{"id": "a", "outputs": [{"path": "a/../../b"}]}"#, 3, "not inside the project"),
        (r#"{"id": "a", "outputs": [{"path": "C:\\b"}]}"#, 3, "not inside the project"),
        (r#"{"id": " a"}"#, 3, "whitespace"),
        (r#"{"id": "a", "after": ["a"]}"#, 3, "the step itself"),
        (r#"{"id": "a", "after": ["nowhere"]}"#, 3, "no step's id"),
        (r#"{"id": "0.1"}"#, 6, "line 2"),
        (r#"{"id": "a", "budget_usd": -1}"#, 3, "budget_usd"),
    ] {
        assert_refused(&with_block(json), line, cause);
    }
}

#[test]
fn a_cycle_through_document_order_is_refused() {
    let text = "# T\n1. a\n   ```ralph-task\n   {\"id\": \"a\", \"after\": [\"0.2\"]}\n   ```\n2. b\n3. c\n";
    assert_refused(text, 3, "a → 0.2 → 0.1 → a");
    assert_refused(&text.replace("after", "differentFrom"), 3, "wait for each other");
}

#[test]
fn what_is_ambiguous_is_refused() {
    assert_refused("# T\n- a\n\n1. b\n", 4, "mixes bullets");
    assert_refused("# T\n\nOnly prose.\n", 1, "no steps");
    assert_refused("# T\n- a\n  ```ralph-task\n  {}\n  ```\n  ```ralph-task\n  {}\n  ```\n", 6, "two");
    assert!(try_bytes(b" \n\n").unwrap_err().message.contains("empty"));
}

#[test]
fn front_matter_and_prose_are_context() {
    let plan = plan(
        "---\nowner: me\n---\n# T\n## Overview\n- a fact\n## Why\nBecause.\n## Work\nFirst:\n\n- a\n- b\n",
    );
    assert_eq!(each(&plan, |step| step.text.as_str()), ["a", "b"]);
    assert_eq!(plan.context, "---\nowner: me\n---\n## Overview\n- a fact\n## Why\nBecause.");
    assert_eq!(plan.groups[0].detail, "First:");
    assert_warns(&plan, 6, "read as context");
    assert_warns(&plan, 7, "no list");
}

#[test]
fn a_bare_list_is_a_plan_named_after_its_file() {
    let plan = plan("1. [x] a\n2. [ ] b\n");
    assert_eq!(plan.title, "my plan");
    assert_eq!(each(&plan, |step| (step.id.as_str(), step.done)), [("0", true), ("1", false)]);
}

#[test]
fn whatever_has_no_effect_is_pointed_out() {
    let plan = plan(
        "# T\n- dropped\n## S\n- a [approval] `accept: x`\n- [x] b `Accept: y`\n  - `accept: z`\n\
         - git push it\n\n\
         ```ralph-task\n{}\n```\n",
    );
    assert_eq!(each(&plan, |step| step.approval || step.done), [false; 3]);
    for (line, words) in [
        (2, "above a deeper heading"),
        (4, "very end"),
        (5, "still runs"),
        (5, "not a check"),
        (6, "checks nothing"),
        (7, "`git push`"),
        (9, "no effect"),
    ] {
        assert_warns(&plan, line, words);
    }
}

#[test]
fn fingerprints_follow_what_is_asked_and_not_where() {
    let before = plan("# T\n1. a\n2. b [approval]\n3. c\n");
    let after = plan("# T\n- new\n- a\n- b\n- c `accept: true`\n- new\n");
    let prints = |plan| each(plan, |step| step.fingerprint.clone());
    assert_eq!(prints(&before)[..2], prints(&after)[1..3]);
    assert_ne!(prints(&before)[2], prints(&after)[3]);
    assert_ne!(prints(&after)[0], prints(&after)[4]);
}

#[test]
fn a_title_keeps_the_marks_that_belong_to_a_name() {
    let plan = plan("# T\n- edit __init__.py\n- **Bold**: and _slanted_\n- 2*3*4 in src/_a_/b\n");
    assert_eq!(titles(&plan), ["edit __init__.py", "Bold: and slanted", "2*3*4 in src/_a_/b"]);
}

#[test]
fn a_no_break_space_after_a_bullet_is_a_space() {
    let plan = plan("#\u{a0}T\n-\u{a0}a\n\u{a0}\u{a0}-\u{a0}detail\n-\u{a0}b\n");
    assert_eq!((plan.title.as_str(), titles(&plan)), ("T", vec!["a", "b"]));
}
