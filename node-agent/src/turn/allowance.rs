//! When a turn may go on spending.
//!
//! Usage is known only after it is billed, and by then the next request may be on its way. So each
//! model stream holds back two requests: the one it may have sent, and the one it will have sent
//! by the time that one is metered.

use remuda_common::usage::{Amount, Cap};

/// The allowance that a turn needs in order to go on. `largest` is the larger of its own largest
/// request and the controller's estimate; `streams` counts the agent and its running subagents.
pub(crate) fn needed(spent: Amount, largest: Amount, streams: u64) -> Amount {
    spent + largest.times(2).times(streams)
}

/// The rule that a node applies to each metered request.
pub fn may_go_on(allowance: Cap, spent: Amount, largest: Amount, streams: u64) -> bool {
    allowance.covers(needed(spent, largest, streams))
}

#[cfg(test)]
mod tests {
    use remuda_common::money::Usd;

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
