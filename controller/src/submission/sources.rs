//! Reads the requests that are not plans: a lone step, a round of drafting, a review, and a trial of the
//! base.

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use remuda_common::config::WorkspaceConfig;
use remuda_common::limits::is_identifier;
use remuda_proto::v1 as pb;

use super::error::invalid;
use super::{Submission, SubmitError};
use crate::model::{Purpose, Session, StepSpec, StepState, Task};
use crate::prompt::{self, Exchange};

const TITLE_CHARS: usize = 100;
const GOAL_BYTES: usize = 64 * 1024;
const MAX_EXCHANGES: usize = 50;

/// The start of the first line that says something.
pub(super) fn title_of(text: &str) -> String {
    let line = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with("```"))
        .unwrap_or_default();
    line.chars().map(|c| if c.is_control() { ' ' } else { c }).take(TITLE_CHARS).collect()
}

/// A prompt's fenced shell blocks or, with none, the prompt itself.
fn script_of(prompt: &str) -> String {
    let mut script = String::new();
    let mut inside = false;
    for event in Parser::new(prompt) {
        match event {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(tag))) => {
                inside = matches!(tag.trim(), "sh" | "bash" | "shell")
            }
            Event::End(TagEnd::CodeBlock) => inside = false,
            Event::Text(text) if inside => script += &text,
            _ => {}
        }
    }
    if script.is_empty() { prompt.to_owned() } else { script }
}

impl Submission<'_> {
    pub(super) async fn read_step(
        &mut self,
        step: pb::StepSource,
        options: &pb::RunOptions,
    ) -> Result<(), SubmitError> {
        if step.prompt.trim().is_empty() {
            return Err(invalid("step.prompt", "is empty; say what the agent should do"));
        }
        if !step.output_schema.is_empty() {
            let schema = serde_json::from_str::<serde_json::Value>(&step.output_schema);
            let schema =
                schema.map_err(|error| invalid("step.output_schema", format!("is not JSON: {error}")))?;
            if !schema.is_object() && !schema.is_boolean() {
                return Err(invalid("step.output_schema", "must be a JSON Schema, which is an object"));
            }
        }
        let session = self.session(&step.session_id).await?;
        // A request that names no provider goes to the session's own.
        if options.providers.is_empty()
            && let Some(binding) = session.as_ref().and_then(|session| session.binding.clone())
        {
            self.image.spec.options.pool = vec![binding];
        }
        self.add_pool()?;
        let title = title_of(&step.prompt);
        let script = if self.image.spec.options.pool.iter().any(|name| self.catalogue.is_shell(name)) {
            script_of(&step.prompt)
        } else {
            String::new()
        };
        let spec = StepSpec {
            id: "1".to_owned(),
            title: title.clone(),
            script: self.keep_if_given(script).await?,
            text: self.keep(step.prompt).await?,
            ..StepSpec::default()
        };
        self.image.spec.title = title;
        self.image.spec.purpose = Purpose::Step {
            system_prompt: self.keep_if_given(step.system_prompt).await?,
            output_schema: self.keep_if_given(step.output_schema).await?,
        };
        self.image.steps.push((spec, StepState { session, ..StepState::default() }));
        Ok(())
    }

    /// On a fleet a session must be one of the project's. A local user may also resume their own.
    async fn session(&self, id: &str) -> Result<Option<Session>, SubmitError> {
        if id.is_empty() {
            return Ok(None);
        }
        if !is_identifier(id) {
            return Err(invalid("step.session_id", "is not a session's id"));
        }
        match self.service.store.session(&self.image.spec.project, id).await? {
            Some(known) => Ok(Some(Session { required: true, ..known })),
            None if self.service.is_local => {
                Ok(Some(Session { id: id.to_owned(), node: None, binding: None, required: true }))
            }
            None => Err(invalid(
                "step.session_id",
                format!("is not a session of project `{}`", self.image.spec.project),
            )),
        }
    }

    pub(super) async fn read_draft(&mut self, source: pb::DraftSource) -> Result<(), SubmitError> {
        if source.goal.trim().is_empty() || source.goal.len() > GOAL_BYTES {
            return Err(invalid("draft.goal", "must say, in up to 64 KiB, what the plan is for"));
        }
        if source.exchanges.len() > MAX_EXCHANGES {
            return Err(invalid("draft.exchanges", format!("may hold at most {MAX_EXCHANGES} rounds")));
        }
        let exchanges = source.exchanges.into_iter().map(|exchange| match exchange.prompt {
            Some(pb::draft_exchange::Prompt::Question(question)) => {
                Ok(Exchange::Question { question, answer: exchange.reply })
            }
            Some(pb::draft_exchange::Prompt::Plan(plan)) => {
                Ok(Exchange::Draft { plan, feedback: exchange.reply })
            }
            None => Err(invalid("draft.exchanges", "each need a question or a plan")),
        });
        let text = prompt::draft_prompt(
            &self.image.spec.options.prompts,
            &source.goal,
            &exchanges.collect::<Result<Vec<_>, _>>()?,
        );
        let title = format!("Draft a plan: {}", title_of(&source.goal));
        let step = StepSpec {
            id: "1".to_owned(),
            title: title.clone(),
            task: Task::Draft,
            text: self.keep(text).await?,
            ..StepSpec::default()
        };
        let spec = &mut self.image.spec;
        spec.title = title;
        spec.purpose = Purpose::Draft;
        // It only reads, so there is nothing to build, check or review.
        spec.options.checks.clear();
        spec.options.final_check = None;
        spec.options.review = None;
        spec.options.workspace = WorkspaceConfig { detect: Some(false), ..WorkspaceConfig::default() };
        self.image.steps.push((step, StepState::default()));
        Ok(())
    }

    pub(super) fn read_base_only(&mut self) {
        let spec = &mut self.image.spec;
        spec.title = "Try the set-up and the checks".to_owned();
        spec.purpose = Purpose::Base;
        spec.options.require_passing_base = true;
        spec.options.review = None;
        spec.options.push = false;
    }

    pub(super) fn read_review(&mut self) -> Result<(), SubmitError> {
        let spec = &mut self.image.spec;
        let Some(review) = spec.options.review.as_ref().filter(|review| review.against_commit.is_some())
        else {
            return Err(invalid("options.review.against_commit", "is needed for a review with no plan"));
        };
        spec.title = format!("Review against {}", review.against_branch);
        spec.purpose = Purpose::Review;
        Ok(())
    }
}
