//! The two ends of what steers a running attempt.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use remuda_common::failure::{Category, Failure};
use remuda_common::usage::Cap;
use remuda_proto::v1 as pb;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::name::AttemptName;
use super::{LiveTree, Prices};
use crate::exec::CancelScope;
use crate::spend::Answer;
use crate::turn::{Control, Progress};

/// What the driver holds of a running attempt, to cancel it, raise its allowance and read its progress.
pub(crate) struct Handle {
    pub(crate) name: AttemptName,
    cancel: CancellationToken,
    reason: Arc<OnceLock<Category>>,
    allowance: watch::Sender<Cap>,
    answer: watch::Sender<Option<Answer>>,
    phase: watch::Receiver<pb::Phase>,
    progress: watch::Receiver<Progress>,
    tree: watch::Receiver<Option<Arc<LiveTree>>>,
}

/// What the attempt itself holds: the other end of a [`Handle`].
pub(crate) struct Controls {
    pub(super) turn: Control,
    pub(super) prices: Prices,
    reason: Arc<OnceLock<Category>>,
    phase: watch::Sender<pb::Phase>,
    tree: watch::Sender<Option<Arc<LiveTree>>>,
}

impl Handle {
    pub(crate) fn new(
        assignment: &pb::Assignment,
        lease: watch::Receiver<Duration>,
        prices: Prices,
    ) -> (Self, Controls) {
        let allowance = watch::Sender::new(match &assignment.work {
            Some(pb::assignment::Work::Turn(turn)) => turn.allowance.into(),
            _ => Cap::NONE,
        });
        let cancel = CancellationToken::new();
        let turn = Control {
            scope: CancelScope { token: cancel.clone(), lease },
            allowance: allowance.subscribe(),
            ..Control::default()
        };
        let phase = watch::Sender::new(pb::Phase::Preparing);
        let reason = Arc::<OnceLock<_>>::default();
        let progress = turn.progress.subscribe();
        let answer = turn.account.answer.clone();
        let tree = watch::Sender::new(None);
        let handle = Self {
            name: AttemptName::of(assignment),
            cancel,
            reason: reason.clone(),
            allowance,
            answer,
            phase: phase.subscribe(),
            progress,
            tree: tree.subscribe(),
        };
        (handle, Controls { turn, prices, reason, phase, tree })
    }

    /// The attempt's working tree, while its turn runs.
    pub(crate) fn tree(&self) -> Option<Arc<LiveTree>> {
        self.tree.borrow().clone()
    }

    pub(crate) fn cancel(&self, reason: Category) {
        self.reason.get_or_init(|| reason);
        self.cancel.cancel();
    }

    pub(crate) fn allow(&self, allowance: Cap) {
        self.allowance.send_replace(allowance);
    }

    pub(crate) fn answer(&self, answer: Answer) {
        self.answer.send_replace(Some(answer));
    }

    pub(crate) fn progress(&self, attempt_id: &str) -> pb::Progress {
        let progress = *self.progress.borrow();
        let phase = match *self.phase.borrow() {
            pb::Phase::Turn if progress.tool_in_flight => pb::Phase::Tool,
            phase => phase,
        };
        let output_bytes = progress.bytes;
        let tool_calls = progress.tool_calls;
        pb::Progress { attempt_id: attempt_id.to_owned(), phase: phase.into(), output_bytes, tool_calls }
    }
}

impl Controls {
    pub(super) fn enter(&self, phase: pb::Phase) {
        self.phase.send_replace(phase);
    }

    pub(super) fn show_tree(&self, tree: Option<LiveTree>) {
        self.tree.send_replace(tree.map(Arc::new));
    }

    /// A process knows only that it was cancelled; the driver knows why.
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        match (failure.category, self.reason.get()) {
            (Category::Canceled, Some(&category)) => Failure { category, ..failure },
            _ => failure,
        }
    }
}
