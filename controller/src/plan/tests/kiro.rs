use super::*;

pub(super) const PLAN: &str = "# Seed catalogue

## Tasks

- [x] 1. Store the seeds
  - [x] 1.1 Add the table
  - [ ]* 1.2 Fuzz the table

- [-] 2. Search the seeds
- [x] 2.1 Index the names
  - _Requirements: 1.2_
- [~] 2.2 Rank the results
- [ ]* 2.3 Benchmark the search
  - a million rows
- [ ] 3. Checkpoint
  - Run the tests
- [ ]\\* 4. Translate the names
  - [ ] 4.1 Welsh
- [ ] 5. Checkpoint
  - Run the tests

## Notes

- Starred tasks can wait
";

#[test]
fn each_top_level_task_is_a_step_with_its_sub_tasks() {
    let plan = plan(PLAN);
    assert_eq!((plan.reading.name, ids(&plan)), ("kiro", vec!["1", "2", "3", "4", "5"]));
    assert_eq!(titles(&plan)[1..4], ["Search the seeds", "Checkpoint", "Translate the names"]);
    assert_eq!(each(&plan, |step| step.after.clone()), [vec![], vec![0], vec![1], vec![2], vec![3]]);
    assert_eq!(each(&plan, |step| step.done), [true, false, false, false, false]);
    assert!(plan.steps[1].text.ends_with("_Requirements: 1.2_\n- [~] 2.2 Rank the results"));
    assert!(plan.context.contains("can wait") && !plan.steps[4].text.contains("can wait"));
    assert_ne!(plan.steps[2].fingerprint, plan.steps[4].fingerprint);
    assert_eq!(plan.warnings.len(), 1);
    assert_warns(&plan, 0, "left out: 3");
}

#[test]
fn optional_tasks_are_neither_run_nor_ticked_unless_asked_for() {
    let required = plan(PLAN);
    assert_eq!(each(&required, |step| step.skipped), [false, false, false, true, false]);
    assert_eq!(required.steps[1].skipped_parts, ["2.3 Benchmark the search"]);
    assert_eq!(marked(PLAN, &required, 1), PLAN.replace("[-]", "[x]").replace("[~]", "[x]"));

    let all = try_with(PLAN, &Choices { optional: true, ..Choices::default() }).unwrap();
    assert_eq!(each(&all, |step| step.done || step.skipped), [false; 5]);
    assert!(all.steps[1].text.contains("a million rows") && marked(PLAN, &all, 1).contains("[x]* 2.3"));
    assert_ne!(all.steps[3].fingerprint, required.steps[3].fingerprint);
}

#[test]
fn ticking_and_renumbering_keep_a_fingerprint() {
    let before = plan(PLAN);
    let after = plan(&marked(PLAN, &before, 1).replace("] 2.", "] 7."));
    assert_eq!((after.steps[1].done, &after.steps[1].fingerprint), (true, &before.steps[1].fingerprint));
}

#[test]
fn a_ticked_task_with_an_open_part_runs() {
    let plan = plan("- [x] 1. Sow\n  - [ ] 1.1 Water\n- [ ] 2. Reap\n  - [x] 2.1 Sharpen\n");
    assert_eq!(each(&plan, |step| step.done), [false, false]);
    assert_warns(&plan, 1, "a part of it is not");
}

#[test]
fn headings_stray_indentation_and_nested_counts_do_not_change_the_tasks() {
    let plan = plan(
        "## Phase 1: Spring\n- [ ] **1. Sow**\n  - [ ] 1. dig\n  - [ ] 2. drop\n- [ ] 2. Water\n  - [ ] 3. Weed\n\
         ## Phase 2: Autumn\n- [ ] 4. Reap `accept: test -s barn` [approval]\n## Verification\n- [ ] 1. Taste\n",
    );
    assert_eq!(titles(&plan), ["Sow", "Water", "Weed", "Reap"]);
    assert_eq!((commands(&plan.steps[3]), plan.steps[3].approval), (vec!["test -s barn"], true));
}

#[test]
fn numbered_boxes_that_start_again_in_each_section_leave_the_sections_as_steps() {
    let plan = plan("## Phase 1: Sow\n- [ ] 1. dig\n- [ ] 2. drop\n## Phase 2: Reap\n- [ ] 1. cut\n");
    assert_eq!((plan.reading.name, titles(&plan)), ("tasks", vec!["Sow", "Reap"]));
}

#[test]
fn work_that_no_task_holds_is_doubted() {
    assert_eq!(
        doubted_lines(&plan("- [ ] 1. Sow\n- [?] 2. Water\n- [ ] 3. Reap\n## Later\n- [ ] mill\n")),
        [2, 4]
    );
    assert_refused("- [ ] 1. Sow\n```\n- [ ] 2. Reap\n", 2, "hides the task on line 3");
}

#[test]
fn the_documents_beside_the_plan_are_named_unless_they_are_absent() {
    let mut plan = plan(PLAN);
    plan.name_documents("specs/seeds/tasks.md", &["bugfix.md".to_owned()]);
    assert!(plan.context.contains("- `specs/seeds/requirements.md`\n- `specs/seeds/design.md`\n"));
}

#[test]
fn a_sub_task_whose_box_has_an_unknown_state_is_doubted() {
    let plan = plan("- [x] 1. Sow\n  - [x] 1.1 Dig\n  - [!] 1.2 Water\n  - [a] is a note\n- [ ] 2. Reap\n");
    assert_eq!(doubted_lines(&plan), [3]);
}

#[test]
fn the_check_of_every_sub_task_is_run() {
    let plan = plan(
        "- [ ] 1. Both\n  - [x] 1.1 Sow `accept: sown`\n  - [ ] 1.2 Reap `accept: reaped` `accept-file: barn`\n\
         \x20 - [ ]* 1.3 Sell `accept: sold`\n- [ ] 2. Rest\n",
    );
    assert_eq!(each(&plan, commands), [vec!["sown", "reaped", "barn"], vec![]]);
}
