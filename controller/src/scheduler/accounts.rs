//! Limits how many turns each vendor account runs, and parks an account while its vendor refuses requests.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use remuda_common::binding::Offer;
use remuda_common::failure::{Category, Cause, Failure};

use super::resolve::account_of;
use super::{Fleet, Presence, Refusal, Run, Scheduler, Timer};
use crate::model::{AttemptIndex, Event, EventKind, Moment, Parking, Report, Turn};

/// How long an account is parked when the vendor names no time. The wait doubles with each strike.
struct Waits {
    first: Duration,
    longest: Duration,
}

const THROTTLE_WAITS: Waits = Waits { first: Duration::from_secs(10), longest: Duration::from_mins(15) };
const QUOTA_WAITS: Waits = Waits { first: Duration::from_mins(5), longest: Duration::from_hours(6) };
/// No vendor's quota period is longer than this, so a later reset time must have been misread.
const MAX_PARKING: Duration = Duration::from_hours(32 * 24);

#[derive(Default)]
pub(crate) struct Account {
    pub running: u32,
    pub parking: Option<Parking>,
    /// One turn is running, to learn whether the parking can end.
    probing: bool,
    /// How many offers of nodes with a lease declare each `max_concurrent`. The lowest holds.
    declared: BTreeMap<u32, u32>,
    offers: u32,
}

impl Account {
    pub(crate) fn limit(&self) -> Option<u32> {
        self.declared.keys().next().copied()
    }

    pub(super) fn add_offer(&mut self, offer: &Offer) {
        self.offers += 1;
        if let Some(limit) = offer.terms.max_concurrent {
            *self.declared.entry(limit).or_default() += 1;
        }
    }

    pub(super) fn remove_offer(&mut self, offer: &Offer) {
        self.offers = self.offers.saturating_sub(1);
        if let Some(count) = offer.terms.max_concurrent.and_then(|limit| self.declared.get_mut(&limit)) {
            *count -= 1;
        }
        self.declared.retain(|_, count| *count > 0);
    }

    pub(super) fn begin_turn(&mut self, turn: &Turn) {
        self.running += 1;
        self.probing |= turn.probe && self.parking.is_some();
    }

    pub(super) fn end_turn(&mut self, turn: &Turn) {
        self.running = self.running.saturating_sub(1);
        self.probing &= !turn.probe;
    }

    /// A node offers it, a turn runs on it, or it is parked.
    pub(super) fn is_in_use(&self) -> bool {
        self.offers > 0 || self.running > 0 || self.parking.is_some()
    }

    pub(super) fn is_open(&self, now: Moment) -> bool {
        self.limit().is_none_or(|limit| self.running < limit)
            && self.parking.is_none_or(|parking| parking.until <= now && !self.probing)
    }
}

impl Scheduler {
    pub(crate) fn accounts(&self) -> impl Iterator<Item = (&String, &Account)> {
        self.fleet.accounts.iter().filter(|(_, account)| account.is_in_use())
    }

    pub(crate) fn accounts_with_ready_node(&self) -> BTreeSet<&str> {
        let ready = self.nodes().filter(|node| node.presence() == Presence::Ready);
        ready.flat_map(|node| &node.record.profile.offers).map(account_of).collect()
    }

    pub(crate) fn resume_account(&mut self, name: &str, actor: &str) -> Result<(), Refusal> {
        if !self.fleet.accounts.contains_key(name) {
            return Err(Refusal::NotFound(format!(
                "there is no account {name:?}; `remuda accounts` lists them"
            )));
        }
        self.fleet.unpark(name, actor);
        Ok(())
    }
}

impl Fleet {
    pub(super) fn account_is_open(&self, name: &str) -> bool {
        self.accounts.get(name).is_none_or(|account| account.is_open(self.now))
    }

    pub(super) fn set_parking(&mut self, name: &str, parking: Parking) {
        self.accounts.entry(name.to_owned()).or_default().parking = Some(parking);
        self.timers.insert((parking.until, Timer::Account));
    }

    pub(super) fn unpark(&mut self, name: &str, actor: &str) {
        if let Some(account) = self.accounts.get_mut(name).filter(|account| account.parking.is_some()) {
            account.parking = None;
            account.probing = false;
            self.out.records.parkings.insert(name.to_owned(), None);
            self.emit(Event {
                subject: name.to_owned(),
                actor: actor.to_owned(),
                ..EventKind::AccountResumed.event()
            });
        }
    }

    /// Parks the account of an ended turn that met a limit, and unparks one whose probe got through.
    pub(super) fn update_parking(&mut self, run: &Run, position: AttemptIndex, report: &Report) {
        let Some(turn) = run.attempt(position).turn() else { return };
        let rejection = report.failure.filter(|failure| failure.category == Category::ProviderRejected);
        let answered =
            report.succeeded || report.result.output.is_some() || report.usage.tokens().total() > 0;
        match (rejection, rejection.and_then(Failure::cause)) {
            (Some(failure), Some(Cause::RateLimit)) => self.park(turn, failure, THROTTLE_WAITS),
            (Some(failure), Some(Cause::Quota)) => self.park(turn, failure, QUOTA_WAITS),
            _ if turn.probe && answered => self.unpark(&turn.account, ""),
            _ => {}
        }
    }

    fn park(&mut self, turn: &Turn, failure: Failure, Waits { first, longest }: Waits) {
        let before = self.accounts.get(&turn.account).and_then(|account| account.parking);
        // Only a probe adds a strike. Any other turn was already running when the account was parked.
        let strikes = before.map_or(1, |before| before.strikes + u32::from(turn.probe));
        let named = failure.resets_at.map(Moment::from).filter(|&at| at > self.now);
        let wait = first.saturating_mul(2u32.saturating_pow(strikes - 1)).min(longest);
        let until = match (named, before) {
            (Some(at), _) => at.min(self.now + MAX_PARKING),
            (None, Some(before)) if !turn.probe => before.until,
            (None, _) => self.now + wait,
        };
        if before.is_none_or(|before| until > before.until) {
            let parking = Parking { failure, until, strikes };
            self.set_parking(&turn.account, parking);
            self.out.records.parkings.insert(turn.account.clone(), Some(parking));
            self.emit(Event {
                subject: turn.account.clone(),
                provider: turn.binding.clone(),
                failure: Some(failure),
                until: Some(until),
                ..EventKind::AccountParked.event()
            });
        }
    }
}
