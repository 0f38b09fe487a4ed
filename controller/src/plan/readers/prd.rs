//! Ralph's `prd.json`: stories, done one at a time by priority.

use std::collections::{BTreeSet, HashMap};

use remuda_common::limits;
use remuda_common::marks::stories::{self, Object, Unreadable};
use remuda_common::marks::{Mark, range_in};
use serde_json::Value;

use super::Reader;
use crate::plan::acceptance::{self, Span};
use crate::plan::input::Input;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, fingerprint, one_line, sequence};

pub(super) const READER: Reader = Reader { name: "prd", documents: &[], recognises, read };

const SHAPE: &str =
    r#"write {"userStories": [{"id": "US-001", "title": "…", "priority": 1, "passes": false}]}"#;

/// Under which a story may list the ids of those that it needs.
const DEPENDENCY_KEYS: [&str; 3] = ["dependsOn", "dependencies", "blockedBy"];
const PRIORITY_WORDS: [&str; 4] = ["critical", "high", "medium", "low"];

fn recognises(input: &Input<'_>) -> bool {
    let text = input.saved.trim_start();
    let first = text.strip_prefix('[').map_or(text, str::trim_start);
    let opens_an_object =
        first.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}']));
    opens_an_object || (input.options.file_name.to_lowercase().ends_with(".json") && !text.starts_with('#'))
}

fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let found = stories::read(input.saved).map_err(|fault| refusal(input, &fault))?;
    if found.stories.is_empty() {
        return Err(PlanError::whole(format!("`userStories` is empty; {SHAPE}")));
    }
    if let Some((_, excess)) = found.stories.get(limits::PLAN_STEPS) {
        return Err(PlanError::too_many_steps(line_of(input, excess.text)));
    }
    let mut ranked = Vec::new();
    for (mark, story) in &found.stories {
        ranked.push((priority(input, story)?, story, read_story(input, mark, story, warnings)?));
    }
    if ranked.iter().any(|(priority, ..)| priority.is_some()) {
        for (.., step) in ranked.iter().filter(|(priority, ..)| priority.is_none()) {
            warnings.add(step.line, "this story has no `priority`, so it runs after those that have one");
        }
    }
    ranked.sort_by(|(a, ..), (b, ..)| a.unwrap_or(f64::INFINITY).total_cmp(&b.unwrap_or(f64::INFINITY)));
    let places = places(input, &ranked.iter().map(|(_, story, _)| *story).collect::<Vec<_>>(), warnings)?;
    let mut placed: Vec<_> = places.into_iter().zip(ranked).collect();
    placed.sort_by_key(|&(place, _)| place);
    let ranked: Vec<_> = placed.into_iter().map(|(_, entry)| entry).collect();
    let ids = ranked.iter().map(|(_, story, _)| story.scalar("id").unwrap_or_default()).collect();
    let steps = ranked.into_iter().map(|(.., step)| step).collect();
    let mut plan = sequence::plan(input, steps, &[], warnings)?;
    sequence::use_own_ids(&mut plan, ids);

    let project = &found.project;
    plan.title = one_line(
        &["project", "name", "title"].iter().find_map(|key| project.scalar(key)).unwrap_or_default(),
    );
    let description = project.scalar("description").unwrap_or_default();
    let list = stories::LIST_KEYS.into_iter().find(|key| project.get(key).is_some());
    let shown: Vec<_> = ["project", "description", "branchName"].into_iter().chain(list).collect();
    plan.context = format!("{description}\n{}", other_keys(project, &shown)).trim().to_owned();
    if let Some((name, json)) = project.scalar("branchName").zip(project.get("branchName")) {
        let message =
            format!("`branchName` does not name the run's branch; `--branch {}` does", one_line(&name));
        warnings.add(line_of(input, json), message);
    }
    plan.reading.summary = "a step for each story, by priority and after those that it depends on";
    Ok(plan)
}

/// When each story runs: as soon as its priority allows, once those that it depends on have.
fn places(
    input: &Input<'_>,
    stories: &[&Object<'_>],
    warnings: &mut Warnings,
) -> Result<Vec<usize>, PlanError> {
    let by_id: HashMap<_, _> =
        stories.iter().enumerate().filter_map(|(at, story)| Some((story.scalar("id")?, at))).collect();
    let mut waits_for = vec![0; stories.len()];
    let mut dependants = vec![Vec::new(); stories.len()];
    for (at, story) in stories.iter().enumerate() {
        for id in dependencies(story) {
            if let Some(&earlier) = by_id.get(&id) {
                waits_for[at] += 1;
                dependants[earlier].push(at);
            } else {
                let message = format!("this story depends on `{}`, which is no story's `id`", one_line(&id));
                warnings.add(line_of(input, story.text), message);
            }
        }
    }
    let mut ready: BTreeSet<_> = (0..stories.len()).filter(|&at| waits_for[at] == 0).collect();
    let mut places = vec![0; stories.len()];
    for place in 0..stories.len() {
        let Some(next) = ready.pop_first() else { break };
        places[next] = place;
        for &later in &dependants[next] {
            waits_for[later] -= 1;
            ready.extend((waits_for[later] == 0).then_some(later));
        }
    }
    match waits_for.iter().position(|&count| count > 0) {
        Some(stuck) => Err(PlanError::at(
            line_of(input, stories[stuck].text),
            "this story's dependencies lead to a cycle, so it could never start; remove one of them",
        )),
        None => Ok(places),
    }
}

fn dependencies(story: &Object<'_>) -> Vec<String> {
    let values = DEPENDENCY_KEYS.iter().filter_map(|key| serde_json::from_str(story.get(key)?).ok());
    let listed = values.flat_map(|value| match value {
        Value::Array(items) => items,
        one => vec![one],
    });
    let id = |value| match value {
        Value::String(text) => Some(text.trim().to_owned()).filter(|id| !id.is_empty()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    listed.filter_map(id).collect()
}

/// The line of `json`, which is a slice of the file.
fn line_of(input: &Input<'_>, json: &str) -> u32 {
    input.number(input.line_of(range_in(input.saved, json).start))
}

fn refusal(input: &Input<'_>, fault: &Unreadable<'_>) -> PlanError {
    match fault {
        Unreadable::NotJson(error) => {
            let cause = error.to_string();
            let cause = one_line(cause.rsplit_once(" at line ").map_or(&cause, |(cause, _)| cause));
            let fix = if input.saved.trim_start().starts_with("```") {
                "remove the code fence"
            } else if !recognises(input) {
                "leave out --format if the plan is Markdown"
            } else {
                "correct it, and remove any comment or trailing comma"
            };
            let line = input.number(error.line().clamp(1, input.source.lines.len()) - 1);
            PlanError::at(
                line,
                format!("this is not valid JSON ({cause}, at column {}); {fix}", error.column()),
            )
        }
        Unreadable::NoStories => PlanError::whole(format!("this JSON has no list of `userStories`; {SHAPE}")),
        Unreadable::NotAStory(json) => {
            PlanError::at(line_of(input, json), format!("this story is not an object; {SHAPE}"))
        }
    }
}

fn priority(input: &Input<'_>, story: &Object<'_>) -> Result<Option<f64>, PlanError> {
    let Some(json) = story.get("priority").filter(|&json| json != "null") else { return Ok(None) };
    let text = story.scalar("priority").unwrap_or_default().to_lowercase();
    let by_word =
        PRIORITY_WORDS.iter().zip(0u8..).find(|(word, _)| **word == text).map(|(_, rank)| rank.into());
    let number = by_word.or(text.trim_start_matches('p').parse::<f64>().ok());
    number.filter(|number| number.is_finite()).map(Some).ok_or_else(|| {
        let message = format!("`priority` is {}; write a number, where 1 goes first", one_line(json));
        PlanError::at(line_of(input, json), message)
    })
}

fn read_story(
    input: &Input<'_>,
    mark: &Mark,
    story: &Object<'_>,
    warnings: &mut Warnings,
) -> Result<PlanStep, PlanError> {
    let line = line_of(input, story.text);
    let status = story.scalar("status").unwrap_or_default().to_lowercase();
    let done = match story.flag() {
        Some("true") => true,
        Some("false" | "null") => false,
        Some(json) => {
            let message = format!("`passes` is {}; write true or false, without quotes", one_line(json));
            return Err(PlanError::at(line_of(input, json), message));
        }
        None if !status.is_empty() => ["done", "complete", "completed", "passed"].contains(&status.as_str()),
        None => {
            warnings.add(line, "this story has no `passes`, so it runs even if it was done before");
            false
        }
    };
    let skipped = story.flag().is_none() && ["cancelled", "canceled", "skipped"].contains(&status.as_str());
    let description = story.get("description").map(as_text).unwrap_or_default();
    let title = story.scalar("title").or_else(|| story.scalar("name")).unwrap_or_else(|| description.clone());
    if title.trim().is_empty() {
        return Err(PlanError::at(line, "this story has no `title` or `description`; say what it asks for"));
    }
    let criteria = story.get("acceptanceCriteria").map(as_text).unwrap_or_default();
    let spans = criteria.lines().flat_map(acceptance::spans_in).filter(|text| Span::is_acceptance(text));
    let spans: Vec<_> = spans.map(|text| Span { line, text: text.to_owned() }).collect();
    let mut step = PlanStep {
        title: one_line(&title),
        line,
        text: format!("{title}\n\n{description}\n{}", headed("Acceptance criteria", &criteria)),
        checks: acceptance::every_check(&spans, warnings),
        done,
        skipped,
        ..PlanStep::default()
    };
    // Agents add notes as they go, which must not make a finished story a new one.
    step.fingerprint = fingerprint::of_text(&step.text, &step.checks);
    let shown = ["id", "title", "description", "acceptanceCriteria", "priority", "passes"];
    step.text = format!("{}{}", step.text, other_keys(story, &shown)).trim().to_owned();
    sequence::add_marks(&mut step, (!done && !skipped).then(|| mark.clone()));
    Ok(step)
}

/// Whatever else an object says, such as `notes`, for the agent to read.
fn other_keys(object: &Object<'_>, shown: &[&str]) -> String {
    let others =
        object.entries.iter().filter(|(key, _)| !shown.iter().any(|name| stories::is_key(key, name)));
    others.map(|(key, value)| headed(key, &as_text(value.get()))).collect()
}

fn headed(heading: &str, text: &str) -> String {
    if text.trim().is_empty() { String::new() } else { format!("\n{heading}:\n{text}\n") }
}

/// A string as it reads, a list as bullets, and anything else as the JSON that it is.
fn as_text(json: &str) -> String {
    let item =
        |value: &Value| value.as_str().map_or_else(|| format!("- {value}"), |text| format!("- {text}"));
    match serde_json::from_str(json) {
        Ok(Value::Null) => String::new(),
        Ok(Value::String(text)) => text,
        Ok(Value::Array(items)) => items.iter().map(item).collect::<Vec<_>>().join("\n"),
        _ => json.to_owned(),
    }
}
