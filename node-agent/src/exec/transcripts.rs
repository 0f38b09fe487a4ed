//! What an attempt's processes printed, and its activity, kept on the node if its operator asks for that.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use remuda_common::limits::{OUTPUT_BYTES, is_name};
use remuda_proto::v1::Activity;
use remuda_system::files::{self, create_private_folder, open_private};

use super::feed::{self, Feed};

const TRANSCRIPT: &str = "log";
const ACTIVITY: &str = "activity";
/// All of an attempt's activity.
const ACTIVITY_BYTES: usize = 5 * 1024 * 1024;
/// How much activity is read at once. It is more than any one entry.
const ACTIVITY_PIECE_BYTES: usize = 128 * 1024;
/// Kept free by a turn, so that its checks are seen too.
const CHECK_RESERVE_BYTES: usize = 1024 * 1024;
const CUT_NOTICE: &[u8] = b"\n[remuda: the transcript is cut here]\n";

/// Up to two files for each attempt. A transcript that cannot be written never fails its attempt.
pub(crate) struct Transcripts {
    /// `None` when transcripts are off.
    directory: Option<PathBuf>,
}

impl Transcripts {
    pub(super) fn new(directory: Option<PathBuf>) -> Self {
        Self { directory }
    }

    fn path(&self, attempt: &str, extension: &str) -> Option<PathBuf> {
        let directory = self.directory.as_ref()?;
        is_name(attempt).then(|| directory.join(format!("{attempt}.{extension}")))
    }

    pub(super) fn open(&self, attempt: &str) -> Option<Transcript> {
        self.open_up_to(attempt, OUTPUT_BYTES)
    }

    pub(crate) fn open_for_turn(&self, attempt: &str) -> Option<Transcript> {
        self.open_up_to(attempt, OUTPUT_BYTES - CHECK_RESERVE_BYTES)
    }

    fn open_up_to(&self, attempt: &str, limit: usize) -> Option<Transcript> {
        let (file, used) = open_to_append(&self.path(attempt, TRANSCRIPT)?)?;
        Some(Transcript { file, room: (limit - CUT_NOTICE.len()).checked_sub(used) })
    }

    pub(crate) fn feed_for_turn(&self, attempt: &str) -> Option<Feed> {
        Some(Feed::new(self.path(attempt, ACTIVITY)?, ACTIVITY_BYTES - CHECK_RESERVE_BYTES))
    }

    /// Adds the start or the end of a check or a set-up command.
    pub(crate) fn add_activity(&self, attempt: &str, entry: Activity) {
        if let Some(path) = self.path(attempt, ACTIVITY) {
            Feed::new(path, ACTIVITY_BYTES).write(vec![entry]);
        }
    }

    /// The entries from `offset` on, and the offset of the next. `None` if transcripts are off or the attempt
    /// has none.
    pub(crate) fn read_activity(
        &self,
        attempt: &str,
        offset: u64,
    ) -> io::Result<Option<(Vec<Activity>, u64)>> {
        let Some(piece) = read_at(self.path(attempt, ACTIVITY), offset, ACTIVITY_PIECE_BYTES)? else {
            // An attempt that has only a transcript has said nothing so far.
            let is_known = self.path(attempt, TRANSCRIPT).is_some_and(|transcript| transcript.exists());
            return Ok(is_known.then(|| (Vec::new(), offset)));
        };
        let (entries, length) = feed::decode(&piece);
        Ok(Some((entries, offset + length as u64)))
    }

    /// Adds a heading, or a check's output.
    pub(crate) fn append(&self, attempt: &str, bytes: &[u8]) {
        if let Some(mut transcript) = self.open(attempt) {
            transcript.write(bytes);
        }
    }

    /// The whole of a transcript.
    #[cfg(test)]
    pub(crate) fn read(&self, attempt: &str) -> io::Result<Option<Vec<u8>>> {
        match self.path(attempt, TRANSCRIPT).map(fs::read).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other,
        }
    }

    /// Up to `limit` bytes from `offset`. `None` if transcripts are off or the attempt has none.
    pub(crate) fn read_piece(&self, attempt: &str, offset: u64, limit: usize) -> io::Result<Option<Vec<u8>>> {
        read_at(self.path(attempt, TRANSCRIPT), offset, limit)
    }

    /// Every file, with the id of its attempt and its size.
    pub(crate) fn files(&self) -> impl Iterator<Item = (String, PathBuf, u64)> {
        self.entries().filter_map(|entry| {
            let path = entry.path();
            Some((path.file_stem()?.to_str()?.to_owned(), path, entry.metadata().ok()?.len()))
        })
    }

    fn entries(&self) -> impl Iterator<Item = fs::DirEntry> {
        self.directory.iter().flat_map(fs::read_dir).flatten().flatten()
    }

    /// Removes transcripts older than `max_age`, then the oldest until `max_bytes` are left. It blocks.
    pub(crate) fn sweep(&self, max_age: Duration, max_bytes: u64) {
        let now = SystemTime::now();
        let mut files: Vec<_> = self
            .entries()
            .filter_map(|entry| {
                let about = entry.metadata().ok()?;
                Some((
                    now.duration_since(about.modified().ok()?).unwrap_or_default(),
                    about.len(),
                    entry.path(),
                ))
            })
            .collect();
        files.sort();
        let mut total = 0;
        for (age, bytes, path) in files {
            total += bytes;
            if age > max_age || total > max_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// Opens a file that only the node's user may read, and gives its length.
pub(super) fn open_to_append(path: &Path) -> Option<(File, usize)> {
    let open = || -> io::Result<(File, usize)> {
        create_private_folder(path.parent().unwrap_or(path))?;
        let file = open_private(File::options().append(true).create(true), path)?;
        let length = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
        Ok((file, length))
    };
    open().inspect_err(|error| tracing::warn!(%error, "cannot open a transcript")).ok()
}

/// `None` if there is no such file.
fn read_at(path: Option<PathBuf>, offset: u64, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let file = match path.map(File::open) {
        None => return Ok(None),
        Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Some(file) => file?,
    };
    files::read_at(&file, offset, limit).map(Some)
}

pub(crate) struct Transcript {
    file: File,
    /// `None` once it is full or broken.
    room: Option<usize>,
}

impl Transcript {
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        let Some(room) = self.room else { return };
        self.room = room.checked_sub(bytes.len());
        let written = match self.room {
            Some(_) => self.file.write_all(bytes),
            None => self.file.write_all(&[&bytes[..room], CUT_NOTICE].concat()),
        };
        if written.is_err() {
            self.room = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transcript_is_bounded_and_leaves_room_for_checks() {
        let directory = tempfile::tempdir().unwrap();
        let transcripts = Transcripts::new(Some(directory.path().join("t")));
        transcripts.open_for_turn("a").unwrap().write(&vec![b'x'; OUTPUT_BYTES]);
        transcripts.append("a", b"check output");
        assert!(transcripts.read("a").unwrap().unwrap().ends_with(&[CUT_NOTICE, b"check output"].concat()));
        for _ in 0..2 {
            transcripts.append("a", &vec![b'y'; 2 * CHECK_RESERVE_BYTES]);
        }
        assert_eq!(transcripts.read("a").unwrap().unwrap().len(), OUTPUT_BYTES);
    }

    #[test]
    fn an_attempt_id_cannot_name_another_file() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("secret.log"), "x").unwrap();
        let transcripts = Transcripts::new(Some(directory.path().join("t")));
        transcripts.append("a", b"x");
        assert_eq!(transcripts.read("../secret").unwrap(), None);
    }

    #[test]
    fn the_sweep_takes_the_old_and_then_the_oldest() {
        let directory = tempfile::tempdir().unwrap();
        let transcripts = Transcripts::new(Some(directory.path().to_owned()));
        for (attempt, hours) in [("new", 1), ("middle", 2), ("old", 30)] {
            transcripts.append(attempt, b"12345");
            let file = transcripts.open(attempt).unwrap().file;
            file.set_modified(SystemTime::now() - Duration::from_hours(hours)).unwrap();
        }
        let kept = || ["new", "middle", "old"].map(|attempt| transcripts.read(attempt).unwrap().is_some());
        transcripts.sweep(Duration::from_hours(24), 100);
        assert_eq!(kept(), [true, true, false]);
        transcripts.sweep(Duration::from_hours(24), 9);
        assert_eq!(kept(), [true, false, false]);
    }
}
