//! Standing for the lead, and serving one term after another while it is held.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Credentials, Error, Listen, Shared, retention};
use crate::access::{Authority, Certificates, Role, TokenRecord, Tokens, new_secret};
use crate::api::{Api, Service};
use crate::engine::{Clock, Engine, Handle};
use crate::model::{Event, EventKind, Scope};
use crate::scheduler::{Policy, Scheduler};
use crate::store::{Addresses, Election, Kind, Statement, StoreError, Writer, put_record};
use crate::webhooks;

const ELECTION_INTERVAL: Duration = Duration::from_millis(500);

/// What this controller is, for now.
#[derive(Clone)]
pub(crate) enum Part {
    Undecided,
    Standby(Addresses),
    Leader(Arc<Leader>),
}

/// One term's services.
pub(crate) struct Leader {
    pub engine: Handle,
    /// The whole gRPC API, behind its guard.
    pub service: Service,
    pub certificates: Option<Certificates>,
    /// Every connection closes with the term, so that nodes reconcile with the next.
    pub over: CancellationToken,
}

/// Runs until the controller stops. `held` is a lead that it has already won.
pub(super) async fn campaign(shared: Arc<Shared>, mut held: Option<Writer>) -> Result<(), Error> {
    let _stop_listening = shared.stop.clone().drop_guard();
    let mut last_complaint = String::new();
    while !shared.stop.is_cancelled() {
        let election = match held.take() {
            Some(writer) => Some(Ok(Election::Won(writer))),
            None => shared.stop.run_until_cancelled(shared.store.elect(&shared.addresses)).await,
        };
        let outcome = match election {
            Some(Ok(Election::Won(mut writer))) => {
                let outcome = lead(&shared, &mut writer).await;
                shared.part.send_replace(Part::Undecided);
                // A shared store's connection is dropped instead, so that any controller may lead next.
                held = Some(writer).filter(|_| !shared.store.is_shared());
                outcome
            }
            Some(Ok(Election::Lost(leader))) => {
                stand_by(&shared, leader);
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
        shared.stop.run_until_cancelled(tokio::time::sleep(ELECTION_INTERVAL)).await;
    }
    Ok(())
}

fn stand_by(shared: &Shared, leader: Addresses) {
    // The row still names this controller for a moment after it has lost the lead.
    let known = !leader.grpc.is_empty() && leader != shared.addresses;
    shared.part.send_if_modified(|part| match part {
        Part::Standby(current) if *current == leader => false,
        Part::Undecided if !known => false,
        _ => {
            tracing::info!(leader = leader.grpc, "standing by");
            *part = if known { Part::Standby(leader) } else { Part::Undecided };
            true
        }
    });
}

/// One term: loads the store, starts the services, and runs the engine until it ends.
async fn lead(shared: &Arc<Shared>, writer: &mut Writer) -> Result<(), Error> {
    let (options, store) = (&shared.options, &shared.store);
    let clock = Clock::start();
    let (records, runs, last_event) = while_leading(writer, store.load()).await?;
    let mut scheduler = Scheduler::restore(policy(shared), clock.now(), records, runs, last_event);

    let mut writes = webhooks::new_cursors(shared, last_event).await?;
    let mut tokens = store.records(Kind::Token).await?;
    let certificates = certificates(shared, &mut writes).await?;
    let authority = certificates.as_ref().and_then(Certificates::authority);
    let pin = authority.map(Authority::fingerprint);
    let first_tokens = seed_tokens(&options.listen, pin.as_deref(), &mut tokens, &mut scheduler, &mut writes);
    writer.commit(writes).await?;
    shared
        .credentials
        .send_replace(Some(Credentials { ca_pem: authority.map(Authority::pem), first_tokens }));

    let open = certificates.is_none();
    let tokens = Arc::new(Tokens::new(tokens.into_values(), open, options.config.controller.clone(), clock));
    let (engine, handle) =
        Engine::new(scheduler, options.config.prices(), clock, shared.metrics.clone(), store.is_shared());
    let over = shared.stop.child_token();
    let service = Api::new(shared.clone(), handle.clone(), tokens, clock, pin).into_service().await;
    let _chores = [
        AbortOnDropHandle::new(tokio::spawn(retention::sweep(shared.clone(), handle.clone(), clock))),
        AbortOnDropHandle::new(tokio::spawn(webhooks::deliver(shared.clone(), handle.clone()))),
    ];
    let _end_connections = over.clone().drop_guard();
    shared.part.send_replace(Part::Leader(Arc::new(Leader { engine: handle, service, certificates, over })));
    tracing::info!("leading");
    Ok(engine.run(writer, &shared.stop).await?)
}

/// Keeps the lead's session from falling idle during slow work on another connection.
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

fn policy(shared: &Shared) -> Policy {
    let config = &shared.options.config;
    let mut budgets = BTreeMap::new();
    for budget in &config.budgets {
        let scope = Scope {
            project: budget.project.clone(),
            provider: budget.provider.clone(),
            period: budget.period,
        };
        let cap = budgets.entry(scope).or_insert(budget.cap());
        *cap = cap.tightest(budget.cap());
    }
    Policy {
        lease: shared.options.lease,
        local: matches!(shared.options.listen, Listen::Local(_)),
        budgets,
        terms: config.bindings.iter().map(|(name, binding)| (name.clone(), binding.terms())).collect(),
        max_queued_steps: config.controller.max_queued_steps as usize,
    }
}

async fn certificates(shared: &Shared, writes: &mut Vec<Statement>) -> Result<Option<Certificates>, Error> {
    let Listen::Secure { tls, .. } = &shared.options.listen else { return Ok(None) };
    let authority = match shared.store.records::<(), Authority>(Kind::Authority).await?.remove(&()) {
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
