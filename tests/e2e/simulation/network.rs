//! One node's stream to one controller: in order, as TCP is, but late, repeated or cut.

use std::collections::VecDeque;

use fastrand::Rng;
use remuda_proto::v1::link_request::Message as Up;
use remuda_proto::v1::link_response::Message as Down;

pub(super) struct Pipe<T> {
    queue: VecDeque<(u64, T)>,
    /// A message was lost, so nothing after it arrives, and nobody is told.
    black_hole: bool,
}

impl<T: Clone> Pipe<T> {
    fn new() -> Self {
        Self { queue: VecDeque::new(), black_hole: false }
    }

    pub(super) fn send(&mut self, message: T, now: u64, faults: Option<&mut Rng>) {
        let mut delay = 0;
        let mut copies = 1;
        if let Some(rng) = faults {
            self.black_hole |= rng.u32(..300) == 0;
            delay = if rng.u32(..30) == 0 { rng.u64(..2500) } else { rng.u64(..150) };
            copies += usize::from(rng.u32(..20) == 0);
        }
        if !self.black_hole {
            self.queue.extend(std::iter::repeat_n((now + delay, message), copies));
        }
    }

    pub(super) fn receive(&mut self, now: u64) -> Option<T> {
        self.queue.pop_front_if(|(due, _)| *due <= now).map(|(_, message)| message)
    }
}

pub(super) struct Stream {
    pub node: usize,
    /// The term that it was opened to.
    pub term: usize,
    pub up: Pipe<Up>,
    pub down: Pipe<Down>,
    pub greeted: bool,
    pub welcomed: bool,
    pub closed_by_node: bool,
    pub closed_by_controller: bool,
    /// What the controller has sent still arrives after it closes the stream. Otherwise a reset drops that.
    closes_cleanly: bool,
}

impl Stream {
    pub(super) fn new(node: usize, term: usize, rng: &mut Rng) -> Self {
        Self {
            node,
            term,
            up: Pipe::new(),
            down: Pipe::new(),
            greeted: false,
            welcomed: false,
            closed_by_node: false,
            closed_by_controller: false,
            closes_cleanly: rng.bool(),
        }
    }

    /// Whether the node can now tell that the controller has closed it.
    pub(super) fn has_ended_for_node(&self) -> bool {
        self.closed_by_controller && (!self.closes_cleanly || self.down.queue.is_empty())
    }
}
