//! What a CLI prints before it starts to work, which is where it refuses its command line.

use jiff::{SignedDuration, Timestamp};

use super::cause;

/// The complaint comes first, and pages of help may follow it.
const KEPT_BYTES: usize = 4 * 1024;
/// The slowest CLI reads its flags within this time on a busy host. A later complaint is a tool's.
const START_UP: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub(super) struct StartupOutput {
    text: Vec<u8>,
    ends_at: Option<Timestamp>,
    is_over: bool,
}

impl StartupOutput {
    pub(super) fn starting_at(start: Timestamp) -> Self {
        Self { ends_at: start.checked_add(START_UP).ok(), ..Self::default() }
    }

    /// Takes a line of terminal text, without escapes.
    pub(super) fn push(&mut self, line: &[u8], now: Timestamp) {
        let room = KEPT_BYTES.saturating_sub(self.text.len());
        if !self.is_over && room > 0 && self.ends_at.is_none_or(|end| now <= end) {
            self.text.extend_from_slice(&line[..line.len().min(room)]);
            self.text.push(b'\n');
        }
    }

    /// The CLI has begun to work, so it has accepted its flags.
    pub(super) fn end(&mut self) {
        self.is_over = true;
    }

    pub(super) fn rejects_flag(&self) -> bool {
        !self.is_over && String::from_utf8_lossy(&self.text).lines().any(cause::is_rejected_flag)
    }

    pub(super) fn shows_help(&self) -> bool {
        !self.is_over && String::from_utf8_lossy(&self.text).contains("-h, --help")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_long_after_the_start_is_not_about_the_clis_own_flags() {
        let rejects_after = |delay| {
            let mut startup = StartupOutput::starting_at(Timestamp::UNIX_EPOCH);
            startup.push(b"error: unknown option '--frozen'", Timestamp::UNIX_EPOCH + delay);
            startup.rejects_flag()
        };
        assert!(rejects_after(START_UP));
        assert!(!rejects_after(START_UP * 2));
    }
}
