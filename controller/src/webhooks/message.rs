//! An event as a CloudEvent, and the signed request that carries a body.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use http::{Uri, header};
use http_body_util::Full;
use percent_encoding::percent_decode_str;
use remuda_common::config::{WebhookConfig, WebhookFormat};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use ring::hmac;
use serde_json::{Value, json};

/// The time keeps it unique even after the store is restored from a backup.
fn id_of(event: &pb::Event) -> String {
    format!("evt_{}_{}", event.sequence, event.time.unwrap_or_default().seconds)
}

pub(super) fn request_for(
    webhook: &WebhookConfig,
    event: &pb::Event,
    body: String,
) -> http::Result<http::Request<Full<Bytes>>> {
    let content_type = match webhook.format {
        WebhookFormat::Slack => "application/json",
        WebhookFormat::CloudEvents => "application/cloudevents+json",
    };
    let (id, sent) = (id_of(event), jiff::Timestamp::now().as_second());
    let url: Uri = webhook.url.parse()?;
    let mut request = http::Request::post(&url)
        .header(header::CONTENT_TYPE, content_type)
        .header("webhook-id", &id)
        .header("webhook-timestamp", sent);
    if let Some((login, _)) = url.authority().and_then(|authority| authority.as_str().rsplit_once('@')) {
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let login: Vec<_> = percent_decode_str(&format!("{user}:{password}")).collect();
        request = request.header(header::AUTHORIZATION, format!("Basic {}", BASE64.encode(login)));
    }
    if let Some(secret) = &webhook.secret {
        request = request.header("webhook-signature", signatures(secret, &format!("{id}.{sent}.{body}")));
    }
    request.body(body.into())
}

pub(super) fn cloud_event(event: &pb::Event) -> Value {
    let data = wire::event_json(event);
    let mut envelope = json!({
        "specversion": "1.0",
        "id": id_of(event),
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

/// As Standard Webhooks specifies. A secret with no `whsec_` is the key as it is written, while that standard's
/// libraries decode it all the same. So one that is base64 gives both signatures, which the header allows.
fn signatures(secret: &str, content: &str) -> String {
    let keys =
        match (secret.strip_prefix("whsec_").map(|encoded| BASE64.decode(encoded)), BASE64.decode(secret)) {
            (Some(Ok(key)), _) => vec![key],
            (_, Ok(decoded)) => vec![secret.into(), decoded],
            (_, Err(_)) => vec![secret.into()],
        };
    let sign = |key: &Vec<u8>| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), content.as_bytes());
    keys.iter().map(|key| format!("v1,{}", BASE64.encode(sign(key)))).collect::<Vec<_>>().join(" ")
}
