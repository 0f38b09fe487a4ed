//! Following the files in which a CLI records its usage as it goes.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use remuda_system::files::read_at;

use crate::dialect::UsageLog;
use crate::exec::untrusted_file;
use crate::lines::{Assembler, Piece};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_FILES: usize = 256;
const RECORD_BYTES: usize = 8 * 1024 * 1024;
const HEAD_BYTES: usize = 2048;
/// Read from one file in one poll, so that a long history does not hold up the terminal.
const POLL_BYTES: u64 = 4 * 1024 * 1024;
const LAST_POLL_BYTES: u64 = 256 * 1024 * 1024;
/// Searching takes at most one part in this many of the time, however large a CLI's history is.
const SEARCH_DUTY: u32 = 20;
/// File times are coarser than the clock.
const MTIME_SLACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Poll {
    /// The CLI still runs, so the poll must be quick.
    Routine,
    /// The CLI has ended, so the poll must miss nothing.
    Last,
}

struct OpenLog {
    path: PathBuf,
    file: File,
    lines: Assembler,
}

pub(super) struct UsageLogReader {
    files: Vec<OpenLog>,
    /// Files last written before this belong to other turns.
    since: SystemTime,
    next_search: Instant,
}

impl UsageLogReader {
    pub(super) fn new() -> Self {
        Self { files: Vec::new(), since: SystemTime::now() - MTIME_SLACK, next_search: Instant::now() }
    }

    /// Looks for new files of `logs`. Unless this is the last poll, it does so only now and then.
    pub(super) fn find_files(&mut self, logs: &[UsageLog], poll: Poll) {
        let started = Instant::now();
        if poll == Poll::Last || started >= self.next_search {
            for log in logs {
                if log.many || self.files.is_empty() {
                    self.search(&log.root, &log.pattern, log);
                }
            }
            self.next_search = started + started.elapsed() * SEARCH_DUTY;
        }
    }

    /// Gives each new line of the files that have been found.
    pub(super) fn read_lines(&mut self, poll: Poll, buffer: &mut [u8], mut take: impl FnMut(&[u8])) {
        for OpenLog { file, lines, .. } in &mut self.files {
            let mut file = file.take(if poll == Poll::Last { LAST_POLL_BYTES } else { POLL_BYTES });
            while let Ok(count @ 1..) = file.read(buffer) {
                let Ok(()) = lines.push(&buffer[..count], |piece| {
                    if let Piece::Line(line) = piece {
                        take(line);
                    }
                    Ok::<_, std::convert::Infallible>(())
                });
            }
        }
    }

    fn search(&mut self, path: &Path, pattern: &[String], log: &UsageLog) {
        let Some((segment, rest)) = pattern.split_first() else { return self.follow(path, log) };
        let Some((prefix, suffix)) = segment.split_once('*') else {
            return self.search(&path.join(segment), rest, log);
        };
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(prefix) && name.ends_with(suffix))
            {
                self.search(&entry.path(), rest, log);
            }
        }
    }

    fn follow(&mut self, path: &Path, log: &UsageLog) {
        if self.files.len() == MAX_FILES || self.files.iter().any(|open| open.path == path) {
            return;
        }
        let is_live =
            |about: fs::Metadata| about.is_file() && about.modified().is_ok_and(|time| time >= self.since);
        if !fs::symlink_metadata(path).is_ok_and(is_live) {
            return;
        }
        let Some(mut file) = untrusted_file::open(path) else { return };
        let is_ours = log.head.as_ref().is_none_or(|wanted| {
            let head = read_at(&file, 0, HEAD_BYTES).unwrap_or_default();
            memchr::memmem::find(&head, wanted.as_bytes()).is_some()
        });
        if is_ours && file.rewind().is_ok() {
            self.files.push(OpenLog { path: path.to_owned(), file, lines: Assembler::new(RECORD_BYTES) });
        }
    }
}
