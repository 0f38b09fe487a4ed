//! An event as a signed request, in CloudEvents' form or Slack's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use http_body_util::Full;
use remuda_common::config::{WebhookConfig, WebhookFormat};
use remuda_common::{shell, wire};
use remuda_proto::v1 as pb;
use ring::hmac;
use serde_json::{Value, json};

pub(super) fn request_for(
    webhook: &WebhookConfig,
    event: &pb::Event,
) -> http::Result<http::Request<Full<Bytes>>> {
    let data = wire::event_json(event);
    // The time keeps the id unique even after the store is restored from a backup.
    let id = format!("evt_{}_{}", event.sequence, event.time.unwrap_or_default().seconds);
    let (content_type, body) = match webhook.format {
        WebhookFormat::Slack => ("application/json", json!({ "text": slack_text(event) })),
        WebhookFormat::CloudEvents => ("application/cloudevents+json", cloud_event(&id, event, data)),
    };
    let (body, sent) = (body.to_string(), jiff::Timestamp::now().as_second());
    let mut request = http::Request::post(&webhook.url)
        .header(http::header::CONTENT_TYPE, content_type)
        .header("webhook-id", &id)
        .header("webhook-timestamp", sent);
    if let Some(secret) = &webhook.secret {
        request = request.header("webhook-signature", signature(secret, &id, sent, &body));
    }
    request.body(body.into())
}

fn cloud_event(id: &str, event: &pb::Event, data: Value) -> Value {
    let mut envelope = json!({
        "specversion": "1.0",
        "id": id,
        "source": format!("/remuda/{}", event.project).trim_end_matches('/'),
        "type": event.r#type,
        "time": data["time"],
        "datacontenttype": "application/json",
    });
    if !event.run_id.is_empty() {
        envelope["subject"] = event.run_id.clone().into();
    }
    envelope["data"] = data;
    envelope
}

/// As Standard Webhooks specifies. A secret that is not `whsec_` and base64 is used as it is written.
fn signature(secret: &str, id: &str, sent: i64, body: &str) -> String {
    let decoded = secret.strip_prefix("whsec_").and_then(|encoded| BASE64.decode(encoded).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, decoded.as_deref().unwrap_or(secret.as_bytes()));
    format!("v1,{}", BASE64.encode(hmac::sign(&key, format!("{id}.{sent}.{body}").as_bytes())))
}

fn slack_text(event: &pb::Event) -> String {
    let pb::Event { run_id: run, step_id: step, subject, provider, node, .. } = event;
    let command = |verb| shell::step_command(verb, run, step);
    // Slack has no escape for its markup, but applies none in a code span.
    let code = |text: &str| format!("`{}`", text.replace('`', "'"));
    let text = match (event.r#type.as_str(), event.outcome.as_str()) {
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
    };
    // A step's id is the plan author's text, and must not become a mention or a link.
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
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
            slack_text(&event),
            r"A step needs approval: `remuda approve r ''$'\x60''&lt;!channel&gt;'`"
        );
    }
}
