//! The places of steps and attempts in their run. Both lists only grow, so a place never changes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A step's place among its run's steps. A variable of this type is called `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct StepIndex(pub usize);

/// An attempt's place among its run's attempts. A variable of this type is called `position`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct AttemptIndex(pub usize);

impl StepIndex {
    pub(crate) fn range(places: Range<usize>) -> impl DoubleEndedIterator<Item = Self> + Clone {
        places.map(Self)
    }
}

/// Lets a test write the steps that it expects as plain numbers.
#[cfg(test)]
impl PartialEq<usize> for StepIndex {
    fn eq(&self, place: &usize) -> bool {
        self.0 == *place
    }
}
