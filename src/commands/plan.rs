//! `plan check`.

use std::collections::HashMap;
use std::path::Path;

use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use super::options::Layers;
use super::place::Place;
use super::work::plan_source;
use crate::args::WorkArgs;
use crate::exit::{Exit, Failure, Result};
use crate::local::Hosting;
use crate::output::{self, harmless, json};
use crate::session::Session;
use crate::settings::Settings;

const PREREQUISITES_NAMED: usize = 8;

pub(super) async fn parse(
    session: &mut Session,
    plan: &pb::PlanSource,
    options: &pb::RunOptions,
) -> Result<pb::ParsePlanResponse> {
    let request = pb::ParsePlanRequest { plan: Some(plan.clone()), options: Some(options.clone()) };
    let parsed = session.call(async |c| {
        let mut parts = c.client.parse_plan(request.clone()).await?.into_inner();
        let mut whole = parts.message().await?.unwrap_or_default();
        while let Some(more) = parts.message().await? {
            whole.steps.extend(more.steps);
        }
        Ok(whole)
    });
    parsed.await
}

pub(super) fn warn(file: &str, warnings: &[pb::Warning]) {
    for warning in warnings {
        let place = if warning.line > 0 { format!("{file}:{}: ", warning.line) } else { String::new() };
        output::note(format_args!("warning: {place}{}", harmless(&warning.message)));
    }
}

pub(super) async fn check(
    mut settings: Settings,
    path: &Path,
    provider: Vec<String>,
    mermaid: bool,
    no_validation_commands: bool,
) -> Result<Exit> {
    let source = plan_source(path, no_validation_commands)?;
    let root = Place::Scratch.settings_root();
    let options =
        Layers::load(&settings, root.as_deref())?.options(&WorkArgs { provider, ..WorkArgs::default() })?;
    // Reading a plan needs no state, so it leaves the user's alone, and tells no webhook.
    let scratch = tempfile::tempdir()
        .map_err(|cause| Failure::usage(format!("cannot make a temporary folder: {cause}")))?;
    settings.global.state_dir = Some(scratch.path().to_owned());
    settings.config.webhooks.clear();
    let mut session = Session::open(&settings, Hosting::default()).await?;
    let parsed = parse(&mut session, &source, &options).await;
    session.stop_hosting().await;
    let plan = parsed?;
    warn(&source.file_name, &plan.warnings);
    output::print(match (settings.global.json, mermaid) {
        (true, _) => as_json(&plan, &options).to_string(),
        (false, true) => as_mermaid(&plan),
        (false, false) => as_text(&plan, &options),
    });
    Ok(Exit::Done)
}

fn is_done(step: &pb::Step) -> bool {
    step.state() == pb::StepState::Done
}

fn as_json(plan: &pb::ParsePlanResponse, options: &pb::RunOptions) -> Value {
    let step = |step: &pb::Step| {
        json!({
            "id": step.id,
            "title": step.title,
            "line": step.line,
            "after": step.after,
            "checks": step.checks.iter().map(json::check).collect::<Value>(),
            "done": is_done(step),
            "approval": step.needs_approval,
            "fanout": step.may_share_turn,
        })
    };
    json!({
        "format": plan.format,
        "title": plan.title,
        "steps": plan.steps.iter().map(step).collect::<Value>(),
        "project_checks": options.checks,
        "warnings": json::warnings(&plan.warnings),
    })
}

fn as_text(plan: &pb::ParsePlanResponse, options: &pb::RunOptions) -> String {
    let open = plan.steps.iter().filter(|step| !is_done(step)).count();
    let mut lines =
        vec![format!("{} ({} format): {} steps, {open} to do\n", plan.title, plan.format, plan.steps.len())];
    for step in &plan.steps {
        let marks = [
            (is_done(step), " [done]"),
            (step.needs_approval, " [needs approval]"),
            (step.may_share_turn, " [fan-out]"),
        ];
        lines.push(format!(
            "{}  {}{}",
            step.id,
            step.title,
            marks.iter().filter(|(is, _)| *is).map(|(_, mark)| *mark).collect::<String>()
        ));
        let more = if step.after.len() > PREREQUISITES_NAMED {
            format!(", … ({} in all)", step.after.len())
        } else {
            String::new()
        };
        let named = step.after[..step.after.len().min(PREREQUISITES_NAMED)].join(", ");
        lines.extend((!named.is_empty()).then(|| format!("    after: {named}{more}")));
        lines.extend(step.checks.iter().map(|check| format!("    check: {}", json::check(check))));
    }
    lines.push(String::new());
    lines.extend(options.checks.iter().map(|check| format!("Every step must also pass: {check}")));
    lines.push(if plan.steps.iter().any(|step| step.may_share_turn) {
        "Steps marked [fan-out] share turns, up to 8 each, through the provider's subagents.".to_owned()
    } else {
        "Each step gets a turn of its own.".to_owned()
    });
    harmless(&lines.join("\n"))
}

fn as_mermaid(plan: &pb::ParsePlanResponse) -> String {
    let places: HashMap<_, _> =
        plan.steps.iter().enumerate().map(|(place, step)| (&step.id, place)).collect();
    let escaped = |text: String| -> String {
        text.chars()
            .map(|c| {
                if c.is_alphanumeric() || " .,:-_/".contains(c) {
                    c.to_string()
                } else {
                    format!("#{};", u32::from(c))
                }
            })
            .collect()
    };
    let mut lines = vec!["flowchart TD".to_owned()];
    for (place, step) in plan.steps.iter().enumerate() {
        let class = if is_done(step) { ":::done" } else { "" };
        lines.push(format!(
            "    s{place}[\"{}\"]{class}",
            escaped(format!("{} {}", step.id, output::status::title(&step.title)))
        ));
        lines.extend(
            step.after
                .iter()
                .filter_map(|id| places.get(id))
                .map(|earlier| format!("    s{earlier} --> s{place}")),
        );
    }
    lines.push("    classDef done stroke-dasharray: 4".to_owned());
    lines.join("\n")
}
