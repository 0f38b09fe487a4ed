//! `doctor`: what works on this machine, and how to fix what does not.

use std::sync::Arc;

use console::style;
use remuda_common::binding::{DEFAULT, SHELL};
use remuda_common::config::Config;
use remuda_node_agent::provider::{Finding, Health, Providers, diagnose};
use remuda_proto::v1 as pb;
use serde_json::json;

use super::options::Layers;
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::git::current_root;
use crate::local::Hosting;
use crate::settings::Settings;
use crate::{git, output};

const OLDEST_GIT: [u32; 2] = [2, 38];

/// A failure's message already says how to fix it.
fn finding(check: &'static str, outcome: Result<String>) -> Finding {
    match outcome {
        Ok(detail) => Finding { check, health: Health::Ok, detail, fix: None },
        Err(failure) => Finding { check, health: Health::Problem, detail: failure.message, fix: None },
    }
}

fn examine_git() -> Finding {
    let is_too_old = |version: &str| {
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        numbers[..] < OLDEST_GIT[..]
    };
    match git::version() {
        Ok(version) if is_too_old(&version) => Finding {
            check: "version",
            health: Health::Problem,
            detail: format!("{version} is too old"),
            fix: Some("install git 2.38 or later".to_owned()),
        },
        outcome => finding("version", outcome),
    }
}

async fn examine_controller(settings: &Settings) -> Result<String> {
    let mut client = Client::open(settings, Hosting::controller_only()).await?;
    if client.is_local() {
        client.stop_hosting().await;
        return Ok(format!(
            "none is named, so runs are local, with their state in {}",
            settings.state_dir()?.display()
        ));
    }
    let info = client.services().server_info().await?;
    let caller = info.caller.unwrap_or_default();
    let role = output::short_name(caller.role().as_str_name(), "ROLE_");
    let ready = client
        .nodes()
        .await
        .map(|nodes| nodes.iter().filter(|node| node.state() == pb::NodeState::Ready).count());
    let nodes = ready.map(|ready| format!(", nodes ready: {ready}")).unwrap_or_default();
    Ok(format!("version {}, token `{}` ({role}){nodes}", info.version, caller.name))
}

/// Whether the configuration selects or defines the binding, or it is the one that a local run would default to.
fn is_in_use(name: &str, settings: &Settings, layers: &Layers<'_>) -> bool {
    let pool = layers.first(Config::pool).unwrap_or_else(|| vec![DEFAULT.to_owned()]);
    let reviewer = layers.first(|config| config.review.external_provider.clone());
    pool.into_iter().chain(reviewer).any(|used| used == name)
        || layers.first(|config| config.bindings.contains_key(name).then_some(())).is_some()
        // A node offers every CLI that it finds, and any run may ask for one.
        || !settings.is_local()
}

pub(super) async fn run(settings: &Settings, all: bool) -> Result<Exit> {
    let layers = Layers::load(settings, current_root())?;
    let selected = layers.first(Config::pool);
    let mut providers =
        Providers::new(&settings.config.bindings, std::env::vars_os()).map_err(Failure::usage)?;
    let installed = providers.offers().into_iter().map(|offer| offer.name);
    let is_examined = |name: &str| all || settings.global.json || is_in_use(name, settings, &layers);
    let others: Vec<_> = installed.filter(|name| !is_examined(name)).collect();
    // Starting each CLI, twice over, is what takes the time.
    providers.retain(is_examined);
    let providers = Arc::new(providers);
    let mut diagnosis = diagnose(providers.clone(), None).await.map_err(Failure::usage)?;
    diagnosis.add_prices(&providers, settings.config.price_list());
    let is_all_sandboxed = settings.config.node.sandbox || settings.is_local() && layers.asks_for_sandbox();
    diagnosis.add_sandbox(&providers, is_all_sandboxed).await.map_err(Failure::usage)?;
    let reached = examine_controller(settings).await;
    let exit_if_unwell = reached.as_ref().err().map_or(Exit::Failed, |failure| failure.exit);
    let git = examine_git();
    let controller = finding("reachable", reached);

    // A provider that nobody has selected may be missing or signed out without anything being wrong.
    let needed = |name: &str| match &selected {
        Some(pool) => name != SHELL && pool.iter().any(|member| member == name),
        None => name == DEFAULT && settings.is_local(),
    };
    // Being absent is only a warning, until the configuration names the provider.
    for binding in &mut diagnosis.bindings {
        if binding.path.is_none() && selected.is_some() && needed(&binding.name) {
            binding.findings.iter_mut().for_each(|finding| finding.health = Health::Problem);
        }
    }
    let of_needed = diagnosis
        .bindings
        .iter()
        .filter(|binding| needed(&binding.name))
        .flat_map(|binding| &binding.findings);
    let healthy = of_needed
        .chain(&diagnosis.containment)
        .chain([&git, &controller])
        .all(|finding| finding.health != Health::Problem);

    if settings.global.json {
        output::print(json!({
            "healthy": healthy,
            "providers": diagnosis.bindings,
            "containment": diagnosis.containment,
            "git": git,
            "controller": controller,
        }));
    } else {
        diagnosis.bindings.iter().for_each(|binding| print_section(&binding.name, &binding.findings));
        print_section("git", &[git]);
        print_section("containment", &diagnosis.containment);
        print_section("controller", &[controller]);
        if !others.is_empty() {
            output::print(format_args!(
                "\nAlso installed: {}. `remuda doctor --all` checks them.",
                others.join(", ")
            ));
        }
        output::print(if healthy {
            "\nNo problem was found in what is in use."
        } else {
            "\nFix each problem above, and run this again."
        });
    }
    Ok(if healthy { Exit::Done } else { exit_if_unwell })
}

fn print_section(name: &str, findings: &[Finding]) {
    output::print_styled(style(output::harmless(name)).bold());
    for finding in findings {
        let mark = match finding.health {
            Health::Ok => style("ok     ").green(),
            Health::Warning => style("warning").yellow(),
            Health::Problem => style("problem").red(),
        };
        let detail = output::harmless(&finding.detail);
        output::print_styled(format_args!("  {mark}  {}: {detail}", finding.check.replace('_', " ")));
        if let Some(fix) = &finding.fix {
            output::print(format_args!("           fix: {fix}"));
        }
    }
}
