//! The shim of macOS and Windows: a new copy of this program, through which the command's input and output pass.
//!
//! On the shim's stdin the agent sends the job, the command's input and then any number of instructions. The end of
//! that pipe is the lifeline: it tells the shim that the agent has gone. On its stdout the shim sends [`Frame`]s.

mod agent;
#[cfg(not(target_os = "linux"))]
mod host;
mod serve;

use std::io::{self, Write};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

pub(super) use self::agent::start;
#[cfg(not(target_os = "linux"))]
pub(super) use self::host::Host;
pub(super) use self::serve::{Started, is_shim, serve_and_exit};
use super::shim::Limits;
use super::{Outcome, OutputStream, Wiring};

#[derive(Serialize, Deserialize)]
pub(super) struct JobSettings {
    pub(super) wiring: Wiring,
    /// It is a submitter's code, which may run for long, so the machine must not fall asleep.
    pub(super) keeps_awake: bool,
    limits: Limits,
}

/// A kind, a length of two bytes, and the content.
enum Frame {
    Output(OutputStream, Bytes),
    /// The last frame.
    Outcome(Outcome),
}

impl Frame {
    const MAX_BYTES: usize = u16::MAX as usize;

    fn write(&self, mut agent: impl Write) -> io::Result<()> {
        let (kind, content) = match self {
            Self::Output(OutputStream::Shared, bytes) => (0, bytes.to_vec()),
            Self::Output(OutputStream::Stdout, bytes) => (1, bytes.to_vec()),
            Self::Outcome(outcome) => (2, serde_json::to_vec(outcome)?),
        };
        let length = u16::try_from(content.len()).map_err(io::Error::other)?;
        agent.write_all(&[&[kind][..], &length.to_be_bytes(), &content].concat())?;
        agent.flush()
    }

    async fn read(mut shim: impl AsyncRead + Unpin) -> io::Result<Self> {
        let kind = shim.read_u8().await?;
        let mut content = vec![0; shim.read_u16().await?.into()];
        shim.read_exact(&mut content).await?;
        Ok(match kind {
            0 => Self::Output(OutputStream::Shared, content.into()),
            1 => Self::Output(OutputStream::Stdout, content.into()),
            _ => Self::Outcome(serde_json::from_slice(&content)?),
        })
    }
}
