//! A turn's account, which all of its requests share. It gives the spend rule a clock, and carries out what
//! that decides.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use remuda_common::failure::{Category, Failure};
use remuda_common::usage::{Amount, Cap, Usage};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::spend::{Answer, Charge, Demand, Permit, Reading, RequestSize, Reservations, Tariff, Ticket};
use crate::vendor::{Anchors, Conversation, Reply, Request};

/// Joins an account to the spool and the controller.
#[derive(Clone, Default)]
pub(crate) struct AccountLink {
    pub(crate) demand: watch::Sender<Demand>,
    /// The revision of the latest demand that is in the spool.
    pub(crate) spooled: watch::Sender<u64>,
    pub(crate) answer: watch::Sender<Option<Answer>>,
}

impl AccountLink {
    /// A link to neither, for a gateway that only passes requests on.
    pub(crate) fn detached() -> Self {
        Self { spooled: watch::Sender::new(u64::MAX), ..Self::default() }
    }
}

/// What a running turn needs to know of its gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status {
    /// A request for a reply has come.
    pub(crate) is_in_use: bool,
    /// A request waits for money.
    pub(crate) is_holding: bool,
    /// The turn must end, whatever its CLI says.
    pub(crate) failure: Option<Failure>,
    /// A request has had its whole reply.
    pub(crate) has_replied: bool,
    /// Why the latest request got no whole reply, if it did not.
    pub(crate) last_error: Option<Failure>,
}

/// A turn's account, once its gateway has closed.
pub(crate) struct Statement {
    pub(crate) usage: Usage,
    /// See [`Reservations::shortfall`].
    pub(crate) shortfall: Amount,
    /// The model of the latest request, if that was refused for want of a price or a bound.
    pub(crate) refused_model: Option<String>,
}

pub(super) struct TurnAccount {
    pub(super) is_capped: bool,
    state: Mutex<State>,
    link: AccountLink,
    status: watch::Sender<Status>,
    wake_at: watch::Sender<Option<Duration>>,
    /// The zero of the spend rule's clock.
    opened: Instant,
}

struct State {
    reservations: Reservations,
    anchors: Anchors,
    /// Each held request is told its permit, and the revision that must be in the spool before it is used.
    waiting: BTreeMap<Ticket, oneshot::Sender<(Permit, u64)>>,
    status: Status,
    refused_model: Option<String>,
}

impl TurnAccount {
    pub(super) fn new(tariff: Tariff, allowance: Cap, link: AccountLink) -> Self {
        let state = State {
            reservations: Reservations::new(tariff, allowance),
            anchors: Anchors::default(),
            waiting: BTreeMap::new(),
            status: Status::default(),
            refused_model: None,
        };
        Self {
            is_capped: allowance.is_set(),
            state: Mutex::new(state),
            link,
            status: watch::Sender::default(),
            wake_at: watch::Sender::default(),
            opened: Instant::now(),
        }
    }

    pub(super) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub(super) fn statement(&self) -> Statement {
        let state = self.state();
        Statement {
            usage: state.reservations.usage(),
            shortfall: state.reservations.shortfall(),
            refused_model: state.refused_model.clone(),
        }
    }

    /// Runs until it is dropped.
    pub(super) async fn follow_clock_and_controller(&self) {
        let mut answers = self.link.answer.subscribe();
        let mut alarms = self.wake_at.subscribe();
        loop {
            let answer = *answers.borrow_and_update();
            self.update(|state, now| {
                if let Some(answer) = answer {
                    state.reservations.take_answer(now, answer);
                }
            });
            let alarm = alarms.borrow_and_update().map(|time| self.opened + time);
            tokio::select! {
                _ = answers.changed() => {}
                _ = alarms.changed() => {}
                () = sleep_until(alarm.unwrap_or(self.opened)), if alarm.is_some() => {}
            }
        }
    }

    /// Waits until `request` may be sent. Dropping the future takes the request out of line.
    pub(super) async fn reserve(&self, request: &Request) -> Result<(Reservation<'_>, Permit), Failure> {
        let (permit, permitted) = oneshot::channel();
        let (ticket, size) = self.update(|state, _| {
            state.status.is_in_use = true;
            let size = request.size(&state.anchors);
            let ticket = state.reservations.hold(&size);
            state.status.last_error = ticket.err();
            state.refused_model = ticket.is_err().then(|| size.model.clone());
            state.waiting.insert(ticket?, permit);
            ticket.map(|ticket| (ticket, size))
        })?;
        let reservation = Reservation { account: self, ticket, size, stage: Stage::Held };
        let (permit, revision) = permitted.await.map_err(|_| Failure::from(Category::SpendCap))?;
        // If the node dies from here on, the next one finds the reservation and charges it.
        let mut spooled = self.link.spooled.subscribe();
        let _ = spooled.wait_for(|&spooled| spooled >= revision).await;
        Ok((reservation, permit))
    }

    /// Notes a request that was turned down before it was put in line.
    pub(super) fn refuse(&self, failure: Failure) {
        self.update(|state, _| {
            state.status.is_in_use = true;
            state.status.last_error = Some(failure);
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change, and then carries out whatever follows from it.
    fn update<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state();
        let now = self.opened.elapsed();
        let result = change(&mut state, now);
        let decisions = state.reservations.decide(now);
        if let Some(demand) = decisions.demand {
            self.link.demand.send_replace(demand);
        }
        let revision = self.link.demand.borrow().revision;
        for (ticket, permit) in decisions.send {
            if let Some(waiter) = state.waiting.remove(&ticket) {
                // A waiter that has gone settles its own ticket.
                let _ = waiter.send((permit, revision));
            }
        }
        state.status.is_holding = state.reservations.is_holding();
        state.status.failure = state.reservations.failure();
        if state.status.failure.is_some() {
            state.waiting.clear();
        }
        publish(&self.status, state.status);
        publish(&self.wake_at, decisions.wake_at);
        result
    }
}

fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|published| std::mem::replace(published, value) != *published);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Held,
    /// The vendor may have it.
    Sent,
    Settled,
}

/// One request's claim on the account. If it is dropped once sent, it is charged in full.
pub(super) struct Reservation<'a> {
    account: &'a TurnAccount,
    ticket: Ticket,
    pub(super) size: RequestSize,
    stage: Stage,
}

impl Reservation<'_> {
    pub(super) fn mark_sent(&mut self) {
        self.stage = Stage::Sent;
    }

    /// The reply stopped at its output limit. Says whether the gateway had lowered that, which fails the turn.
    pub(super) fn fail_if_limit_was_ours(&self) -> bool {
        self.account.update(|state, _| state.reservations.fail_if_limit_was_ours(self.ticket))
    }

    /// For a request that got no reply. `may_be_billed` says whether the model may have answered it even so.
    pub(super) fn fail(&mut self, error: Failure, may_be_billed: bool) {
        let charge = if may_be_billed { Charge::Unknown(Reading::default()) } else { Charge::Nothing };
        self.end(charge, |state| state.status.last_error = Some(error));
    }

    /// Charges what `reply` says. `error` is why it is not whole. Only the first call counts.
    pub(super) fn settle(&mut self, reply: &Reply, error: Option<Failure>, conversation: &Conversation) {
        let asked = self.size.model.clone();
        let tokens = reply.tokens.unwrap_or_default();
        let model = self.account.state().reservations.model_to_charge(&asked, reply.model.as_deref(), tokens);
        let reading = Reading { extras: reply.extras, ..Reading::unpriced(None, Some(model), tokens) };
        // An error that comes before any output is a refusal, which costs no more than the vendor has reported.
        let is_known = reply.has_final_usage() || (reply.error.is_some() && !reply.has_output);
        let charge = if is_known { Charge::Reported(reading) } else { Charge::Unknown(reading) };
        self.end(charge, |state| {
            if reply.has_final_usage() {
                state.anchors.remember(conversation, tokens.total());
            }
            state.status.has_replied |= error.is_none();
            state.status.last_error = error;
        });
    }

    fn end(&mut self, charge: Charge<'_>, note: impl FnOnce(&mut State)) {
        if self.stage != Stage::Settled {
            self.stage = Stage::Settled;
            self.account.update(|state, now| {
                state.waiting.remove(&self.ticket);
                state.reservations.settle(now, self.ticket, charge);
                note(state);
            });
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        match self.stage {
            // If the CLI fails because it tired of waiting, the cause is the cap.
            Stage::Held if self.account.is_capped => self.fail(Category::SpendCap.into(), false),
            Stage::Held => self.end(Charge::Nothing, |_| {}),
            Stage::Sent => self.end(Charge::Unknown(Reading::default()), |_| {}),
            Stage::Settled => {}
        }
    }
}
