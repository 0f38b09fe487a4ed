//! How much of its allowance a turn must hold back.
//!
//! Usage is known only after it is billed, and by then the next request may be on its way. So each
//! model stream holds back two requests: the one it may have sent, and the one it will have sent
//! by the time that one is metered.

use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Usage};

/// The allowance that a turn needs in order to go on. `largest` is the larger of its own largest
/// request and the controller's estimate; `streams` counts the agent and its running subagents.
pub(super) fn needed(spent: Amount, largest: Amount, streams: u64) -> Amount {
    spent + largest.times(2).times(streams)
}

/// Whether `allowance` covers what has been spent and what must be held back.
pub(super) fn may_go_on(allowance: Cap, spent: Amount, largest: Amount, streams: u64) -> bool {
    allowance.covers(needed(spent, largest, streams))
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
    let held_back = needed_now.max(needed(spent, largest, 1)) - spent;
    let one_more = Amount { usd: Usd::from_micros(held_back.usd.micros() / 2), tokens: held_back.tokens / 2 };
    let wanted = spent + held_back + one_more;
    // Until a request has been metered nothing is known of their size, so nothing is given back.
    if usage.models.is_empty() { wanted.max(first_allowance) } else { wanted }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_requests_a_stream_are_held_back_in_each_capped_unit() {
        let amount = |micros, tokens| Amount { usd: Usd::from_micros(micros), tokens };
        let go_on = |usd: Option<u64>, tokens| {
            may_go_on(Cap { usd: usd.map(Usd::from_micros), tokens }, amount(100, 10), amount(20, 2), 3)
        };
        assert!(go_on(Some(220), Some(22)) && go_on(None, None));
        assert!(!go_on(Some(219), None) && !go_on(None, Some(21)));
    }
}
