//! The isolation of an attempt: what its binding, its node and its run ask for, and the paths that its work needs.

use std::path::{Path, PathBuf};

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::hosts;
use remuda_common::limits::parse_memory_limit;

use super::assignment::Assignment;
use super::{Attempt, Services};
use crate::access::{self, credentials, home, toolchains};
use crate::exec::{Environment, Isolation, Level, Refusals};
use crate::provider::Providers;
use crate::workspace::Workspace;

/// The isolation of an attempt, before it has a workspace. Its sandboxes count what they refuse in `refusals`.
pub(super) fn for_attempt(
    services: &Services,
    providers: &Providers,
    assignment: &Assignment,
    refusals: Refusals,
) -> Isolation {
    let node = &services.node_config;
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
    }
    if isolation.is_confined() {
        isolation.hidden.extend(credentials::of_git(providers.node_environment()));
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
        if isolation.is_confined() {
            isolation.readable.extend(workspace.readable());
        }
        if isolation.level == Level::Sandboxed {
            let storage = self.services.workspaces.sandbox_storage(&self.assignment.site);
            isolation.sandbox.stand_ins = home::stand_ins(self.operators_environment(), &storage);
        }
        isolation
    }

    /// Refuses to copy into a workspace what its commands could not read themselves. A repository can commit
    /// both a link and the `copy` that names it.
    pub(super) fn check_copies(&mut self) -> Result<(), Failure> {
        let Isolation { level, readable, hidden, .. } = &self.isolation;
        let is_under = |path: &Path, folders: &[PathBuf]| {
            folders
                .iter()
                .filter_map(|folder| folder.canonicalize().ok())
                .any(|folder| path.starts_with(folder))
        };
        for (path, target) in self.assignment.site.copies_from_outside() {
            if is_under(&target, hidden) || *level == Level::Sandboxed && !is_under(&target, readable) {
                let problem = "is a link out of the checkout; to `copy` it, list its target in the binding's `read_paths`";
                let failure = Failure::because(Category::Workspace, Cause::Setup);
                return Err(self.blame_file(&path.to_string_lossy(), problem, failure));
            }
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
