//! Reading a plan, having the controller parse it, and `plan check`.

use std::collections::HashMap;
use std::path::Path;

use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use super::options::Layers;
use super::place::current_root;
use crate::args::{PlanCheck, WorkArgs};
use crate::exit::{Exit, Failure, Result};
use crate::files;
use crate::local::Hosting;
use crate::output::{self, harmless, json};
use crate::session::Session;
use crate::settings::Settings;

const PREREQUISITES_NAMED: usize = 8;

pub(super) fn read(path: &Path) -> Result<pb::PlanSource> {
    let markdown = files::read(path, "plan")?.into();
    Ok(pb::PlanSource { markdown, file_name: path.display().to_string(), ..Default::default() })
}

pub(super) async fn parse(
    session: &mut Session,
    plan: &pb::PlanSource,
    options: &pb::RunOptions,
) -> Result<pb::ParsePlanResponse> {
    let request = pb::ParsePlanRequest {
        plan: Some(plan.clone()),
        options: Some(options.clone()),
        caller: session.caller()?,
    };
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

pub(super) async fn check(mut settings: Settings, args: PlanCheck) -> Result<Exit> {
    let mut source = read(&args.plan)?;
    source.ignore_validation_commands = args.no_validation_commands;
    let work = WorkArgs { provider: args.provider, ..WorkArgs::default() };
    let options = Layers::load(&settings, current_root())?.options(&work)?;
    // Reading a plan needs no state, so it leaves the user's alone, and tells no webhook.
    let scratch = tempfile::tempdir()
        .map_err(|cause| Failure::usage(format!("cannot make a temporary folder: {cause}")))?;
    settings.global.state_dir = Some(scratch.path().to_owned());
    settings.config.webhooks.clear();
    let mut session = Session::open(&settings, Hosting::controller_only()).await?;
    let parsed = parse(&mut session, &source, &options).await;
    session.stop_hosting().await;
    let plan = parsed?;
    warn(&source.file_name, &plan.warnings);
    output::print(match (settings.global.json, args.mermaid) {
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
        let marks: String = marks.iter().filter(|(applies, _)| *applies).map(|(_, mark)| *mark).collect();
        lines.push(format!("{}  {}{marks}", step.id, step.title));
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
    let mut lines = vec!["flowchart TD".to_owned()];
    for (place, step) in plan.steps.iter().enumerate() {
        let class = if is_done(step) { ":::done" } else { "" };
        let label = mermaid_text(&format!("{} {}", step.id, output::status::title(&step.title)));
        lines.push(format!("    s{place}[\"{label}\"]{class}"));
        for earlier in step.after.iter().filter_map(|id| places.get(id)) {
            lines.push(format!("    s{earlier} --> s{place}"));
        }
    }
    lines.push("    classDef done stroke-dasharray: 4".to_owned());
    lines.join("\n")
}

/// Writes whatever Mermaid could take for syntax as an entity code.
fn mermaid_text(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || " .,:-_/".contains(c);
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { format!("#{};", u32::from(c)) }).collect()
}
