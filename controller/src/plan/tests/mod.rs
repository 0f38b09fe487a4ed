mod cursor;
mod kiro;
mod outline;
mod phases;
mod prd;
mod prose;
mod robustness;
mod samples;
mod tasks;

use super::*;

const OUTLINE: &str = r#"# Importer

Import the café's CSV files.

## Parts
- write the CSV reader `accept: cargo test csv`
    - keep quoted fields
- write the schema `accept-file: db/schema.sql`

Use the existing error type.
## Release
1. update the changelog
    ```ralph-task
    {"id": "notes", "after": []}
    ```
2. publish `accept: ./smoke.sh` [approval]
"#;

const TASKS: &str = "# CSV import

Read the café's files.

## Validation Commands
- `cargo test`

### Task 1: Reader
- [x] parse quoted fields

### Task 2a: Errors
- [x] define the error type
    - [ ] report line numbers
";

fn try_bytes(source: &[u8]) -> Result<Plan, PlanError> {
    parse(source, &Options { file_name: "plans/my plan.md".to_owned(), validation_commands: true })
}

fn plan(text: &str) -> Plan {
    try_bytes(text.as_bytes()).unwrap()
}

#[track_caller]
fn assert_refused(text: &str, line: u32, cause: &str) {
    let error = try_bytes(text.as_bytes()).unwrap_err();
    assert!(error.line == Some(line) && error.message.contains(cause), "{error:?}");
}

#[track_caller]
fn assert_warns(plan: &Plan, line: u32, words: &str) {
    let found = plan.warnings.iter().any(|warning| warning.line == line && warning.message.contains(words));
    assert!(found, "{:#?}", plan.warnings);
}

fn each<'a, T>(plan: &'a Plan, field: impl Fn(&'a PlanStep) -> T) -> Vec<T> {
    plan.steps.iter().map(field).collect()
}

fn commands(step: &PlanStep) -> Vec<&str> {
    step.checks.iter().map(Check::text).collect()
}

fn try_with(text: &str, choices: &Choices) -> Result<Plan, PlanError> {
    parse_with(text.as_bytes(), &Options::default(), choices)
}

fn try_at(path: &str, text: &str) -> Result<Plan, PlanError> {
    parse(text.as_bytes(), &Options { file_name: path.to_owned(), validation_commands: true })
}

fn as_format(format: &str) -> Choices {
    Choices { format: format.to_owned(), ..Choices::default() }
}

fn titles(plan: &Plan) -> Vec<&str> {
    each(plan, |step| step.title.as_str())
}

fn ids(plan: &Plan) -> Vec<&str> {
    each(plan, |step| step.id.as_str())
}

fn doubted_lines(plan: &Plan) -> Vec<u32> {
    plan.reading.doubts.iter().map(|doubt| doubt.line).collect()
}

/// `text` once the step at `position` has set its marks.
fn marked(text: &str, plan: &Plan, position: usize) -> String {
    remuda_common::marks::set(text, &plan.steps[position].tick.as_ref().unwrap().marks)
}
