//! The file that holds an attempt's activity: `Activity` messages, each after its length.
//!
//! Readers only ever read the file, so however slow they are, they cannot delay a turn.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use jiff::Timestamp;
use prost::Message;
use remuda_common::wire;
use remuda_proto::v1::Activity;

use super::transcripts::open_to_append;
use crate::activity;

/// Adds to the file. A feed that cannot be written never fails its attempt.
pub(crate) struct Feed {
    path: PathBuf,
    limit: usize,
    /// The file and its length. It is opened for the first entry, since many a script says nothing.
    file: Option<(File, usize)>,
    is_closed: bool,
}

impl Feed {
    pub(super) fn new(path: PathBuf, limit: usize) -> Self {
        Self { path, limit, file: None, is_closed: false }
    }

    /// False once it is full or broken.
    pub(crate) fn is_open(&self) -> bool {
        !self.is_closed
    }

    /// Adds entries, each with the present time.
    pub(crate) fn write(&mut self, entries: Vec<Activity>) {
        if entries.is_empty() || self.is_closed {
            return;
        }
        if self.file.is_none() {
            self.file = open_to_append(&self.path).filter(|(_, length)| *length < self.limit);
        }
        let Some((file, length)) = &mut self.file else {
            self.is_closed = true;
            return;
        };
        let time = Some(wire::timestamp(Timestamp::now()));
        let encode = |entry| Activity { time, ..entry }.encode_length_delimited_to_vec();
        let mut bytes = Vec::new();
        for entry in entries {
            bytes.extend(encode(entry));
            if *length + bytes.len() >= self.limit {
                bytes.extend(encode(activity::notice(
                    "The activity is cut here. The transcript may have more.",
                )));
                self.is_closed = true;
                break;
            }
        }
        if file.write_all(&bytes).is_err() {
            // Half an entry would spoil all that a later writer adds.
            let _ = file.set_len(*length as u64);
            self.is_closed = true;
        }
        *length += bytes.len();
    }
}

/// The whole entries with which `bytes` begin, and their length. The last may still be being written.
pub(super) fn decode(bytes: &[u8]) -> (Vec<Activity>, usize) {
    let mut entries = Vec::new();
    let mut length = 0;
    let mut rest = bytes;
    while !rest.is_empty()
        && let Ok(entry) = Activity::decode_length_delimited(&mut rest)
    {
        entries.push(entry);
        length = bytes.len() - rest.len();
    }
    (entries, length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_stops_at_its_limit_and_says_so_and_half_an_entry_is_never_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("feed");
        let mut feed = Feed::new(path.clone(), 1000);
        (0..100).for_each(|_| feed.write(vec![activity::command("true")]));
        assert!(!feed.is_open());

        let bytes = std::fs::read(path).unwrap();
        let (entries, length) = decode(&bytes);
        assert!(length == bytes.len() && length < 1200);
        assert!(entries.last().unwrap().text.contains("cut here"));
        assert_eq!(decode(&bytes[..length - 1]).0, entries[..entries.len() - 1]);
    }
}
