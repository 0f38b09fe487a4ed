//! What `doctor` finds, as data. Nothing here calls a model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use remuda_common::binding::Metering;
use remuda_common::failure::Cause;
use remuda_common::prices::PriceList;
use remuda_common::usage::{CostBasis, Price};
use serde::Serialize;
use tokio::task::JoinSet;

use super::version::Version;
use super::{Binding, Providers};
use crate::dialect::{Login, Shipped};
use crate::exec::{self, CancelScope, Containment, Level, Runner, UnsupportedPlatform, self_test};
use crate::spend::Tariff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// Turns may work, or work less well than they could.
    Warning,
    /// Turns will fail.
    Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// `found`, `version`, `signed_in`, `root`, `api_key`, `cap`, `price`, `confine`, `sandbox`,
    /// `containment` or `self_test`.
    pub check: &'static str,
    pub health: Health,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BindingDiagnosis {
    pub name: String,
    /// `None` for a shipped CLI that is not installed.
    pub path: Option<PathBuf>,
    pub version: Option<String>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub bindings: Vec<BindingDiagnosis>,
    pub containment: Vec<Finding>,
}

impl Finding {
    pub(super) fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, health: Health::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn warning(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, health: Health::Warning, detail: detail.into(), fix: Some(fix.into()) }
    }

    pub(super) fn problem(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { health: Health::Problem, ..Self::warning(check, detail, fix) }
    }
}

/// Examines every binding and the host. The program must have called [`crate::shim::enter`].
pub async fn diagnose(
    providers: Arc<Providers>,
    cgroup: Option<&Path>,
) -> Result<Diagnosis, UnsupportedPlatform> {
    let runner = Arc::new(Runner::without_state(cgroup)?);
    let mut examinations = JoinSet::new();
    for name in providers.bindings.keys() {
        let name = name.clone();
        let providers = providers.clone();
        let runner = runner.clone();
        examinations.spawn(async move { examine(&runner, &providers, &providers.bindings[&name]).await });
    }
    let mut bindings = examinations.join_all().await;
    bindings.extend(providers.missing.iter().map(|(name, cli)| {
        let fix = format!("install `{cli}` if you want to use it, or set the binding's `binary`");
        let findings = vec![Finding::warning("found", format!("`{cli}` is not on PATH"), fix)];
        BindingDiagnosis { name: name.clone(), path: None, version: None, findings }
    }));
    bindings.sort_by(|a, b| a.name.cmp(&b.name));
    let mut containment = describe(runner.containment());
    if cfg!(windows) && !providers.environment.default_shell().is_absolute() {
        let fix = "install Git for Windows, and put its `cmd` folder on PATH";
        containment.push(Finding::problem("found", "there is no `sh` to run checks with", fix));
    }
    containment.push(match runner.test_self().await {
        Ok(()) => Finding::ok("self_test", format!("passed: {}", self_test::PARTS.join(", "))),
        Err(failed) => Finding::problem("self_test", failed.to_string(), self_test::FIX),
    });
    Ok(Diagnosis { bindings, containment })
}

async fn examine(runner: &Runner, providers: &Providers, binding: &Binding) -> BindingDiagnosis {
    let mut findings = vec![Finding::ok("found", binding.binary.display().to_string())];
    let mut version = None;
    // An operator's own program is never run: nothing says what its flags would do, or cost.
    if let Some(cli) = &binding.kind.shipped {
        version = binding.version(runner, &CancelScope::default()).await;
        findings.push(judge_version(version, Version(cli.verified_version)));
        findings.push(judge_login(runner, binding, cli).await);
        findings.extend(providers.withheld_from(&binding.name).iter().map(|variable| {
            let purpose =
                if cli.keys.contains(&variable.as_str()) { "to be billed on it" } else { "to use it" };
            let fix =
                format!("{purpose}, add `pass_env = [\"{variable}\"]` under `[bindings.{}]`", binding.name);
            Finding::warning("api_key", format!("{variable} is exported, and turns do not get it"), fix)
        }));
    }
    if !binding.kind.is_free {
        findings.push(judge_cap(binding));
    }
    if exec::is_root() {
        findings.push(judge_root(binding));
    }
    if binding.isolation.level != Level::Sandboxed && !runner.containment().can_enforce(&binding.isolation) {
        let fix = "use Linux 6.2 or later with Landlock on, or remove `confine` and `hidden_paths`";
        findings.push(Finding::problem("confine", "confinement is asked for and not available", fix));
    }
    let version = version.map(|version| version.to_string());
    BindingDiagnosis { name: binding.name.clone(), path: Some(binding.binary.clone()), version, findings }
}

fn judge_version(found: Option<Version>, verified: Version) -> Finding {
    let fix = format!("if turns fail or go unmetered, install {verified}");
    match found {
        Some(found) if found == verified => Finding::ok("version", format!("{found}, the verified version")),
        Some(found) if found > verified && found.0[0] == verified.0[0] => {
            Finding::ok("version", format!("{found}, newer than the verified {verified}"))
        }
        Some(found) => {
            Finding::warning("version", format!("{found}; the verified version is {verified}"), fix)
        }
        None => Finding::problem(
            "version",
            "`--version` failed",
            "run it by hand; it may need more in `pass_env`",
        ),
    }
}

async fn judge_login(runner: &Runner, binding: &Binding, cli: &Shipped) -> Finding {
    let mut passed = cli.keys.iter().filter(|key| binding.environment.get(key).is_some());
    if let Some(key) = passed.clone().find(|key| binding.takes_key(key)) {
        return Finding::ok("signed_in", format!("turns get {key}"));
    }
    let fix = match (passed.next(), cli.keys.first()) {
        (Some(ignored), Some(taken)) => {
            format!("it ignores {ignored}; pass the key as {taken}, or set `gateway = true`")
        }
        _ => format!("{} as this user, or name an API key's variable in `pass_env`", cli.how_to_sign_in),
    };
    match cli.login {
        Login::Command { args, .. } => {
            match binding.probe(runner, args, &CancelScope::default()).await.result {
                Ok(0) => Finding::ok("signed_in", "signed in"),
                _ => Finding::problem("signed_in", "not signed in", fix),
            }
        }
        Login::File(..) if binding.has_stored_login(cli) => {
            Finding::ok("signed_in", "a stored login was found")
        }
        Login::File(..) => Finding::warning("signed_in", "no stored login was found", fix),
    }
}

/// An estimated cap is what most logins allow, so it is no warning.
fn judge_cap(binding: &Binding) -> Finding {
    match binding.route_for(binding.model(binding.config.settings().resolved_model())) {
        Ok(route) => {
            Finding::ok("cap", format!("hard: requests go through the gateway to {}", route.server()))
        }
        Err(reason) => {
            let firmness = if binding.metering() == Metering::None { "none can hold" } else { "estimated" };
            Finding::ok("cap", format!("{firmness}, since {reason}; for a hard cap, {}", reason.fix()))
        }
    }
}

impl Diagnosis {
    /// Adds the price that each binding's model gets. `prices` are the operator's.
    #[doc(hidden)]
    pub fn add_prices(&mut self, providers: &Providers, prices: PriceList) {
        let prices = Arc::new(prices);
        for diagnosis in &mut self.bindings {
            let binding = providers.binding(&diagnosis.name);
            diagnosis.findings.extend(binding.and_then(|binding| judge_price(binding, &prices)));
        }
    }
}

fn judge_price(binding: &Binding, prices: &Arc<PriceList>) -> Option<Finding> {
    if binding.flat().is_some() || binding.metering() == Metering::None {
        return None;
    } else if binding.is_subscription() {
        return Some(Finding::ok("price", "nothing for each token, since it is a subscription"));
    }
    let settings = binding.config.settings();
    let Some(model) = binding.model(settings.resolved_model()) else {
        return Some(Finding::ok("price", "that of whichever model answers, since the binding names none"));
    };
    let tariff = Tariff { prices: prices.clone(), ..Tariff::default() };
    Some(match tariff.rates(model) {
        Some((rates, basis)) => {
            let source = if basis == CostBasis::OperatorPrice { "your prices" } else { "the shipped table" };
            let mut detail =
                format!("`{model}` from {source}, per million tokens: {}", describe_price(rates.ordinary));
            if let Some(long) = rates.long_context {
                detail += &format!("; above {} tokens of input: {}", long.above, describe_price(long.price));
            }
            Finding::ok("price", detail)
        }
        None if binding.metering() == Metering::TokensAndCost => Finding::ok(
            "price",
            format!("`{model}` has only the provider's own, so a cap in dollars is estimated"),
        ),
        None => Finding::warning("price", format!("`{model}` has none"), Cause::UnpricedModel.hint()),
    })
}

fn describe_price(price: Price) -> String {
    let Price { input, output, cache_read, cache_write } = price;
    format!("{input} input, {output} output, {cache_read} cache read, {cache_write} cache write")
}

fn judge_root(binding: &Binding) -> Finding {
    let refusal = binding.kind.shipped.as_ref().and_then(|cli| cli.root_refusal.as_ref());
    if let Some(refusal) = refusal
        && binding.environment.get(refusal.unless) != Some("1")
        && binding.config.allowed_tools.as_ref().is_none_or(Vec::is_empty)
    {
        let fix = format!(
            "run the node as an ordinary user, or set `{} = \"1\"` in the binding's `env`",
            refusal.unless
        );
        Finding::problem("root", refusal.detail, fix)
    } else {
        Finding::warning("root", "turns run as root", "run the node as an ordinary user")
    }
}

fn describe(containment: &Containment) -> Vec<Finding> {
    let mut findings = vec![Finding::ok("containment", containment.names().join(", "))];
    if !cfg!(target_os = "linux") {
        let gaps = [
            Some("a turn can signal other processes, and read and change Remuda's own store and token"),
            containment
                .descendants_may_escape
                .then_some("a process that detaches itself at once can outlive its turn"),
        ];
        let fix = "run plans that you do not trust on a Linux node";
        findings
            .extend(gaps.into_iter().flatten().map(|detail| Finding::warning("containment", detail, fix)));
        return findings;
    }
    let delegate = "run the node under systemd with `Delegate=yes` and `DelegateSubgroup=agent`";
    let allow_namespaces = "allow user namespaces, or use Linux 6.2 or later with Landlock on";
    let gaps = [
        (
            containment.memory_controller,
            "no memory cgroup is delegated, so `memory_limit` is sampled",
            delegate,
        ),
        (containment.landlock, "`confine` is not available", "use Linux 6.2 or later with Landlock on"),
        (containment.can_hide(), "a turn can read and change Remuda's own store and token", allow_namespaces),
        (
            containment.mount_namespace || !containment.landlock,
            "Landlock hides the store, so a turn cannot make a file directly in a folder above the state directory",
            "allow user namespaces, or keep the state outside the home folder with --state-dir",
        ),
        (
            containment.signal_scoping,
            "a turn can signal other processes",
            "use Linux 6.12 or later with Landlock on",
        ),
    ];
    let gaps = gaps.into_iter().filter(|(present, ..)| !present);
    findings.extend(gaps.map(|(_, detail, fix)| Finding::warning("containment", detail, fix)));
    findings
}
