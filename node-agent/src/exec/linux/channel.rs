//! The descriptors between the agent and a supervised process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::unix::AsyncFd;

use super::sys;

/// Wake-ups in a row that may yield nothing before the reader gives up.
const FRUITLESS_READS: u32 = 100;
/// A message carries at most stdin, stdout and stderr.
const MAX_DESCRIPTORS: usize = 3;

/// The reading end of a terminal or a pipe.
pub(super) struct Source {
    /// `None` once every writer has gone.
    fd: Option<AsyncFd<OwnedFd>>,
    fruitless: Fruitless,
}

impl Source {
    pub(super) const CLOSED: Self = Self { fd: None, fruitless: Fruitless(0) };

    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { fd: Some(sys::watch_readable(fd)?), fruitless: Fruitless(0) })
    }

    /// Waits until a read is worth trying; for ever, once the source is closed. Cancel safe.
    pub(super) async fn ready(&mut self) -> io::Result<()> {
        let Some(fd) = &self.fd else { return std::future::pending().await };
        // Readiness is an edge, so the caller reads until nothing is left before it waits again.
        fd.readable().await?.clear_ready();
        self.fruitless.count()
    }

    /// Reads what the kernel holds now, which may be nothing.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(fd) = &self.fd {
            match rustix::io::read(fd, &mut *buffer) {
                // A terminal reports its last writer's departure as EIO.
                Ok(0) | Err(Errno::IO) => self.fd = None,
                Ok(count) => {
                    self.fruitless = Fruitless(0);
                    return Ok(count);
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => self.fruitless.count()?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(0)
    }
}

struct Fruitless(u32);

impl Fruitless {
    fn count(&mut self) -> io::Result<()> {
        self.0 += 1;
        if self.0 > FRUITLESS_READS { Err(io::Error::other("the reader makes no progress")) } else { Ok(()) }
    }
}

/// Sends one byte, with up to [`MAX_DESCRIPTORS`].
pub(super) fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn receive_descriptors(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let rights = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors.collect()),
        _ => None,
    });
    Ok(rights.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn a_reader_that_is_woken_for_nothing_gives_up() {
        let (reader, mut writer) = io::pipe().unwrap();
        let thief = reader.try_clone().unwrap();
        let mut source = Source::new(reader.into()).unwrap();
        let mut wake_for_nothing = async |source: &mut Source| {
            writer.write_all(b"x").unwrap();
            let woken = source.ready().await;
            rustix::io::read(&thief, &mut [0; 1]).unwrap();
            assert_eq!(source.read(&mut [0; 8]).unwrap(), 0);
            woken
        };
        for _ in 0..FRUITLESS_READS {
            wake_for_nothing(&mut source).await.unwrap();
        }
        assert!(wake_for_nothing(&mut source).await.is_err());
    }
}
