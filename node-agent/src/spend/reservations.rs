//! The gateway's spend rule: a request is sent only once the most that it can cost is reserved.
//!
//! What is spent and what is in flight never add up to more than the allowance. A request that does not fit
//! is held while the controller is asked for more. It gets a lower output limit if that is all that the
//! budgets can give, and it is refused if they cannot give that either.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use remuda_common::failure::{Category, Failure};
use remuda_common::usage::{Amount, Cap, CostBasis, Tokens, Usage};

use super::quote::Quote;
use super::{BYTES_PER_TOKEN, Meter, Reading, RequestSize, Tariff};

/// How often a turn asks again for money that other turns have reserved.
const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a request that could go at the usual limit waits for the controller to allow its full one.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// How long a turn keeps the money for its next request, so that a quick one need not wait for a grant.
const KEEP_SPARE_FOR: Duration = Duration::from_secs(2);
/// A turn that has been held for this long gives up its slot, and is tried again later.
const LONGEST_HOLD: Duration = Duration::from_mins(4);

/// Names one request of a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// Lets a request be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Permit {
    /// The output limit that must be written into the request, if its own will not do.
    pub output_limit: Option<u64>,
}

/// What a request turned out to cost.
#[derive(Clone, Copy)]
pub enum Charge<'a> {
    /// It never reached the vendor, or the vendor turned it down.
    Nothing,
    Reported(Reading<'a>),
    /// It was sent, and its reply ended without its usage. The reading is what the reply said until then.
    Unknown(Reading<'a>),
}

/// A turn's account, as the controller and the spool are told of it. Each amount but `in_flight` is a total.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// It rises with each change.
    pub revision: u64,
    pub usage: Usage,
    /// The most that the requests which have been sent and not settled can cost.
    pub in_flight: Amount,
    /// Enough to send the first held request at the usual output limit. `wanted` is enough for its full one.
    pub needed: Amount,
    pub wanted: Amount,
}

impl Demand {
    /// What to charge if nothing more is ever heard of the turn.
    pub fn usage_at_worst(&self) -> Usage {
        Usage { estimate: self.usage.estimate + self.in_flight, ..self.usage.clone() }
    }
}

/// The controller's answer to a [`Demand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub revision: u64,
    pub allowance: Cap,
    /// The allowance is less than was needed, and other turns may yet give the rest back.
    pub more_may_come: bool,
}

#[derive(Debug, Default)]
pub struct Decisions {
    pub send: Vec<(Ticket, Permit)>,
    /// Set if it has changed. It must be in the spool before anything in `send` is sent.
    pub demand: Option<Demand>,
    /// When to decide again, if nothing else happens first.
    pub wake_at: Option<Duration>,
}

/// How far the first of the held requests has got in asking for money.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Asking {
    #[default]
    NotYet,
    /// The latest demand asks for it.
    Waiting,
    /// Other turns have the money. Until then this one keeps none that they could use.
    AgainAt(Duration),
    /// The allowance is all that the budgets can give.
    Answered,
}

/// Keeps one turn within its allowance. Tell it what happens, and call [`Self::decide`] after each event.
#[derive(Default)]
pub struct Reservations {
    meter: Meter,
    allowance: Cap,
    tickets: u64,
    /// In order of arrival. None overtakes the first, so a large request is not starved by small ones.
    held: VecDeque<(Ticket, Quote)>,
    /// Each with the output limit that it was given.
    sent: BTreeMap<Ticket, (Quote, u64)>,
    /// Since when the first of `held` has been first.
    held_since: Option<Duration>,
    asking: Asking,
    /// A guess at what the next request will need.
    spare: Amount,
    spare_until: Duration,
    demand: Demand,
    failure: Option<Failure>,
    shortfall: Amount,
}

impl Reservations {
    pub fn new(tariff: Tariff, allowance: Cap) -> Self {
        Self { meter: Meter::new(tariff), allowance, ..Self::default() }
    }

    pub fn usage(&self) -> Usage {
        self.meter.usage()
    }

    pub fn allowance(&self) -> Cap {
        self.allowance
    }

    /// Why the turn must end. Nothing more is sent once this is set.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// After a failure for want of money: the allowance with which a later turn could go on.
    pub fn shortfall(&self) -> Amount {
        self.shortfall
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The name to charge a reply under. A server may answer under a name of its own, or name the model behind one of
    /// the operator's deployments, whose price is the operator's to say.
    pub(crate) fn model_to_charge<'a>(
        &self,
        asked: &'a str,
        answered: Option<&'a str>,
        tokens: Tokens,
    ) -> &'a str {
        let Some(answered) = answered else { return asked };
        let priced =
            |model| self.meter.tariff.rates(model).map(|(rates, basis)| (rates.ordinary.of(tokens), basis));
        match (priced(asked), priced(answered)) {
            (Some(_), None) => asked,
            (Some((own, CostBasis::OperatorPrice)), Some((shipped, CostBasis::ShippedPrice)))
                if own > shipped =>
            {
                asked
            }
            _ => answered,
        }
    }

    /// Puts a request in line. Under a cap it fails if the request's cost has no bound.
    pub fn hold(&mut self, size: &RequestSize) -> Result<Ticket, Failure> {
        let quote = match Quote::of(size, &self.meter.tariff, self.allowance) {
            Ok(quote) => quote,
            Err(_) if !self.allowance.is_set() => Quote::default(),
            Err(failure) => return Err(failure),
        };
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.held.push_back((ticket, quote));
        Ok(ticket)
    }

    /// Ends a request, whether it was sent or is still held.
    pub fn settle(&mut self, now: Duration, ticket: Ticket, charge: Charge<'_>) {
        if self.held.front().is_some_and(|&(first, _)| first == ticket) {
            self.held_since = None;
            self.asking = Asking::NotYet;
        }
        self.held.retain(|&(held, _)| held != ticket);
        let Some((quote, limit)) = self.sent.remove(&ticket) else { return };
        self.spare_until = now + KEEP_SPARE_FOR;
        match charge {
            Charge::Nothing => {}
            Charge::Reported(reading) => _ = self.meter.record(reading),
            Charge::Unknown(reading) => {
                let known = self.meter.record(reading);
                self.meter.add_estimate(self.most_for(&quote, limit, known) - known);
            }
        }
    }

    /// What is charged for a request whose usage is not known. With no cap to keep, a likely figure is of more
    /// use than a bound.
    fn most_for(&self, quote: &Quote, limit: u64, known: Amount) -> Amount {
        if self.allowance.is_set() {
            return quote.at(limit);
        }
        match self.meter.largest_request().max(known) {
            Amount::ZERO => quote.at(0).divided_by(BYTES_PER_TOKEN),
            largest => largest,
        }
    }

    /// The reply to a request stopped at its output limit. Says whether that limit was one of ours, in which
    /// case the turn fails: the answer is not the one that the model would have given.
    pub fn fail_if_limit_was_ours(&mut self, ticket: Ticket) -> bool {
        let Some(&(quote, limit)) = self.sent.get(&ticket) else { return false };
        if !self.allowance.is_set() || quote.natural_limit == Some(limit) {
            return false;
        }
        if limit < quote.full_limit {
            self.fail(&quote, limit.saturating_mul(2).clamp(quote.usual_limit, quote.full_limit));
        } else {
            // More money would not raise the limit, so another attempt would only be cut short again.
            self.failure.get_or_insert(Category::OutputLimit.into());
        }
        true
    }

    /// An answer to an earlier demand is ignored, since it may name money that has since been given back.
    pub fn take_answer(&mut self, now: Duration, answer: Answer) {
        if answer.revision != self.demand.revision {
            return;
        }
        // No answer can lift the cap, or set one.
        self.allowance = self.allowance.with(answer.allowance.amount());
        if self.asking == Asking::Waiting {
            self.asking =
                if answer.more_may_come { Asking::AgainAt(now + ASK_INTERVAL) } else { Asking::Answered };
        }
    }

    /// `now` is on any clock that does not go back.
    pub fn decide(&mut self, now: Duration) -> Decisions {
        let mut send = Vec::new();
        while let Some(&(ticket, quote)) = self.held.front().filter(|_| self.failure.is_none()) {
            let Some(limit) = self.choose_limit_or_fail(&quote, now) else { break };
            self.held.pop_front();
            self.sent.insert(ticket, (quote, limit));
            self.held_since = None;
            self.asking = Asking::NotYet;
            let full = quote.at(quote.full_limit);
            self.spare = full + full.divided_by(4);
            let is_own = !self.allowance.is_set() || quote.own_limit == Some(limit);
            send.push((ticket, Permit { output_limit: (!is_own).then_some(limit) }));
        }
        let demand = self.revise_demand(now);
        Decisions { send, demand, wake_at: self.wake_at(now) }
    }

    /// The output limit with which the first held request can be sent now. Fails the turn if it never can.
    fn choose_limit_or_fail(&mut self, quote: &Quote, now: Duration) -> Option<u64> {
        let held_for = now - *self.held_since.get_or_insert(now);
        let is_answered = self.asking == Asking::Answered;
        let is_last_chance = (is_answered && self.sent.is_empty()) || held_for >= LONGEST_HOLD;
        let acceptable = if is_last_chance {
            quote.least_limit
        } else if is_answered || held_for >= ANSWER_WAIT {
            quote.usual_limit
        } else {
            quote.full_limit
        };
        let room = self.allowance.less(self.committed());
        let is_overdrawn = !self.allowance.covers(self.committed());
        let limit = quote.limit_within(room).filter(|&limit| limit >= acceptable && !is_overdrawn);
        if limit.is_none() && is_last_chance {
            self.fail(quote, quote.least_limit);
        }
        limit
    }

    fn fail(&mut self, quote: &Quote, limit: u64) {
        self.failure.get_or_insert(Category::SpendCap.into());
        self.shortfall = self.shortfall.max(quote.for_a_later_turn_at(limit));
    }

    fn in_flight(&self) -> Amount {
        self.sent.values().map(|(quote, limit)| self.most_for(quote, *limit, Amount::ZERO)).sum()
    }

    fn committed(&self) -> Amount {
        self.meter.usage().charge() + self.in_flight()
    }

    fn revise_demand(&mut self, now: Duration) -> Option<Demand> {
        // The allowance that the turn began with is kept for its first request.
        if self.tickets == 0 {
            return None;
        }
        let usage = self.meter.usage();
        let committed = self.committed();
        let is_waiting_to_ask = matches!(self.asking, Asking::AgainAt(then) if now < then);
        let first_held = self.held.front().filter(|_| self.failure.is_none()).map(|(_, quote)| quote);
        let keeps_spare = self.failure.is_none() && (!self.sent.is_empty() || now < self.spare_until);
        let (needed, wanted) = match first_held {
            Some(_) if is_waiting_to_ask => (committed, committed),
            Some(quote) => (committed + quote.at(quote.usual_limit), committed + quote.at(quote.full_limit)),
            None if keeps_spare => (committed, committed.max(usage.charge() + self.spare)),
            None => (committed, committed),
        };
        let demand =
            Demand { revision: self.demand.revision, in_flight: self.in_flight(), usage, needed, wanted };
        let is_asking = first_held.is_some() && !is_waiting_to_ask;
        let is_new_question = is_asking && !matches!(self.asking, Asking::Waiting | Asking::Answered);
        if demand == self.demand && !is_new_question {
            return None;
        }
        if is_asking {
            self.asking = Asking::Waiting;
        }
        // What is given back must be out of reach before the controller hears of it.
        self.allowance = self.allowance.tightest(self.allowance.with(wanted));
        self.demand = Demand { revision: demand.revision + 1, ..demand };
        Some(self.demand.clone())
    }

    fn wake_at(&self, now: Duration) -> Option<Duration> {
        let mut times = vec![self.spare_until];
        if let Asking::AgainAt(then) = self.asking {
            times.push(then);
        }
        if let Some(since) = self.held_since {
            times.extend([since + ANSWER_WAIT, since + LONGEST_HOLD]);
        }
        times.into_iter().filter(|&time| time > now).min()
    }
}
