//! The clock that the controller reads. The scheduler never reads it, and is told the time instead.

use tokio::time::Instant;

use crate::model::Moment;

/// Wall time that never steps: read once, then carried by the monotonic clock.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    wall: Moment,
    began: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { wall: jiff::Timestamp::now().into(), began: Instant::now() }
    }

    pub(crate) fn now(self) -> Moment {
        self.wall + self.began.elapsed()
    }
}
