//! What `doctor` finds, as data. Nothing here calls a model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use tokio::task::JoinSet;

use super::version::Version;
use super::{Binding, Providers};
use crate::dialect::{Login, Shipped};
use crate::exec::{self, CancelScope, Containment, Runner, UnsupportedPlatform};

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
    /// `found`, `version`, `signed_in`, `root`, `api_key`, `confine` or `containment`.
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
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, health: Health::Ok, detail: detail.into(), fix: None }
    }

    fn warning(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, health: Health::Warning, detail: detail.into(), fix: Some(fix.into()) }
    }

    fn problem(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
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
    Ok(Diagnosis { bindings, containment: describe(runner.containment()) })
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
    if exec::is_root() {
        findings.push(judge_root(binding));
    }
    if binding.isolation.is_confined() && !runner.containment().landlock {
        let fix = "use Linux 6.2 or later with Landlock on, or remove `confine`";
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
    if let Some(key) = cli.keys.iter().find(|key| binding.environment.get(key).is_some()) {
        return Finding::ok("signed_in", format!("turns get {key}"));
    }
    let fix = format!("{} as this user, or name an API key's variable in `pass_env`", cli.how_to_sign_in);
    match cli.login {
        Login::Command(args) => match binding.probe(runner, args, &CancelScope::default()).await.result {
            Ok(0) => Finding::ok("signed_in", "signed in"),
            _ => Finding::problem("signed_in", "not signed in", fix),
        },
        Login::File(name, mark) => {
            let mut files =
                (cli.state)(&binding.environment).into_iter().map(|directory| directory.join(name));
            if files.any(|file| std::fs::read_to_string(file).is_ok_and(|content| content.contains(mark))) {
                Finding::ok("signed_in", "a stored login was found")
            } else {
                Finding::warning("signed_in", "no stored login was found", fix)
            }
        }
    }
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
    let delegate = "run the node under systemd with `Delegate=yes` and `DelegateSubgroup=agent`";
    let gaps = [
        (
            containment.memory_controller,
            "no memory cgroup is delegated, so `memory_limit` is sampled",
            delegate,
        ),
        (containment.landlock, "`confine` is not available", "use Linux 6.2 or later with Landlock on"),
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
