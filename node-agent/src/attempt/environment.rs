//! The environment of an attempt's set-up, turn and checks. All three get the same variables and the same
//! toolchain, and none of it leads back into the submitter's checkout.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use remuda_common::checkout_paths::CheckoutPaths;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::variables;

use super::assignment::Assignment;
use super::{Attempt, Services};
use crate::exec::Environment;
use crate::provider::{Binding, Providers};
use crate::workspace::{Workspace, files};

/// The shells whose `-c` takes a POSIX command line.
const SHELLS: [&str; 5] = ["bash", "zsh", "ksh", "dash", "sh"];

/// The node's bindings and environment, or those of the local command that submitted the run.
pub(super) fn providers_for(services: &Services, assignment: &Assignment) -> Result<Arc<Providers>, Failure> {
    let Some(caller) = &assignment.caller else { return Ok(services.providers.clone()) };
    let providers = Providers::new(&caller.bindings, caller.environment.clone());
    providers.map(Arc::new).map_err(|_| Failure::because(Category::ProviderRuntime, Cause::NotRunnable))
}

impl Attempt<'_> {
    pub(super) fn checkout_paths(&self) -> CheckoutPaths {
        CheckoutPaths::new(self.assignment.site.submitters_paths(), self.services.workspaces.root().to_str())
    }

    /// The environment of set-up commands and checks.
    pub(super) fn command_environment(&self, workspace: &Workspace) -> Environment {
        // An earlier controller names only the turn's own binding.
        let bindings =
            self.assignment.bindings.iter().chain(self.assignment.turn().map(|turn| &turn.binding));
        let mut environment = self.providers.check_environment(bindings);
        self.adapt(&mut environment, self.named_variables(), workspace);
        environment.extend(self.identity.variables());
        environment
    }

    /// The binding called `name`, with the environment that it has in `workspace`.
    pub(super) fn turn_binding(&self, name: &str, workspace: &Workspace) -> Result<Binding, Failure> {
        let mut binding = self.providers.require(name)?.clone();
        let mut named = self.named_variables();
        if !self.services.workspaces.policy().local_paths {
            // The login is the node's, so only its operator may say where that is sent.
            let is_submitters = |name: &str| self.assignment.env.contains_key(name);
            named = named.filter(|name, _| !(is_submitters(name) && variables::steers_a_provider(name)));
        }
        self.adapt(&mut binding.environment, named, workspace);
        Ok(binding)
    }

    /// The variables that `[workspace]` names. Those of the run override those of the node's configuration.
    fn named_variables(&self) -> Environment {
        let own = &self.services.workspace_config;
        let passed = own.pass_env.iter().chain(&self.assignment.pass_env);
        let mut named = self.providers.node_environment().named(passed.map(String::as_str));
        named.extend(own.env.iter().chain(&self.assignment.env));
        named.filter(|name, value| variables::check_assignment(name, value).is_ok())
    }

    fn adapt(&self, environment: &mut Environment, named: Environment, workspace: &Workspace) {
        environment.extend(named.iter());
        let paths = self.checkout_paths();
        let root = workspace.root.to_string_lossy();
        let may_name_checkout =
            |name: &str| name.ends_with("PATH") || name == "VIRTUAL_ENV" || named.get(name).is_some();
        let naming = environment.filter(|name, value| may_name_checkout(name) && paths.are_named_in(value));
        for (name, value) in naming.iter() {
            environment.set(name, paths.replace_in_text(&value.to_string_lossy(), &root));
        }
        // Set-up may have made a virtualenv of its own where the user has theirs.
        let is_own = |active: &str| {
            Path::new(active).starts_with(&workspace.root) && files::is_real_directory(active.as_ref())
        };
        if !environment.get("VIRTUAL_ENV").is_some_and(is_own) {
            self.readiness.active_virtualenv.iter().for_each(|folder| activate(environment, folder));
        }
        if let Some(checkout) = workspace.checkout.as_ref().filter(|checkout| !checkout.base().is_empty()) {
            environment.set("REMUDA_BASE", checkout.base());
        }
    }

    /// The submitter's own shell, or the nearest to it.
    pub(super) fn shell(&self, environment: &Environment) -> PathBuf {
        let Some(description) = &self.assignment.shell else { return environment.default_shell() };
        let theirs = Some(description.name.as_str()).filter(|name| SHELLS.contains(name));
        theirs
            .into_iter()
            .chain(["bash"])
            .find_map(|name| environment.find_shell(name))
            .unwrap_or_else(|| environment.default_shell())
    }
}

/// Does what a virtualenv's `activate` does, once the virtualenv exists.
pub(super) fn activate(environment: &mut Environment, virtualenv: &Path) {
    let rest = env::split_paths(environment.get("PATH").unwrap_or_default()).collect::<Vec<_>>();
    if let Ok(path) = env::join_paths([programs_of(virtualenv)].into_iter().chain(rest))
        && virtualenv.join("pyvenv.cfg").is_file()
    {
        environment.set("PATH", path);
        environment.set("VIRTUAL_ENV", virtualenv);
    }
}

/// The folder in which a virtualenv keeps its programs.
pub(super) fn programs_of(virtualenv: &Path) -> PathBuf {
    virtualenv.join(if cfg!(windows) { "Scripts" } else { "bin" })
}
