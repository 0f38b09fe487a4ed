//! Reading a plan, having the controller parse it, and `plan check`.

use std::collections::HashMap;
use std::path::Path;

use remuda_proto::v1 as pb;
use remuda_system::paths::{RealPath, to_text};
use serde_json::{Value, json};

use super::options::Layers;
use crate::args::{PlanCheck, ReadingArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::files;
use crate::git::current_root;
use crate::local::Hosting;
use crate::output::{self, harmless, json};
use crate::settings::Settings;

const PREREQUISITES_NAMED: usize = 8;
const REMEDY: &str =
    "correct the plan, choose another reading with --format, or pass --accept-reading to run it as shown";

pub(super) fn read(path: &Path, reading: &ReadingArgs) -> Result<pb::PlanSource> {
    Ok(pb::PlanSource {
        markdown: files::read(path, "plan")?.into(),
        file_name: to_text(path),
        format: reading.format.clone().unwrap_or_default(),
        accept_reading: reading.accept_reading,
        include_optional: reading.optional,
        split_tasks: reading.split_tasks,
        ..Default::default()
    })
}

pub(super) async fn parse(
    client: &mut Client,
    plan: &pb::PlanSource,
    options: &pb::RunOptions,
) -> Result<pb::ParsePlanResponse> {
    let request = pb::ParsePlanRequest {
        plan: Some(plan.clone()),
        options: Some(options.clone()),
        caller: client.caller()?,
        // Only a plan with a key can have an earlier run to look for.
        project: if plan.key.is_empty() { String::new() } else { client.project.clone() },
    };
    let parsed = client.call(async |c| {
        let mut parts = c.client.parse_plan(request.clone()).await?.into_inner();
        let mut whole = parts.message().await?.unwrap_or_default();
        while let Some(more) = parts.message().await? {
            whole.steps.extend(more.steps);
        }
        Ok(whole)
    });
    let parsed = parsed.await?;
    // An older controller would pass over these choices without a word.
    if parsed.read_as.is_empty() && (!plan.format.is_empty() || plan.include_optional || plan.split_tasks) {
        return Err(Failure::usage(
            "the controller does not know --format, --optional or --split-tasks; upgrade it",
        ));
    }
    Ok(parsed)
}

/// Refuses a reading that is in doubt, and notes in the plan which of its documents are not there.
pub(super) fn confirm(
    plan: &mut pb::PlanSource,
    parsed: &pb::ParsePlanResponse,
    options: &pb::RunOptions,
) -> Result<()> {
    let file = harmless(&plan.file_name);
    if !parsed.doubts.is_empty() {
        output::note(as_text(parsed, options));
        warn(&file, &parsed.doubts);
        return Err(Failure::usage(format!("{file} may be misread, so nothing was started; {REMEDY}")));
    }
    let real = Path::new(&plan.file_name).real_path().unwrap_or_default();
    let absent = parsed.documents.iter().filter(|name| !real.with_file_name(name).exists());
    plan.absent_documents = absent.cloned().collect();
    Ok(())
}

pub(super) fn warn(file: &str, warnings: &[pb::Warning]) {
    for warning in warnings {
        let place = if warning.line > 0 { format!("{file}:{}: ", warning.line) } else { String::new() };
        output::note(format_args!("warning: {place}{}", harmless(&warning.message)));
    }
}

pub(super) async fn check(mut settings: Settings, args: PlanCheck) -> Result<Exit> {
    let mut source = read(&args.plan, &args.reading)?;
    source.ignore_validation_commands = args.no_validation_commands;
    let work = WorkArgs { provider: args.provider, ..WorkArgs::default() };
    let options = Layers::load(&settings, current_root())?.options(&work)?;
    // Reading a plan needs no state, so it leaves the user's alone, and tells no webhook.
    let scratch = tempfile::tempdir()
        .map_err(|cause| Failure::usage(format!("cannot make a temporary folder: {cause}")))?;
    settings.global.state_dir = Some(scratch.path().to_owned());
    settings.config.webhooks.clear();
    let mut client = Client::open(&settings, Hosting::controller_only()).await?;
    let parsed = parse(&mut client, &source, &options).await;
    client.stop_hosting().await;
    let plan = parsed?;
    warn(&source.file_name, &plan.warnings);
    output::print(match (settings.global.json, args.mermaid) {
        (true, _) => as_json(&plan, &options).to_string(),
        (false, true) => as_mermaid(&plan),
        (false, false) => as_text(&plan, &options),
    });
    if !plan.doubts.is_empty() {
        output::note(format_args!("warning: this reading is doubtful, so `run` will stop; {REMEDY}"));
    }
    Ok(Exit::Done)
}

fn is_done(step: &pb::Step) -> bool {
    step.state() == pb::StepState::Done
}

fn is_skipped(step: &pb::Step) -> bool {
    step.state() == pb::StepState::Skipped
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
            "optional": step.optional,
            "skipped": is_skipped(step),
            "skipped_parts": step.skipped_parts,
            "approval": step.needs_approval,
            "sign_off": step.needs_sign_off,
            "fanout": step.may_share_turn,
        })
    };
    json!({
        "format": plan.format,
        "read_as": if plan.read_as.is_empty() { &plan.format } else { &plan.read_as },
        "reading": plan.reading,
        "doubts": json::warnings(&plan.doubts),
        "title": plan.title,
        "steps": plan.steps.iter().map(step).collect::<Value>(),
        "project_checks": options.checks,
        "warnings": json::warnings(&plan.warnings),
    })
}

fn as_text(plan: &pb::ParsePlanResponse, options: &pb::RunOptions) -> String {
    let open = plan.steps.iter().filter(|step| !is_done(step) && !is_skipped(step)).count();
    let format = if plan.read_as.is_empty() { &plan.format } else { &plan.read_as };
    let mut lines = vec![
        format!("{} ({format} format): {} steps, {open} to do", plan.title, plan.steps.len()),
        if plan.reading.is_empty() { String::new() } else { format!("It was {}.\n", plan.reading) },
    ];
    for step in &plan.steps {
        let marks = [
            (is_done(step), " [done]"),
            (step.optional, " [optional]"),
            (is_skipped(step), " [skipped]"),
            (step.needs_approval, " [needs approval]"),
            (step.needs_sign_off, " [needs sign-off]"),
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
        lines.extend(step.skipped_parts.iter().map(|part| format!("    optional, skipped: {part}")));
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
