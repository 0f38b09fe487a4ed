//! What goes into the link's state machine, and what comes out.

use std::path::PathBuf;
use std::time::Duration;

use remuda_common::failure::Category;
use remuda_common::prices::PriceList;
use remuda_common::usage::{Cap, Usage};
use remuda_proto::v1 as pb;

use super::{FromController, ToController};
use crate::spend::{Answer, Demand};

/// What the spool holds about an attempt that an earlier agent left.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recovered {
    pub attempt_id: String,
    /// The last usage that was written to the spool.
    pub usage: Usage,
    /// Nothing more can have been billed: the turn had ended, or the attempt has none.
    pub usage_complete: bool,
    pub report: Option<pb::Report>,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// A new stream is open. Nothing more may come from an earlier one.
    Connected,
    Disconnected,
    Message(Box<FromController>),
    Tick,
    /// Answers [`Action::Journal`]: the attempt is on disk.
    Journalled(String),
    /// Answers [`Action::Journal`]: the disk would not take it.
    JournalFailed(String),
    /// `wanted` is the allowance that the turn would like in all.
    Usage {
        attempt_id: String,
        usage: Usage,
        wanted: Cap,
    },
    /// The same from a turn that goes through the gateway, which lowers its own allowance.
    Demand {
        attempt_id: String,
        demand: Box<Demand>,
    },
    Progress(pb::Progress),
    /// Answers [`Action::Start`] and [`Action::Conclude`]: the report is spooled and its blobs stored.
    Reported(Box<pb::Report>),
    DiskFull(bool),
    /// The bindings for which there is no login now.
    SignedOut(Vec<String>),
    /// Take no more work.
    Drain,
    /// Take no more work, and end what is running.
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(Box<ToController>),
    /// Drop the stream and dial again. The machine already counts it as gone.
    Reconnect,
    Journal(Box<pb::Assignment>),
    Start(Box<pb::Assignment>),
    /// End a started attempt, which is then reported with this category.
    Cancel {
        attempt_id: String,
        category: Category,
    },
    /// Finish an attempt that is not running: save any work that it left, spool the report and
    /// store its blobs.
    Conclude(Box<pb::Report>),
    SetAllowance {
        attempt_id: String,
        allowance: Cap,
    },
    /// Answers [`Input::Demand`].
    Answer {
        attempt_id: String,
        answer: Answer,
    },
    /// When the lease ends.
    SetLease(Duration),
    SetPrices(PriceList),
    /// The controller keeps its store in this file, which may be on this host.
    HideStore(PathBuf),
    /// Remove the attempt from the spool.
    Forget(String),
    /// Answer with a `Transcript`.
    ReadTranscript(pb::TranscriptRequest),
    /// Answer with an `InquiryReply`.
    AnswerInquiry(Box<pb::Inquiry>),
}
