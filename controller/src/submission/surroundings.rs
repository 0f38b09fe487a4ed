//! Reads what the submitter says of their clone and shell, which nodes use to make a workspace like them.

use std::collections::BTreeSet;

use prost::Message;
use remuda_common::checkout_paths::CheckoutPaths;
use remuda_common::content::{Content, is_commit_id};
use remuda_common::limits::DESCRIPTION_BYTES;
use remuda_common::{git, shell};
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::error::invalid;
use super::options::check_path;
use super::{Submission, SubmitError};
use crate::model::{Check, Place, StepSpec, StepState};

const FIELD: &str = "repository.description";

/// The warning for a request whose steps or commands name the submitter's checkout by its path.
pub(super) fn warning_about_paths(request: &pb::SubmitRunRequest) -> Option<String> {
    let spellings = &request.repository.as_ref()?.description.as_ref()?.paths;
    let text = match &request.source {
        Some(Source::Plan(plan)) => String::from_utf8_lossy(&plan.markdown),
        Some(Source::Step(step)) => step.prompt.as_str().into(),
        _ => "".into(),
    };
    let commands = request.options.iter().flat_map(|options| {
        let setup = options.workspace.iter().flat_map(|workspace| &workspace.setup);
        options.checks.iter().chain([&options.final_check]).chain(setup)
    });
    let paths = CheckoutPaths::new(spellings, None);
    let is_named = commands.map(String::as_str).chain([&*text]).any(|text| paths.are_named_in(text));
    if !is_named {
        return None;
    }
    let root = spellings.first()?;
    Some(format!(
        "a step or a check names your checkout, {root}; it is taken to mean the step's own workspace, \
         so prefer paths relative to the repository"
    ))
}

impl Submission<'_> {
    pub(super) async fn read_description(
        &mut self,
        description: pb::CloneDescription,
    ) -> Result<(), SubmitError> {
        check_size(FIELD, &description)?;
        if !description.refs.iter().all(|(name, id)| git::is_ref_name(name) && is_commit_id(id)) {
            return Err(invalid(
                &format!("{FIELD}.refs"),
                "must map full names, such as refs/tags/v1, to ids",
            ));
        }
        if !description.started_in.is_empty() {
            check_path(&format!("{FIELD}.started_in"), &description.started_in)?;
        }
        if !description.base_branch.is_empty() && !git::is_branch_name(&description.base_branch) {
            return Err(invalid(&format!("{FIELD}.base_branch"), "must be a branch's name"));
        }
        let mut bundles = Vec::new();
        for submodule in &description.submodules {
            bundles.extend(self.read_submodule(submodule).await?);
        }
        if self.catalogue.has_older_nodes {
            self.warn(
                "some nodes are of an earlier release, and their workspaces lack your refs, ignore rules, \
                 submodules and dependencies; upgrade them",
            );
        }
        if let Place::Git(git) = &mut self.image.spec.place {
            git.base_branch.clone_from(&description.base_branch);
            git.submodule_bundles = bundles;
            git.description = Some(description.into());
        }
        Ok(())
    }

    /// Gives its bundle, if it has one.
    async fn read_submodule(&self, submodule: &pb::Submodule) -> Result<Option<Content>, SubmitError> {
        let field = format!("{FIELD}.submodules");
        check_path(&field, &submodule.path)?;
        if !is_commit_id(&submodule.commit) {
            return Err(invalid(&field, "must each have a full commit id"));
        }
        match submodule.source.clone() {
            Some(pb::submodule::Source::Bundle(blob)) => self.stored_blob(&field, blob).await.map(Some),
            Some(pb::submodule::Source::ObjectsPath(path)) => self.local_path(&field, path).map(|_| None),
            None => Err(invalid(&field, "must each have a source")),
        }
    }

    /// Works out which programs every node of the run must have. A step with labels adds none, since it
    /// may go to a node that is unlike the others.
    pub(super) fn read_shell(
        &mut self,
        description: Option<pb::ShellDescription>,
    ) -> Result<(), SubmitError> {
        let Some(mut description) = description else { return Ok(()) };
        check_size("shell", &description)?;
        let is_general =
            |(step, state): &&(StepSpec, StepState)| step.labels.is_empty() && !state.status.is_finished();
        let steps = self.image.steps.iter().filter(is_general);
        let own = steps.flat_map(|(step, _)| &step.checks).filter_map(|check| match check {
            Check::Command(command) => Some(command),
            Check::File(_) => None,
        });
        let options = &self.image.spec.options;
        let commands: BTreeSet<_> = own.chain(&options.checks).chain(&options.final_check).collect();
        let needed: BTreeSet<_> =
            commands.into_iter().filter_map(|line| shell::leading_program(line)).collect();
        description.required_programs =
            needed.into_iter().filter(|name| description.programs.contains(name)).collect();
        self.image.spec.shell = Some(description.into());
        Ok(())
    }
}

fn check_size(field: &str, message: &impl Message) -> Result<(), SubmitError> {
    if message.encoded_len() > DESCRIPTION_BYTES {
        return Err(invalid(field, "must be at most 256 KiB"));
    }
    Ok(())
}
