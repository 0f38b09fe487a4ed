//! Parses a request's plan, and turns it into the steps of a run.

use remuda_common::content::sha256;
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::usage::Cap;
use remuda_proto::v1 as pb;

use super::error::violation;
use super::options::check_path;
use super::providers::Duty;
use super::sources::title_of;
use super::{Mode, Submission, SubmitError, check_key};
use crate::model::{Check, Group, PlanOrigin, Purpose, StepIndex, StepSpec, StepState, StepStatus, Task};
use crate::plan::{self, Format, PlanStep, REQUIREMENTS, Reading};

/// Eight steps' checks and paths must fit one assignment, twice: the prompt lists the checks too.
pub(super) const STEP_WEIGHT: usize = MESSAGE_BYTES / 32;

/// Keeps a previewed step within one message.
const PARTS_SHOWN: usize = 200;

/// What a preview shows of a plan, beyond what a run keeps.
pub(super) struct Read {
    pub format: Format,
    pub reading: Reading,
    /// For each step, whether it is optional, and its optional parts that are left out.
    pub optional: Vec<(bool, Vec<String>)>,
}

/// What is wrong with one step. `read_plan` puts the file's name and the step's line before it.
fn step_problem(problem: &str) -> SubmitError {
    violation("plan.markdown", problem.to_owned())
}

impl Submission<'_> {
    pub(super) async fn read_plan(&mut self, source: pb::PlanSource) -> Result<Read, SubmitError> {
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
        let choices = plan::Choices {
            format: source.format.clone(),
            optional: source.include_optional,
            split_tasks: source.split_tasks,
        };
        let markdown = source.markdown.clone();
        let parsed =
            tokio::task::spawn_blocking(move || plan::parse_with(&markdown, &options, &choices)).await;
        let mut plan = parsed
            .map_err(|_| SubmitError::Internal("the plan could not be read"))?
            .map_err(|error| refuse(error.line, &error.message))?;

        let path = if source.repository_path.is_empty() { &file_name } else { &source.repository_path };
        plan.name_documents(path, &source.absent_documents);
        if source.accept_reading || !source.format.is_empty() {
            plan.reading.doubts.clear();
        }
        let reading_digest = plan.reading_digest();
        let has_marks = plan.steps.iter().flat_map(|step| &step.tick).any(|tick| !tick.marks.is_empty());
        let shown_parts = |step: &PlanStep| step.skipped_parts.iter().take(PARTS_SHOWN).cloned().collect();
        let optional = plan.steps.iter().map(|step| (step.optional, shown_parts(step))).collect();

        self.add_pool()?;
        for step in plan.steps {
            let line = Some(step.line);
            let step = self.plan_step(step).await.map_err(|error| match error {
                SubmitError::Invalid { message, .. } => refuse(line, &message),
                other => other,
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
            reading: plan.reading.to_string(),
            reading_digest,
            has_marks,
            validation: plan.validation,
        });
        Ok(Read { format: plan.format, reading: plan.reading, optional })
    }

    async fn plan_step(&mut self, step: PlanStep) -> Result<(StepSpec, StepState), SubmitError> {
        if let Some(unknown) =
            step.requires.iter().find(|required| !REQUIREMENTS.contains(&required.as_str()))
        {
            return Err(step_problem(&format!(
                "`requires` cannot hold {unknown:?}; use {}",
                REQUIREMENTS.join(", ")
            )));
        }
        if step.id.starts_with('@') {
            return Err(step_problem("ids that start with `@` are Remuda's own; choose another"));
        }
        for check in &step.checks {
            if !step.done
                && let Check::File(path) = check
            {
                check_path("accept-file", path)?;
            }
        }
        let pool = if step.done || step.skipped { None } else { self.pool_for(&step)? };
        let runs_script = pool
            .as_ref()
            .unwrap_or(&self.image.spec.options.pool)
            .iter()
            .any(|name| self.catalogue.is_shell(name));
        let spec = StepSpec {
            id: step.id,
            title: step.title,
            task: Task::Work,
            line: step.line,
            text: self.keep(step.text).await?,
            group: Some(step.group),
            after: step.after.into_iter().map(StepIndex).collect(),
            checks: step.checks,
            script: if runs_script {
                self.keep_if_given(step.script.unwrap_or_default()).await?
            } else {
                None
            },
            needs_approval: step.approval,
            needs_sign_off: step.sign_off,
            pool,
            requires: step.requires,
            different_from: step.different_from.into_iter().map(StepIndex).collect(),
            inputs: step.inputs,
            outputs: step.outputs,
            labels: step.labels,
            tick: step.tick,
            fingerprint: step.fingerprint,
        };
        if spec.weight() > STEP_WEIGHT {
            return Err(step_problem("this step's checks, paths and boxes pass 128 KiB; split it"));
        }
        let (status, reason) = match (step.done, step.skipped, step.optional) {
            (true, ..) => (StepStatus::Done, "it was already ticked"),
            (_, true, true) => (StepStatus::Skipped, "it is optional; --optional runs it"),
            (_, true, false) => (StepStatus::Skipped, "the plan has it as cancelled"),
            _ => (StepStatus::Pending, ""),
        };
        let budget = Cap { usd: step.budget, tokens: None };
        Ok((spec, StepState { status, reason: reason.to_owned(), budget, ..StepState::default() }))
    }

    /// The providers that may take a step, if they are not simply the run's. It keeps those of the run's
    /// that it allows; when it allows none of them, it gets the ones that it names.
    fn pool_for(&mut self, step: &PlanStep) -> Result<Option<Vec<String>>, SubmitError> {
        let allowed = |name: &&String| {
            let kind = self.catalogue.kind_of(name);
            let is_named = step.providers.iter().any(|own| own == *name || Some(own) == kind.as_ref());
            let has_type = step.provider_type.is_none() || step.provider_type == kind;
            (step.providers.is_empty() || is_named) && has_type
        };
        let runs = &self.image.spec.options.pool;
        let mut pool: Vec<_> = runs.iter().filter(allowed).cloned().collect();
        if pool.is_empty() {
            let named =
                if step.providers.is_empty() { step.provider_type.as_slice() } else { &step.providers };
            pool = named.iter().filter(allowed).cloned().collect();
        }
        if pool.is_empty() {
            return Err(step_problem(
                "none of its `providers` has the type that its `binding` pins; change one of them",
            ));
        }
        if step.script.is_none() {
            pool.retain(|name| !self.catalogue.is_shell(name));
        }
        if pool.is_empty() && self.mode == Mode::Submit {
            return Err(step_problem(
                "the `shell` provider needs a fenced `sh` block in the step; add one, or use an agent",
            ));
        }
        let own = (pool != *runs).then_some(pool);
        own.iter().flatten().try_for_each(|name| self.add_member(name, Duty::Steps))?;
        Ok(own)
    }
}
