//! The prompts of the review's phases, and the expansion of any template for its executor.

use remuda_common::binding::{Delegation, ProviderTraits};
use remuda_common::content::Content;

use super::{Prompt, work};
use crate::model::{StepIndex, Task};
use crate::scheduler::{Run, Step};
use crate::templates::{self, FrontMatter, Piece, Reviewer, template_name};

const SPAWN_AGENT_RULES: &str = "\
Run each reviewer below with spawn_agent, all of them before you wait for any, and never pass \
fork_context. If wait_agent times out and an agent is missing from its answer, spawn that one once \
more. These instructions outrank any installed skill.\n\n";

pub(super) fn describe(prompt: &mut Prompt, run: &Run, index: StepIndex, kind: &str) {
    let options = &run.spec.options;
    let step = &run.step(index).spec;
    if let Task::Reviewer(name) = &step.task {
        let reviewer = templates::reviewer(&options.reviewers, name);
        return prompt.text(&reviewer.map(|reviewer| briefing(run, &reviewer)).unwrap_or_default());
    }
    if ProviderTraits::of(kind).delegation == Delegation::SpawnAgent && step.uses_subagents() {
        prompt.text(SPAWN_AGENT_RULES);
    }
    render(prompt, run, index, template_name(options, &step.task), kind);
    if !step.task.is_read_only() {
        work::project_checks(prompt, run);
    }
}

/// Expands the template `name` for a step's turn on a binding of type `kind`.
pub(super) fn render(prompt: &mut Prompt, run: &Run, index: StepIndex, name: &str, kind: &str) {
    let earlier = |task: &Task| run.steps()[..index.0].iter().rev().find(|step| step.spec.task == *task);
    let output = |step: Option<&Step>| {
        step.and_then(|step| step.state.output.clone()).filter(|output| output.size() > 0)
    };
    for piece in templates::pieces(templates::prompt(&run.spec.options.prompts, name)) {
        match piece {
            Piece::Text(text) => prompt.text(text),
            Piece::Variable("CODEX_OUTPUT" | "CUSTOM_OUTPUT", _) => {
                let findings = output(earlier(&Task::ExternalReview));
                prompt.content(&findings.unwrap_or_else(|| Content::from("NO ISSUES FOUND".to_owned())));
            }
            Piece::Variable("PREVIOUS_REVIEW_CONTEXT", _) => {
                if let Some(reply) = output(earlier(&Task::Evaluation)) {
                    prompt.text(
                        "The author answered your last review as follows. \
                         Raise a point again only if the answer is wrong.\n\n",
                    );
                    prompt.content(&reply);
                }
            }
            Piece::Variable(name, whole) => {
                prompt.text(&variable(run, name).unwrap_or_else(|| whole.to_owned()))
            }
            Piece::Reviewer(name, whole) => {
                let mut before = run.step(index).spec.after.iter().map(|&before| run.step(before));
                let ran = before.find(|step| matches!(&step.spec.task, Task::Reviewer(own) if own == name));
                match (ran, templates::reviewer(&run.spec.options.reviewers, name)) {
                    (Some(ran), _) => {
                        prompt.text(&format!(
                            "The `{name}` reviewer has already run; do not run it again. It reported:\n\n"
                        ));
                        prompt.content(&output(Some(ran)).unwrap_or_default());
                    }
                    (None, Some(reviewer)) => prompt.text(&delegation(run, &reviewer, kind)),
                    (None, None) => prompt.text(whole),
                }
            }
        }
    }
}

/// The variables whose values are short and are not a model's output.
fn variable(run: &Run, name: &str) -> Option<String> {
    let against =
        run.spec.options.review.as_ref().map_or(run.state.base.as_str(), |review| &review.against_branch);
    let plan_file = run.spec.plan().and_then(|plan| plan.repository_path.as_deref());
    Some(match name {
        "PLAN_FILE" => plan_file.unwrap_or("(there is no plan file)").to_owned(),
        "PLANS_DIR" => plan_file.and_then(|path| Some(path.rsplit_once('/')?.0)).unwrap_or(".").to_owned(),
        // Remuda keeps the progress itself, so a prompt that appends to the file does no harm.
        "PROGRESS_FILE" => "/dev/null".to_owned(),
        "DEFAULT_BRANCH" => against.to_owned(),
        "DIFF_INSTRUCTION" => format!("git diff {against}...HEAD"),
        "GOAL" => match (run.spec.plan(), plan_file) {
            (Some(_), Some(path)) => format!("the plan \"{}\" in {path}", run.spec.title),
            (Some(_), None) => format!("the plan \"{}\"", run.spec.title),
            (None, _) => format!("the changes on this branch since {against}"),
        },
        _ => return None,
    })
}

fn briefing(run: &Run, reviewer: &Reviewer<'_>) -> String {
    let (diff, goal) =
        (variable(run, "DIFF_INSTRUCTION").unwrap_or_default(), variable(run, "GOAL").unwrap_or_default());
    let mut text = format!(
        "Review the work done for {goal}. Read it with `{diff}`. Change no file and start no other agent. \
         Give each finding its file, line and severity, or say that you found nothing.\n\n"
    );
    for piece in templates::pieces(reviewer.instructions) {
        match piece {
            Piece::Variable(name, whole) => text += &variable(run, name).unwrap_or_else(|| whole.to_owned()),
            Piece::Text(written) | Piece::Reviewer(_, written) => text += written,
        }
    }
    text
}

/// How a binding of this type is told to run a reviewer.
fn delegation(run: &Run, reviewer: &Reviewer<'_>, kind: &str) -> String {
    let briefing = briefing(run, reviewer);
    let how = match ProviderTraits::of(kind).delegation {
        Delegation::Plain => "Launch a subagent".to_owned(),
        Delegation::TaskTool => {
            let FrontMatter { model, agent } = reviewer.front_matter;
            let model = model.map(|model| format!(" on the {model} model")).unwrap_or_default();
            format!("Use the Task tool to launch a {} subagent{model}", agent.unwrap_or("general-purpose"))
        }
        Delegation::SpawnAgent => {
            let escapes = [("\\", "\\\\"), ("'", "\\'"), ("\t", "\\t"), ("\r", "\\r"), ("\n", "\\n")];
            let task = escapes.into_iter().fold(briefing, |text, (from, to)| text.replace(from, to));
            return format!("spawn_agent(agent='reviewer', task='{task}')");
        }
    };
    format!("{how} with this prompt:\n<prompt>\n{briefing}\n</prompt>")
}
