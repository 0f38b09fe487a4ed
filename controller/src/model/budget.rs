//! Budgets, the periods that they cover, and the ledger.

use std::fmt;

use jiff::tz::TimeZone;
use remuda_common::config::Period;
use remuda_common::usage::{Amount, Cap, Usage};
use serde::{Deserialize, Serialize};

use super::{AttemptId, Moment, NodeName, RunId, is_default};

const DAY_MILLIS: u64 = 24 * 60 * 60 * 1000;

/// Days since 1970 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Day(pub u64);

impl Day {
    pub(crate) fn of(moment: Moment) -> Self {
        Self(moment.0 / DAY_MILLIS)
    }

    pub(crate) fn start(self) -> Moment {
        Moment(self.0.saturating_mul(DAY_MILLIS))
    }

    pub(crate) fn end(self) -> Moment {
        Self(self.0 + 1).start()
    }

    /// The first day of the period that holds this one, and of the period after it.
    pub(crate) fn period(self, period: Period) -> (Self, Option<Self>) {
        let date = self.start().timestamp().to_zoned_datetime(TimeZone::UTC).date();
        let (into, length) = match period {
            Period::Day => (0, 1),
            Period::Week => (date.weekday().to_monday_zero_offset(), 7),
            Period::Month => (date.day() - 1, date.days_in_month()),
            Period::Total => return (Self(0), None),
        };
        let first = self.0.saturating_sub(into.unsigned_abs().into());
        (Self(first), Some(Self(first + u64::from(length.unsigned_abs()))))
    }
}

/// What an operator's budget covers.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Scope {
    pub project: Option<String>,
    pub provider: Option<String>,
    pub period: Period,
}

impl Scope {
    pub(crate) fn covers(&self, project: &str, provider: &str) -> bool {
        self.project.as_deref().is_none_or(|own| own == project)
            && self.provider.as_deref().is_none_or(|own| own == provider)
    }

    fn period_name(&self) -> &'static str {
        match self.period {
            Period::Day => "day",
            Period::Week => "week",
            Period::Month => "month",
            Period::Total => "total",
        }
    }

    fn flags(&self) -> String {
        let project = self.project.iter().map(|project| format!("--project {project} "));
        let provider = self.provider.iter().map(|provider| format!("--provider {provider} "));
        project.chain(provider).collect::<String>() + "--period " + self.period_name()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.project, &self.provider) {
            (None, None) => write!(f, "fleet"),
            (Some(project), None) => write!(f, "project:{project}"),
            (None, Some(provider)) => write!(f, "provider:{provider}"),
            (Some(project), Some(provider)) => write!(f, "project:{project}/provider:{provider}"),
        }?;
        write!(f, "/{}", self.period_name())
    }
}

/// Names the runs that were submitted as one batch.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BatchKey {
    pub project: String,
    pub name: String,
}

/// What a batch has spent, and its budget if it has one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BatchRecord {
    pub cap: Cap,
    pub is_hard: bool,
    pub spent: Amount,
    pub alert: Alert,
    pub last_change: Day,
}

/// Names a budget: one of the operator's, a batch's, a run's, or that of a step with this id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BudgetTarget {
    Shared(Scope),
    Batch(BatchKey),
    Run(RunId),
    Step(RunId, String),
}

impl BudgetTarget {
    /// The flags that name it to `remuda budget set`.
    pub(super) fn flags(&self) -> String {
        match self {
            Self::Shared(scope) => scope.flags(),
            Self::Batch(BatchKey { project, name }) => format!("--project {project} --batch {name}"),
            Self::Run(run) => format!("--run {run}"),
            Self::Step(run, step) => {
                let separator = if step.starts_with('-') { '=' } else { ' ' };
                format!("--run {run} --step{separator}{}", remuda_common::shell::word(step))
            }
        }
    }
}

impl fmt::Display for BudgetTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shared(scope) => scope.fmt(f),
            Self::Batch(BatchKey { project, name }) => write!(f, "project:{project}/batch:{name}"),
            Self::Run(run) => write!(f, "run:{run}"),
            Self::Step(run, step) => write!(f, "run:{run}/step:{step}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BudgetRecord {
    pub cap: Cap,
    /// What the configuration file last said. `budget set` stands until the file says something new.
    pub configured: Option<Cap>,
    /// `budget set` has made it demand a hard cap. The configuration file can do so too.
    #[serde(skip_serializing_if = "is_default")]
    pub is_hard: bool,
    pub alert: Alert,
    /// The first day of the period that `alert` is about.
    pub period_start: Day,
}

/// The highest event that a budget has emitted since it was set or began a period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Alert {
    #[default]
    None,
    Warned,
    Reached,
}

/// Spend is kept at this grain, so that a budget set today counts the rest of its period.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SpendKey {
    pub day: Day,
    pub project: String,
    pub provider: String,
}

/// What one attempt was charged. It outlives its run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LedgerEntry {
    pub attempt: AttemptId,
    pub started: Moment,
    pub project: String,
    pub run: RunId,
    pub steps: Vec<String>,
    pub node: NodeName,
    pub provider: String,
    pub account: String,
    pub usage: Usage,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(date: &str) -> Day {
        Day::of(format!("{date}T23:59:59Z").parse::<jiff::Timestamp>().unwrap().into())
    }

    #[test]
    fn periods_follow_the_calendar_in_utc() {
        let tuesday = day("2028-02-29");
        assert_eq!(tuesday.period(Period::Day), (tuesday, Some(day("2028-03-01"))));
        assert_eq!(tuesday.period(Period::Week), (day("2028-02-28"), Some(day("2028-03-06"))));
        assert_eq!(tuesday.period(Period::Month), (day("2028-02-01"), Some(day("2028-03-01"))));
        assert_eq!(tuesday.period(Period::Total), (Day(0), None));
    }
}
