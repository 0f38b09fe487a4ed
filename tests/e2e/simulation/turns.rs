//! Pretend turns that spend under the real rules: one kind with the gateway, and one without.

use std::sync::Arc;
use std::time::Duration;

use remuda_common::failure::{Category, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Price, Tokens, Usage};
use remuda_node_agent::simulation::{
    Answer, Charge, Demand, Guard, Reading, RequestSize, Reservations, Stage, Tariff, Ticket, Verdict, wanted,
};
use remuda_proto::v1 as pb;

use super::node::Surroundings;

/// An ordinary request costs up to this many micro-dollars.
pub(super) const REQUEST: u64 = 1000;
const MODEL: &str = "model";
/// At this price a token of output costs a fortieth of a micro-dollar, and one of input a hundredth.
const PRICE: Price = Price {
    input: Usd::from_micros(10_000),
    output: Usd::from_micros(25_000),
    cache_read: Usd::ZERO,
    cache_write: Usd::ZERO,
};

/// What a turn did when it was let get on.
pub(super) enum Step {
    Waited,
    Used { usage: Usage, wanted: Cap },
    Demanded(Demand),
    Ended(Option<Failure>),
}

pub(super) trait Turn {
    /// `now` is on the node's clock.
    fn advance(&mut self, now: Duration, around: &mut Surroundings<'_>) -> Step;

    fn set_allowance(&mut self, _allowance: Cap) {}

    fn take_answer(&mut self, _now: Duration, _answer: Answer) {}

    /// Cuts off what is in flight, and gives the turn's usage and its shortfall.
    fn end(&mut self) -> (Usage, Amount);
}

/// A turn whose usage is seen only after it is billed.
pub(super) struct Estimated {
    attempt_id: String,
    guard: Guard,
    first_allowance: Amount,
    estimate: Amount,
    requests_left: u32,
    /// Billed, and not yet seen by the meter.
    in_flight: Option<u64>,
    due: u64,
}

impl Estimated {
    /// With no `work` it is a merge or a chore, which only takes time.
    pub(super) fn start(
        attempt_id: &str,
        work: Option<&pb::TurnWork>,
        around: &mut Surroundings<'_>,
    ) -> Self {
        let allowance = Cap::from(work.and_then(|work| work.allowance));
        let estimate = Amount::from(work.and_then(|work| work.request_estimate));
        let mut turn = Self {
            attempt_id: attempt_id.to_owned(),
            guard: Guard::new(Tariff::default(), allowance, estimate, true),
            first_allowance: allowance.amount(),
            estimate,
            requests_left: work.map_or(0, |_| around.rng.u32(1..8)),
            in_flight: None,
            due: 0,
        };
        turn.ask_model(around);
        turn
    }

    fn stage(&self) -> Stage {
        if self.in_flight.is_some() { Stage::Working } else { Stage::Finished }
    }

    fn ask_model(&mut self, around: &mut Surroundings<'_>) {
        self.due = around.now + around.rng.u64(200..2500);
        self.in_flight = self.requests_left.checked_sub(1).map(|left| {
            self.requests_left = left;
            let cost = match around.rng.u32(..40) {
                _ if !around.surprises => REQUEST,
                0 => around.rng.u64(REQUEST..4 * REQUEST),
                _ => around.rng.u64(1..=REQUEST),
            };
            let largest = self.guard.usage().largest_request.max(self.estimate);
            around.truth.bill(&self.attempt_id, cost);
            around.truth.note_if_surprising(&self.attempt_id, cost, largest.usd.micros());
            cost
        });
    }
}

impl Turn for Estimated {
    fn advance(&mut self, now: Duration, around: &mut Surroundings<'_>) -> Step {
        match self.guard.decide(now, self.stage()).verdict {
            Verdict::Stop(failure) => return Step::Ended(Some(failure)),
            Verdict::HoldUntil(_) => return Step::Waited,
            Verdict::Go if around.now < self.due => return Step::Waited,
            Verdict::Go => {}
        }
        let Some(cost) = self.in_flight else {
            let stalls = self.guard.usage() != Usage::default() && around.rng.u32(..25) == 0;
            return Step::Ended(stalls.then(|| Category::StallTimeout.into()));
        };
        // A reply's usage is seen only when the next request is already on its way.
        let tokens = Tokens { output: 1, ..Tokens::default() };
        let cost = Some(Usd::from_micros(cost));
        self.guard.bill(Reading { model: Some(MODEL), tokens, cost, ..Reading::default() });
        self.ask_model(around);
        let Some(usage) = self.guard.decide(now, self.stage()).usage else { return Step::Waited };
        let wanted = wanted(&usage, self.guard.needed(), self.estimate, self.first_allowance);
        Step::Used { usage, wanted: self.guard.allowance().with(wanted) }
    }

    fn set_allowance(&mut self, allowance: Cap) {
        self.guard.set_allowance(allowance);
    }

    fn end(&mut self) -> (Usage, Amount) {
        if self.in_flight.is_some() {
            self.guard.charge_cut_off(1, Amount { usd: Usd::from_micros(REQUEST), tokens: 0 });
        }
        (self.guard.usage(), Amount::ZERO)
    }
}

/// A turn behind the gateway, with up to three requests at once. Any reply may use all that its request allows.
pub(super) struct Gated {
    attempt_id: String,
    reservations: Reservations,
    requests_left: u32,
    requests: Vec<Request>,
}

struct Request {
    ticket: Ticket,
    size: RequestSize,
    /// Once it is sent: what it was billed, and when its reply ends.
    billed: Option<(Tokens, u64)>,
}

impl Gated {
    pub(super) fn start(attempt_id: &str, work: &pb::TurnWork, around: &mut Surroundings<'_>) -> Self {
        let prices = Arc::new([(MODEL.to_owned(), PRICE.into())].into_iter().collect());
        Self {
            attempt_id: attempt_id.to_owned(),
            reservations: Reservations::new(Tariff { prices, ..Tariff::default() }, work.allowance.into()),
            requests_left: around.rng.u32(1..12),
            requests: Vec::new(),
        }
    }

    /// Ends the replies that are due, some of which break off. A held request may be given up on.
    fn end_requests(&mut self, now: Duration, around: &mut Surroundings<'_>) {
        self.requests.retain(|request| {
            let charge = match request.billed {
                Some((_, due)) if around.now < due => return true,
                Some(_) if around.rng.u32(..30) == 0 => Charge::Unknown(Reading::default()),
                Some((tokens, _)) => {
                    Charge::Reported(Reading { model: Some(MODEL), tokens, ..Reading::default() })
                }
                None if around.rng.u32(..200) == 0 => Charge::Nothing,
                None => return true,
            };
            self.reservations.settle(now, request.ticket, charge);
            false
        });
    }

    fn make_request(&mut self, around: &mut Surroundings<'_>) {
        self.requests_left -= 1;
        let input = Some(around.rng.u64(1_000..60_000));
        let output_limit = Some([16_000, 128_000][around.rng.usize(..2)]);
        let size = RequestSize {
            model: MODEL.to_owned(),
            input,
            input_from_scratch: input,
            output_limit,
            ..RequestSize::default()
        };
        let ticket = self.reservations.hold(&size).unwrap();
        self.requests.push(Request { ticket, size, billed: None });
    }
}

impl Turn for Gated {
    fn advance(&mut self, now: Duration, around: &mut Surroundings<'_>) -> Step {
        self.end_requests(now, around);
        let has_failed = self.reservations.failure().is_some();
        if self.requests.iter().all(|request| has_failed && request.billed.is_none())
            && (has_failed || self.requests_left == 0)
        {
            return Step::Ended(self.reservations.failure());
        }
        if self.requests_left > 0 && self.requests.len() < 3 && around.rng.u32(..4) == 0 {
            self.make_request(around);
        }
        let decisions = self.reservations.decide(now);
        for (ticket, permit) in decisions.send {
            let request = self.requests.iter_mut().find(|request| request.ticket == ticket).unwrap();
            let limit = permit.output_limit.or(request.size.output_limit).unwrap();
            let output = if around.rng.u32(..5) == 0 { limit } else { around.rng.u64(1..=limit.min(8_000)) };
            let tokens = Tokens { input: request.size.input.unwrap(), output, ..Tokens::default() };
            around.truth.bill(&self.attempt_id, PRICE.of(tokens).micros());
            request.billed = Some((tokens, around.now + around.rng.u64(200..2500)));
        }
        decisions.demand.map_or(Step::Waited, Step::Demanded)
    }

    fn take_answer(&mut self, now: Duration, answer: Answer) {
        self.reservations.take_answer(now, answer);
    }

    fn end(&mut self) -> (Usage, Amount) {
        for request in self.requests.drain(..) {
            self.reservations.settle(Duration::ZERO, request.ticket, Charge::Unknown(Reading::default()));
        }
        (self.reservations.usage(), self.reservations.shortfall())
    }
}
