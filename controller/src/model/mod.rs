//! What the controller knows, as plain data. These types are also the rows of the store, so a field
//! added later needs a default and none may change its meaning.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod attempt;
mod budget;
mod change;
mod event;
mod guidance;
mod image;
mod index;
mod node;
mod plan;
mod relayed;
mod remedy;
mod run;
mod step;

use std::borrow::Borrow;
use std::fmt;
use std::ops::{Add, Deref};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use remuda_common::wire;
use serde::{Deserialize, Serialize};

pub(crate) use self::attempt::{Attempt, Checkpoint, FailedCheck, Report, Standing, Turn, TurnResult, Work};
pub(crate) use self::budget::{
    Alert, BatchKey, BatchRecord, BudgetRecord, BudgetTarget, Day, LedgerEntry, Scope, SpendKey,
};
pub(crate) use self::change::{ChangeKind, Changes, FileChange};
pub(crate) use self::event::{Event, EventKind};
pub(crate) use self::guidance::{ChosenProvider, Guidance, Message, Retry, TOO_MANY_MESSAGES, has_agent};
pub(crate) use self::image::{RunImage, work_to_resume};
pub(crate) use self::index::{AttemptIndex, StepIndex};
pub(crate) use self::node::{NodeProfile, NodeRecord, NodeStatus, Parking, Sidelining};
pub(crate) use self::plan::{Check, Input, Tick, Warning};
pub(crate) use self::relayed::Relayed;
pub(crate) use self::remedy::{Remedy, WantedNode};
pub(crate) use self::run::{
    Ending, FailedStep, GitSpec, Group, Landing, Member, Options, Origin, Pause, Place, PlanOrigin, Purpose,
    ReviewOptions, ReviewPhase, RunSpec, RunState, RunStatus, Stage, SyncOrigin,
};
pub(crate) use self::step::{Hold, Session, StepSpec, StepState, StepStatus, Task};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub(crate) struct $name(Arc<str>);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id! {
    /// Sorts by the time of submission.
    RunId
}
id! {
    /// A report finishes a step only under the id of an attempt that is still running, so a late one cannot.
    AttemptId
}
id! { NodeName }

impl RunId {
    pub(crate) fn new(now: Moment, random: u32) -> Self {
        Self::from(format!("{}{}", base32(now.0, 9), base32(random.into(), 5)).as_str())
    }

    /// The idempotency key of the run that goes on from this one, where there is no plan's key to link them.
    pub(crate) fn key_of_next(&self) -> String {
        format!("after {self}")
    }
}

impl AttemptId {
    /// The time keeps an id unique even after the store is restored from a backup.
    pub(crate) fn new(run: &RunId, position: AttemptIndex, now: Moment) -> Self {
        Self::from(format!("{run}-{}-{}", position.0, base32(now.0, 4)).as_str())
    }

    pub(crate) fn run(&self) -> RunId {
        self.split('-').next().unwrap_or_default().into()
    }
}

/// The lowest `digits` digits of `value`, in an alphabet with no look-alikes.
fn base32(value: u64, digits: u32) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    (0..digits).rev().map(|place| char::from(ALPHABET[(value >> (5 * place)) as usize % 32])).collect()
}

/// Milliseconds since 1970 in UTC, on a clock that never steps back while a leader leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }

    pub(crate) fn timestamp(self) -> Timestamp {
        let millis = i64::try_from(self.0).unwrap_or(i64::MAX);
        Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX)
    }
}

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl From<Timestamp> for Moment {
    fn from(time: Timestamp) -> Self {
        Self(u64::try_from(time.as_millisecond()).unwrap_or_default())
    }
}

impl From<Moment> for prost_types::Timestamp {
    fn from(moment: Moment) -> Self {
        wire::timestamp(moment.timestamp())
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

/// Keeps rows small: most fields of most rows hold their default.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
