//! An event as a Slack message, which says what happened, to which run, and why.

use remuda_common::shell;
use remuda_common::text::first_chars;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use crate::store::RunSummary;

const QUOTED_CHARS: usize = 300;

/// `run` is the event's, if it has one that is still kept.
pub(super) fn message(event: &pb::Event, run: Option<&RunSummary>) -> Value {
    let lines = [
        Some(headline(event)),
        run.map(describe),
        reason(event, run).map(|why| format!("Why: {}", code(why))),
    ];
    let text = lines.into_iter().flatten().collect::<Vec<_>>().join("\n");
    // A title or a step's id is the plan author's text, and must not become a mention or a link.
    json!({"text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")})
}

/// Slack has no escape for its markup, but applies none in a code span.
fn code(text: &str) -> String {
    format!("`{}`", first_chars(text, QUOTED_CHARS).replace('`', "'").replace(char::is_control, " "))
}

fn headline(event: &pb::Event) -> String {
    let pb::Event { run_id: run, step_id: step, subject, provider, node, .. } = event;
    let command = |verb| shell::step_command(verb, run, step);
    match (event.r#type.as_str(), event.outcome.as_str()) {
        ("agent.invoked", _) => format!("Run `{run}` started."),
        ("agent.completed", "ok") => format!("Run `{run}` succeeded: `remuda report {run}`"),
        ("agent.completed", "cancelled") => format!("Run `{run}` was cancelled."),
        ("agent.completed", _) => format!("Run `{run}` failed: `remuda report {run}`"),
        ("step.needs_approval", _) if event.attempt_id.is_empty() => {
            format!("A step needs approval: `{}`", command("approve"))
        }
        ("step.needs_approval", _) => {
            format!("A step waits for its sign-off: `{}`, then `{}`", command("diff"), command("approve"))
        }
        ("step.needs_answer", _) => {
            format!("A step has a question: `remuda status {run}`, then `{} TEXT`", command("answer"))
        }
        ("budget.warning", _) => format!("Budget {} is 80% spent.", code(subject)),
        ("budget.reached", _) => format!("Budget {} is reached: `remuda budget list`", code(subject)),
        ("provider.needs_sign_in", _) => format!("`{provider}` needs to be signed in on node `{node}`."),
        (kind, _) => {
            let about = [run, step, subject, node].into_iter().filter(|part| !part.is_empty());
            about.fold(kind.to_owned(), |text, part| format!("{text} {}", code(part)))
        }
    }
}

fn describe(run: &RunSummary) -> String {
    let spec = &run.spec;
    let name = code(if spec.title.is_empty() { &spec.id } else { &spec.title });
    let batch = if spec.batch.is_empty() { String::new() } else { format!(", batch {}", code(&spec.batch)) };
    format!("{name}, in project {}{batch}", code(&spec.project))
}

/// Both are Remuda's own words, and hold no provider's text.
fn reason<'a>(event: &'a pb::Event, run: Option<&'a RunSummary>) -> Option<&'a str> {
    let reason = match run {
        Some(run) if event.r#type == "agent.completed" => &run.state.reason,
        _ => &event.failure.as_ref()?.summary,
    };
    (!reason.is_empty()).then_some(reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_gets_step_ids_as_text() {
        let event = pb::Event {
            r#type: "step.needs_approval".into(),
            run_id: "r".into(),
            step_id: "`<!channel>".into(),
            ..Default::default()
        };
        assert_eq!(
            message(&event, None)["text"],
            r"A step needs approval: `remuda approve r ''$'\x60''&lt;!channel&gt;'`"
        );
    }
}
