//! Builds the `SubmitRun` request for the work that a command was asked to do.

use remuda_common::binding;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;
use remuda_system::paths::to_text;

use super::options::Layers;
use super::place::Place;
use super::unsubmitted::Work;
use super::{branch, first_contact, plan, ralphex, surroundings};
use crate::args::ReviewArgs;
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::settings::Settings;

/// What a review compares with. An empty field is left to the controller.
#[derive(Default)]
struct Against {
    branch: String,
    commit: String,
}

impl Work {
    /// Builds the base commit too, and uploads it to a fleet.
    pub(super) async fn request(
        &self,
        client: &mut Client,
        settings: &Settings,
    ) -> Result<pb::SubmitRunRequest> {
        let layers = Layers::load(settings, self.place.settings_root())?;
        let mut options = self.options(&layers)?;
        let mut providers = options.providers.clone();
        let mut parsed = pb::ParsePlanResponse::default();
        let mut step_checks = Vec::new();
        let mut source = self.source.clone();
        if let Source::Plan(plan) = &mut source {
            // `SubmitRun` parses the plan again. Asking first refuses a bad plan before anything is
            // built or uploaded, and names the earlier run to build on.
            parsed = plan::parse(client, plan, &options).await?;
            plan::confirm(plan, &parsed, &options)?;
            providers.append(&mut parsed.providers);
            step_checks.extend(parsed.steps.drain(..).flat_map(|step| step.checks));
        }
        if let Some(args) = &self.review {
            let review = layers.review(client, args, &options.providers).await?;
            let Against { branch, commit } = self.against(args, &layers)?;
            providers.push(review.external_provider.clone());
            options.review =
                Some(pb::ReviewOptions { against_branch: branch, against_commit: commit, ..review });
        }
        if client.is_local() {
            if options.providers.is_empty() {
                providers.push(binding::DEFAULT.to_owned());
            }
            layers.check_shell(&self.args, &providers)?;
            ralphex::check_host(client, settings, &providers).await?;
            ralphex::hint_at_users_claude_md(settings, &options);
            first_contact::name_withheld_variables(settings, &providers, &options);
        }
        let mut request = pb::SubmitRunRequest {
            project: client.project.clone(),
            // A key of its own makes the call safe to repeat when its answer is lost.
            idempotency_key: self.args.key.clone().unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))),
            source: Some(source),
            repository: None,
            shell: Some(surroundings::shell(&options, &step_checks)),
            caller: client.caller()?,
            options: Some(options),
            metadata: self.args.meta.iter().cloned().collect(),
            batch: self.args.batch.clone().unwrap_or_default(),
        };
        self.place.describe(client, &self.args, &parsed, &mut request).await?;
        if let Some(repository) = self.place.repository() {
            first_contact::explain(repository, &request, client.is_local())?;
        }
        branch::check(client, self, &mut request).await?;
        Ok(request)
    }

    fn options(&self, layers: &Layers<'_>) -> Result<pb::RunOptions> {
        let mut options = layers.options(&self.args)?;
        match (&self.place, &self.source) {
            // The earlier run's options stand, apart from what the flags say.
            (_, Source::Sync(_)) => {
                options.providers.clone_from(&self.args.provider);
                options.attempts = self.args.attempts.unwrap_or_default();
                options.checks.clear();
                options.protect.clear();
            }
            (Place::Git(repository, _), _) => {
                let dir = options.workspace.as_ref().map_or("", |workspace| &workspace.dir);
                if !repository.root.join(dir).is_dir() {
                    return Err(Failure::usage(format!(
                        "`dir` (--dir) is {dir:?}, which is no folder of {}",
                        repository.root.display()
                    )));
                }
            }
            (Place::Url(_), _) | (_, Source::Plan(_)) => {}
            // Set-up makes a clone ready, and must not redo the user's own directory.
            (Place::Directory(_), _) => self.keep_only_variables(&mut options),
            // A project's checks are about its files, and this step has none of them.
            (Place::Scratch, _) => {
                options.checks = self.args.check.clone();
                self.keep_only_variables(&mut options);
            }
        }
        Ok(options)
    }

    fn keep_only_variables(&self, options: &mut pb::RunOptions) {
        let pb::WorkspaceSettings { env, pass_env, .. } = options.workspace.take().unwrap_or_default();
        let dir = self.args.dir.as_deref().map(to_text).unwrap_or_default();
        let kept = pb::WorkspaceSettings { env, pass_env, dir, ..Default::default() };
        // Even an empty message would change the digest of a request that has a key.
        options.workspace = Some(kept).filter(|kept| *kept != pb::WorkspaceSettings::default());
    }

    fn against(&self, args: &ReviewArgs, layers: &Layers<'_>) -> Result<Against> {
        let Place::Git(repository, source) = &self.place else {
            return match args.against {
                Some(_) => {
                    Err(Failure::usage("--against needs a local repository; with a URL the base is used"))
                }
                None => Ok(Against::default()),
            };
        };
        let named =
            args.against.clone().or_else(|| layers.first(|config| config.review.default_branch.clone()));
        let name = match named {
            Some(name) => name,
            None if self.plan().is_some() => {
                return Ok(Against { branch: String::new(), commit: source.clone() });
            }
            None => repository.default_branch().ok_or_else(|| {
                Failure::usage("there is no default branch to compare with; name one with --against")
            })?,
        };
        let commit = repository.commit_of(&name).ok_or_else(|| {
            Failure::usage(format!("--against {name:?} is not a commit of this repository"))
        })?;
        if commit == *source && self.plan().is_none() {
            return Err(Failure::usage(format!(
                "there is nothing to review: the branch is the same as {name}; commit first, or use --against"
            )));
        }
        // `HEAD~3` names a commit here, but cannot name a branch in a workspace.
        let branch = if repository.is_branch(&name) { name } else { String::new() };
        Ok(Against { branch, commit })
    }
}
