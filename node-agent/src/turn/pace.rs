//! How closely a shim is kept on its lifeline.

use std::time::Duration;

use remuda_common::usage::Cap;

use crate::platform::uptime;
use crate::shim::protocol::Lifeline;

/// How often the lifeline is renewed, and how much silence the shim bears.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Pace {
    renew: Duration,
    freeze: Duration,
    end: Duration,
}

impl Pace {
    pub(super) const FREE: Self =
        Self { renew: Duration::from_secs(2), freeze: Duration::MAX, end: Duration::from_secs(10) };
    /// Nothing meters a turn while its agent is away, so it is frozen early; a thaw costs nothing.
    const CAPPED: Self = Self {
        renew: Duration::from_millis(100),
        freeze: Duration::from_millis(400),
        end: Duration::from_secs(5),
    };
    /// Frozen now, until another pace is set.
    pub(super) const HELD: Self = Self { freeze: Duration::ZERO, ..Self::CAPPED };

    pub(super) fn under(allowance: Cap) -> Self {
        if allowance.is_set() { Self::CAPPED } else { Self::FREE }
    }

    /// The time to the next renewal, or to `end` if that comes first.
    pub(super) fn until_renewal(self, end: Duration) -> Duration {
        self.renew.min(end.saturating_sub(uptime()))
    }

    pub(super) fn lifeline(self, lease_end: Duration) -> Lifeline {
        let now = uptime();
        Lifeline { freeze_at: now.saturating_add(self.freeze), end_at: lease_end.min(now + self.end) }
    }
}
