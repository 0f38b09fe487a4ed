//! The watchdog: a timer in each shim, which the agent keeps renewing.
//!
//! If the agent hangs or dies the timer runs out, and the shim first freezes the process and then kills it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::uptime;

/// How often the agent renews the timer, and how long the shim waits for that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Watchdog {
    renew_every: Duration,
    freeze_after: Duration,
    end_after: Duration,
}

/// What the shim does if it hears nothing more. Both times are an [`uptime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct WatchdogTimer {
    pub(super) freeze_at: Duration,
    pub(super) end_at: Duration,
}

impl Watchdog {
    /// For a process that does no harm while nobody watches it.
    pub(crate) const RELAXED: Self = Self {
        renew_every: Duration::from_secs(2),
        freeze_after: Duration::MAX,
        end_after: Duration::from_secs(10),
    };
    /// For a process that must not run unwatched. It is frozen early, since thawing it costs nothing.
    pub(crate) const STRICT: Self = Self {
        renew_every: Duration::from_millis(100),
        freeze_after: Duration::from_millis(400),
        end_after: Duration::from_secs(5),
    };
    /// Freezes the process now, until another watchdog is set.
    pub(crate) const FROZEN: Self = Self { freeze_after: Duration::ZERO, ..Self::STRICT };

    /// The time to the next renewal, or to `end` if that comes first.
    pub(super) fn until_renewal(self, end: Duration) -> Duration {
        self.renew_every.min(end.saturating_sub(uptime()))
    }

    pub(super) fn timer(self, lease_end: Duration) -> WatchdogTimer {
        let now = uptime();
        WatchdogTimer {
            freeze_at: now.saturating_add(self.freeze_after),
            end_at: lease_end.min(now + self.end_after),
        }
    }
}
