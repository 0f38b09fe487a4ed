//! What the plan target in `.fuzz/` runs.

use std::collections::BTreeSet;

use remuda_common::{marks, text};

use crate::plan::{self, Choices, Options};

/// Any file is either refused in one printable line, or read as a sound graph of steps. Recording a step as
/// finished does not panic either. The file's length chooses the options, so that a plan is a seed as it is.
pub fn plans(file: &[u8]) {
    let options = Options { file_name: "tasks.md".to_owned(), validation_commands: true };
    let formats = plan::format_names();
    let named = formats[file.len() % formats.len()];
    for format in ["", named] {
        let is_even = file.len().is_multiple_of(2);
        let choices = Choices { format: format.to_owned(), optional: is_even, split_tasks: is_even };
        let plan = match plan::parse_with(file, &options, &choices) {
            Ok(plan) => plan,
            Err(error) => {
                assert!(!error.message.contains(char::is_control), "{:?}", error.message);
                continue;
            }
        };
        let ids: BTreeSet<_> = plan.steps.iter().map(|step| &step.id).collect();
        assert_eq!(ids.len(), plan.steps.len(), "two steps share an id");
        for (position, step) in plan.steps.iter().enumerate() {
            assert!(step.after.iter().all(|&other| other != position && other < plan.steps.len()));
            assert!(step.group < plan.groups.len());
            assert!(!step.title.contains(char::is_control), "{:?}", step.title);
        }
        let saved = text::decode(file).expect("it was read as text");
        if let Some(tick) = plan.steps.iter().find_map(|step| step.tick.as_ref()) {
            let marked = marks::set(&saved, &tick.marks);
            assert_eq!(marks::set(&marked, &tick.marks), marked, "a step is finished only once");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_reads_a_plain_plan_soundly() {
        for padding in 0..plan::format_names().len() {
            plans(format!("# Plan\n\n- [ ] 1. One\n- [ ] 2. Two\n{}", "\n".repeat(padding)).as_bytes());
        }
    }
}
