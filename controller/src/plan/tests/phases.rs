use super::*;

pub(super) const SPEC_KIT: &str = "# Tasks: Tide tables

## Phase 1: Setup

- [X] T001 Make the crate

## Phase A: Harbours

**Goal**: list them.

### Tests

- [ ] T002 [P] [US1] Test the names in tests/names.rs
- [ ] **T003** [P] [US1] Test the depths in tests/depths.rs
  - in fathoms too
- [ ] T004 [P] [US1] Test the spelling in `tests/names.rs`.

### Code

- [ ] T005 [P] Write src/names.rs
- [ ] T006 [P] Write src/depths.rs (depends on T005)

**Checkpoint**: harbours are listed.

## Final Phase: Polish

- [x] T007 Tidy up
- [-] T008 Publish

## Dependencies & Execution Order

- Harbours come before Polish

## Validation Checklist

- [ ] Every task names a file
";

pub(super) const OPENSPEC: &str = "## 1. Moon

- [x] 1.1 Compute the phase
- [ ] 1.2 Cache it

## 2. Verification

- [ ] 2.1 Compare with the almanac
";

fn split(text: &str) -> Plan {
    try_with(text, &Choices { split_tasks: true, ..Choices::default() }).unwrap()
}

#[test]
fn a_phase_is_a_step_whatever_its_label() {
    let plan = plan(SPEC_KIT);
    assert_eq!((plan.reading.name, ids(&plan)), ("spec-kit", vec!["1", "2", "3"]));
    assert_eq!(titles(&plan), ["Setup", "Phase A: Harbours", "Final Phase: Polish"]);
    assert_eq!(each(&plan, |step| step.done), [true, false, false]);
    assert_eq!(marked(SPEC_KIT, &plan, 2), SPEC_KIT.replace("[-]", "[x]"));
    assert_eq!(plan.reading.doubts, []);

    let wrapped = "# T\n## Tasks\n### Setup\n- [ ] T001 a\n### Story\n#### Tests\n- [ ] T002 b\n#### Code\n- [ ] T003 c\n";
    assert_eq!(titles(&super::plan(wrapped)), ["Setup", "Story"]);
}

#[test]
fn numbered_sections_keep_the_steps_of_the_tasks_format() {
    let (detected, as_tasks) = (plan(OPENSPEC), try_with(OPENSPEC, &as_format("tasks")).unwrap());
    assert_eq!((detected.reading.name, detected.format), ("openspec", Format::Tasks));
    assert_eq!(detected.steps, as_tasks.steps);
    let unnumbered = plan(&format!("{OPENSPEC}\n## Follow-ups\n- [ ] 3.1 Add the sun\n"));
    assert_eq!(titles(&unnumbered), ["Moon", "Verification", "Follow-ups"]);
}

#[test]
fn split_tasks_run_together_only_where_they_are_marked_and_apart() {
    let plan = split(SPEC_KIT);
    assert_eq!(ids(&plan), ["T001", "T002", "T003", "T004", "T005", "T006", "T007", "T008"]);
    let after: [&[usize]; 8] = [&[], &[0], &[0], &[0, 1], &[1, 2, 3], &[1, 2, 3, 4], &[4, 5], &[6]];
    assert_eq!(each(&plan, |step| step.after.as_slice()), after);
    assert_eq!(plan.steps[2].title, "Test the depths in tests/depths.rs");
    assert!(plan.steps[2].text.ends_with("in fathoms too"));
    let group = &plan.groups[plan.steps[5].group];
    assert!(group.parallel && group.detail.contains("**Goal**") && group.detail.contains("**Checkpoint**"));
    assert_eq!(marked(SPEC_KIT, &plan, 1), SPEC_KIT.replace("[ ] T002", "[x] T002"));
    assert_eq!(ids(&split(OPENSPEC)), ["1.1", "1.2", "2.1"]);
}

#[test]
fn tasks_with_no_phases_are_the_steps_themselves() {
    for heading in ["", "# Tasks: Tides\n", "# Tides\n## Why\nWords.\n## Tasks\n"] {
        assert_eq!(ids(&plan(&format!("{heading}- [ ] T001 a\n- [ ] T002 b\n"))), ["T001", "T002"]);
    }
}

#[test]
fn tasks_may_be_written_as_headings() {
    let text = "## Phase 1: Setup\n### T001 [P] - Moon\nWords.\n### T002 [P] - Sun\nWords.\n## Phase 2: Use\n### T003: Tide\n";
    assert_eq!(titles(&plan(text)), ["Setup", "Use"]);
    let plan = split(text);
    assert_eq!((titles(&plan), plan.steps[2].after.clone()), (vec!["Moon", "Sun", "Tide"], vec![0, 1]));
}

#[test]
fn a_section_of_open_boxes_that_is_no_phase_is_doubted() {
    let plan = plan("## Phase 1: A\n- [ ] T001 a\n- [ ] T002 b\n## Extras\n- [ ] c\n");
    assert_eq!(doubted_lines(&plan), [4]);
}

#[test]
fn a_task_whose_box_has_an_unknown_state_is_doubted() {
    assert_eq!(doubted_lines(&plan(&SPEC_KIT.replace("[-] T008", "[!] T008"))), [28]);
    assert_eq!(doubted_lines(&plan(&OPENSPEC.replace("[ ] 1.2", "[>] 1.2"))), [4]);
}

#[test]
fn a_phase_is_done_when_the_headings_of_all_its_tasks_say_so() {
    let text = "## Phase 1: A\n### T001 Moon ✅\n### T002 [X] Sun\n## Phase 2: B\n### [X] T003 Wind\n### [ ] T004 Tide\n";
    let plan = plan(text);
    assert_eq!(each(&plan, |step| step.done), [true, false]);
    assert_eq!(plan.warnings.iter().map(|warning| warning.line).collect::<Vec<_>>(), [4]);
    assert_eq!(each(&split(text), |step| step.done), [true, true, true, false]);
}

#[test]
fn only_kiro_has_optional_tasks_and_the_others_say_so() {
    let choices = Choices { optional: true, ..Choices::default() };
    let plan = try_with(&OPENSPEC.replace("[ ] 1.2", "[ ]* 1.2"), &choices).unwrap();
    assert_warns(&plan, 0, "--optional has no effect");
    assert_warns(&plan, 4, "this one runs");
}

#[test]
fn a_tasks_file_has_the_documents_of_the_tool_whose_folder_it_is_in() {
    let first = |path, text| try_at(path, text).unwrap().reading.documents.first().copied();
    assert_eq!(first("openspec/changes/moon/tasks.md", TASKS), Some("proposal.md"));
    assert_eq!(first("specs/001-moon/tasks.md", TASKS), Some("spec.md"));
    assert_eq!(first(".kiro/specs/moon/tasks.md", OPENSPEC), Some("requirements.md"));
    assert_eq!(first("specs/moon/tasks.md", kiro::PLAN), Some("requirements.md"));
    assert_eq!(first("specs/moon/notes.md", TASKS), None);
}

#[test]
fn a_plan_of_one_section_is_told_how_to_split_it() {
    let text = "## 1. Implementation\n- [ ] 1.1 Moon\n- [ ] 1.2 Sun\n";
    assert_warns(&plan(text), 1, "--split-tasks");
    assert_eq!(split(text).warnings, []);
}

#[test]
fn adding_a_check_to_a_plain_task_list_never_changes_its_steps_in_silence() {
    let spec_kit = "## Phase 1: Moon\n- [ ] T001 Compute the phase\n- [ ] T002 Cache it\n## Phase 2: Sun\n- [ ] T003 Rise\n";
    let samples = [
        ("specs/001-moon/tasks.md", spec_kit, "spec-kit"),
        ("openspec/changes/moon/tasks.md", OPENSPEC, "openspec"),
    ];
    for (path, text, format) in samples {
        let checked = text.replace("Cache it", "Cache it `accept: make test`");

        let in_place = try_at(path, &checked).unwrap();
        assert_eq!((in_place.reading.name, titles(&in_place)), (format, titles(&plan(text))));
        assert_eq!(commands(&in_place.steps[0]), ["make test"]);

        let elsewhere = plan(&checked);
        assert_eq!(elsewhere.reading.name, "outline");
        assert_warns(&elsewhere, 0, &format!("--format {format}"));
    }
}
