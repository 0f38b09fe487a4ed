//! Tokens: kept as hashes, and looked up on every call.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use remuda_common::config::ControllerConfig;
use remuda_common::content::sha256;
use remuda_common::transport::tls::{PIN_SEPARATOR, pin_of};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Role;
use crate::clock::Clock;
use crate::model::Moment;

const SECRET_BYTES: usize = 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TokenRecord {
    pub name: String,
    pub role: Role,
    /// Empty for all.
    pub projects: Vec<String>,
    pub created: Moment,
    pub expires: Option<Moment>,
    pub revoked: bool,
    pub secret_sha256: String,
}

impl TokenRecord {
    pub(crate) fn new(name: &str, role: Role, secret: &str, now: Moment) -> Self {
        let secret_sha256 = digest_of(secret);
        Self {
            name: name.to_owned(),
            role,
            projects: Vec::new(),
            created: now,
            expires: None,
            revoked: false,
            secret_sha256,
        }
    }

    pub(crate) fn is_valid(&self, now: Moment) -> bool {
        !self.revoked && self.expires.is_none_or(|expires| now < expires)
    }
}

/// The fingerprint is public, and no part of the secret.
fn digest_of(token: &str) -> String {
    let secret =
        pin_of(token).map_or(token, |pin| &token[..token.len() - pin.len() - PIN_SEPARATOR.len_utf8()]);
    sha256(secret.as_bytes())
}

/// A new token's text. `pin` is the fingerprint of the controller's own CA, if it has one.
pub(crate) fn new_secret(pin: Option<&str>) -> String {
    let mut random = [0; SECRET_BYTES];
    SystemRandom::new().fill(&mut random).expect("the kernel provides randomness");
    let pin = pin.map(|pin| format!("{PIN_SEPARATOR}{pin}")).unwrap_or_default();
    format!("remuda_{}{pin}", hex::encode(random))
}

/// A token in use, with what bounds it.
pub(crate) struct Caller {
    pub record: TokenRecord,
    /// There are no tokens: the socket is private, or the operator said `--insecure`.
    pub(super) unrestricted: bool,
    revoked: CancellationToken,
    open_calls: Arc<Semaphore>,
    bucket: Mutex<Bucket>,
    /// A `Moment`, or zero.
    last_use: AtomicU64,
}

impl Caller {
    pub(crate) fn note_use(&self, now: Moment) {
        self.last_use.fetch_max(now.0, Ordering::Relaxed);
    }

    /// Its token's name, unless the controller has no tokens.
    pub(crate) fn token_name(&self) -> Option<&str> {
        (!self.unrestricted).then_some(&self.record.name)
    }
}

/// Limits a rate of calls, with a burst of two seconds' worth.
struct Bucket {
    calls: f64,
    counted: Moment,
}

impl Bucket {
    fn take(&mut self, per_second: f64, now: Moment) -> bool {
        let refilled = self.calls + now.since(self.counted).as_secs_f64() * per_second;
        let available = refilled.min(2.0 * per_second);
        if available >= 1.0 {
            *self = Self { calls: available - 1.0, counted: now };
        }
        available >= 1.0
    }
}

pub(crate) struct Tokens {
    known: RwLock<Known>,
    /// Who every caller is, on a controller with no tokens.
    anyone: Option<Arc<Caller>>,
    limits: ControllerConfig,
    clock: Clock,
}

#[derive(Default)]
struct Known {
    by_name: BTreeMap<String, Arc<Caller>>,
    by_digest: HashMap<String, Arc<Caller>>,
}

impl Tokens {
    pub(crate) fn new(
        records: impl IntoIterator<Item = TokenRecord>,
        open: bool,
        limits: ControllerConfig,
        clock: Clock,
    ) -> Self {
        let mut tokens = Self { known: RwLock::default(), anyone: None, limits, clock };
        if open {
            let local = tokens.caller(TokenRecord::new("local", Role::Admin, "", clock.now()));
            tokens.anyone = Some(Arc::new(Caller { unrestricted: true, ..local }));
        }
        records.into_iter().for_each(|record| tokens.put(record));
        tokens
    }

    fn caller(&self, record: TokenRecord) -> Caller {
        Caller {
            record,
            unrestricted: false,
            revoked: CancellationToken::new(),
            open_calls: Arc::new(Semaphore::new(self.limits.max_streams as usize)),
            bucket: Mutex::new(Bucket { calls: f64::INFINITY, counted: self.clock.now() }),
            last_use: AtomicU64::new(0),
        }
    }

    fn known(&self) -> RwLockReadGuard<'_, Known> {
        self.known.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a token, or replaces the one of its name and ends that one's streams.
    pub(crate) fn put(&self, record: TokenRecord) {
        let caller = Arc::new(self.caller(record));
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(replaced) = known.by_name.insert(caller.record.name.clone(), caller.clone()) {
            known.by_digest.remove(&replaced.record.secret_sha256);
            replaced.revoked.cancel();
            if replaced.record.secret_sha256 == caller.record.secret_sha256 {
                caller.note_use(Moment(replaced.last_use.load(Ordering::Relaxed)));
            }
        }
        known.by_digest.insert(caller.record.secret_sha256.clone(), caller);
    }

    /// By name.
    pub(crate) fn records(&self) -> Vec<TokenRecord> {
        self.known().by_name.values().map(|caller| caller.record.clone()).collect()
    }

    /// When each token that has been used was last used, by its name.
    pub(crate) fn last_uses(&self) -> BTreeMap<String, Moment> {
        let known = self.known();
        let uses = known.by_name.iter().map(|(name, caller)| (name, caller.last_use.load(Ordering::Relaxed)));
        uses.filter(|&(_, at)| at > 0).map(|(name, at)| (name.clone(), Moment(at))).collect()
    }

    /// Takes up the uses that an earlier term stored. One from before a token was made is a namesake's.
    pub(crate) fn restore_uses(&self, uses: &BTreeMap<String, Moment>) {
        let known = self.known();
        for (name, &at) in uses {
            if let Some(caller) = known.by_name.get(name).filter(|caller| caller.record.created <= at) {
                caller.note_use(at);
            }
        }
    }

    pub(super) fn authenticate(&self, header: Option<&http::HeaderValue>) -> Result<Arc<Caller>, Status> {
        if let Some(anyone) = &self.anyone {
            return Ok(anyone.clone());
        }
        let token = header.and_then(|header| header.to_str().ok()?.split_once(' '));
        let (_, token) = token
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| Status::unauthenticated("a token is needed; pass --token, or set REMUDA_TOKEN"))?;
        let now = self.clock.now();
        match self.known().by_digest.get(&digest_of(token.trim())) {
            Some(caller) if caller.record.is_valid(now) => {
                caller.note_use(now);
                Ok(caller.clone())
            }
            Some(_) => Err(no_longer_valid()),
            None => {
                Err(Status::unauthenticated("the token is not one of this controller's; ask for a new one"))
            }
        }
    }

    /// Counts a call against its token's limits. Nodes have none: a fleet may share one token, and
    /// their calls are bounded by their slots.
    pub(super) fn admit(&self, caller: &Caller) -> Result<Option<OwnedSemaphorePermit>, Status> {
        if caller.unrestricted || caller.record.role == Role::Node {
            return Ok(None);
        }
        let exhausted = |what: String, key: &str| {
            Status::resource_exhausted(format!(
                "token `{}` may have {what}; wait, or raise `{key}`",
                caller.name()
            ))
        };
        let rate = f64::from(self.limits.requests_per_second);
        let is_within_rate =
            caller.bucket.lock().unwrap_or_else(PoisonError::into_inner).take(rate, self.clock.now());
        if !is_within_rate {
            return Err(exhausted(format!("{rate} calls a second"), "requests_per_second"));
        }
        let permit = caller.open_calls.clone().try_acquire_owned();
        permit
            .map(Some)
            .map_err(|_| exhausted(format!("{} calls open at once", self.limits.max_streams), "max_streams"))
    }

    /// Completes when the token is revoked or expires.
    pub(super) fn lapse(&self, caller: &Caller) -> impl Future<Output = Status> + Send + use<> {
        let left = caller.record.expires.map(|expires| expires.since(self.clock.now()));
        let revoked = caller.revoked.clone().cancelled_owned();
        async move {
            match left {
                Some(left) => _ = tokio::time::timeout(left, revoked).await,
                None => revoked.await,
            }
            no_longer_valid()
        }
    }
}

fn no_longer_valid() -> Status {
    Status::unauthenticated("the token has been revoked or has expired; ask for a new one")
}
