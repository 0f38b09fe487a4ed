//! The bindings that this node can run. They come from its operator's file and nowhere else.

mod binding;
mod diagnose;
mod logins;
mod needs;
mod routes;
mod sandbox_trial;
#[cfg(test)]
mod tests;
mod version;

use std::collections::BTreeMap;
use std::ffi::OsString;

use remuda_common::binding::{BindingConfig, Offer};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::variables;

pub(crate) use self::binding::Binding;
pub use self::diagnose::{BindingDiagnosis, Diagnosis, Finding, Health, diagnose};
use crate::dialect::KINDS;
use crate::exec::Environment;

/// A binding that cannot work as it is written.
#[derive(Debug, thiserror::Error)]
#[error("binding `{binding}`: {problem}")]
pub struct BindingError {
    pub binding: String,
    pub problem: String,
}

/// The bindings of a node, by name.
pub struct Providers {
    bindings: BTreeMap<String, Binding>,
    /// Bindings on a shipped CLI that is not installed, with that CLI's name.
    missing: BTreeMap<String, &'static str>,
    /// The node's own environment.
    environment: Environment,
}

impl Providers {
    /// Checks every binding and finds its program, without running any.
    /// `environment` is the node's own, as `std::env::vars_os()` gives it.
    pub fn new(
        configs: &BTreeMap<String, BindingConfig>,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, BindingError> {
        let environment = Environment::of_node(environment);
        let default = BindingConfig::default();
        let shipped = KINDS.iter().filter(|kind| kind.shipped.is_some() && !configs.contains_key(kind.name));
        let shipped = shipped.map(|kind| (kind.name, &default));
        let mut bindings = BTreeMap::new();
        let mut missing = BTreeMap::new();
        for (name, config) in shipped.chain(configs.iter().map(|(name, config)| (name.as_str(), config))) {
            let error = |problem| BindingError { binding: name.to_owned(), problem };
            let kind = binding::kind_of(name, config).map_err(error)?;
            match Binding::new(name, kind, config, &environment).map_err(error)? {
                Some(binding) => drop(bindings.insert(name.to_owned(), binding)),
                None => drop(missing.insert(name.to_owned(), kind.name)),
            }
        }
        Ok(Self { bindings, missing, environment })
    }

    /// What to advertise. A version is given once something has had reason to ask for it.
    pub fn offers(&self) -> Vec<Offer> {
        self.bindings.values().map(Binding::offer).collect()
    }

    pub(crate) fn binding(&self, name: &str) -> Option<&Binding> {
        self.bindings.get(name)
    }

    /// The binding that is to run a turn. A request can run nothing else.
    pub(crate) fn require(&self, name: &str) -> Result<&Binding, Failure> {
        self.binding(name).ok_or(Failure::because(Category::ProviderRuntime, Cause::NotRunnable))
    }

    /// The bindings whose isolation counts for an attempt, with the strictest last. With a turn, that is its own
    /// binding. Work without one, such as a merge, must not be a way round the operator's limits, so it answers to
    /// all of `of_run`, or to every binding if this node lacks one of those.
    pub(crate) fn isolating(&self, of_turn: Option<&str>, of_run: &[String]) -> Vec<&Binding> {
        let all_of_run = || of_run.iter().map(|name| self.binding(name)).collect::<Option<Vec<_>>>();
        let mut bindings = of_turn
            .and_then(|name| Some(vec![self.binding(name)?]))
            .or_else(|| all_of_run().filter(|bindings| !bindings.is_empty()))
            .unwrap_or_else(|| self.bindings.values().collect());
        bindings.sort_by_key(|binding| binding.isolation.strictness());
        bindings
    }

    /// Leaves out every binding whose name `is_wanted` refuses.
    #[doc(hidden)]
    pub fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.bindings.retain(|name, _| is_wanted(name));
        self.missing.retain(|name, _| is_wanted(name));
    }

    #[cfg(test)]
    pub(crate) fn isolation_for(&self, name: Option<&str>) -> crate::exec::Isolation {
        self.isolating(name, &[]).last().map(|binding| binding.isolation.clone()).unwrap_or_default()
    }

    pub(crate) fn node_environment(&self) -> &Environment {
        &self.environment
    }

    /// The variables that would give a binding's CLI another key, server or account, and that its turns
    /// do not get.
    #[doc(hidden)]
    pub fn withheld_from(&self, name: &str) -> Vec<String> {
        let Some(binding) = self.binding(name) else { return Vec::new() };
        let Some(cli) = &binding.kind.shipped else { return Vec::new() };
        let set = self.environment.named(cli.keys.iter().copied().chain(cli.reroutes.split_whitespace()));
        let is_withheld =
            |variable: &&str| set.get(variable).is_some() && binding.environment.get(variable).is_none();
        set.names().filter(is_withheld).map(str::to_owned).collect()
    }

    /// What every check of a run with these bindings gets: all that they name, but for their providers' own.
    pub(crate) fn check_environment<'a>(
        &self,
        bindings: impl IntoIterator<Item = &'a String>,
    ) -> Environment {
        let mut environment = self.environment.allowed([]);
        for binding in bindings.into_iter().filter_map(|name| self.binding(name)) {
            let mut named = self.environment.named(binding.config.pass_env.iter().map(String::as_str));
            named.extend(&binding.config.env);
            environment.extend(named.filter(|name, _| !variables::is_a_providers_own(name)).iter());
        }
        environment
    }
}
