//! The isolation of an attempt: what its binding, its node and its run ask for, and the paths that its work needs.

use std::path::PathBuf;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::hosts;
use remuda_common::limits::parse_memory_limit;
use remuda_common::note::NoteKind;
use remuda_system::paths::RealPath;

use super::assignment::Assignment;
use super::{Attempt, Services};
use crate::access::{self, credentials, home, toolchains};
use crate::exec::{Environment, Isolation, Level, Refusals, StandIn};
use crate::provider::Providers;
use crate::workspace::{CopiedPath, Workspace};

/// The isolation of an attempt, before it has a workspace. Its sandboxes count what they refuse in `refusals`.
pub(super) fn for_attempt(
    services: &Services,
    providers: &Providers,
    assignment: &Assignment,
    refusals: Refusals,
) -> Isolation {
    let caller = assignment.caller.as_ref();
    let callers_config = caller.and_then(|caller| caller.node_config.as_ref());
    let node = callers_config.unwrap_or(&services.node_config);
    let bindings =
        providers.isolating(assignment.turn().map(|turn| turn.binding.as_str()), &assignment.bindings);
    let mut isolation = bindings.last().map(|binding| binding.isolation.clone()).unwrap_or_default();
    let is_operators_sandbox = node.sandbox || isolation.level == Level::Sandboxed;
    if is_operators_sandbox || assignment.sandbox {
        isolation.level = Level::Sandboxed;
    }
    let node_limit = node.memory_limit.as_deref().and_then(|limit| parse_memory_limit(limit).ok());
    isolation.memory_limit = isolation.memory_limit.or(node_limit);
    if isolation.level > Level::Open {
        isolation.hidden = bindings.iter().flat_map(|binding| binding.isolation.hidden.clone()).collect();
        // The runner hides those of the node's own configuration.
        let of_caller = callers_config.into_iter().flat_map(|config| &config.hidden_paths);
        isolation.hidden.extend(of_caller.map(|path| providers.node_environment().expand(path)));
    }
    if isolation.is_confined() {
        isolation.hidden.extend(credentials::of_git(providers.node_environment()));
        isolation.hidden.extend(caller.and_then(|caller| caller.config_path.clone()));
    }
    if isolation.level != Level::Sandboxed {
        return isolation;
    }

    let mut environment = providers.node_environment().allowed([]);
    environment.extend(&services.workspace_config.env);
    environment.extend(bindings.last().into_iter().flat_map(|binding| binding.environment.iter()));
    access::allow_toolchains(&mut isolation, &environment);
    isolation
        .readable
        .extend(bindings.iter().flat_map(|binding| toolchains::of_program(&binding.binary, &environment)));

    let network = &mut isolation.sandbox.network;
    let of_bindings =
        bindings.iter().flat_map(|binding| binding.isolation.sandbox.network.allowed.operators.clone());
    network.allowed.operators =
        of_bindings.chain(hosts::parse_rules(&node.allow_hosts).unwrap_or_default()).collect();
    if services.workspaces.policy().local_paths {
        // The submitter of a local run is its operator.
        network.allowed.operators.extend(assignment.allow_hosts.iter().cloned());
    } else if !is_operators_sandbox {
        network.allowed.others.clone_from(&assignment.allow_hosts);
    }
    network.environment = environment;
    network.refusals = refusals;
    isolation
}

impl Attempt<'_> {
    /// The attempt's isolation, with all that its commands need in `workspace`.
    pub(super) fn isolation_in(&self, workspace: &Workspace) -> Isolation {
        let mut isolation = self.isolation.clone();
        isolation.allow_writing(workspace.writable());
        isolation.readable.extend(workspace.readable());
        let large_files = workspace.large_file_store();
        if isolation.level != Level::Sandboxed {
            isolation.allow_writing(large_files);
            if self.is_home_closed() {
                home::make_usual_folders(self.providers.node_environment());
            }
            return isolation;
        }
        let storage = self.services.workspaces.sandbox_storage(&self.assignment.site);
        let sandbox = &mut isolation.sandbox;
        sandbox.stand_ins = home::stand_ins(self.operators_environment(), &storage);
        // The node's own git-lfs would follow any link that a turn put in the real store.
        sandbox.stand_ins.extend(large_files.map(|place| StandIn { place, folder: storage.join("lfs") }));
        if workspace.checkout.is_none() {
            // The directory may be the user's own checkout, where these say what later commands run.
            sandbox.frozen.extend([".git", ".remuda.toml", ".remuda"].map(|name| workspace.root.join(name)));
        }
        isolation
    }

    /// Whether hiding the node's state has the side effect that nothing can be made directly in the home folder.
    fn is_home_closed(&self) -> bool {
        let home = self.providers.node_environment().directory("", "");
        self.isolation.level == Level::Guarded && self.services.runner.closes_folder(&home, &self.isolation)
    }

    /// After a failure, says how the isolation may have caused it.
    pub(super) fn note_isolation(&mut self, failure: Failure) {
        let is_unrelated = !matches!(
            (failure.category, failure.cause()),
            (Category::CheckFailed | Category::ProviderRuntime, None)
                | (_, Some(Cause::Setup | Cause::CannotCheck | Cause::Network | Cause::NotRunnable))
        );
        let output = self.findings.failed_check.as_ref().map(|check| String::from_utf8_lossy(&check.output));
        let was_denied = output.is_some_and(|output| output.to_lowercase().contains("permission denied"));
        if is_unrelated || self.findings.refusals.count() > 0 {
            return;
        }
        if self.isolation.level == Level::Sandboxed {
            self.findings.notes.add(NoteKind::Sandboxed, "the attempt");
        } else if was_denied && self.is_home_closed() {
            self.findings
                .notes
                .add(NoteKind::ClosedFolder, self.providers.node_environment().directory("", ""));
        }
    }

    /// Refuses to copy into a workspace what its commands could not read themselves. A repository can commit
    /// both a link and the `copy` that names it.
    pub(super) fn check_copies(&mut self) -> Result<(), Failure> {
        let copies = self.assignment.site.copies();
        if copies.is_empty() {
            return Ok(());
        }
        let real =
            |paths: &[PathBuf]| paths.iter().filter_map(|path| path.real_path().ok()).collect::<Vec<_>>();
        let hidden = real(&self.services.runner.hidden_from(&self.isolation));
        let readable = real(&self.isolation.readable);
        for CopiedPath { path, source, is_in_checkout } in copies {
            let innermost = |folders: &[PathBuf]| {
                folders.iter().filter(|folder| source.starts_with(folder)).max().cloned()
            };
            let is_hidden = innermost(&hidden).is_some_and(|folder| Some(folder) >= innermost(&readable));
            let problem = if is_hidden || hidden.iter().any(|secret| secret.starts_with(&source)) {
                "is hidden from turns, or holds something that is; take it out of `copy`"
            } else if self.isolation.level == Level::Sandboxed
                && !is_in_checkout
                && innermost(&readable).is_none()
            {
                "is a link out of the checkout; to `copy` it, list its target in the binding's `read_paths`"
            } else {
                continue;
            };
            let failure = Failure::because(Category::Workspace, Cause::Setup);
            return Err(self.blame_file(&path.to_string_lossy(), problem, failure));
        }
        Ok(())
    }

    /// Lets the attempt's later commands run `program`, which is the user's own, with what was installed with it.
    pub(super) fn allow_program(&mut self, program: PathBuf) {
        if self.isolation.level == Level::Sandboxed {
            let paths = toolchains::of_program(&program, self.operators_environment());
            self.isolation.readable.extend(paths);
        }
    }

    /// For a sandboxed attempt only.
    fn operators_environment(&self) -> &Environment {
        &self.isolation.sandbox.network.environment
    }
}
