//! An attempt: one assignment to one node, and what came of it.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::binding::Metering;
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Failure};
use remuda_common::money::Usd;
use remuda_common::note::{Note, NoteKind};
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Cap, Usage};
use serde::{Deserialize, Serialize};

use super::{AttemptId, AttemptIndex, Changes, Check, Day, Moment, NodeName, StepIndex, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub id: AttemptId,
    pub node: NodeName,
    /// Empty for a merge.
    pub steps: Vec<StepIndex>,
    pub work: Work,
    /// The run's head when it began. Its commits need a merge if the head has moved since.
    pub head: String,
    pub standing: Standing,
    pub started: Moment,
    pub ended: Option<Moment>,

    #[serde(default, skip_serializing_if = "is_default")]
    pub allowance: Cap,
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage: Usage,
    /// The sequence number of the latest usage update, so that an older one is ignored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sequence: u64,
    /// The days that its charge was booked on, so that a correction goes to the right period.
    #[serde(default, skip_serializing_if = "is_default")]
    pub booked: Vec<(Day, Amount)>,
    /// More may have been billed than `usage` shows, and no allowance bounds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage_unknown: bool,
    /// It stopped at a cap, and the next attempt cannot go on with a smaller allowance than this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shortfall: Amount,

    #[serde(default, skip_serializing_if = "is_default")]
    pub failure: Option<Failure>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retry_at: Option<Moment>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_check: Option<FailedCheck>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clashing_files: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub permission_denials: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub refused_connections: u32,
    /// Held from its report until its work lands.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: Option<Box<TurnResult>>,
    /// After a failed merge: the most attempts that it may be merged together with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub batch_limit: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
    /// Held from the end of its turn until its report.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint: Option<Box<Checkpoint>>,
    /// Its work joined the merge queue before any check had passed on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked: bool,
    /// The latest merge that its work was part of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub merge: Option<AttemptIndex>,
    /// It left its step's work as it had found it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub changed_nothing: bool,
}

impl Attempt {
    /// An attempt that has just been assigned.
    pub(crate) fn new(id: AttemptId, node: NodeName, work: Work, head: String, started: Moment) -> Self {
        Self {
            id,
            node,
            steps: Vec::new(),
            work,
            head,
            standing: Standing::Running,
            started,
            ended: None,
            allowance: Cap::NONE,
            usage: Usage::default(),
            sequence: 0,
            booked: Vec::new(),
            usage_unknown: false,
            shortfall: Amount::ZERO,
            failure: None,
            retry_at: None,
            failed_check: None,
            clashing_files: Vec::new(),
            permission_denials: 0,
            refused_connections: 0,
            result: None,
            batch_limit: None,
            notes: Vec::new(),
            checkpoint: None,
            unchecked: false,
            merge: None,
            changed_nothing: false,
        }
    }

    pub(crate) fn commits(&self) -> Option<&Commits> {
        self.result.as_ref()?.commits.as_ref()
    }

    pub(crate) fn turn(&self) -> Option<&Turn> {
        match &self.work {
            Work::Turn(turn) => Some(turn),
            Work::Merge(_) | Work::Chore => None,
        }
    }

    /// Its work passed its checks, and then could not be merged.
    pub(crate) fn was_sent_back(&self) -> bool {
        self.batch_limit.is_some()
            && !(self.unchecked && self.failed_check.is_some())
            && self.failure.is_some_and(|failure| failure.category != Category::Canceled)
    }

    /// Its work is checked, and was neither signed off nor sent back.
    pub(crate) fn awaits_sign_off(&self) -> bool {
        self.standing == Standing::Settled && self.result.is_some()
    }

    pub(crate) fn has_note(&self, kind: NoteKind) -> bool {
        self.notes.iter().any(|note| note.kind == kind)
    }

    /// How much of its allowance it may still spend.
    pub(crate) fn reserved(&self) -> Amount {
        if self.standing.is_on_node() {
            self.allowance.less(self.usage.charge()).amount()
        } else {
            Amount::ZERO
        }
    }

    /// `None` when it is not known, which is not zero.
    pub(crate) fn cost(&self) -> Option<Usd> {
        let unmetered = self.turn().is_some_and(|turn| turn.metering == Metering::None);
        let known = !unmetered && !self.usage_unknown && self.usage.unpriced_model().is_none();
        known.then(|| self.usage.charge().usd)
    }

    pub(crate) fn contents(&self) -> impl Iterator<Item = &Content> {
        let results =
            self.result.as_deref().into_iter().chain(self.checkpoint.iter().map(|saved| &saved.result));
        results.flat_map(|result| {
            result.output.iter().chain(result.commits.iter().map(|commits| &commits.bundle))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    Turn(Box<Turn>),
    /// Merges these attempts' commits with the run's head.
    Merge(Vec<AttemptIndex>),
    /// Remuda's own work, with no turn: a trial of the base, the final check, a push, or the checks of a step's
    /// saved work.
    Chore,
}

/// A binding, fully resolved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Turn {
    /// The name that the submitter used.
    pub provider: String,
    pub binding: String,
    pub kind: String,
    pub account: String,
    pub domain: String,
    pub metering: Metering,
    /// Its node said that it goes through the gateway, and so cannot spend more than its allowance.
    #[serde(skip_serializing_if = "is_default")]
    pub has_hard_cap: bool,
    /// A budget demands that it does.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_hard_cap: bool,
    pub model: Option<String>,
    pub effort: Option<String>,
    pub allowed_tools: Vec<String>,
    pub turn_timeout: Duration,
    pub stall_timeout: Duration,
    pub tool_timeout: Duration,
    pub session: Option<String>,
    pub session_required: bool,
    pub resumes: bool,
    /// It tests whether a parked account works again.
    pub probe: bool,
    /// How many of its step's messages it was given.
    #[serde(skip_serializing_if = "is_default")]
    pub messages: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Standing {
    Running,
    /// Its node has been told to stop it.
    Stopping,
    /// Its node's lease ended. Its step has moved on, and only its spend can still change.
    Lost,
    /// Reported and checked; its commits wait for a merge.
    Merging,
    Settled,
}

impl Standing {
    pub(crate) fn is_on_node(self) -> bool {
        matches!(self, Self::Running | Self::Stopping)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FailedCheck {
    pub check: Check,
    pub output: Content,
}

/// What a turn produced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TurnResult {
    pub output: Option<Content>,
    pub summary: String,
    pub signal: Option<Signal>,
    pub commits: Option<Commits>,
    pub changed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub changes: Changes,
}

/// A turn that has finished, and whose checks have not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Checkpoint {
    pub result: TurnResult,
    pub usage: Usage,
    pub session: Option<String>,
    pub model: Option<String>,
    pub permission_denials: u32,
    pub notes: Vec<Note>,
}

impl From<Report> for Checkpoint {
    fn from(report: Report) -> Self {
        let Report { result, usage, session, model, permission_denials, notes, .. } = report;
        Self { result, usage, session, model, permission_denials, notes }
    }
}

impl From<Checkpoint> for Report {
    fn from(checkpoint: Checkpoint) -> Self {
        let Checkpoint { result, usage, session, model, permission_denials, notes } = checkpoint;
        Self { succeeded: true, result, usage, session, model, permission_denials, notes, ..Self::default() }
    }
}

/// What a node reported of an ended attempt, after validation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub succeeded: bool,
    /// Always set when it did not succeed. Nodes never set it on a success; if one does, `succeeded` decides.
    pub failure: Option<Failure>,
    pub usage: Usage,
    pub usage_incomplete: bool,
    pub shortfall: Amount,
    pub result: TurnResult,
    pub question: String,
    pub session: Option<String>,
    pub model: Option<String>,
    pub permission_denials: u32,
    pub refused_connections: u32,
    pub failed_check: Option<FailedCheck>,
    pub conflicts: BTreeMap<AttemptId, Vec<String>>,
    pub moved_files: Vec<String>,
    pub verified_head: Option<String>,
    pub turn_duration: Option<Duration>,
    pub notes: Vec<Note>,
    /// On the base: which of the checks failed.
    pub failed_positions: Vec<usize>,
}

impl Report {
    pub(crate) fn failed(failure: impl Into<Failure>) -> Self {
        Self { failure: Some(failure.into()), ..Self::default() }
    }

    /// Why it did not succeed, if it did not.
    pub(crate) fn failure_unless_succeeded(&self) -> Option<Failure> {
        if self.succeeded { None } else { self.failure }
    }
}
