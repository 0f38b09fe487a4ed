use super::*;

#[test]
fn ticked_tasks_are_done_and_the_rest_run_in_order() {
    let plan = plan(TASKS);
    assert_eq!((plan.format, plan.title.as_str()), (Format::Tasks, "CSV import"));
    assert!(plan.context.starts_with("Read the café's files."));
    let summary = each(&plan, |step| (step.id.as_str(), step.title.as_str(), step.done, step.after.clone()));
    assert_eq!(summary, [("1", "Reader", true, vec![]), ("2", "Errors", false, vec![0])]);
    assert_eq!(commands(&plan.steps[1]), ["cargo test"]);
    let lines = vec!["- [ ] report line numbers".to_owned()];
    assert_eq!(
        plan.steps[1].tick,
        Some(Tick { anchor: "### Task 2a: Errors".to_owned(), occurrence: 0, lines, marks: Vec::new() })
    );
    assert_eq!(plan.warnings, []);
}

#[test]
fn validation_commands_can_be_turned_off() {
    let options = Options { file_name: String::new(), validation_commands: false };
    assert_eq!(parse(TASKS.as_bytes(), &options).unwrap().steps[1].checks, []);
}

#[test]
fn a_validation_block_gives_one_check_for_each_command() {
    let checks = |block: &str| {
        let plan = plan(&format!("## Validation Commands\n```bash\n{block}\n```\n### Task 1: A\n- [ ] a\n"));
        commands(&plan.steps[0]).join(" | ")
    };
    assert_eq!(checks("# build\nmake \\\n  all\n\nmake test"), "make   all | make test");
    assert_eq!(checks("cd web\nnpm test\nnpm run lint"), "cd web && npm test | cd web && npm run lint");
    assert_eq!(checks("cd /home/me/app && make\ncd ~/app\nmake test"), "make | make test");
    assert_eq!(checks("$ make\nok"), "make");
    assert_eq!(checks("for d in a b; do\n  make $d\ndone"), "set -e\nfor d in a b; do\n  make $d\ndone");
}

#[test]
fn ticking_and_renumbering_keep_a_fingerprint() {
    let edited = TASKS.replace("[ ]", "[x]").replace("### Task 1:", "### Task 0: New\n- [ ] n\n### Task 7:");
    let prints = |text: &str| each(&plan(text), |step| step.fingerprint.clone());
    assert_eq!(prints(TASKS), prints(&edited)[1..]);
}

#[test]
fn code_and_comments_hold_no_tasks_or_boxes() {
    let plan = plan(
        "````md\n### Task 1: A\n```\n````\n<!--\n### Task 9: Off\n-->\n\
         ### Task 1: A\n- [ ] a\n    ```\n    - [ ] sample\n    ```\n#12 is related\n- [ ] b\n",
    );
    let tick = plan.steps[0].tick.as_ref().unwrap();
    assert_eq!((plan.steps.len(), tick.occurrence), (1, 1));
    assert_eq!(tick.lines, ["- [ ] a", "- [ ] b"]);
    assert_warns(&plan, 6, "comment");
}

#[test]
fn an_unclosed_fence_that_hides_a_task_is_refused() {
    assert_refused("### Task 1: A\n```\ncode\n### Task 2: B\n", 2, "line 4");
}

#[test]
fn no_work_is_lost_in_silence() {
    let plan = plan(
        "# T\n### Task 1: Prose\nDo it.\n### Task 2: Slices\n- [x] a\n- [ ] return []string\n\
         ### Task 3 - Typo\n\
         ### Task 4: Docs\n- [x] a\n- [ ] explain [x] marks\n## Task 5: Shallow\n- [ ] by hand\n",
    );
    assert_eq!(each(&plan, |step| step.done), [false, false, true]);
    for (line, words) in [
        (2, "no checkbox"),
        (7, "task on line 4"),
        (10, "prose"),
        (11, "not run as a task"),
        (12, "in no task"),
    ] {
        assert_warns(&plan, line, words);
    }
}

#[test]
fn near_miss_headings_are_tasks_when_none_is_exact() {
    for (first, second) in [
        ("## Task 1: Reader", "## Task 2: Errors"),
        ("### task 1: Reader", "### TASK 2 — Errors"),
        ("### 1. Reader", "### 2. Errors"),
        ("#### Step 1.1 Reader", "#### Step 1.2 Errors"),
    ] {
        for intro in ["", "## Overview\nWords.\n"] {
            let plan = plan(&format!("# T\n{intro}{first}\n* [X] a\n{second}\n1. [ ] b\n2. [ ] c\n"));
            assert_eq!(
                each(&plan, |step| (step.title.as_str(), step.done)),
                [("Reader", true), ("Errors", false)]
            );
            assert_warns(&plan, plan.steps[0].line, "read as tasks");
        }
    }
}

#[test]
fn checkboxes_alone_do_not_turn_an_outline_into_tasks() {
    assert_eq!(plan("# T\n## Reader\n- [ ] a\n- [ ] b\n").format, Format::Outline);
    assert_eq!(plan("# T\n## Task 1\n- [ ] a `accept: true`\n").format, Format::Outline);
    assert_eq!(plan("# T\n## Why\nWords.\n## Reader\n- [ ] a\n- [ ] b\n").format, Format::Tasks);
}

#[test]
fn a_title_keeps_the_punctuation_that_it_opens_with() {
    let plan =
        plan("## Step 1: __init__.py\n- [ ] a\n## Step 2 - .env\n- [ ] b\n## **Step 3:** --all\n- [ ] c\n");
    assert_eq!(titles(&plan), ["__init__.py", ".env", "--all"]);
}

#[test]
fn a_tick_names_lines_as_they_were_saved() {
    let tick = plan("###\u{a0}Task 1: A\n-\u{a0}[ ] a\n").steps.remove(0).tick.unwrap();
    assert_eq!((tick.anchor.as_str(), tick.lines[0].as_str()), ("###\u{a0}Task 1: A", "-\u{a0}[ ] a"));
}

#[test]
fn a_task_that_is_left_out_or_a_whole_plan_as_one_step_is_doubted() {
    assert_eq!(doubted_lines(&plan("### Task 1: A\n- [ ] a\n## Task 2: B\n- [ ] b\n")), [3]);
    assert_eq!(doubted_lines(&plan("# T\n## Why\nWords.\n## To do\n- [ ] a\n- [ ] b\n")), [4]);
    let finished_or_manual = "### Task 1: A\n- [ ] a\n## Task 2: B\n- [x] b\n## Afterwards\n- [ ] by hand\n";
    assert_eq!(doubted_lines(&plan(finished_or_manual)), [0; 0]);
}

#[test]
fn context_files_and_manual_checks_beside_checklists_are_no_tasks() {
    let numbered = plan("# T\n## 1. Context\nWords.\n## 2. Reader\n- [ ] a\n## 3. Writer\n- [ ] b\n");
    assert_eq!(titles(&numbered), ["Reader", "Writer"]);
    let unnumbered = plan(
        "# T\n## Why\nWords.\n## Files\n- [ ] a.rs\n## Reader\n- [ ] a\n## Writer\n- [ ] b\n## Manual testing\n- [ ] c\n",
    );
    assert_eq!(titles(&unnumbered), ["Reader", "Writer"]);
}

const CHECKLIST: &str =
    "# Moon\n## Build\n- [x] dial\n## Finish\n- [ ] hands\n- [ ] case\n## Notes\n- brass\n";

#[test]
fn a_tools_checklist_with_no_numbers_runs_by_section_and_is_no_outline() {
    let plan = try_at("openspec/changes/moon/tasks.md", CHECKLIST).unwrap();
    assert_eq!(each(&plan, |step| (step.title.as_str(), step.done)), [("Build", true), ("Finish", false)]);
    assert_eq!(plan.reading.doubts, []);
    assert_ne!(plan.reading_digest(), "", "a stored run of the outline is other work");
}

#[test]
fn a_checklist_that_passes_for_an_outline_is_doubted_where_it_would_run_ticks_or_notes() {
    let anywhere = plan(CHECKLIST);
    assert_eq!((anywhere.reading.name, doubted_lines(&anywhere)), ("outline", vec![3, 7]));
    assert!(doubted_lines(&plan("# Moon\n## Build\n- [ ] dial\n- [ ] hands\n")).is_empty());
    assert!(doubted_lines(&plan(&CHECKLIST.replace("case", "case `accept: true`"))).is_empty());

    let notes = try_at(".cursor/plans/moon.md", "# Moon\n## Dial\n- cut it\n## Future ideas\n- a chime\n");
    assert_eq!(doubted_lines(&notes.unwrap()), [4]);
}

#[test]
fn only_a_tasks_first_check_is_run_and_the_next_is_pointed_out() {
    let plan = plan("# T\n### Task 1: A\n- [ ] a `accept: one`\n- [ ] b `accept: two`\n");
    assert_eq!(each(&plan, commands), [["one"]]);
    assert_warns(&plan, 4, "only the first span");
}
