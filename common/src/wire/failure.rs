//! Failures and signals on the wire.

use remuda_proto::v1 as pb;

use crate::failure::{Category, Cause, Failure};
use crate::signal::Signal;

/// The API numbers both enums from 1, in the order that they are declared; a test holds it to that.
fn numbered<T: Copy>(all: &[T], number: i32) -> Option<T> {
    all.get(usize::try_from(number).ok()?.checked_sub(1)?).copied()
}

impl From<Failure> for pb::Failure {
    fn from(failure: Failure) -> Self {
        Self {
            category: failure.category as i32 + 1,
            causes: failure.causes.iter().map(|cause| cause as i32 + 1).collect(),
            reset_time: failure.resets_at.map(super::timestamp),
            cleanup_failed: failure.cleanup_failed,
            summary: failure.to_string(),
            hint: failure.hint().to_owned(),
        }
    }
}

impl From<&pb::Failure> for Failure {
    /// A failure from a newer peer is still a failure. The texts are never read.
    fn from(failure: &pb::Failure) -> Self {
        let category = numbered(Category::ALL, failure.category).unwrap_or(Category::ProviderRuntime);
        Self {
            category,
            causes: failure
                .causes
                .iter()
                .map(|&n| numbered(Cause::ALL, n).unwrap_or(Cause::Generic))
                .collect(),
            resets_at: failure.reset_time.and_then(super::time),
            cleanup_failed: failure.cleanup_failed || category == Category::ProcessCleanup,
        }
    }
}

impl From<Signal> for pb::Signal {
    fn from(signal: Signal) -> Self {
        match signal {
            Signal::AllTasksDone => Self::AllTasksDone,
            Signal::TaskFailed => Self::TaskFailed,
            Signal::ReviewDone => Self::ReviewDone,
            Signal::ExternalReviewDone => Self::ExternalReviewDone,
            Signal::PlanReady => Self::PlanReady,
        }
    }
}

impl Signal {
    pub fn from_wire(signal: pb::Signal) -> Option<Self> {
        match signal {
            pb::Signal::Unspecified => None,
            pb::Signal::AllTasksDone => Some(Self::AllTasksDone),
            pb::Signal::TaskFailed => Some(Self::TaskFailed),
            pb::Signal::ReviewDone => Some(Self::ReviewDone),
            pb::Signal::ExternalReviewDone => Some(Self::ExternalReviewDone),
            pb::Signal::PlanReady => Some(Self::PlanReady),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_category_and_cause_has_its_own_name_on_the_wire() {
        for &category in Category::ALL {
            for &cause in Cause::ALL {
                let failure = Failure::because(category, cause);
                let wire = pb::Failure::from(failure);
                let names = [wire.category().as_str_name(), wire.causes().next().unwrap().as_str_name()];
                let expected = [
                    format!("failure_category_{}", category.name()),
                    format!("failure_cause_{}", cause.name()),
                ];
                assert_eq!(names.map(str::to_lowercase), expected);
                assert_eq!(Failure::from(&wire), failure);
            }
        }
    }

    #[test]
    fn an_unknown_failure_is_a_generic_one() {
        let newer = pb::Failure { category: 99, causes: vec![99, 0], ..Default::default() };
        assert_eq!(Failure::from(&newer), Failure::because(Category::ProviderRuntime, Cause::Generic));
    }
}
