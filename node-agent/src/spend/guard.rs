//! The spend rule for a turn without the gateway: whether it goes on, waits for more allowance, or stops.

use std::time::Duration;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Usage};

use super::{BYTES_PER_TOKEN, Meter, Reading, Tariff, reserve};

/// How long a turn that is short of allowance stays frozen, waiting for a grant.
const GRANT_WAIT: Duration = Duration::from_secs(2);
/// More tool calls than one reply makes. Past this, the CLI's usage is not reaching us.
const UNMETERED_TOOL_CALLS: u64 = 64;

/// How far the CLI has got, as far as that bears on whether another request will follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Working,
    /// The latest reply called no tool, so no request should follow it.
    LastReply,
    /// The CLI has reported success.
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go,
    /// Freeze the turn, and ask again at this time or when the allowance changes.
    HoldUntil(Duration),
    Stop(Failure),
}

pub struct Decision {
    pub verdict: Verdict,
    /// The turn's usage in all, if the controller should now be told of it.
    pub usage: Option<Usage>,
}

/// Keeps one turn within its allowance. Tell it what happens, and call [`Guard::decide`] after each event.
#[derive(Default)]
pub struct Guard {
    meter: Meter,
    allowance: Cap,
    /// The largest request that the controller has seen in this run, or zero.
    request_estimate: Amount,
    /// The CLI reports each request as it goes, so silence about usage is a fault.
    is_metered_live: bool,
    run: RunState,
}

/// What is forgotten when the CLI is started again.
#[derive(Default)]
struct RunState {
    needed: Amount,
    subagents: u64,
    /// The part of a request in flight that is already metered.
    open_request: Amount,
    tool_calls_since_usage: u64,
    /// Something has happened to which the allowance must be applied.
    is_check_due: bool,
    held_until: Option<Duration>,
    /// A reply that seemed to be the last has been let through without enough allowance.
    has_spared_a_reply: bool,
}

impl Guard {
    pub fn new(tariff: Tariff, allowance: Cap, request_estimate: Amount, is_metered_live: bool) -> Self {
        Self {
            meter: Meter::new(tariff),
            allowance,
            request_estimate,
            is_metered_live,
            run: RunState::default(),
        }
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn usage(&self) -> Usage {
        self.meter.usage()
    }

    pub fn allowance(&self) -> Cap {
        self.allowance
    }

    /// The allowance that the turn needs in order to go on, as of the last decision.
    pub fn needed(&self) -> Amount {
        self.run.needed
    }

    pub(crate) fn subagents(&self) -> u64 {
        self.run.subagents
    }

    pub fn set_allowance(&mut self, allowance: Cap) {
        if allowance != self.allowance && self.meter.requests() > 0 {
            self.expect_request();
        }
        self.allowance = allowance;
    }

    /// Says whether the CLI really started, since a flat charge is due only if it did.
    pub(crate) fn set_started(&mut self, started: bool) {
        self.meter.set_started(started);
    }

    /// Prepares for another run of the CLI. What has been spent stays spent.
    pub(crate) fn restart(&mut self) {
        self.meter.carry_over();
        self.run = RunState::default();
    }

    /// The CLI turns out to use an API key, so its requests cost money after all.
    pub(crate) fn end_subscription(&mut self) {
        self.meter.tariff.subscription = false;
    }

    /// A request may follow that was not expected, so the next decision applies the allowance again.
    pub(crate) fn expect_request(&mut self) {
        self.run.is_check_due = true;
    }

    /// Meters the input of a request whose reply is still coming.
    pub(crate) fn open_request(&mut self, reading: Reading<'_>) {
        self.run.open_request = self.meter.record(reading);
    }

    /// No request that was opened is in flight any more.
    pub(crate) fn close_request(&mut self) {
        self.run.open_request = Amount::ZERO;
    }

    /// Meters a request that has ended.
    pub fn bill(&mut self, reading: Reading<'_>) {
        let size = self.meter.record(reading);
        if size != Amount::ZERO {
            self.expect_request();
            self.run.tool_calls_since_usage = 0;
        }
    }

    /// Takes the CLI's own total for a model, and adds what was not metered as it happened.
    pub(crate) fn settle(&mut self, total: Reading<'_>) {
        self.meter.settle(total);
    }

    pub(crate) fn count_tool_call(&mut self) {
        self.run.tool_calls_since_usage += 1;
    }

    pub(crate) fn set_subagents(&mut self, running: u64) {
        if running > self.run.subagents {
            self.expect_request();
        }
        self.run.subagents = running;
    }

    /// Charges for requests that were billed and will never be reported, each like the largest so far.
    pub(crate) fn charge_unrecorded(&mut self, requests: u64) {
        self.meter.add_estimate(self.usage().largest_request.times(requests));
    }

    /// Charges for a request that the CLI will report only in its totals, if it lives to print them.
    pub(crate) fn charge_side_request(&mut self, searches: u64) {
        self.meter.add_side_request(searches);
        self.expect_request();
    }

    /// Charges for the requests that a killed CLI may have had in flight. Each is taken to be like the
    /// largest known, or else like `first_request`.
    pub fn charge_cut_off(&mut self, requests: u64, first_request: Amount) {
        let largest = self.usage().largest_request.max(self.request_estimate);
        let size = if largest == Amount::ZERO { first_request } else { largest };
        self.meter.add_estimate(size.times(requests) - self.run.open_request);
    }

    /// The least that a request with a prompt of that many bytes would cost.
    pub(crate) fn quote(&self, model: Option<&str>, prompt_bytes: usize) -> Amount {
        self.meter.quote(model, (prompt_bytes as u64).div_ceil(BYTES_PER_TOKEN))
    }

    /// Whether the allowance covers another run of a CLI that has failed.
    pub(crate) fn can_afford_restart(&self) -> bool {
        let usage = self.usage();
        let flat = Amount { usd: self.meter.tariff.flat.unwrap_or_default(), tokens: 0 };
        let largest = usage.largest_request.max(self.request_estimate);
        self.allowance.covers(reserve::needed(
            usage.charge() + flat,
            largest,
            self.meter.largest_uncached(),
            1,
        ))
    }

    /// Applies the allowance to all that has happened. `now` is on any clock that does not go back.
    pub fn decide(&mut self, now: Duration, stage: Stage) -> Decision {
        let is_check_due = std::mem::take(&mut self.run.is_check_due);
        let has_new_usage = self.meter.take_changed();
        let usage = (is_check_due || has_new_usage).then(|| self.take_stock());
        let metered = usage.as_ref().map_or(Ok(()), |usage| self.require_prices(usage));
        let verdict = match metered.and_then(|()| self.require_live_usage()) {
            Ok(()) => self.hold_or_go(now, stage, is_check_due),
            Err(failure) => Verdict::Stop(failure),
        };
        Decision { verdict, usage }
    }

    /// Brings [`Guard::needed`] up to date, and gives the usage from which it was worked out.
    pub(crate) fn take_stock(&mut self) -> Usage {
        let usage = self.usage();
        let mut largest = usage.largest_request.max(self.request_estimate);
        if self.meter.is_prepaid() {
            largest.usd = Usd::ZERO;
        }
        let uncached = self.meter.largest_uncached();
        self.run.needed = reserve::needed(usage.charge(), largest, uncached, 1 + self.run.subagents);
        usage
    }

    /// A cap in dollars cannot hold if a model has no price.
    pub(crate) fn require_prices(&self, usage: &Usage) -> Result<(), Failure> {
        if self.allowance.usd.is_some() && usage.unpriced_model().is_some() {
            return Err(Failure::because(Category::SpendCap, Cause::UnpricedModel));
        }
        Ok(())
    }

    /// No cap can hold if the CLI goes on working and its usage does not arrive.
    fn require_live_usage(&self) -> Result<(), Failure> {
        let is_silent = self.is_metered_live && self.run.tool_calls_since_usage > UNMETERED_TOOL_CALLS;
        if is_silent && self.allowance.is_set() {
            return Err(Failure::because(Category::SpendCap, Cause::Unmetered));
        }
        Ok(())
    }

    fn hold_or_go(&mut self, now: Duration, stage: Stage, is_check_due: bool) -> Verdict {
        let run = &mut self.run;
        if stage == Stage::Finished || self.allowance.covers(run.needed) {
            run.held_until = None;
            return Verdict::Go;
        }
        match run.held_until {
            Some(until) if now >= until => Verdict::Stop(Category::SpendCap.into()),
            Some(until) => Verdict::HoldUntil(until),
            None if !is_check_due => Verdict::Go,
            // Stopping a turn that is about to finish would waste it. This is trusted only once.
            None if stage == Stage::LastReply && !run.has_spared_a_reply => {
                run.has_spared_a_reply = true;
                Verdict::Go
            }
            None => {
                run.held_until = Some(now + GRANT_WAIT);
                Verdict::HoldUntil(now + GRANT_WAIT)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::usage::Tokens;

    use super::*;

    const START: Duration = Duration::ZERO;

    fn tokens(allowed: u64) -> Cap {
        Cap { usd: None, tokens: Some(allowed) }
    }

    /// A guard that has metered one request of 100 tokens, and so needs an allowance of 300.
    fn after_one_request(allowed: u64) -> Guard {
        let mut guard = Guard::new(Tariff::default(), tokens(allowed), Amount::ZERO, true);
        bill(&mut guard);
        guard
    }

    fn bill(guard: &mut Guard) {
        guard.bill(Reading { tokens: Tokens { input: 100, ..Tokens::default() }, ..Reading::default() });
    }

    #[test]
    fn a_turn_that_is_short_waits_for_a_grant_and_then_stops() {
        let mut guard = after_one_request(299);
        assert_eq!(guard.decide(START, Stage::Working).verdict, Verdict::HoldUntil(GRANT_WAIT));
        assert_eq!(guard.decide(GRANT_WAIT / 2, Stage::Working).verdict, Verdict::HoldUntil(GRANT_WAIT));
        assert_eq!(
            guard.decide(GRANT_WAIT, Stage::Working).verdict,
            Verdict::Stop(Category::SpendCap.into())
        );
    }

    #[test]
    fn a_grant_ends_the_wait() {
        let mut guard = after_one_request(299);
        guard.decide(START, Stage::Working);
        guard.set_allowance(tokens(300));
        assert_eq!(guard.decide(GRANT_WAIT, Stage::Working).verdict, Verdict::Go);
    }

    #[test]
    fn only_the_first_reply_that_seems_to_be_the_last_is_spared() {
        let mut guard = after_one_request(100);
        assert_eq!(guard.decide(START, Stage::LastReply).verdict, Verdict::Go);
        bill(&mut guard);
        assert_eq!(guard.decide(START, Stage::LastReply).verdict, Verdict::HoldUntil(GRANT_WAIT));
        assert_eq!(guard.decide(START, Stage::Finished).verdict, Verdict::Go);
    }

    #[test]
    fn a_new_subagent_needs_allowance_before_it_has_spent_anything() {
        let mut guard = after_one_request(499);
        assert_eq!(guard.decide(START, Stage::Working).verdict, Verdict::Go);
        guard.set_subagents(1);
        assert_eq!(guard.decide(START, Stage::Working).verdict, Verdict::HoldUntil(GRANT_WAIT));
        assert_eq!(guard.needed().tokens, 500);
    }

    #[test]
    fn usage_is_given_only_when_it_is_new() {
        let mut guard = after_one_request(1000);
        assert_eq!(guard.decide(START, Stage::Working).usage.map(|usage| usage.charge().tokens), Some(100));
        assert_eq!(guard.decide(START, Stage::Working).usage, None);
    }
}
