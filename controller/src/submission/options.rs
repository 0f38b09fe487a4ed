//! Reads a request's options, fills in the operator's defaults, and checks the result against the limits.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use remuda_common::binding::{self, BindingSettings};
use remuda_common::config::WorkspaceConfig;
use remuda_common::content::is_commit_id;
use remuda_common::hosts;
use remuda_common::limits::{
    CHECKS, COMMAND_BYTES, DEFAULT_CHECK_TIMEOUT, MAX_CHECK_RETRIES, MAX_TURN_TIMEOUT, is_name,
};
use remuda_common::{text, variables, wire};
use remuda_proto::v1 as pb;

use super::error::{invalid, malformed, violation};
use super::providers::Duty;
use super::repository::check_branch;
use super::{Submission, SubmitError, check_pairs};
use crate::model::{Options, ReviewOptions};
use crate::templates::{PROMPT_NAMES, check_template};

const DEFAULT_ATTEMPTS: u32 = 4;
const MAX_ATTEMPTS: u32 = 100;
const MAX_POOL: usize = 16;
const MAX_REVIEWERS: usize = 32;
const MAX_ROUNDS: u32 = 100;
const DEFAULT_SECOND_REVIEWS: u32 = 5;
const DEFAULT_EXTERNAL_REVIEWS: u32 = 10;
/// A list of commands or paths goes into every assignment, and some into the prompt.
const LIST_BYTES: usize = 64 * 1024;

fn check_list(field: &str, items: &[String]) -> Result<(), SubmitError> {
    let odd = |item: &String| item.trim().is_empty() || item.len() > COMMAND_BYTES || item.contains('\0');
    if items.len() > CHECKS
        || items.iter().any(odd)
        || items.iter().map(String::len).sum::<usize>() > LIST_BYTES
    {
        return Err(invalid(
            field,
            format!("takes up to {CHECKS} entries, none empty or over 16 KiB, and 64 KiB in all"),
        ));
    }
    Ok(())
}

/// A path that stays inside the workspace and out of git's own folder.
pub(super) fn check_path(field: &str, path: &str) -> Result<(), SubmitError> {
    let parts: Vec<_> = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
    let plain =
        |part: &Component<'_>| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git"));
    if parts.is_empty() || !parts.iter().all(plain) || path.len() > 1024 || path.contains(char::is_control) {
        let shown = text::first_chars(path, 80);
        return Err(invalid(field, format!("cannot hold {shown:?}: give a path inside the repository")));
    }
    Ok(())
}

/// `None` for a zero or empty value, which is how protobuf leaves a plain field out.
fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    Some(value).filter(|value| *value != T::default())
}

impl Submission<'_> {
    pub(super) fn read_options(&mut self, request: &pb::RunOptions) -> Result<(), SubmitError> {
        let config = self.catalogue.config;
        let pool = given(request.providers.clone())
            .or(config.pool())
            .unwrap_or_else(|| vec![binding::DEFAULT.to_owned()]);
        if pool.len() > MAX_POOL || pool.iter().enumerate().any(|(place, name)| pool[..place].contains(name))
        {
            return Err(invalid(
                "options.providers",
                format!("takes up to {MAX_POOL} providers, and none twice"),
            ));
        }
        let asked = WorkspaceConfig::from(request.workspace.clone().unwrap_or_default());
        let passes_variables = !asked.pass_env.is_empty();
        let mut workspace = asked.or(&config.workspace);
        workspace.dir.take_if(|dir| Path::new(dir).components().all(|part| part == Component::CurDir));
        if !self.service.is_local {
            // A node passes only those of its variables that its own operator names.
            workspace.pass_env.clear();
            if passes_variables {
                self.warn("on a fleet, `pass_env` counts only in a node's own configuration; `--env NAME` sends a value");
            }
        }
        let check_timeout =
            wire::positive_duration("options.check_timeout", request.check_timeout).map_err(malformed)?;
        let (sandbox, allow_hosts) = self.read_sandbox(request)?;
        let system = self.read_system(request)?;
        if let Some(system) = system.as_ref().filter(|system| sandbox && *system != "linux") {
            return Err(violation(
                "options.system",
                format!("the run needs a sandbox, and {system} has none; use `--os linux`"),
            ));
        }
        let options = Options {
            pool,
            members: BTreeMap::new(),
            checks: given(request.checks.clone()).or(config.checks.clone()).unwrap_or_default(),
            final_check: given(request.final_check.clone()).or(config.final_check.clone()),
            check_timeout: check_timeout.or(config.check_timeout).unwrap_or(DEFAULT_CHECK_TIMEOUT),
            workspace,
            attempts: given(request.attempts).or(config.attempts).unwrap_or(DEFAULT_ATTEMPTS),
            jobs: given(request.jobs).or(config.jobs),
            labels: request.node_labels.clone(),
            push: request.push,
            review: request.review.as_ref().map(review_options).transpose()?,
            prompts: request.prompts.clone(),
            reviewers: request.reviewers.clone(),
            pass_claude_md: request.pass_claude_md || config.pass_claude_md == Some(true),
            require_passing_base: request.require_passing_base,
            protect: given(request.protect.clone()).or(config.protect.clone()).unwrap_or_default(),
            check_retries: request.check_retries.or(config.check_retries),
            sandbox,
            allow_hosts,
            ask: request.ask,
            escalate: given(request.escalate.clone()).or(config.escalate.clone()).unwrap_or_default(),
            max_repeats: request.max_repeats.or(config.max_repeats),
            system,
        };
        check_limits(&options)?;
        self.check_templates(&options)?;
        let external = options.review.as_ref().and_then(|review| review.external_provider.clone());
        self.image.spec.options = options;
        if let Some(external) = external.filter(|external| !self.image.spec.options.pool.contains(external)) {
            self.add_member(&external, Duty::ExternalReview)?;
        }
        Ok(())
    }

    fn read_system(&mut self, request: &pb::RunOptions) -> Result<Option<String>, SubmitError> {
        let system = given(request.system.clone());
        match system.as_deref() {
            Some(asked) if !wire::SYSTEM_NAMES.contains(&asked) => {
                return Err(invalid(
                    "options.system",
                    format!("must be one of {}", wire::SYSTEM_NAMES.join(", ")),
                ));
            }
            _ if !self.catalogue.lacks_system => {}
            Some(asked) if self.service.is_local => {
                let problem =
                    format!("this machine does not run {asked}; leave out --os, or submit to a fleet");
                return Err(violation("options.system", problem));
            }
            Some(asked) => self.warn(format!("no node runs {asked} yet, so the steps wait for one")),
            None => self
                .warn("every node runs Windows, and takes only runs with `--os windows`, so the steps wait"),
        }
        Ok(system)
    }

    /// Whether the run needs a sandbox, and the hosts that its submitter may add to one.
    fn read_sandbox(&mut self, request: &pb::RunOptions) -> Result<(bool, Vec<String>), SubmitError> {
        hosts::parse_rules(&request.allow_hosts)
            .map_err(|problem| invalid("options.allow_hosts", format!("cannot be used: {problem}")))?;
        let project = self.service.config.projects.get(&self.image.spec.project);
        let is_demanded =
            project.is_some_and(|project| project.sandbox) || self.catalogue.config.sandbox == Some(true);
        if is_demanded && !self.service.is_local && !request.allow_hosts.is_empty() {
            return Err(violation("options.allow_hosts", "--allow-host cannot widen a sandbox that the operator demands; ask for the hosts in the nodes' `allow_hosts`".to_owned()));
        }
        let sandbox = request.sandbox || is_demanded;
        if sandbox && self.catalogue.lacks_sandbox {
            if self.service.is_local {
                return Err(violation(
                    "options.sandbox",
                    "this machine cannot make a sandbox; `remuda doctor` says why".to_owned(),
                ));
            }
            self.warn(
                "no node can make a sandbox yet, so the steps wait for one; run `remuda doctor` on a node",
            );
        }
        Ok((sandbox, request.allow_hosts.clone()))
    }

    fn check_templates(&mut self, options: &Options) -> Result<(), SubmitError> {
        if let Some(name) = options.prompts.keys().find(|name| !PROMPT_NAMES.contains(&name.as_str())) {
            return Err(invalid(
                "options.prompts",
                format!("has no prompt {name:?}; the names are {}", PROMPT_NAMES.join(", ")),
            ));
        }
        if options.reviewers.len() > MAX_REVIEWERS || !options.reviewers.keys().all(|name| is_name(name)) {
            return Err(invalid(
                "options.reviewers",
                format!("takes up to {MAX_REVIEWERS}, named with letters, digits, `_` and `-`"),
            ));
        }
        let check = |field: &str, name: &str, text| {
            check_template(text, &options.reviewers)
                .map_err(|problem| invalid(&format!("options.{field}.{name}"), problem))
        };
        for (name, text) in &options.prompts {
            for reviewer in check("prompts", name, text)? {
                self.warn(format!(
                    "prompt `{name}` names a reviewer `{reviewer}` that is not defined; it stays as written"
                ));
            }
        }
        for (name, text) in &options.reviewers {
            check("reviewers", name, text)?;
        }
        Ok(())
    }
}

fn check_limits(options: &Options) -> Result<(), SubmitError> {
    check_list("options.checks", &options.checks)?;
    check_list("options.final_check", options.final_check.as_slice())?;
    check_list("options.workspace.setup", &options.workspace.setup)?;
    for (field, paths) in [
        ("options.workspace.cache", &options.workspace.cache),
        ("options.workspace.copy", &options.workspace.copy),
    ] {
        check_list(field, paths)?;
        paths.iter().try_for_each(|path| check_path(field, path))?;
    }
    check_list("options.protect", &options.protect)?;
    check_variables(&options.workspace)?;
    options.workspace.dir.iter().try_for_each(|dir| check_path("options.workspace.dir", dir))?;
    if options.check_retries.is_some_and(|retries| retries > MAX_CHECK_RETRIES) {
        return Err(invalid("options.check_retries", format!("must be at most {MAX_CHECK_RETRIES}")));
    }
    check_list("options.escalate", &options.escalate)?;
    options.escalate.iter().try_for_each(|model| read_model("options.escalate", model).map(drop))?;
    if options.max_repeats == Some(1) {
        return Err(invalid("options.max_repeats", "must be at least 2, or 0 for no limit"));
    }
    check_pairs("options.node_labels", &options.labels)?;
    if options.attempts > MAX_ATTEMPTS {
        return Err(invalid("options.attempts", format!("must be at most {MAX_ATTEMPTS}")));
    }
    if options.check_timeout > MAX_TURN_TIMEOUT {
        return Err(invalid("options.check_timeout", "must be at most 24h"));
    }
    Ok(())
}

fn check_variables(workspace: &WorkspaceConfig) -> Result<(), SubmitError> {
    const ENV: &str = "options.workspace.env";
    const PASS_ENV: &str = "options.workspace.pass_env";
    if workspace.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > LIST_BYTES {
        return Err(invalid(ENV, "must be at most 64 KiB in all"));
    }
    for (name, value) in &workspace.env {
        variables::check_assignment(name, value).map_err(|problem| violation(ENV, problem))?;
    }
    check_list(PASS_ENV, &workspace.pass_env)?;
    let mut patterns = workspace.pass_env.iter();
    patterns.try_for_each(|pattern| {
        variables::check_pattern(pattern).map_err(|problem| violation(PASS_ENV, problem))
    })
}

/// Reads `model[:effort]`.
pub(super) fn read_model(field: &str, text: &str) -> Result<BindingSettings, SubmitError> {
    let settings = BindingSettings::for_model(text);
    settings.validate().map_err(|error| invalid(field, error.problem))?;
    Ok(settings)
}

fn review_options(review: &pb::ReviewOptions) -> Result<ReviewOptions, SubmitError> {
    let against_branch = given(review.against_branch.clone()).unwrap_or_else(|| "remuda-base".to_owned());
    check_branch("options.review.against_branch", &against_branch)?;
    let against_commit = given(review.against_commit.clone());
    if !against_commit.as_deref().is_none_or(is_commit_id) {
        return Err(invalid("options.review.against_commit", "must be a full commit id"));
    }
    if review.external_only && review.external_provider.is_empty() {
        return Err(invalid(
            "options.review.external_provider",
            "is needed for a review that is external only",
        ));
    }
    if review.max_iterations.max(review.max_external_iterations) > MAX_ROUNDS {
        return Err(invalid("options.review", format!("may have at most {MAX_ROUNDS} rounds in a loop")));
    }
    let model = |field: &str, text: &str| read_model(&format!("options.review.{field}"), text);
    Ok(ReviewOptions {
        against_branch,
        against_commit,
        external_provider: given(review.external_provider.clone()),
        external_only: review.external_only,
        finalize: review.finalize,
        max_iterations: given(review.max_iterations).unwrap_or(DEFAULT_SECOND_REVIEWS),
        max_external_iterations: given(review.max_external_iterations).unwrap_or(DEFAULT_EXTERNAL_REVIEWS),
        patience: given(review.patience),
        model: model("model", &review.model)?,
        external_model: model("external_model", &review.external_model)?,
        finalize_model: model("finalize_model", &review.finalize_model)?,
    })
}
