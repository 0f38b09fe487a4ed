//! The clock that the controller reads. The scheduler never reads it, and is told the time instead.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::model::Moment;

static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
/// What the wall clock says of `BEGAN`. It rises when the machine sleeps or the wall clock is set forward.
static WALL_AT_BEGINNING: AtomicU64 = AtomicU64::new(0);

/// Wall time that never goes back, since leases and the proof of leadership are measured in it. When the wall
/// clock is set back, this goes on from where it was.
#[derive(Clone, Copy)]
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn now(self) -> Moment {
        self.read().0
    }

    /// The time, and when this process first read the clock. A rise in the second is a leap in the first.
    pub(crate) fn read(self) -> (Moment, Moment) {
        let wall = Moment::from(jiff::Timestamp::now());
        let elapsed = BEGAN.elapsed();
        let began = wall.before(elapsed).0;
        let began = Moment(WALL_AT_BEGINNING.fetch_max(began, Ordering::Relaxed).max(began));
        (began + elapsed, began)
    }
}
