//! Tries to become the leader. Each time that succeeds, it starts the engine and the services for a term.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::Config;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::retention::Sweeper;
use super::{Credentials, Error, Listen, token_uses};
use crate::access::{Authority, Certificates, Role, TokenRecord, Tokens, new_secret};
use crate::api::Api;
use crate::clock::Clock;
use crate::engine::Engine;
use crate::metrics::Metrics;
use crate::model::{Event, EventKind, Scope};
use crate::role::{ControllerRole, Leader};
use crate::scheduler::{Policy, ProjectTerms, Scheduler};
use crate::store::{Addresses, Election, Kind, Statement, Store, StoreError, Writer, put_record};
use crate::webhooks::Webhooks;

const ELECTION_INTERVAL: Duration = Duration::from_millis(500);

/// A controller that stands for election, with what it builds each term from.
pub(super) struct Candidate {
    pub listen: Listen,
    pub lease: Duration,
    pub store_path: String,
    pub config: Arc<Config>,
    pub store: Arc<Store>,
    pub metrics: Arc<Metrics>,
    pub webhooks: Arc<Webhooks>,
    /// Where standbys reach this controller while it leads.
    pub addresses: Addresses,
    pub role: watch::Sender<ControllerRole>,
    pub credentials: watch::Sender<Option<Credentials>>,
    pub stop: CancellationToken,
}

impl Candidate {
    /// Runs until the controller stops. `held` is a lead that it has already won.
    pub(super) async fn campaign(self, mut held: Option<Writer>) -> Result<(), Error> {
        let _stop_listening = self.stop.clone().drop_guard();
        let mut last_complaint = String::new();
        while !self.stop.is_cancelled() {
            let election = match held.take() {
                Some(writer) => Some(Ok(Election::Won(writer))),
                None => self.stop.run_until_cancelled(self.store.elect(&self.addresses)).await,
            };
            let outcome = match election {
                Some(Ok(Election::Won(mut writer))) => {
                    let outcome = self.lead(&mut writer).await;
                    self.role.send_replace(ControllerRole::Undecided);
                    // A shared store's connection is dropped instead, so that any controller may lead next.
                    if !self.store.is_shared() {
                        held = Some(writer);
                    }
                    outcome
                }
                Some(Ok(Election::Lost(leader))) => {
                    self.stand_by(leader);
                    Ok(())
                }
                Some(Err(error)) => Err(error.into()),
                None => Ok(()),
            };
            match outcome {
                Err(Error::Store(error)) if !error.is_final() => {
                    if error.to_string() != last_complaint {
                        last_complaint = error.to_string();
                        tracing::warn!("{error}; trying again");
                    }
                }
                outcome => outcome?,
            }
            self.stop.run_until_cancelled(tokio::time::sleep(ELECTION_INTERVAL)).await;
        }
        Ok(())
    }

    fn stand_by(&self, leader: Addresses) {
        // The row still names this controller for a moment after it has lost the lead.
        let known = !leader.grpc.is_empty() && leader != self.addresses;
        self.role.send_if_modified(|role| match role {
            ControllerRole::Standby(current) if *current == leader => false,
            ControllerRole::Undecided if !known => false,
            _ => {
                tracing::info!(leader = leader.grpc, "standing by");
                *role = if known { ControllerRole::Standby(leader) } else { ControllerRole::Undecided };
                true
            }
        });
    }

    /// One term: loads the store, starts the services, and runs the engine until it ends.
    async fn lead(&self, writer: &mut Writer) -> Result<(), Error> {
        let (config, store, policy) = (&self.config, &self.store, self.policy());
        let clock = Clock;
        let (records, runs, last_event) = while_leading(writer, store.load()).await?;
        let mut scheduler = Scheduler::restore(policy.clone(), clock.now(), records, runs, last_event);

        let mut writes = self.webhooks.new_cursors(last_event).await?;
        let mut tokens = store.records(Kind::Token).await?;
        let certificates = self.certificates(&mut writes).await?;
        let authority = certificates.as_ref().and_then(Certificates::authority);
        let pin = authority.map(Authority::fingerprint);
        let first_tokens =
            seed_tokens(&self.listen, pin.as_deref(), &mut tokens, &mut scheduler, &mut writes);
        writer.commit(writes).await?;
        self.credentials
            .send_replace(Some(Credentials { ca_pem: authority.map(Authority::pem), first_tokens }));

        let open = certificates.is_none();
        let tokens = Arc::new(Tokens::new(tokens.into_values(), open, config.controller.clone(), clock));
        let uses = store.records(Kind::TokenUse).await?;
        tokens.restore_uses(&uses);
        let (engine, handle) =
            Engine::new(scheduler, config.price_list(), clock, self.metrics.clone(), store.is_shared());
        let over = self.stop.child_token();
        let api =
            Api::new(store.clone(), config.clone(), &policy, handle.clone(), tokens.clone(), clock, pin);
        let service = api.into_service().await;
        let sweeper = Sweeper {
            retention: config.controller.retention,
            store: store.clone(),
            webhooks: self.webhooks.clone(),
            engine: handle.clone(),
            clock,
        };
        let _background_tasks = [
            AbortOnDropHandle::new(tokio::spawn(sweeper.run())),
            AbortOnDropHandle::new(tokio::spawn(token_uses::keep_storing(tokens, handle.clone(), uses))),
            AbortOnDropHandle::new(tokio::spawn(self.webhooks.clone().deliver(handle.clone()))),
        ];
        let _end_connections = over.clone().drop_guard();
        self.role.send_replace(ControllerRole::Leader(Arc::new(Leader {
            engine: handle,
            service,
            certificates,
            over,
        })));
        tracing::info!("leading");
        Ok(engine.run(writer, &self.stop).await?)
    }

    fn policy(&self) -> Policy {
        let config = &self.config;
        let mut budgets = BTreeMap::new();
        let mut hard_budgets = Vec::new();
        for budget in &config.budgets {
            let scope = Scope {
                project: budget.project.clone(),
                provider: budget.provider.clone(),
                period: budget.period,
            };
            if budget.hard {
                hard_budgets.push(scope.clone());
            }
            let cap = budgets.entry(scope).or_insert(budget.cap());
            *cap = cap.tightest(budget.cap());
        }
        Policy {
            lease: self.lease,
            local: matches!(self.listen, Listen::Local(_)),
            budgets,
            hard_budgets,
            prices: config.price_list(),
            binding_terms: config
                .bindings
                .iter()
                .map(|(name, binding)| (name.clone(), binding.terms()))
                .collect(),
            max_queued_steps: config.controller.max_queued_steps as usize,
            projects: config
                .projects
                .iter()
                .map(|(name, own)| {
                    (name.clone(), ProjectTerms { weight: own.weight, max_turns: own.max_concurrent })
                })
                .collect(),
            store_path: self.store_path.clone(),
        }
    }

    async fn certificates(&self, writes: &mut Vec<Statement>) -> Result<Option<Certificates>, Error> {
        let Listen::Secure { tls, .. } = &self.listen else { return Ok(None) };
        let authority = match self.store.records::<(), Authority>(Kind::Authority).await?.remove(&()) {
            _ if tls.identity.is_some() => None,
            Some(stored) => Some(stored),
            None => {
                let made = Authority::generate()
                    .map_err(|cause| Error::Options(format!("cannot make a CA: {cause}")))?;
                writes.push(put_record(Kind::Authority, &(), Some(&made)));
                Some(made)
            }
        };
        Ok(Some(Certificates::new(tls.clone(), authority)?))
    }
}

/// Keeps the leader's connection from falling idle during slow work on another connection.
async fn while_leading<T>(
    writer: &mut Writer,
    work: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(Duration::from_secs(1), &mut work).await {
            Ok(done) => return done,
            Err(_) => writer.commit(Vec::new()).await?,
        }
    }
}

/// Stores the tokens that the operator gave. With none at all, makes the first two and returns them.
fn seed_tokens(
    listen: &Listen,
    pin: Option<&str>,
    tokens: &mut BTreeMap<String, TokenRecord>,
    scheduler: &mut Scheduler,
    writes: &mut Vec<Statement>,
) -> Option<(String, String)> {
    let Listen::Secure { admin_token, node_token, .. } = listen else { return None };
    let first = (tokens.is_empty() && admin_token.is_none())
        .then(|| (new_secret(pin), node_token.clone().unwrap_or_else(|| new_secret(pin))));
    let (admin, node) = match &first {
        Some((admin, node)) => (Some(admin), Some(node)),
        None => (admin_token.as_ref(), node_token.as_ref()),
    };
    for (role, secret) in [(Role::Admin, admin), (Role::Node, node)] {
        let Some(secret) = secret else { continue };
        let record = TokenRecord::new(role.name(), role, secret, scheduler.now());
        // A given token that was revoked stays revoked until it is changed.
        if tokens.values().all(|known| known.secret_sha256 != record.secret_sha256) {
            writes.push(put_record(Kind::Token, &record.name, Some(&record)));
            scheduler.record(Event { subject: record.name.clone(), ..EventKind::TokenCreated.event() });
            tokens.insert(record.name.clone(), record);
        }
    }
    first
}
