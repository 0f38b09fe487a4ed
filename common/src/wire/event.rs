//! An event as JSON: a line of `remuda events`, and the `data` of a webhook.

use std::time::Duration;

use remuda_proto::v1 as pb;
use serde_json::{Map, Value};

use crate::failure::Failure;
use crate::usage::Amount;

/// Fields that do not apply to the event are left out.
pub fn event_json(event: &pb::Event) -> Value {
    let lifecycle = !event.agent_id.is_empty();
    let text = |text: &str| (!text.is_empty()).then(|| Value::from(text));
    let time =
        |time: Option<prost_types::Timestamp>| time.and_then(super::time).map(|time| time.to_string().into());
    let failure = event.failure.as_ref().map(Failure::from);
    let spent = event.spent.map(|spent| Amount::from(Some(spent)));
    let duration = event.duration.and_then(|duration| Duration::try_from(duration).ok());
    let fields = [
        ("sequence", Some(event.sequence.into())),
        ("time", time(event.time)),
        ("type", text(&event.r#type)),
        ("project", text(&event.project)),
        ("run_id", text(&event.run_id)),
        ("invocation_id", if lifecycle { text(&event.run_id) } else { None }),
        ("agent_id", text(&event.agent_id)),
        ("outcome", text(&event.outcome)),
        (
            "duration_ms",
            duration.map(|duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX).into()),
        ),
        ("metadata", lifecycle.then(|| event.metadata.clone().into_iter().collect())),
        ("step_id", text(&event.step_id)),
        ("attempt_id", text(&event.attempt_id)),
        ("node", text(&event.node)),
        ("provider", text(&event.provider)),
        ("subject", text(&event.subject)),
        ("actor", text(&event.actor)),
        ("failure_category", failure.map(|failure| failure.category.name().into())),
        ("failure_causes", failure.map(|failure| failure.causes.iter().map(|cause| cause.name()).collect())),
        ("cost_usd", spent.map(|spent| spent.usd.dollars().into())),
        ("tokens", spent.map(|spent| spent.tokens.into())),
        ("until", time(event.until_time)),
        ("commit", text(&event.commit)),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect::<Map<_, _>>().into()
}
