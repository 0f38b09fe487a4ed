//! Where each webhook has got to in the event log.

use std::collections::BTreeMap;

use remuda_common::config::WebhookFormat;
use remuda_common::content::sha256;
use remuda_common::stored_key;

use super::Webhook;
use crate::store::{Kind, Statement, put_record};

/// The last event that each webhook is done with, by its key.
pub(super) type Cursors = BTreeMap<String, u64>;

impl Webhook {
    /// What its cursor is stored under: digests, since a URL is often a secret. A new key would skip a backlog.
    pub(super) fn key(&self) -> String {
        self.receiver_key() + &self.first_release_key()
    }

    /// The part of the key that stays when `events` is edited.
    fn receiver_key(&self) -> String {
        let project = self.project.as_deref().unwrap_or_default();
        sha256(format!("{} {} {project}", self.config.url, self.format_name()).as_bytes()) + "/"
    }

    fn first_release_key(&self) -> String {
        let events = stored_key::optional(self.config.events.as_deref().map(stored_key::list));
        sha256(format!("{} {} {events}", self.config.url, self.format_name()).as_bytes())
    }

    fn format_name(&self) -> &'static str {
        match self.config.format {
            WebhookFormat::CloudEvents => "CloudEvents",
            WebhookFormat::Slack => "Slack",
        }
    }
}

/// Gives a cursor to each webhook that has none. One whose `events` were edited takes over the cursor that it had,
/// and a new one starts at `last_event`.
pub(super) fn for_new_webhooks(webhooks: &[Webhook], stored: &Cursors, last_event: u64) -> Vec<Statement> {
    let in_use: Vec<_> = webhooks.iter().map(Webhook::key).collect();
    let mut rows = Vec::new();
    for webhook in webhooks.iter().filter(|webhook| !stored.contains_key(&webhook.key())) {
        let (receiver, first_release) = (webhook.receiver_key(), webhook.first_release_key());
        let was_its_own = |key: &String| {
            (key.starts_with(&receiver) && !in_use.contains(key))
                || (webhook.project.is_none() && *key == first_release)
        };
        let earlier: Vec<_> = stored.iter().filter(|(key, _)| was_its_own(key)).collect();
        let cursor = earlier.iter().map(|&(_, &cursor)| cursor).min().unwrap_or(last_event);
        rows.push(put_record(Kind::WebhookCursor, &webhook.key(), Some(&cursor)));
        rows.extend(earlier.iter().map(|(key, _)| put_record(Kind::WebhookCursor, key, None::<&u64>)));
    }
    rows
}

#[cfg(test)]
mod tests {
    use remuda_common::config::WebhookConfig;

    use super::*;

    #[test]
    fn a_webhook_finds_its_cursor_from_the_first_release() {
        let key = |format, events| {
            let config = WebhookConfig { url: "https://example.com/h".into(), secret: None, events, format };
            Webhook { config, project: None }.first_release_key()
        };
        assert_eq!(
            key(WebhookFormat::CloudEvents, None),
            "94f957197c0164bd0fff1610adc8dee51426bc07bdd87676d43212e88dd4510e"
        );
        assert_eq!(
            key(WebhookFormat::Slack, Some(vec!["agent.*".into(), "step.failed".into()])),
            "130af99f2ec8fe920d26483a9781c99f0ab3ce5c82ee8bfb9d6d13671adcecd6"
        );
    }
}
