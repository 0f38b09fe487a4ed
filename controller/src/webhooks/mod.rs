//! Pushing the event log to webhooks: in order, at least once, and from the leader only.

mod cursors;
mod message;
mod sending;
mod slack;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use remuda_common::config::{Config, WebhookConfig, WebhookFormat, matches_pattern};
use remuda_common::transport::tls;
use remuda_common::transport::web::{self, Client};
use remuda_proto::v1 as pb;
use tokio::time::Instant;

use self::cursors::Cursors;
use self::sending::Answer;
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
/// The wait between tries doubles from the first to the longest.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_mins(1);
/// After the store has failed.
const STORE_WAIT: Duration = Duration::from_secs(2);
/// After this long an event is given up, so that one which the receiver will never take cannot hold back the
/// rest for ever.
const PATIENCE: Duration = Duration::from_hours(3 * 24);
/// How long a controller that is about to exit waits for receivers, and how often it looks.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

struct Webhook {
    config: WebhookConfig,
    /// The only project whose events it gets.
    project: Option<String>,
}

impl Webhook {
    fn wants(&self, event: &pb::Event) -> bool {
        let is_wanted = |pattern: &str| matches_pattern(pattern, &event.r#type);
        self.project.as_ref().is_none_or(|own| *own == event.project)
            && match &self.config.events {
                Some(patterns) => patterns.iter().any(|pattern| is_wanted(pattern)),
                None => DEFAULT_EVENTS.into_iter().any(is_wanted),
            }
    }
}

/// The configured webhooks. Each has a cursor in the store: the last event that it is done with.
pub(crate) struct Webhooks {
    configured: Vec<Webhook>,
    store: Arc<Store>,
    /// The keys of the webhooks whose last try failed.
    failing: Mutex<BTreeSet<String>>,
}

impl Webhooks {
    pub(crate) fn new(config: &Config, store: Arc<Store>) -> Self {
        let of_fleet = config.webhooks.iter().map(|webhook| (webhook, None));
        let of_projects = config
            .projects
            .iter()
            .flat_map(|(name, own)| own.webhooks.iter().map(|webhook| (webhook, Some(name.clone()))));
        let configured =
            of_fleet.chain(of_projects).map(|(config, project)| Webhook { config: config.clone(), project });
        Self { configured: configured.collect(), store, failing: Mutex::default() }
    }

    fn failing(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.failing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn cursors(&self) -> Result<Cursors, StoreError> {
        self.store.records(Kind::WebhookCursor).await
    }

    async fn cursor(&self, key: &str) -> Result<u64, StoreError> {
        Ok(self.cursors().await?.remove(key).unwrap_or(0))
    }

    /// The last event that every webhook is done with.
    pub(crate) async fn delivered_through(&self) -> Result<u64, StoreError> {
        let cursors = self.cursors().await?;
        let cursor_of = |webhook: &Webhook| cursors.get(&webhook.key()).copied().unwrap_or(0);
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
        let flushes = self.configured.iter().map(Webhook::key).map(flush_one);
        // Whatever is left stays in the log, for the next start.
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, futures_util::future::join_all(flushes)).await;
    }

    /// Call it before the term adds anything to the log.
    pub(crate) async fn new_cursors(&self, last_event: u64) -> Result<Vec<Statement>, StoreError> {
        Ok(cursors::for_new_webhooks(&self.configured, &self.cursors().await?, last_event))
    }

    pub(crate) async fn deliver(self: Arc<Self>, engine: Handle) {
        if self.configured.is_empty() {
            return;
        }
        let client = web::client(tls::roots(None).unwrap_or_else(|_| rustls::RootCertStore::empty()));
        let keep_following = async |webhook| {
            while let Err(error) = self.follow(&engine, &client, webhook).await {
                tracing::warn!("a webhook cannot follow the log: {error}");
                tokio::time::sleep(STORE_WAIT).await;
            }
        };
        futures_util::future::join_all(self.configured.iter().map(keep_following)).await;
    }

    async fn follow(&self, engine: &Handle, client: &Client, webhook: &Webhook) -> Result<(), EngineError> {
        let key = webhook.key();
        let mut cursor = self.cursor(&key).await?;
        let save = |cursor: u64| engine.store(vec![put_record(Kind::WebhookCursor, &key, Some(&cursor))]);
        let mut commits = engine.watch_log();
        // The cursor of a receiver that is gone still moves on, so that retention can remove events.
        let mut is_gone = false;
        loop {
            let events = self.store.events(None, cursor, EVENTS_AT_ONCE).await?;
            if events.is_empty() && commits.changed().await.is_err() {
                return Ok(());
            }
            let mut saved = cursor;
            for event in &events {
                cursor = event.sequence;
                if !is_gone && webhook.wants(event) {
                    is_gone = matches!(self.send_until_settled(client, webhook, event).await?, Answer::Gone);
                    self.failing().remove(&key);
                    save(cursor).await?;
                    saved = cursor;
                }
            }
            if saved != cursor {
                save(cursor).await?;
            }
        }
    }

    /// Tries until the receiver takes the event or is gone, or patience runs out. Gives its last answer.
    async fn send_until_settled(
        &self,
        client: &Client,
        webhook: &Webhook,
        event: &pb::Event,
    ) -> Result<Answer, StoreError> {
        let body = match webhook.config.format {
            WebhookFormat::CloudEvents => message::cloud_event(event),
            WebhookFormat::Slack => slack::message(event, self.store.run(&event.run_id).await?.as_ref()),
        };
        // Only the host is logged, since the rest of a URL is often a secret.
        let url = webhook.config.url.parse::<http::Uri>().unwrap_or_default();
        let host = url.host().unwrap_or_default();
        let deadline = Instant::now() + PATIENCE;
        let mut wait = FIRST_WAIT;
        loop {
            let answer = match message::request_for(&webhook.config, event, body.to_string()) {
                Ok(request) => sending::send(client, request).await,
                Err(error) => Answer::Failed { problem: error.to_string(), retry_after: Duration::ZERO },
            };
            match &answer {
                Answer::Taken => {}
                Answer::Gone => {
                    tracing::error!(
                        host,
                        "a webhook answered 410, so it gets nothing more until a restart; remove it"
                    );
                }
                Answer::Failed { .. } if Instant::now() > deadline => {
                    tracing::error!(
                        host,
                        event = event.sequence,
                        "gave up an event; `remuda events` still has it"
                    );
                }
                Answer::Failed { problem, retry_after } => {
                    tracing::warn!(
                        host,
                        event = event.sequence,
                        "a webhook did not take an event: {problem}"
                    );
                    self.failing().insert(webhook.key());
                    tokio::time::sleep(wait.max(*retry_after)).await;
                    wait = (wait * 2).min(LONGEST_WAIT);
                    continue;
                }
            }
            return Ok(answer);
        }
    }
}
