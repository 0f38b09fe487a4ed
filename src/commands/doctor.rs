//! `doctor`: what works on this machine, and how to fix what does not.

use std::sync::Arc;

use console::style;
use remuda_common::binding::{DEFAULT, SHELL};
use remuda_node_agent::provider::{Finding, Health, Providers, diagnose};
use remuda_proto::v1 as pb;
use serde_json::json;

use super::options::Layers;
use super::place::Place;
use crate::exit::{Exit, Failure, Result};
use crate::local::Hosting;
use crate::session::Session;
use crate::settings::Settings;
use crate::{git, output};

const OLDEST_GIT: [u32; 2] = [2, 38];

fn finding(check: &'static str, outcome: std::result::Result<String, (String, &str)>) -> Finding {
    match outcome {
        Ok(detail) => Finding { check, health: Health::Ok, detail, fix: None },
        Err((detail, fix)) => Finding {
            check,
            health: Health::Problem,
            detail,
            fix: Some(fix.to_owned()).filter(|fix| !fix.is_empty()),
        },
    }
}

fn examine_git() -> Finding {
    let outcome = git::version().map_err(|failure| (failure.message, "")).and_then(|version| {
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        if numbers[..] >= OLDEST_GIT[..] {
            Ok(version)
        } else {
            Err((format!("{version} is too old"), "install git 2.38 or later"))
        }
    });
    finding("version", outcome)
}

async fn examine_controller(settings: &Settings) -> Result<String> {
    let mut session = Session::open(settings, Hosting::default()).await?;
    if session.is_local() {
        session.stop_hosting().await;
        return Ok(format!(
            "none is named, so runs are local, with their state in {}",
            settings.state_dir()?.display()
        ));
    }
    let info = session.clients().server_info().await?;
    let caller = info.caller.unwrap_or_default();
    let role = output::short_name(caller.role().as_str_name(), "ROLE_");
    let ready = session
        .nodes()
        .await
        .map(|nodes| nodes.iter().filter(|node| node.state() == pb::NodeState::Ready).count());
    let nodes = ready.map(|ready| format!(", {ready} nodes ready")).unwrap_or_default();
    Ok(format!("version {}, token `{}` ({role}){nodes}", info.version, caller.name))
}

pub(super) async fn run(settings: &Settings) -> Result<Exit> {
    let root = Place::Scratch.settings_root();
    let selected = Layers::load(settings, root.as_deref())?.first(remuda_common::config::Config::pool);
    let providers = Providers::new(&settings.config.bindings, std::env::vars_os()).map_err(Failure::usage)?;
    let mut diagnosis = diagnose(Arc::new(providers), None).await.map_err(Failure::usage)?;
    let reached = examine_controller(settings).await;
    let exit_if_unwell = reached.as_ref().err().map_or(Exit::Failed, |failure| failure.exit);
    let (git, controller) =
        (examine_git(), finding("reachable", reached.map_err(|failure| (failure.message, ""))));

    // A provider that nobody has selected may be missing or signed out without anything being wrong.
    let needed = |name: &str| {
        let by_default = settings.global.controller.is_none() && name == DEFAULT;
        name != SHELL && selected.as_ref().map_or(by_default, |pool| pool.iter().any(|own| own == name))
    };
    for binding in diagnosis
        .bindings
        .iter_mut()
        .filter(|binding| binding.path.is_none() && selected.is_some() && needed(&binding.name))
    {
        binding.findings.iter_mut().for_each(|finding| finding.health = Health::Problem);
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
    }
    Ok(if healthy { Exit::Done } else { exit_if_unwell })
}

fn print_section(name: &str, findings: &[Finding]) {
    output::print(style(name).bold());
    for finding in findings {
        let mark = match finding.health {
            Health::Ok => style("ok     ").green(),
            Health::Warning => style("warning").yellow(),
            Health::Problem => style("problem").red(),
        };
        output::print(format_args!("  {mark}  {}: {}", finding.check.replace('_', " "), finding.detail));
        finding.fix.iter().for_each(|fix| _ = output::print(format_args!("           fix: {fix}")));
    }
}
