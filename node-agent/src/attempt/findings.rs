//! What an attempt has found out so far. It becomes a wire message only when it is reported.

use std::time::Duration;

use remuda_common::content::{Commits, Content};
use remuda_common::failure::Failure;
use remuda_common::note::NoteKind;
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;

use super::assignment::Check;
use crate::exec::Refusals;
use crate::notes::Notes;
use crate::workspace::ChangeList;

/// `Report` in `node.proto` explains each field.
#[derive(Default)]
pub(super) struct Findings {
    pub(super) turn: TurnFindings,
    pub(super) work: SavedWork,
    pub(super) notes: Notes,
    pub(super) refusals: Refusals,
    pub(super) failed_check: Option<FailedCheck>,
    /// On the base, where every check is run: the position of each that failed.
    pub(super) failed_positions: Vec<u32>,
    pub(super) conflicts: Vec<Conflict>,
    /// After a merge that failed its checks: the files that other steps had changed in the meantime.
    pub(super) moved_files: Vec<String>,
    /// The commit on which the project's checks were run without a turn.
    pub(super) verified_head: String,
}

#[derive(Default)]
pub(super) struct TurnFindings {
    /// `None` until a turn has ended.
    pub(super) usage: Option<Usage>,
    /// The turn was killed before it could say what it had used.
    pub(super) is_usage_lost: bool,
    pub(super) shortfall: Amount,
    pub(super) duration: Option<Duration>,
    pub(super) output: Option<Content>,
    /// The end of the output.
    pub(super) summary: String,
    pub(super) signal: Option<Signal>,
    pub(super) question: Option<String>,
    pub(super) session_id: Option<String>,
    pub(super) model: Option<String>,
    pub(super) permission_denials: u32,
}

/// The commits that an attempt hands over, whether or not it succeeded.
#[derive(Default)]
pub(super) struct SavedWork {
    pub(super) commits: Option<Commits>,
    pub(super) changes: ChangeList,
}

pub(super) struct FailedCheck {
    pub(super) check: Check,
    pub(super) output: Vec<u8>,
}

pub(super) struct Conflict {
    /// The attempt whose commits conflict with the head.
    pub(super) attempt_id: String,
    pub(super) files: Vec<String>,
}

impl Findings {
    pub(super) fn note_refusals(&mut self) {
        self.refusals.hosts().into_iter().for_each(|host| self.notes.add(NoteKind::HostRefused, host));
    }

    pub(super) fn to_report(&self, attempt_id: &str, failure: Option<Failure>) -> pb::Report {
        let turn = &self.turn;
        let mut report = pb::Report {
            attempt_id: attempt_id.to_owned(),
            succeeded: failure.is_none(),
            failure: failure.map(Into::into),
            usage: turn.usage.as_ref().map(Into::into),
            usage_incomplete: turn.is_usage_lost,
            shortfall: (turn.shortfall != Amount::ZERO).then(|| turn.shortfall.into()),
            turn_duration: turn.duration.map(wire::duration),
            output: turn.output.clone().map(Into::into),
            summary: turn.summary.clone(),
            signal: turn.signal.map(pb::Signal::from).unwrap_or_default().into(),
            question: turn.question.clone().unwrap_or_default(),
            session_id: turn.session_id.clone(),
            model: turn.model.clone(),
            permission_denials: turn.permission_denials,
            refused_connections: self.refusals.count(),
            notes: self.notes.to_wire(),
            failed_check: self.failed_check.as_ref().map(FailedCheck::to_wire),
            failed_positions: self.failed_positions.clone(),
            conflicts: self.conflicts.iter().map(Conflict::to_wire).collect(),
            moved_files: self.moved_files.clone(),
            verified_head: self.verified_head.clone(),
            ..Default::default()
        };
        self.work.add_to(&mut report);
        report
    }
}

impl SavedWork {
    pub(super) fn add_to(&self, report: &mut pb::Report) {
        report.commits = self.commits.clone().map(Into::into);
        report.changed = self.changes.has_work;
        report.changed_files = self.changes.files.clone();
        report.changed_file_count = u32::try_from(self.changes.count).unwrap_or(u32::MAX);
    }
}

impl FailedCheck {
    fn to_wire(&self) -> pb::FailedCheck {
        let condition = match self.check.clone() {
            Check::Command(line) => pb::check::Condition::Command(line),
            Check::File(path) => pb::check::Condition::File(path),
        };
        pb::FailedCheck {
            check: Some(pb::Check { condition: Some(condition) }),
            output: self.output.clone().into(),
        }
    }
}

impl Conflict {
    fn to_wire(&self) -> pb::Conflict {
        pb::Conflict { attempt_id: self.attempt_id.clone(), files: self.files.clone() }
    }
}
