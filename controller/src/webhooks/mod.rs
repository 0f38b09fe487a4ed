//! Pushing the event log to webhooks: in order, at least once, and from the leader only.

mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use remuda_common::config::{WebhookConfig, WebhookFormat, matches_pattern};
use remuda_common::content::sha256;
use remuda_common::stored_key;
use remuda_common::transport::tls;
use remuda_proto::v1 as pb;

use crate::engine::{EngineError, Handle};
use crate::store::{Kind, Statement, Store, StoreError, put_record};

/// What a webhook with no `events` gets: the lifecycle, and whatever needs a person.
const DEFAULT_EVENTS: [&str; 6] = [
    "agent.*",
    "step.needs_approval",
    "step.needs_answer",
    "budget.warning",
    "budget.reached",
    "provider.needs_sign_in",
];
const EVENTS_AT_ONCE: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The wait between tries doubles from the first to the longest.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_mins(1);
/// After the store has failed.
const STORE_WAIT: Duration = Duration::from_secs(2);
/// About three days. After that the event is given up, so that one which the receiver will never take
/// cannot hold back the rest for ever.
const MAX_TRIES: u32 = 4320;
/// How long a controller that is about to exit waits for receivers, and how often it looks.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// The configured webhooks. Each has a cursor in the store: the last event that it is done with.
pub(crate) struct Webhooks {
    configured: Vec<WebhookConfig>,
    store: Arc<Store>,
    /// The cursor keys of the webhooks whose last try failed.
    failing: Mutex<BTreeSet<String>>,
}

/// A digest, since a URL is often a secret. It is stored: a new key would send every event again.
fn cursor_key(webhook: &WebhookConfig) -> String {
    let format = match webhook.format {
        WebhookFormat::CloudEvents => "CloudEvents",
        WebhookFormat::Slack => "Slack",
    };
    let events = stored_key::optional(webhook.events.as_deref().map(stored_key::list));
    sha256(format!("{} {format} {events}", webhook.url).as_bytes())
}

fn wants(webhook: &WebhookConfig, kind: &str) -> bool {
    match &webhook.events {
        Some(patterns) => patterns.iter().any(|pattern| matches_pattern(pattern, kind)),
        None => DEFAULT_EVENTS.iter().any(|pattern| matches_pattern(pattern, kind)),
    }
}

impl Webhooks {
    pub(crate) fn new(configured: Vec<WebhookConfig>, store: Arc<Store>) -> Self {
        Self { configured, store, failing: Mutex::default() }
    }

    fn failing(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.failing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The last event that every webhook is done with.
    pub(crate) async fn delivered_through(&self) -> Result<u64, StoreError> {
        let cursors: BTreeMap<String, u64> = self.store.records(Kind::WebhookCursor).await?;
        let cursor_of = |webhook| cursors.get(&cursor_key(webhook)).copied().unwrap_or(0);
        Ok(self.configured.iter().map(cursor_of).min().unwrap_or(u64::MAX))
    }

    /// Waits briefly until each webhook has had the whole log, or is failing.
    pub(crate) async fn flush(&self) {
        let flush_one = async |key: String| {
            while !self.failing().contains(&key) {
                if self.store.events(None, self.cursor(&key).await?, 1).await?.is_empty() {
                    break;
                }
                tokio::time::sleep(FLUSH_INTERVAL).await;
            }
            Ok::<_, StoreError>(())
        };
        let flushes = self.configured.iter().map(cursor_key).map(flush_one);
        // Whatever is left stays in the log, for the next start.
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, futures_util::future::join_all(flushes)).await;
    }

    async fn cursor(&self, key: &str) -> Result<u64, StoreError> {
        Ok(self.store.records::<String, u64>(Kind::WebhookCursor).await?.remove(key).unwrap_or(0))
    }

    /// Starts each new webhook at the end of the log, before the term adds anything to it.
    pub(crate) async fn new_cursors(&self, last_event: u64) -> Result<Vec<Statement>, StoreError> {
        let cursors: BTreeMap<String, u64> = self.store.records(Kind::WebhookCursor).await?;
        let new = self.configured.iter().map(cursor_key).filter(|key| !cursors.contains_key(key));
        Ok(new.map(|key| put_record(Kind::WebhookCursor, &key, Some(&last_event))).collect())
    }

    pub(crate) async fn deliver(self: Arc<Self>, engine: Handle) {
        let webhooks = &self.configured;
        if webhooks.is_empty() {
            return;
        }
        let roots = tls::roots(None).unwrap_or_else(|_| rustls::RootCertStore::empty());
        let config = tls::client_builder().with_root_certificates(roots).with_no_client_auth();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(config).https_or_http().enable_http1().build();
        let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector);
        let keep_following = async |webhook| {
            while let Err(error) = self.follow(&engine, &client, webhook).await {
                tracing::warn!("a webhook cannot follow the log: {error}");
                tokio::time::sleep(STORE_WAIT).await;
            }
        };
        futures_util::future::join_all(webhooks.iter().map(keep_following)).await;
    }

    async fn follow(
        &self,
        engine: &Handle,
        client: &Client,
        webhook: &WebhookConfig,
    ) -> Result<(), EngineError> {
        let key = cursor_key(webhook);
        let mut cursor = self.cursor(&key).await?;
        let save = |cursor: u64| {
            let row = put_record(Kind::WebhookCursor, &key, Some(&cursor));
            engine.store(vec![row])
        };
        let mut commits = engine.watch_log();
        loop {
            let events = self.store.events(None, cursor, EVENTS_AT_ONCE).await?;
            for event in &events {
                cursor = event.sequence;
                if wants(webhook, &event.r#type) {
                    self.send_until_taken(client, webhook, event).await;
                    self.failing().remove(&key);
                    save(cursor).await?;
                }
            }
            match events.last() {
                Some(last) if !wants(webhook, &last.r#type) => save(cursor).await?,
                Some(_) => {}
                None if commits.changed().await.is_err() => return Ok(()),
                None => {}
            }
        }
    }

    async fn send_until_taken(&self, client: &Client, webhook: &WebhookConfig, event: &pb::Event) {
        // Only the host is logged, since the rest of a URL is often a secret.
        let url = webhook.url.parse::<http::Uri>().unwrap_or_default();
        let host = url.host().unwrap_or_default();
        let mut wait = FIRST_WAIT;
        for _ in 0..MAX_TRIES {
            let Ok(request) = message::request_for(webhook, event) else { break };
            let problem = match tokio::time::timeout(REQUEST_TIMEOUT, client.request(request)).await {
                Ok(Ok(response)) if response.status().is_success() => return,
                Ok(Ok(response)) => format!("it answered {}", response.status()),
                Ok(Err(error)) => {
                    let causes = std::iter::successors(error.source(), |&cause| cause.source());
                    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
                }
                Err(_) => "it did not answer".to_owned(),
            };
            tracing::warn!(host, event = event.sequence, "a webhook did not take an event: {problem}");
            self.failing().insert(cursor_key(webhook));
            tokio::time::sleep(wait).await;
            wait = (wait * 2).min(LONGEST_WAIT);
        }
        tracing::error!(host, event = event.sequence, "gave up an event; `remuda events` still has it");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhook_keeps_the_cursor_key_of_the_first_release() {
        let key = |format, events| {
            cursor_key(&WebhookConfig { url: "https://example.com/h".into(), secret: None, events, format })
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
