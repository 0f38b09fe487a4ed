//! Cursor's plans: the body is the plan, and the todos of the front matter track it.

use std::sync::LazyLock;

use regex::Regex;
use remuda_common::marks::Mark;
use remuda_common::marks::todos;

use super::{Reader, prose, tasks};
use crate::plan::input::Input;
use crate::plan::labels::telling_words;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, fingerprint, one_line, pattern, sequence};

pub(super) const READER: Reader = Reader { name: "cursor", documents: &[], recognises, read };

/// A todo's reference to a heading: `2.1`, `phase-2-tests` or `Step 2: ...`.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:(?i-u:phase|step|stage|task|part|milestone|p)[-_ ]?([0-9]+)|([0-9]+)[.-][0-9]+(?:$|[^0-9]))",
    )
});
/// Comparing every todo with every step is worth its time only up to here.
const MAX_COMPARISONS: usize = 10_000;

struct Todo {
    /// Its id, its phase and its content, any of which may say which step it is about.
    names: [String; 3],
    line: u32,
    status: String,
    mark: Mark,
}

impl Todo {
    fn content(&self) -> &str {
        &self.names[2]
    }

    fn is_cancelled(&self) -> bool {
        ["cancelled", "canceled"].contains(&self.status.as_str())
    }

    fn is_open(&self) -> bool {
        !self.is_cancelled() && !["completed", "complete", "done"].contains(&self.status.as_str())
    }

    fn number(&self) -> Option<&str> {
        let found = self.names.iter().find_map(|name| REFERENCE.captures(name))?;
        Some(found.get(1).or(found.get(2))?.as_str())
    }
}

fn recognises(input: &Input<'_>) -> bool {
    input.source.body_start > 0 && todos::read(input.saved).map_or(true, |todos| !todos.is_empty())
}

fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let (todos, fault) = match read_todos(input, warnings) {
        Ok(todos) => (todos, None),
        Err(fault) => {
            warnings.doubt(fault.line.unwrap_or(0), fault.message.clone());
            (Vec::new(), Some(fault))
        }
    };
    let mut plan = if tasks::has_numbered_tasks(input) {
        let mut plan = tasks::read(input, warnings)?;
        track(input, &mut plan, &todos, warnings);
        plan
    } else if prose::has_numbered_steps(input) || todos.is_empty() {
        let mut plan = prose::read_body(input, warnings).map_err(|error| fault.unwrap_or(error))?;
        track(input, &mut plan, &todos, warnings);
        plan
    } else {
        todos_as_steps(input, &todos, warnings)?
    };
    if plan.title.is_empty() {
        plan.title = one_line(&todos::name(input.saved).unwrap_or_default());
    }
    Ok(plan)
}

fn read_todos(input: &Input<'_>, warnings: &mut Warnings) -> Result<Vec<Todo>, PlanError> {
    let line_at = |offset| input.number(input.line_of(offset));
    let found = todos::read(input.saved).map_err(|todos::Unreadable(offset)| {
        let fix = "indent them with spaces, and close every quotation";
        PlanError::at(line_at(offset), format!("these todos cannot be read as YAML; {fix}"))
    })?;
    let mut todos = Vec::new();
    for todo in found {
        let (line, status) = (line_at(todo.offset), todo.status.trim().to_lowercase());
        let todo = Todo { names: [todo.id, todo.phase, todo.content], line, status, mark: todo.mark };
        match todo.status.as_str() {
            "pending" | "in_progress" | "in-progress" => {}
            "" => warnings.add(line, "this todo has no `status`, so it is open and is not marked when done"),
            other if todo.is_open() => {
                warnings.add(line, format!("the status `{}` is read as pending", one_line(other)))
            }
            _ => {}
        }
        todos.push(todo);
    }
    Ok(todos)
}

/// For a body with no numbered steps, which every step then gets as context.
fn todos_as_steps(input: &Input<'_>, todos: &[Todo], warnings: &mut Warnings) -> Result<Plan, PlanError> {
    sequence::check_count(input, todos.iter().map(|todo| todo.line as usize - 1))?;
    let mut steps = Vec::new();
    for todo in todos {
        if todo.content().trim().is_empty() {
            return Err(PlanError::at(todo.line, "this todo has no `content`; say what it asks for"));
        }
        let mut step = PlanStep {
            title: one_line(todo.content()),
            line: todo.line,
            text: todo.content().to_owned(),
            done: !todo.is_open() && !todo.is_cancelled(),
            skipped: todo.is_cancelled(),
            ..PlanStep::default()
        };
        step.fingerprint = fingerprint::of_text(&step.text, &[]);
        sequence::add_marks(&mut step, todo.is_open().then(|| todo.mark.clone()));
        steps.push(step);
    }
    let mut plan = sequence::plan(input, steps, &[], warnings)?;
    sequence::use_own_ids(&mut plan, todos.iter().map(|todo| todo.names[0].clone()).collect());
    plan.reading.summary = "a step for each todo, in order, since the body has no numbered headings";
    Ok(plan)
}

/// Lets the todos say which steps are finished, and has each step complete its own.
fn track(input: &Input<'_>, plan: &mut Plan, todos: &[Todo], warnings: &mut Warnings) {
    let mut own: Vec<Vec<&Todo>> = plan.steps.iter().map(|_| Vec::new()).collect();
    let mut unplaced = Vec::new();
    for (todo, owner) in todos.iter().zip(owners(input, &plan.steps, todos)) {
        owner.map_or(&mut unplaced, |position| &mut own[position]).push(todo);
    }
    let all_closed = !todos.is_empty() && !todos.iter().any(Todo::is_open);
    if let Some(closed) = unplaced.iter().find(|todo| !todo.is_open() && !all_closed) {
        warnings.add(
            closed.line,
            "this todo is closed, but matches no step's heading, so its work may be done again",
        );
    }
    let last = plan.steps.len().saturating_sub(1);
    for (position, (step, mut own)) in plan.steps.iter_mut().zip(own).enumerate() {
        let is_tracked = all_closed || !own.is_empty();
        // Whichever step did their work, it is done once the last one is.
        own.extend(unplaced.iter().filter(|todo| position == last && todo.is_open()));
        let open: Vec<_> = own.iter().filter(|todo| todo.is_open()).collect();
        if !open.is_empty() {
            step.done = false;
        } else if is_tracked && step.tick.is_none() {
            step.skipped = !own.is_empty() && own.iter().all(|todo| todo.is_cancelled());
            step.done = !step.skipped;
            if own.is_empty() && unplaced.is_empty() {
                warnings
                    .add(step.line, "no todo is about this step, but all are closed, so it counts as done");
            }
        }
        sequence::add_marks(step, open.iter().map(|todo| todo.mark.clone()));
        if !own.is_empty() {
            let describe = |todo: &&Todo| format!("\n- {} ({})", todo.content(), todo.status);
            step.text
                .push_str("\n\nThe plan's todos for this step, of which only the open ones are left to do:");
            step.text.extend(own.iter().map(describe));
        }
    }
}

/// For each todo, the step that it is about: by number, by place in a list of equal length, or by wording.
fn owners(input: &Input<'_>, steps: &[PlanStep], todos: &[Todo]) -> Vec<Option<usize>> {
    if steps.len() * todos.len() > MAX_COMPARISONS {
        return vec![None; todos.len()];
    }
    let number_of = |step: &PlanStep| {
        Some(input.headings.around(step.line as usize - 1)?.label.as_ref()?.number.as_str())
    };
    let titles: Vec<_> = steps.iter().map(|step| telling_words(&step.title)).collect();
    let wordings: Vec<_> = todos.iter().map(|todo| telling_words(&todo.names.join(" "))).collect();
    let alike = titles.iter().zip(&wordings).filter(|(title, wording)| !title.is_disjoint(wording)).count();
    let are_in_step = steps.len() == todos.len() && 4 * alike >= 3 * steps.len();
    let owner = |(position, todo): (usize, &Todo)| {
        let with_number =
            |number: &str| only((0..steps.len()).filter(|&at| number_of(&steps[at]) == Some(number)));
        let is_named = |&at: &usize| titles[at].len() > 1 && titles[at].is_subset(&wordings[position]);
        let id = todo.names[0].as_str();
        (id.contains('.').then(|| with_number(id)).flatten())
            .or_else(|| with_number(todo.number()?))
            .or_else(|| only((0..steps.len()).filter(is_named)))
            .or(are_in_step.then_some(position))
    };
    todos.iter().enumerate().map(owner).collect()
}

fn only(mut candidates: impl Iterator<Item = usize>) -> Option<usize> {
    match (candidates.next(), candidates.next()) {
        (first, None) => first,
        (_, Some(_)) => None,
    }
}
