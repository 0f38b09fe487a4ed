//! What an attempt's processes printed, kept on the node if its operator asks for that.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use remuda_common::limits::{OUTPUT_BYTES, is_name};

/// Kept free by a turn, so that its checks are seen too.
const CHECK_RESERVE_BYTES: usize = 1024 * 1024;
const CUT_NOTICE: &[u8] = b"\n[remuda: the transcript is cut here]\n";

/// One file per attempt. A transcript that cannot be written never fails its attempt.
pub(crate) struct Transcripts {
    /// `None` when transcripts are off.
    directory: Option<PathBuf>,
}

impl Transcripts {
    pub(super) fn new(directory: Option<PathBuf>) -> Self {
        Self { directory }
    }

    fn path(&self, attempt: &str) -> Option<PathBuf> {
        let directory = self.directory.as_ref()?;
        is_name(attempt).then(|| directory.join(format!("{attempt}.log")))
    }

    pub(super) fn open(&self, attempt: &str) -> Option<Transcript> {
        self.open_up_to(attempt, OUTPUT_BYTES)
    }

    pub(crate) fn open_for_turn(&self, attempt: &str) -> Option<Transcript> {
        self.open_up_to(attempt, OUTPUT_BYTES - CHECK_RESERVE_BYTES)
    }

    fn open_up_to(&self, attempt: &str, limit: usize) -> Option<Transcript> {
        let path = self.path(attempt)?;
        let open = || -> io::Result<Transcript> {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
            let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
            let used = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
            Ok(Transcript { file, room: (limit - CUT_NOTICE.len()).checked_sub(used) })
        };
        open().inspect_err(|error| tracing::warn!(%error, "cannot open a transcript")).ok()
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
        match self.path(attempt).map(fs::read).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other,
        }
    }

    /// Up to `limit` bytes from `offset`. `None` if transcripts are off or the attempt has none.
    pub(crate) fn read_piece(&self, attempt: &str, offset: u64, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let file = match self.path(attempt).map(File::open) {
            None => return Ok(None),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Some(file) => file?,
        };
        let mut piece = vec![0; limit];
        let count = std::os::unix::fs::FileExt::read_at(&file, &mut piece, offset)?;
        piece.truncate(count);
        Ok(Some(piece))
    }

    /// Removes transcripts older than `max_age`, then the oldest until `max_bytes` are left. It blocks.
    pub(crate) fn sweep(&self, max_age: Duration, max_bytes: u64) {
        let entries = self.directory.iter().flat_map(fs::read_dir).flatten().flatten();
        let now = SystemTime::now();
        let mut files: Vec<_> = entries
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
