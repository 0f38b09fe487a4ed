use super::*;

pub(super) const PLAN: &str = "---
name: Ferry times
overview: Two parts: read, then show
todos:
  - id: \"1.1\"
    content: Fetch the feed
    status: completed
  - id: phase-2-table
    content: Draw a table
    status: completed
  - id: 2.10
    content: Colour the late ones
    status: in_progress
  - id: \"3.1\"
    content: Add a map
    status: cancelled
  - id: announce
    content: Tell the harbour master
    status: pending
---

## Phase 1 — Read

Words.

## Phase 2 — Show

Words.

## Phase 3 — Map

Words.

## Phase 4 — Ship

Words.
";

#[test]
fn the_headings_are_the_steps_and_the_todos_say_which_are_finished() {
    let plan = plan(PLAN);
    assert_eq!((plan.reading.name, plan.title.as_str()), ("cursor", "Ferry times"));
    assert_eq!(titles(&plan), ["Read", "Show", "Map", "Ship"]);
    let states = each(&plan, |step| (step.done, step.skipped));
    assert_eq!(states, [(true, false), (false, false), (false, true), (false, false)]);
    assert!(plan.steps[1].text.contains("- Draw a table (completed)"));
}

#[test]
fn a_step_completes_its_own_todos_and_the_last_one_those_of_no_step() {
    let plan = plan(PLAN);
    let shown = marked(PLAN, &plan, 1);
    assert_eq!(shown, PLAN.replace("in_progress", "completed"));
    assert_eq!(marked(PLAN, &plan, 3), PLAN.replace("pending", "completed"));
    assert_eq!(super::plan(&shown).steps[1].fingerprint, plan.steps[1].fingerprint);
}

#[test]
fn todos_that_only_count_are_matched_by_their_words() {
    let todo = |id, content, status| format!("- id: {id}\n  content: {content}\n  status: {status}\n");
    let todos = [
        todo(1, "Buy rope", "completed"),
        todo(2, "Now paint the hull", "completed"),
        todo(3, "Go", "pending"),
    ];
    let plan = plan(&format!(
        "---\ntodos:\n{}---\n## 1. Sew sails\nx\n## 2. Paint hull\nx\n## 3. Launch\nx\n",
        todos.concat()
    ));
    assert_eq!(each(&plan, |step| step.done), [false, true, false]);
    assert_warns(&plan, 3, "matches no step");
}

#[test]
fn without_numbered_headings_the_todos_are_the_steps() {
    let body = PLAN.find("## Phase 1").unwrap();
    let plan = plan(&format!("{}## Idea\n- a fact\n", &PLAN[..body]));
    assert_eq!(ids(&plan), ["1.1", "phase-2-table", "2.10", "3.1", "announce"]);
    assert!(plan.context.contains("a fact"));

    let grouped = "---\nname: N\ntodos: []\nphases:\n  - name: First\n    todos:\n      - id: a\n        content: Row\n        status: pending\n---\n";
    let plan = super::plan(grouped);
    assert_eq!(marked(grouped, &plan, 0), grouped.replace("pending", "completed"));
}

#[test]
fn todos_that_cannot_be_read_are_doubted() {
    let plan = plan(&PLAN.replace("Add a map", "'Add a map"));
    assert_eq!((plan.steps.len(), doubted_lines(&plan)), (4, vec![4]));
    assert_refused("---\ntodos:\n- content: 'a\n---\nOnly words.\n", 2, "cannot be read as YAML");
}

#[test]
fn content_that_cursor_left_unquoted_is_read_as_it_stands() {
    let text = "---\ntodos:\n  - id: a\n    content: Pier 2: café #4\n      and its sign\n    status: pending\n  \
                - content: `tide` tables\n    status: completed\n  - content: \"Say: hi\"\n    status: completed\n---\n";
    let plan = plan(text);
    assert_eq!(titles(&plan), ["Pier 2: café #4 and its sign", "`tide` tables", "Say: hi"]);
    assert_eq!(marked(text, &plan, 0), text.replace("pending", "completed"));
    assert_eq!(plan.reading.doubts, []);
}

#[test]
fn a_step_that_only_the_todos_of_other_steps_close_is_pointed_out() {
    let todos = "---\ntodos:\n- id: phase-1\n  content: Moor\n  status: completed\n---\n";
    let plan = plan(&format!("{todos}## Phase 1: Pier\nx\n## Phase 2: Sign\ny\n"));
    assert_eq!(each(&plan, |step| step.done), [true, true]);
    assert_eq!(plan.warnings.len(), 1);
    assert_warns(&plan, 9, "no todo is about this step");
}
