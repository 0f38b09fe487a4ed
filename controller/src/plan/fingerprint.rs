//! Names a step by what it asks, so that an edited plan keeps its finished steps.

use std::collections::HashMap;

use ring::digest::{Context, SHA256};

use super::{Check, Format, Plan, PlanStep, lines};

const FINGERPRINT_BYTES: usize = 8;

pub(super) fn assign(plan: &mut Plan) {
    let mut uses = HashMap::<String, u32>::new();
    for step in &mut plan.steps {
        step.fingerprint = of_step(step, plan.format);
        *uses.entry(step.fingerprint.clone()).or_default() += 1;
    }
    // Steps that read alike are told apart by their heading, and then by their order under it.
    let mut seen = HashMap::<String, u32>::new();
    for step in plan.steps.iter_mut().filter(|step| uses[&step.fingerprint] > 1) {
        let placed = hash([step.fingerprint.as_str(), &plan.groups[step.group].heading]);
        let repeat = seen.entry(placed.clone()).or_default();
        *repeat += 1;
        step.fingerprint = hash([placed.as_str(), &repeat.to_string()]);
    }
}

fn of_step(step: &PlanStep, format: Format) -> String {
    let (header, body) = match format {
        Format::Outline => ("", step.text.as_str()),
        Format::Tasks => (step.title.as_str(), step.text.split_once('\n').map_or("", |(_, body)| body)),
    };
    let words = body.lines().flat_map(|line| {
        let item = lines::list_item(line).unwrap_or(line);
        lines::checkbox(item).map_or(item, |(_, rest)| rest).split_whitespace()
    });
    let checks = step.checks.iter().flat_map(|check| match check {
        Check::Command(command) => ["\ncommand", command],
        Check::File(path) => ["\nfile", path],
    });
    hash(std::iter::once(header).chain(words).chain(checks))
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut context = Context::new(&SHA256);
    context.update(parts.into_iter().flat_map(|part| [part, "\0"]).collect::<String>().as_bytes());
    hex::encode(&context.finish().as_ref()[..FINGERPRINT_BYTES])
}
