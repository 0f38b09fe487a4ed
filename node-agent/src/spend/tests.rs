//! The gateway's spend rule.

use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Price, Tokens};

use super::*;
use crate::testing::seeded;

const NOW: Duration = Duration::ZERO;
/// A million tokens cost $2 in and $10 out, and $2.50 to write to the cache.
const MODEL: &str = "claude-sonnet-5-6";

fn cents(cents: u64) -> Cap {
    Cap { usd: Some(Usd::from_micros(cents * 10_000)), tokens: None }
}

/// Its input can cost 10 cents, and each 1,000 tokens of output one more.
fn request() -> RequestSize {
    RequestSize {
        model: MODEL.to_owned(),
        input: Some(39_999),
        input_from_scratch: Some(199_999),
        output_limit: Some(128_000),
        ..RequestSize::default()
    }
}

fn reported(output: u64) -> Charge<'static> {
    Charge::Reported(Reading::unpriced(None, Some(MODEL), Tokens { output, ..Tokens::default() }))
}

/// A turn with one request in line, and what it decided.
fn asking(allowance: Cap, size: &RequestSize) -> (Reservations, Ticket, Decisions) {
    let mut turn = Reservations::new(Tariff::default(), allowance);
    let ticket = turn.hold(size).unwrap();
    let decisions = turn.decide(NOW);
    (turn, ticket, decisions)
}

fn answer(turn: &mut Reservations, asked: Decisions, allowance: Cap, more_may_come: bool) -> Decisions {
    turn.take_answer(NOW, Answer { revision: asked.demand.unwrap().revision, allowance, more_may_come });
    turn.decide(NOW)
}

fn limits(decisions: &Decisions) -> Vec<Option<u64>> {
    decisions.send.iter().map(|(_, permit)| permit.output_limit).collect()
}

#[test]
fn a_request_that_fits_goes_unchanged_and_with_no_cap_every_request_does() {
    assert_eq!(limits(&asking(cents(138), &request()).2), [None]);
    assert_eq!(limits(&asking(Cap::NONE, &RequestSize::default()).2), [None]);
    let unlimited = RequestSize { output_limit: None, ..request() };
    assert_eq!(limits(&asking(cents(138), &unlimited).2), [Some(64_000)]);
}

#[test]
fn a_request_gets_the_highest_limit_that_the_last_of_a_budget_pays_for() {
    let (mut turn, _, asked) = asking(cents(1), &request());
    let demand = asked.demand.clone().unwrap();
    assert_eq!((demand.needed.usd, demand.wanted.usd), (cents(42).amount().usd, cents(138).amount().usd));
    assert_eq!(limits(&answer(&mut turn, asked, cents(20), false)), [Some(10_000)]);
}

#[test]
fn a_request_is_refused_below_the_least_limit_or_its_thinking_budget() {
    for (size, allowance, shortfall) in
        [(request(), 13, 54), (RequestSize { thinking_budget: 19_999, ..request() }, 29, 70)]
    {
        let (mut turn, _, asked) = asking(cents(1), &size);
        assert!(answer(&mut turn, asked, cents(allowance), false).send.is_empty());
        assert_eq!(turn.failure(), Some(Category::SpendCap.into()));
        assert_eq!(turn.shortfall().usd, cents(shortfall).amount().usd);
    }
}

#[test]
fn a_turn_that_waits_for_other_turns_money_keeps_none_and_asks_again() {
    let (mut turn, _, asked) = asking(cents(20), &request());
    let resting = answer(&mut turn, asked, cents(20), true);
    assert!(resting.send.is_empty() && turn.allowance() == cents(0));

    // The controller grants the release in full, which is no answer to the request.
    let wake_at = resting.wake_at.unwrap();
    answer(&mut turn, resting, cents(0), false);
    assert_eq!(turn.failure(), None);
    let asked = turn.decide(wake_at);
    assert_eq!(limits(&answer(&mut turn, asked, cents(42), false)), [Some(32_000)]);
}

#[test]
fn a_turn_that_gets_no_answer_gives_up_in_the_end() {
    let (mut turn, _, mut decisions) = asking(cents(1), &request());
    while let Some(now) = decisions.wake_at {
        assert_eq!(turn.failure(), None);
        decisions = turn.decide(now);
    }
    assert_eq!(turn.failure(), Some(Category::SpendCap.into()));
}

#[test]
fn a_late_answer_cannot_bring_back_money_that_was_returned() {
    let (mut turn, ticket, asked) = asking(cents(1), &request());
    turn.settle(NOW, ticket, Charge::Nothing);
    turn.decide(NOW);
    answer(&mut turn, asked, cents(138), false);
    assert_eq!(turn.allowance(), cents(0));
}

#[test]
fn a_reply_with_no_usage_is_charged_its_reservation() {
    let (mut turn, ticket, _) = asking(cents(138), &request());
    let opening = Tokens { input: 10_000, ..Tokens::default() };
    turn.settle(NOW, ticket, Charge::Unknown(Reading::unpriced(None, Some(MODEL), opening)));
    assert_eq!(turn.usage().charge().usd, cents(138).amount().usd);
    assert_eq!(turn.usage().estimate.usd, cents(136).amount().usd);
}

#[test]
fn only_a_limit_of_the_gateways_fails_the_turn_that_reaches_it() {
    let (mut turn, ticket, _) = asking(cents(138), &request());
    assert!(!turn.fail_if_limit_was_ours(ticket) && turn.failure().is_none());

    let (mut turn, ticket, asked) = asking(cents(1), &request());
    answer(&mut turn, asked, cents(42), false);
    assert!(turn.fail_if_limit_was_ours(ticket));
    assert_eq!(
        (turn.failure(), turn.shortfall().usd),
        (Some(Category::SpendCap.into()), cents(114).amount().usd)
    );

    let (mut turn, ticket, _) = asking(cents(138), &RequestSize { output_limit: None, ..request() });
    assert!(turn.fail_if_limit_was_ours(ticket));
    assert_eq!(turn.failure(), Some(Category::OutputLimit.into()));
}

#[test]
fn a_model_with_no_price_is_refused_under_a_cap_in_dollars_only() {
    let novel = RequestSize { model: "novel-9".to_owned(), ..request() };
    let mut turn = Reservations::new(Tariff::default(), cents(500));
    assert_eq!(turn.hold(&novel), Err(Failure::because(Category::SpendCap, Cause::UnpricedModel)));
    assert_eq!(turn.failure(), None, "the request may have been only a tool's");

    let tokens = Cap { usd: None, tokens: Some(200_000) };
    assert_eq!(limits(&asking(tokens, &novel).2), [None]);
    let unseen = RequestSize { input: None, ..novel };
    let refusal = Reservations::new(Tariff::default(), tokens).hold(&unseen);
    assert_eq!(refusal, Err(Failure::because(Category::SpendCap, Cause::UnboundedRequest)));
}

#[test]
fn spare_money_is_given_back_when_no_request_follows() {
    let (mut turn, ticket, _) = asking(cents(500), &request());
    turn.settle(NOW, ticket, reported(1_000));
    let later = turn.decide(NOW).wake_at.unwrap();
    assert!(turn.allowance().covers(cents(138).amount()));
    turn.decide(later);
    assert_eq!(turn.allowance(), cents(1));
}

#[test]
fn a_reply_under_another_name_is_charged_no_less_than_the_operators_price_for_the_one_asked_for() {
    let price = Price { output: Usd::from_micros(20_000_000), ..Price::default() };
    let prices =
        Arc::new(["deployment", "gpt-5"].into_iter().map(|model| (model.to_owned(), price.into())).collect());
    let turn = Reservations::new(Tariff { prices, ..Tariff::default() }, Cap::NONE);
    for (asked, answered, charged) in [
        ("deployment", "gpt-4.1-mini", "deployment"),
        ("gpt-5", "gpt-5-pro", "gpt-5-pro"),
        ("claude-opus-5-6", "claude-haiku-4-5", "claude-haiku-4-5"),
        ("gpt-4.1", "internal-7", "gpt-4.1"),
    ] {
        assert_eq!(
            turn.model_to_charge(asked, Some(answered), Tokens { output: 9, ..Tokens::default() }),
            charged
        );
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_reply_within_a_requests_limits_costs_more_than_was_reserved(
        model in r"claude-sonnet-4-5|claude-haiku-5-5|gpt-5\.5|gpt-6\.3-astra|gemini-3\.1-pro-preview",
        input in prop::array::uniform3(0..150_000_u64),
        output in 0..100_000_u64,
        (is_fast, is_regional, for_an_hour) in any::<(bool, bool, bool)>(),
        searches in 0..3_u64,
    ) {
        let tier = if is_fast { Tier::Fast } else { Tier::Flex };
        let extras = Extras { hour_cache_write: if for_an_hour { u64::MAX } else { 0 }, tier, is_regional, searches };
        let bound = Some(input.iter().sum());
        let size = RequestSize { model: model.clone(), input: bound, input_from_scratch: bound, output_limit: Some(output), extras, ..RequestSize::default() };
        let (mut turn, ticket, decisions) = asking(cents(1_000_000), &size);
        let reserved = decisions.demand.unwrap().in_flight;

        let [input, cache_read, cache_write] = input;
        let tokens = Tokens { input, cache_read, cache_write, output };
        turn.settle(NOW, ticket, Charge::Reported(Reading { extras, ..Reading::unpriced(None, Some(&model), tokens) }));
        let charge = turn.usage().charge();
        prop_assert!(charge != Amount::ZERO && charge.max(reserved) == reserved, "{charge:?} against {reserved:?}");
    }
}
