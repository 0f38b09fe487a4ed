use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

pub(super) fn assert_saving_changes_nothing(text: &str) {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let variants = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        text.replace('\n', " \t\n").into_bytes(),
        text.trim_end().as_bytes().to_vec(),
    ];
    for variant in variants {
        assert_eq!(try_bytes(&variant), try_bytes(text.as_bytes()));
    }
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    for text in [OUTLINE, TASKS] {
        assert_saving_changes_nothing(text);
        let tabbed = text.replace("    ", "\t").replace("- ", "-\t").replace("# ", "#\t");
        let meaning = |text: &str| {
            each(&plan(text), |step| {
                (step.id.clone(), step.after.clone(), step.done, step.fingerprint.clone())
            })
        };
        assert_eq!(meaning(&tabbed), meaning(text));
    }
}

#[test]
fn no_format_depends_on_how_its_spaces_were_typed() {
    let plans = [
        OUTLINE,
        TASKS,
        kiro::PLAN,
        phases::SPEC_KIT,
        phases::OPENSPEC,
        prose::PLAN,
        cursor::PLAN,
        prd::PLAN,
    ];
    for text in plans {
        assert_saving_changes_nothing(text);
        let meaning = |text: &str| {
            let plan = plan(text);
            let step =
                |step: &PlanStep| (step.id.clone(), step.title.clone(), step.done, step.fingerprint.clone());
            (plan.reading.name, each(&plan, step))
        };
        // YAML has its own rules for spaces.
        let (front, body) = text.split_at(text.find("\n---\n").unwrap_or(0));
        let spaces: &[&str] = if text == prd::PLAN { &[] } else { &["\t", "\u{a0}"] };
        for &space in spaces {
            let retyped = ["- ", "# ", "] "]
                .iter()
                .fold(body.to_owned(), |body, marker| body.replace(marker, &marker.replace(' ', space)));
            assert_eq!(meaning(&format!("{front}{retyped}")), meaning(text));
        }
    }
}

#[test]
fn a_format_can_be_named_and_a_wrong_one_is_refused_with_the_fix() {
    let forced = try_with(kiro::PLAN, &as_format("outline")).unwrap();
    assert_eq!((forced.reading.name, forced.format), ("outline", Format::Outline));
    assert!(try_with(TASKS, &as_format("kiro")).unwrap_err().message.contains("leave out --format"));
    assert!(try_with(TASKS, &as_format("kir")).unwrap_err().message.contains("cursor, kiro, openspec"));
}

#[test]
fn only_a_reading_that_can_differ_adds_to_the_work_digest() {
    for text in [OUTLINE, TASKS, phases::OPENSPEC] {
        assert_eq!(plan(text).reading_digest(), "");
    }
    let digest = |text, choices| try_with(text, &choices).unwrap().reading_digest();
    assert_eq!(digest(TASKS, as_format("tasks")), "");
    assert_ne!(digest(phases::OPENSPEC, as_format("outline")), "");
    let with_optional = Choices { optional: true, ..Choices::default() };
    assert_ne!(digest(kiro::PLAN, with_optional), digest(kiro::PLAN, Choices::default()));
}

#[test]
fn a_step_that_an_invisible_character_hides_is_doubted() {
    for invisible in ["\u{1b}[1;31m", "\u{200b}"] {
        let plan = plan(&phases::OPENSPEC.replace("## 2.", &format!("{invisible}## 2.")));
        assert_eq!(doubted_lines(&plan), [6]);
    }
}

#[test]
fn another_encoding_is_refused_with_its_line() {
    assert_eq!(try_bytes(b"# T\n- caf\xe9\n").unwrap_err().line, Some(2));
}

#[test]
fn limits_are_refused_by_name() {
    let bullets = |count| "- a\n".repeat(count);
    assert_eq!(plan(&format!("# T\n{}", bullets(10_000))).steps.len(), 10_000);
    assert_refused(&format!("# T\n{}", bullets(10_001)), 10_002, "10000 steps");
    assert_refused(&"### Task 1: a\n".repeat(10_001), 10_001, "10000 steps");
    assert_refused(&format!("# A\n{0}# B\n{0}", bullets(2000)), 2503, "dependencies");
    assert_refused(&format!("# T\n{}a\n", "- ".repeat(33)), 2, "32 deep");
    assert_refused(&format!("# T\n{}a\n", ">".repeat(500_000)), 2, "32 deep");
    assert_refused(&format!("# T\n- a `accept: {}`\n", "x".repeat(20_000)), 2, "16 KiB");
    assert!(try_bytes(&vec![b'a'; limits::PLAN_BYTES + 1]).unwrap_err().message.contains("8 MiB"));
}

#[test]
fn the_longest_chain_and_the_deepest_json_need_no_stack() {
    assert_eq!(plan(&format!("# T\n{}", "1. a\n".repeat(10_000))).steps[9_999].after, [9_998]);
    let deep = format!("# T\n- a\n  ```ralph-task\n  {{\"id\": {}}}\n  ```\n", "[".repeat(200_000));
    assert_refused(&deep, 4, "not valid");
}

#[test]
fn warnings_are_bounded() {
    let plan = plan(&format!("# T\n{}", "- git push\n".repeat(500)));
    assert_eq!(plan.warnings.len(), 101);
    assert_warns(&plan, 101, "400 more");
}

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "\n", "\n", "\n", "\n\n", "\r", " ", "  ", "\t", "\u{a0}", "# ", "## ", "### Task 1: ", "## Step 2",
    "- ", "\n- ", "\n1. ", "-", "> ", "[ ] ", "[x] ", "é", "word", "*", "`", "```", "~~~", "```sh\n",
    "\n  ```ralph-task\n  ", "{\"id\":\"a\"}", "\n  ```\n", "`accept: x`", "[approval]", "---\n", "===\n",
    "a: b", "<!--", "-->", "\\", "\n## Validation Commands\n", "[a]: b", "&amp;", "\u{1b}",
    "\n- [ ] 1. ", "\n- [-] 2. ", "\n  - [ ]* 1.1 ", "\n- [ ] T001 ", "\n### T002 ", "[P] ", "\n## Changes\n",
    "\n## Verification\n", "\n### 1. ", "\n**Step 2:** ", "\n## Build order\n", "\n### To-dos\n", "__", "**",
    "---\ntodos:\n- content: a\n  status: pending\n", "{\"userStories\":[{\"title\":\"a\"}]}", "\u{feff}",
];

fn repeatable() -> Config {
    Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(repeatable())]

    #[test]
    fn any_text_gives_a_sound_plan_or_a_one_line_error(
        pieces in prop::collection::vec(prop::sample::select(PIECES), 0..40),
        format in prop::sample::select(&["", "", "", "kiro", "spec-kit", "openspec", "prose", "cursor", "prd"][..]),
        split_tasks: bool,
    ) {
        match try_with(&pieces.concat(), &Choices { split_tasks, ..as_format(format) }) {
            Err(error) => prop_assert!(!error.message.contains(char::is_control)),
            Ok(plan) => {
                prop_assert!(!plan.steps.is_empty());
                for step in &plan.steps {
                    prop_assert!(step.group < plan.groups.len());
                    prop_assert!(step.after.iter().all(|&index| index < plan.steps.len()));
                    prop_assert!(step.title.chars().count() <= TITLE_CHARS);
                    prop_assert!(!step.title.contains(char::is_control));
                }
            }
        }
    }
}
