//! Conversions between the shared vocabulary and the API's messages, made once, at the edge.

mod binding;
mod event;
mod failure;
mod usage;
mod workspace;

use std::time::Duration;

use jiff::Timestamp;
use remuda_proto::v1 as pb;

pub use self::event::event_json;
use crate::content::{Blob, Commits, Content, is_commit_id, is_sha256};
use crate::limits::{BLOB_BYTES, INLINE_BYTES};

/// The versions of the link protocol that this build speaks.
pub const PROTOCOLS: std::ops::RangeInclusive<u32> = 1..=1;
/// The capability of a node that sets `Tick.marks`, and merges the boxes of `Assignment.plan_path`.
pub const PLAN_MARKS: &str = "plan_marks";
/// The capability of a node that fetches repositories from URLs.
pub const REMOTE_REPOSITORY: &str = "remote_repository";
/// The capability of a node that shares the submitter's file system.
pub const LOCAL_PATHS: &str = "local_paths";
/// The capability of a node that has proved that it can make a sandbox, and of a controller that can demand one.
#[doc(hidden)]
pub const SANDBOX: &str = "sandbox";
/// The capability of a node that answers inquiries, takes questions and runs checks with no turn, and of a
/// controller that asks for these.
#[doc(hidden)]
pub const STEERING: &str = "steering";
/// The capability of a controller that knows batches, and takes a repository's history in parts.
#[doc(hidden)]
pub const TEAMS: &str = "teams";
/// The capability of a controller that places a run on the operating system that it asks for.
#[doc(hidden)]
pub const SYSTEMS: &str = "systems";
/// The operating systems that a node can have, as `std::env::consts::OS` names them.
#[doc(hidden)]
pub const SYSTEM_NAMES: [&str; 3] = ["linux", "macos", "windows"];
/// The capability of a node that makes workspaces like the submitter's clone, and enforces `protect`.
pub const WORKSPACE_RULES: &str = "workspace_rules";

/// A field whose value cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("`{field}` {problem}")]
pub struct Malformed {
    pub field: String,
    pub problem: String,
}

impl Malformed {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }

    /// The same problem, as seen from the message that holds this one.
    pub fn within(self, parent: &str) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

pub fn duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

/// Reads an optional duration that must be at least a millisecond when it is there.
pub fn positive_duration(
    field: &str,
    value: Option<prost_types::Duration>,
) -> Result<Option<Duration>, Malformed> {
    let read = |value| Duration::try_from(value).ok().filter(|duration| duration.as_millis() > 0);
    value.map(|value| read(value).ok_or_else(|| Malformed::new(field, "must be more than zero"))).transpose()
}

pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

/// `None` for a time outside the calendar.
pub fn time(timestamp: prost_types::Timestamp) -> Option<Timestamp> {
    Timestamp::new(timestamp.seconds, timestamp.nanos).ok()
}

impl From<Blob> for pb::Blob {
    fn from(blob: Blob) -> Self {
        Self { sha256: blob.sha256, size_bytes: blob.size }
    }
}

impl TryFrom<pb::Blob> for Blob {
    type Error = Malformed;

    fn try_from(blob: pb::Blob) -> Result<Self, Malformed> {
        if !is_sha256(&blob.sha256) {
            return Err(Malformed::new("sha256", "must be 64 lower-case hex digits"));
        }
        if blob.size_bytes > BLOB_BYTES {
            return Err(Malformed::new("size_bytes", "must be at most 512 MiB"));
        }
        Ok(Self { sha256: blob.sha256, size: blob.size_bytes })
    }
}

impl From<Content> for pb::Content {
    fn from(content: Content) -> Self {
        let source = match content {
            Content::Inline(bytes) => pb::content::Source::Inline(bytes),
            Content::Blob(blob) => pb::content::Source::Blob(blob.into()),
        };
        Self { source: Some(source) }
    }
}

impl TryFrom<pb::Content> for Content {
    type Error = Malformed;

    fn try_from(content: pb::Content) -> Result<Self, Malformed> {
        match content.source {
            None => Ok(Self::default()),
            Some(pb::content::Source::Blob(blob)) => blob.try_into().map(Self::Blob),
            Some(pb::content::Source::Inline(bytes)) if bytes.len() > INLINE_BYTES => {
                Err(Malformed::new("inline", "must be at most 16 KiB"))
            }
            // Copied, because a slice would keep the connection's whole read buffer alive.
            Some(pb::content::Source::Inline(bytes)) => Ok(Self::Inline(bytes.to_vec().into())),
        }
    }
}

impl From<Commits> for pb::Commits {
    fn from(commits: Commits) -> Self {
        Self { tip: commits.tip, bundle: Some(commits.bundle.into()) }
    }
}

impl TryFrom<pb::Commits> for Commits {
    type Error = Malformed;

    fn try_from(commits: pb::Commits) -> Result<Self, Malformed> {
        if !is_commit_id(&commits.tip) {
            return Err(Malformed::new("tip", "must be a full commit id"));
        }
        let bundle = commits.bundle.ok_or_else(|| Malformed::new("bundle", "is missing"))?;
        Ok(Self { tip: commits.tip, bundle: bundle.try_into()? })
    }
}
