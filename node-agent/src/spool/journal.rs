//! An append-only, checksummed log, rewritten from memory whenever it has grown stale.
//!
//! The file is the line `remuda-spool FORMAT`, the line of the secret, and then records: a length
//! (four bytes, little-endian), a checksum and a protobuf [`Record`]. A length of zero ends it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use prost::Message;
use remuda_common::content::sha256;
use remuda_proto::v1 as pb;
use remuda_system::files::{open_private, sync_folder, write_at};

use super::SpoolError;
use crate::random::random_token;

const MAGIC: &str = "remuda-spool ";
const FORMAT: u32 = 1;
const CHECKSUM_BYTES: usize = 16;
/// Written as zeros after the live records. Appending then flushes no metadata, and goes on working
/// for a while on a full disk.
const ROOM_BYTES: usize = 512 * 1024;

/// A change to one attempt, and also the sum of its changes.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub(super) struct Record {
    #[prost(string, tag = "1")]
    pub(super) attempt_id: String,
    #[prost(message, optional, tag = "2")]
    pub(super) assignment: Option<pb::Assignment>,
    #[prost(message, optional, tag = "3")]
    pub(super) usage: Option<pb::Usage>,
    #[prost(bool, tag = "4")]
    pub(super) usage_complete: bool,
    #[prost(message, optional, tag = "5")]
    pub(super) report: Option<pb::Report>,
    #[prost(bool, tag = "6")]
    pub(super) forgotten: bool,
    /// `usage` covers all that can be billed, unless the machine has stopped since the boot with this id. The
    /// record was not flushed, so a later one may have been lost then.
    #[prost(string, optional, tag = "7")]
    pub(super) complete_during_boot: Option<String>,
}

impl Record {
    pub(super) fn about(attempt_id: &str) -> Self {
        Self { attempt_id: attempt_id.to_owned(), ..Self::default() }
    }

    fn frame(&self, out: &mut Vec<u8>) {
        let body = self.encode_to_vec();
        out.extend(u32::try_from(body.len()).expect("a record is one message of the link").to_le_bytes());
        out.extend(&sha256(&body).as_bytes()[..CHECKSUM_BYTES]);
        out.extend(body);
    }

    fn unframe(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (checksum, rest) = rest.split_at_checked(CHECKSUM_BYTES)?;
        let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        sha256(body).as_bytes().starts_with(checksum).then_some((Self::decode(body).ok()?, rest))
    }
}

struct Tail {
    file: File,
    offset: usize,
    end: usize,
}

pub(super) struct Journal {
    path: PathBuf,
    secret: String,
    attempts: BTreeMap<String, Record>,
    unwritten: Vec<u8>,
    /// `None` while the file cannot be trusted to match `attempts`.
    tail: Option<Tail>,
    failing: bool,
}

impl Journal {
    pub(super) fn open(path: &Path) -> Result<Self, SpoolError> {
        let unusable = |source| SpoolError::Io { path: path.to_owned(), source };
        let mut journal = Self {
            path: path.to_owned(),
            secret: String::new(),
            attempts: BTreeMap::new(),
            unwritten: Vec::new(),
            tail: None,
            failing: false,
        };
        match fs::read(path) {
            Ok(bytes) => journal.replay(&bytes)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                journal.secret = random_token().map_err(unusable)?;
                journal.tail = Some(journal.rewrite().map_err(unusable)?);
            }
            Err(error) => return Err(unusable(error)),
        }
        Ok(journal)
    }

    pub(super) fn secret(&self) -> &str {
        &self.secret
    }

    pub(super) fn attempts(&self) -> impl Iterator<Item = &Record> {
        self.attempts.values()
    }

    pub(super) fn add(&mut self, record: Record) {
        if !record.attempt_id.is_empty() {
            record.frame(&mut self.unwritten);
            self.apply(record);
        }
    }

    /// Writes what was added, and says whether the file now holds everything.
    pub(super) fn write(&mut self, flush: bool) -> bool {
        let bytes = std::mem::take(&mut self.unwritten);
        let append = |mut tail: Tail| {
            write_at(&tail.file, tail.offset as u64, &bytes)?;
            tail.offset += bytes.len();
            if flush && !bytes.is_empty() { tail.file.sync_data().map(|()| tail) } else { Ok(tail) }
        };
        let written = match self.tail.take().filter(|tail| tail.offset + bytes.len() <= tail.end) {
            Some(tail) => append(tail),
            None => self.rewrite(),
        };
        if !self.failing
            && let Err(error) = &written
        {
            tracing::error!(%error, path = %self.path.display(), "cannot write the spool");
        }
        self.failing = written.is_err();
        self.tail = written.ok();
        !self.failing
    }

    fn replay(&mut self, bytes: &[u8]) -> Result<(), SpoolError> {
        let foreign = || SpoolError::Foreign { path: self.path.clone() };
        let mut parts = bytes.splitn(3, |&byte| byte == b'\n');
        let mut line = || str::from_utf8(parts.next()?).ok();
        let found: u32 =
            line().and_then(|line| line.strip_prefix(MAGIC)?.parse().ok()).ok_or_else(foreign)?;
        if found > FORMAT {
            return Err(SpoolError::Newer { path: self.path.clone(), found });
        }
        self.secret = line().filter(|secret| !secret.is_empty()).ok_or_else(foreign)?.to_owned();
        let mut rest = parts.next().unwrap_or_default();
        while let Some((record, after)) = Record::unframe(rest) {
            self.apply(record);
            rest = after;
        }
        if rest.iter().any(|&byte| byte != 0) {
            let path = self.path.display();
            tracing::warn!(%path, "the spool ends in an unfinished write, which is dropped");
        }
        Ok(())
    }

    fn apply(&mut self, record: Record) {
        match self.attempts.get_mut(&record.attempt_id) {
            _ if record.forgotten => drop(self.attempts.remove(&record.attempt_id)),
            _ if record.report.is_some() || record.assignment.is_some() => {
                self.attempts.insert(record.attempt_id.clone(), record);
            }
            Some(held) => {
                held.usage = record.usage;
                held.usage_complete = record.usage_complete;
                held.complete_during_boot = record.complete_during_boot;
            }
            None => {}
        }
    }

    fn rewrite(&self) -> io::Result<Tail> {
        let mut bytes = format!("{MAGIC}{FORMAT}\n{}\n", self.secret).into_bytes();
        self.attempts.values().for_each(|record| record.frame(&mut bytes));
        let offset = bytes.len();
        bytes.resize(2 * offset + ROOM_BYTES, 0);
        let next = self.path.with_extension("next");
        let file = open_private(File::options().write(true).create(true).truncate(true), &next)?;
        if let Err(error) = write_at(&file, 0, &bytes).and_then(|()| file.sync_all()) {
            let _ = fs::remove_file(&next);
            return Err(error);
        }
        fs::rename(&next, &self.path)?;
        sync_folder(self.path.parent().unwrap_or(&self.path))?;
        Ok(Tail { file, offset, end: bytes.len() })
    }
}
