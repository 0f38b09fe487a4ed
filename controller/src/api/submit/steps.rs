//! A request's source as steps.

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use remuda_common::binding::SHELL;
use remuda_common::content::sha256;
use remuda_common::limits::{MESSAGE_BYTES, is_identifier};
use remuda_common::usage::Cap;
use remuda_proto::v1 as pb;
use tonic::Status;

use super::options::check_path;
use super::{Draft, check_key};
use crate::api::{invalid, violation};
use crate::model::{Group, PlanOrigin, Purpose, Session, StepSpec, StepState, StepStatus, Task};
use crate::plan::{self, Check, Format, PlanStep};
use crate::prompt::{self, Exchange};
use crate::scheduler::RunImage;

const TITLE_CHARS: usize = 100;
/// Eight steps' checks and paths must fit one assignment, twice: the prompt lists the checks too.
const STEP_WEIGHT: usize = MESSAGE_BYTES / 32;
const MAX_EXCHANGES: usize = 50;
const REQUIREMENTS: [&str; 3] = ["native_fanout", "resume", "append_system_prompt"];

fn title_of(text: &str) -> String {
    let line = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with("```"))
        .unwrap_or_default();
    line.chars().map(|c| if c.is_control() { ' ' } else { c }).take(TITLE_CHARS).collect()
}

/// A prompt's fenced shell blocks or, with none, the prompt itself.
fn script_of(prompt: &str) -> String {
    let (mut script, mut inside) = (String::new(), false);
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

impl Draft<'_> {
    fn is_shell(&self, name: &str) -> bool {
        self.catalogue.kind_of(name).as_deref() == Some(SHELL)
    }

    async fn keep_if_given(&self, text: String) -> Result<Option<remuda_common::content::Content>, Status> {
        Ok(if text.is_empty() { None } else { Some(self.keep(text).await?) })
    }

    /// `follows_session` says that the request names no provider, so a session's own is used.
    pub(super) async fn read_step(
        &mut self,
        step: pb::StepSource,
        follows_session: bool,
    ) -> Result<(), Status> {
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
        if let Some(binding) =
            session.as_ref().and_then(|session| session.binding.clone()).filter(|_| follows_session)
        {
            self.image.spec.options.pool = vec![binding];
        }
        self.add_pool()?;
        let title = title_of(&step.prompt);
        let script = if self.image.spec.options.pool.iter().any(|name| self.is_shell(name)) {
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
    async fn session(&self, id: &str) -> Result<Option<Session>, Status> {
        if id.is_empty() {
            return Ok(None);
        }
        if !is_identifier(id) {
            return Err(invalid("step.session_id", "is not a session's id"));
        }
        match self.api.store().session(&self.image.spec.project, id).await? {
            Some(known) => Ok(Some(Session { required: true, ..known })),
            None if self.api.is_local() => {
                Ok(Some(Session { id: id.to_owned(), node: None, binding: None, required: true }))
            }
            None => Err(invalid(
                "step.session_id",
                format!("is not a session of project `{}`", self.image.spec.project),
            )),
        }
    }

    pub(super) async fn read_draft(&mut self, source: pb::DraftSource) -> Result<(), Status> {
        if source.goal.trim().is_empty() || source.goal.len() > 64 * 1024 {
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
        (spec.title, spec.purpose) = (title, Purpose::Draft);
        // It only reads, so there is nothing to build, check or review.
        (spec.options.checks, spec.options.final_check, spec.options.review) = (Vec::new(), None, None);
        spec.options.workspace = Default::default();
        self.image.steps.push((step, StepState::default()));
        Ok(())
    }

    /// Returns the name of the plan's format.
    pub(super) async fn read_plan(&mut self, source: pb::PlanSource) -> Result<&'static str, Status> {
        let file_name: String = source.file_name.chars().filter(|c| !c.is_control()).take(512).collect();
        let place = |line: Option<u32>| {
            let file = if file_name.is_empty() { "plan" } else { &file_name };
            line.map_or(file.to_owned(), |line| format!("{file}:{line}"))
        };
        let refuse = |line, problem: &str| violation("plan.markdown", format!("{}: {problem}", place(line)));
        let options = plan::Options {
            file_name: file_name.clone(),
            validation_commands: !source.ignore_validation_commands,
        };
        let markdown = source.markdown.clone();
        let parsed = tokio::task::spawn_blocking(move || plan::parse(&markdown, &options)).await;
        let plan = parsed
            .map_err(|_| Status::internal("the plan could not be read"))?
            .map_err(|error| refuse(error.line, &error.message))?;

        self.add_pool()?;
        for step in plan.steps {
            let line = Some(step.line);
            let step = self.plan_step(step).await.map_err(|status| match status.code() {
                tonic::Code::InvalidArgument => refuse(line, status.message()),
                _ => status,
            })?;
            self.image.steps.push(step);
        }
        for group in plan.groups {
            let detail = self.keep(group.detail).await?;
            self.image.spec.groups.push(Group {
                heading: title_of(&group.heading),
                detail,
                parallel: group.parallel,
            });
        }
        let repository_path = Some(source.repository_path).filter(|path| !path.is_empty());
        repository_path.iter().try_for_each(|path| check_path("plan.repository_path", path))?;
        self.image.spec.context = self.keep(plan.context).await?;
        self.image.spec.title = title_of(&plan.title);
        self.image.spec.warnings.splice(0..0, plan.warnings);
        self.image.spec.purpose = Purpose::Plan(PlanOrigin {
            key: check_key("plan.key", &source.key)?,
            sha256: sha256(&source.markdown),
            work_digest: String::new(),
            file_name: file_name.clone(),
            repository_path,
        });
        Ok(match plan.format {
            Format::Outline => "outline",
            Format::Tasks => "tasks",
        })
    }

    async fn plan_step(&mut self, step: PlanStep) -> Result<(StepSpec, StepState), Status> {
        if let Some(unknown) =
            step.requires.iter().find(|required| !REQUIREMENTS.contains(&required.as_str()))
        {
            return Err(Status::invalid_argument(format!(
                "`requires` cannot hold {unknown:?}; use {}",
                REQUIREMENTS.join(", ")
            )));
        }
        if step.id.starts_with('@') {
            return Err(Status::invalid_argument("ids that start with `@` are Remuda's own; choose another"));
        }
        let pool = if step.done { None } else { self.pool_for(&step)? };
        let runs_script =
            pool.as_ref().unwrap_or(&self.image.spec.options.pool).iter().any(|name| self.is_shell(name));
        let spec = StepSpec {
            id: step.id,
            title: step.title,
            task: Task::Work,
            line: step.line,
            text: self.keep(step.text).await?,
            group: Some(step.group),
            after: step.after,
            checks: step.checks,
            script: self.keep_if_given(step.script.filter(|_| runs_script).unwrap_or_default()).await?,
            needs_approval: step.approval,
            pool,
            requires: step.requires,
            different_from: step.different_from,
            inputs: step.inputs,
            outputs: step.outputs,
            labels: step.labels,
            tick: step.tick,
            fingerprint: step.fingerprint,
        };
        if spec.weight() > STEP_WEIGHT {
            return Err(Status::invalid_argument(
                "this step's checks, paths and boxes pass 128 KiB; split it",
            ));
        }
        let (status, reason) =
            if step.done { (StepStatus::Done, "it was already ticked") } else { (StepStatus::Pending, "") };
        let budget = Cap { usd: step.budget, tokens: None };
        Ok((spec, StepState { status, reason: reason.to_owned(), budget, ..StepState::default() }))
    }

    /// The providers that may take a step, if they are not simply the run's. It keeps those of the run's
    /// that it allows; when it allows none of them, it gets the ones that it names.
    fn pool_for(&mut self, step: &PlanStep) -> Result<Option<Vec<String>>, Status> {
        let allowed = |name: &&String| {
            let kind = self.catalogue.kind_of(name);
            (step.providers.is_empty()
                || step.providers.iter().any(|own| own == *name || Some(own) == kind.as_ref()))
                && step.provider_type.as_ref().is_none_or(|pinned| Some(pinned) == kind.as_ref())
        };
        let runs = &self.image.spec.options.pool;
        let mut pool: Vec<_> = runs.iter().filter(allowed).cloned().collect();
        if pool.is_empty() {
            let named =
                if step.providers.is_empty() { step.provider_type.as_slice() } else { &step.providers };
            pool = named.iter().filter(allowed).cloned().collect();
        }
        if pool.is_empty() {
            return Err(Status::invalid_argument(
                "none of its `providers` has the type that its `binding` pins; change one of them",
            ));
        }
        if step.script.is_none() {
            pool.retain(|name| !self.is_shell(name));
        }
        if pool.is_empty() && self.for_real {
            return Err(Status::invalid_argument(
                "the `shell` provider needs a fenced `sh` block in the step; add one, or use an agent",
            ));
        }
        let own = (pool != *runs).then_some(pool);
        own.iter().flatten().try_for_each(|name| self.add_member(name, true))?;
        Ok(own)
    }
}

/// Puts a step before all others that finds the base of a URL and tries the project's checks on it.
pub(super) fn add_baseline(image: &mut RunImage) {
    let options = &image.spec.options;
    let has_work = image.steps.iter().any(|(_, state)| !state.status.is_finished());
    // A lone step's checks are about that step, so they say nothing on the base.
    let tries_checks = has_work && !options.checks.is_empty() && image.spec.plan().is_some();
    if image.spec.git().is_none() || !(tries_checks || image.state.head.is_empty()) {
        return;
    }
    let position = image.steps.len();
    image
        .steps
        .iter_mut()
        .filter(|(step, _)| step.after.is_empty())
        .for_each(|(step, _)| step.after.push(position));
    let checks = options.checks.iter().filter(|_| tries_checks).cloned().map(Check::Command).collect();
    let title = if tries_checks { "Try the checks on the base" } else { "Fetch the base" };
    let step = StepSpec {
        id: "@base".to_owned(),
        title: title.to_owned(),
        task: Task::Baseline,
        checks,
        ..StepSpec::default()
    };
    image.steps.push((step, StepState::default()));
}
