//! How much of its allowance a turn must hold back.
//!
//! Usage is known only after it is billed, and by then the next request may be on its way. So each
//! model stream holds back two requests: the one it may have sent, and the one it will have sent
//! by the time that one is metered. The vendor's prompt cache may have lapsed for the first of them, which then
//! costs many times what the others did. That request fills the cache again for the second.

use remuda_common::usage::{Amount, Usage};

/// The allowance that a turn needs in order to go on. `largest` is the larger of its own largest request and the
/// controller's estimate, and `uncached` is what its largest would cost with no cache. `streams` counts the agent
/// and its running subagents.
pub(super) fn needed(spent: Amount, largest: Amount, uncached: Amount, streams: u64) -> Amount {
    spent + (largest + largest.max(uncached)).times(streams)
}

/// The allowance to ask the controller for. It covers a third request for each stream, so that the turn
/// seldom has to wait for a grant. `needed_now` is [`Guard::needed`](super::Guard::needed).
pub fn wanted(
    usage: &Usage,
    needed_now: Amount,
    request_estimate: Amount,
    first_allowance: Amount,
) -> Amount {
    let spent = usage.charge();
    let largest = usage.largest_request.max(request_estimate);
    let held_back = needed_now.max(needed(spent, largest, largest, 1)) - spent;
    let wanted = spent + held_back + held_back.divided_by(2);
    // Until a request has been metered nothing is known of their size, so nothing is given back.
    if usage.models.is_empty() { wanted.max(first_allowance) } else { wanted }
}

#[cfg(test)]
mod tests {
    use remuda_common::money::Usd;

    use super::*;

    #[test]
    fn two_requests_a_stream_are_held_back_and_one_of_them_may_miss_the_cache() {
        let amount = |micros, tokens| Amount { usd: Usd::from_micros(micros), tokens };
        assert_eq!(needed(amount(100, 10), amount(20, 2), Amount::ZERO, 3), amount(220, 22));
        assert_eq!(needed(amount(100, 10), amount(20, 2), amount(200, 2), 3), amount(760, 22));
    }
}
