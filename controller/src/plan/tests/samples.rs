//! Other people's plans, which are read where they are.

#![allow(clippy::disallowed_methods, reason = "the samples are files")]

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::*;

fn own_folder() -> PathBuf {
    std::env::var_os("REMUDA_TEST_PLANS").expect("set REMUDA_TEST_PLANS").into()
}

fn beside(name: &str) -> PathBuf {
    own_folder().with_file_name(name)
}

/// The name, the text and the entry in `expected.json` of each plan that has one.
fn labelled(folder: &Path) -> Vec<(String, String, Value)> {
    let expected: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    assert!(!expected.is_empty());
    let with_text = |(name, entry): (String, Value)| {
        let text = fs::read_to_string(folder.join(&name)).unwrap();
        (name, text, entry)
    };
    expected.into_iter().map(with_text).collect()
}

#[test]
#[ignore = "needs the sample plans"]
fn sample_plans_give_their_expected_steps() {
    for (name, text, expected) in labelled(&own_folder()).into_iter().chain(labelled(&beside("more-plans"))) {
        let plan = try_bytes(text.as_bytes()).unwrap_or_else(|error| panic!("{name}: {error:?}"));
        robustness::assert_saving_changes_nothing(&text);
        let format = match expected["format"].as_str().unwrap() {
            "ralphex" => Format::Tasks,
            "radioactive-ralph" => Format::Outline,
            _ => {
                assert!(!plan.warnings.is_empty(), "{name} is a guess, and must say so");
                assert!(["tasks", "outline"].contains(&plan.reading.name), "{name}");
                continue;
            }
        };
        let done = plan.steps.iter().filter(|step| step.done).count();
        assert_eq!((plan.format, plan.reading.name), (format, format.name()), "{name}");
        assert_eq!((doubted_lines(&plan), plan.reading_digest()), (vec![], String::new()), "{name}");
        assert_eq!(expected["title"], plan.title, "{name}");
        assert_eq!(expected["steps"], plan.steps.len(), "{name}");
        assert_eq!(expected["ticked"], done, "{name}");
        if format == Format::Tasks {
            let open: Vec<_> = (1..).zip(&plan.steps).filter(|(_, step)| step.tick.is_some()).collect();
            assert_eq!(expected["open"], open.len(), "{name}");
            assert_eq!(
                expected["first_open"].as_u64(),
                open.first().map(|&(position, _)| position),
                "{name}"
            );
            let gives_none = plan.warnings.iter().any(|warning| warning.message.contains("gives no check"));
            assert_eq!(
                expected["has_validation_commands"],
                !plan.validation.is_empty() || gives_none,
                "{name}"
            );
            assert!(plan.steps[0].checks.ends_with(&plan.validation), "{name}");
        }
    }
}

#[track_caller]
fn read_in_order(name: &str, text: &str) -> Plan {
    let plan = try_bytes(text.as_bytes()).unwrap_or_else(|error| panic!("{name}: {error:?}"));
    robustness::assert_saving_changes_nothing(text);
    assert_eq!(plan.reading.doubts, [], "{name}");
    for (position, step) in plan.steps.iter().enumerate() {
        assert_eq!(step.after, Vec::from_iter(position.checked_sub(1)), "{name}");
    }
    plan
}

#[test]
#[ignore = "needs the sample plans"]
fn sample_plans_of_other_tools_give_their_units_in_order() {
    for (name, text, expected) in labelled(&beside("tool-plans")) {
        let plan = read_in_order(&name, &text);
        let units = expected["units"].as_array().unwrap();
        assert_eq!(plan.steps.len(), units.len(), "{name}");
        for (step, unit) in plan.steps.iter().zip(units) {
            assert!(step.title.contains(unit["words"].as_str().unwrap()), "{name}: {}", step.title);
            assert_eq!(unit["done"], step.done, "{name}: {}", step.title);
        }
        for words in expected["not_steps"].as_array().unwrap().iter().filter_map(Value::as_str) {
            assert!(!plan.steps.iter().any(|step| step.text.contains(words)), "{name}: {words}");
        }
    }
}

#[test]
#[ignore = "needs the sample plans"]
fn sample_plans_without_labels_give_as_many_steps_as_they_mean() {
    for (name, format, count) in [
        ("kiro/tasks.md", "kiro", 6),
        ("cc-sdd/tasks.md", "kiro", 13),
        ("claude-plan-mode/pause-resume.md", "prose", 4),
        ("claude-plan-mode/update-start.md", "prose", 4),
        ("claude-plan-mode/web-audio-oscillator.md", "prose", 4),
        ("spec-kit-real/tasks.md", "spec-kit", 13),
        ("openspec/tasks.md", "openspec", 8),
        ("ralph/prd.json", "prd", 4),
    ] {
        let plan = read_in_order(name, &fs::read_to_string(beside("tool-plans").join(name)).unwrap());
        assert_eq!((plan.reading.name, plan.steps.len()), (format, count), "{name}");
        let keeps_its_runs = ["spec-kit", "openspec"].contains(&format);
        assert_eq!(plan.reading_digest().is_empty(), keeps_its_runs, "{name}");
    }
}
