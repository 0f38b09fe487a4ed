//! Waits between tries, jittered so that a fleet does not come back all at once.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
/// Short enough that a node finds a new leader well within its lease.
const LONGEST: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Backoff {
    last_ceiling: Duration,
}

impl Backoff {
    pub(crate) fn next_delay(&mut self) -> Duration {
        self.last_ceiling = (self.last_ceiling * 2).clamp(FIRST, LONGEST);
        self.last_ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
