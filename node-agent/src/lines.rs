//! Bytes into lines, in bounded memory.

/// How much of a line that is too long is still seen.
pub(crate) const PREFIX_BYTES: usize = 4 * 1024;
/// A buffer that grew past this for one line is given back afterwards.
const KEPT_CAPACITY: usize = 64 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Piece<'a> {
    /// Without its line ending.
    Line(&'a [u8]),
    /// The start of a line that passed the limit. The rest of it is dropped.
    TooLong(&'a [u8]),
}

pub(crate) struct Assembler {
    limit: usize,
    partial: Vec<u8>,
    discarding: bool,
}

impl Assembler {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, partial: Vec::new(), discarding: false }
    }

    pub(crate) fn push<E>(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let part = &bytes[..end.unwrap_or(bytes.len())];
            bytes = &bytes[end.map_or(bytes.len(), |end| end + 1)..];
            if self.discarding {
                self.discarding = end.is_none();
                continue;
            }
            // A last carriage return may turn out to belong to the line ending.
            let ending = usize::from(part.last().or(self.partial.last()) == Some(&b'\r'));
            let length = self.partial.len() + part.len() - ending;
            let taken = if length > self.limit {
                let seen = PREFIX_BYTES.min(self.limit);
                self.append(&part[..seen.saturating_sub(self.partial.len())]);
                self.discarding = end.is_none();
                take(Piece::TooLong(&self.partial[..seen]))
            } else if end.is_none() {
                self.append(part);
                continue;
            } else if self.partial.is_empty() {
                take(Piece::Line(&part[..length]))
            } else {
                self.append(part);
                take(Piece::Line(&self.partial[..length]))
            };
            self.partial.clear();
            self.partial.shrink_to(KEPT_CAPACITY);
            taken?;
        }
        Ok(())
    }

    /// Grows by doubling, but never past the limit.
    fn append(&mut self, bytes: &[u8]) {
        let needed = self.partial.len() + bytes.len();
        if needed > self.partial.capacity() {
            self.partial.reserve_exact((needed * 2).min(self.limit + 1).max(needed) - self.partial.len());
        }
        self.partial.extend_from_slice(bytes);
    }

    /// The last line, when the output has ended without a line ending.
    pub(crate) fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial)
    }
}

/// The last so many bytes of a stream.
pub(crate) struct Tail {
    limit: usize,
    bytes: Vec<u8>,
}

impl Tail {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, bytes: Vec::new() }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(&bytes[bytes.len().saturating_sub(self.limit)..]);
        if self.bytes.len() / 2 > self.limit {
            self.bytes.drain(..self.bytes.len() - self.limit);
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[self.bytes.len().saturating_sub(self.limit)..]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Each piece, with whether it is a whole line.
    fn assemble(assembler: &mut Assembler, bytes: &[u8], chunk: usize) -> Vec<(bool, Vec<u8>)> {
        let mut pieces = Vec::new();
        for chunk in bytes.chunks(chunk) {
            let pushed = assembler.push(chunk, |piece| {
                pieces.push(match piece {
                    Piece::Line(line) => (true, line.to_vec()),
                    Piece::TooLong(prefix) => (false, prefix.to_vec()),
                });
                Ok::<(), ()>(())
            });
            pushed.unwrap();
            assert!(assembler.partial.capacity() <= assembler.limit + 1);
        }
        pieces
    }

    #[test]
    fn a_buffer_grows_for_a_long_line_and_shrinks_again() {
        let mut assembler = Assembler::new(1 << 20);
        assert_eq!(assemble(&mut assembler, &vec![b'x'; 1 << 20], 4096), []);
        assert_eq!(assemble(&mut assembler, b"\r\n", 1)[0].1.len(), 1 << 20);
        assert!(assembler.partial.capacity() <= KEPT_CAPACITY);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn lines_arrive_whole_and_in_order_however_they_are_cut(
            text in "[ab\r\n]{0,200}", limit in 1..12usize, chunk in 1..40usize,
        ) {
            let expected: Vec<_> = text
                .split('\n')
                .map(|line| line.strip_suffix('\r').unwrap_or(line).as_bytes())
                .map(|line| (line.len() <= limit, line[..line.len().min(limit)].to_vec()))
                .collect();
            prop_assert_eq!(assemble(&mut Assembler::new(limit), format!("{text}\n").as_bytes(), chunk), expected);
        }

        #[test]
        fn a_tail_holds_exactly_the_last_bytes(bytes: Vec<u8>, limit in 0..20usize, chunk in 1..30usize) {
            let mut tail = Tail::new(limit);
            bytes.chunks(chunk).for_each(|chunk| tail.push(chunk));
            prop_assert_eq!(tail.bytes(), &bytes[bytes.len().saturating_sub(limit)..]);
            prop_assert!(tail.bytes.len() <= 2 * limit + 1);
        }
    }
}
