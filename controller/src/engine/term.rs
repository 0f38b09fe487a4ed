//! The leader's decisions during one term: which stream speaks for a node, what may be sent on it, and
//! when the leader must prove that it still leads.
//!
//! Nothing here reads a clock or does I/O. The engine's loop and the simulation both drive it the same way:
//! set the time, apply what has arrived, call [`Term::decide`], commit if [`Term::must_commit`] says so,
//! and only then send what [`Term::deliveries`] gives.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;

use crate::link::{self, Prices};
use crate::model::{Moment, NodeName};
use crate::scheduler::{Batch, Effect, Hello, Refusal, Scheduler};

/// A leader proves this often that it still leads, so a deposed one soon stops renewing leases.
const PROOF_INTERVAL: Duration = Duration::from_secs(1);

/// One control stream of one node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StreamId {
    pub node: NodeName,
    /// Tells this stream from an earlier one of the same node whose messages are still queued.
    pub serial: u64,
}

/// Something to do to a stream.
pub(crate) enum Delivery {
    Send(StreamId, Box<pb::LinkResponse>),
    Close(StreamId),
}

/// The newest stream of a node. Any older one is ignored.
struct CurrentStream {
    serial: u64,
    welcomed: bool,
}

pub(crate) struct Term {
    scheduler: Scheduler,
    prices: Prices,
    streams: BTreeMap<NodeName, CurrentStream>,
    /// Streams whose nodes have opened newer ones, and which have yet to be closed.
    replaced: Vec<StreamId>,
    /// When a commit last showed that this controller leads. `None` when no other can share the store.
    proven_at: Option<Moment>,
}

impl Term {
    pub(crate) fn new(scheduler: Scheduler, prices: Prices, is_store_shared: bool) -> Self {
        let proven_at = is_store_shared.then(|| scheduler.now());
        Self { scheduler, prices, streams: BTreeMap::new(), replaced: Vec::new(), proven_at }
    }

    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub(crate) fn scheduler_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Makes a stream its node's current one, unless the scheduler refuses the node. No two streams of a
    /// term may have the same `serial`.
    pub(crate) fn connect(&mut self, hello: Hello, serial: u64) -> Result<StreamId, Refusal> {
        let node = hello.name.clone();
        self.scheduler.handle_hello(hello)?;
        let earlier = self.streams.insert(node.clone(), CurrentStream { serial, welcomed: false });
        self.replaced.extend(earlier.map(|earlier| StreamId { node: node.clone(), serial: earlier.serial }));
        Ok(StreamId { node, serial })
    }

    fn is_current(&self, stream: &StreamId) -> bool {
        self.streams.get(&stream.node).is_some_and(|current| current.serial == stream.serial)
    }

    /// The node's current stream, once it has been sent its welcome.
    pub(crate) fn welcomed_stream(&self, node: &NodeName) -> Option<StreamId> {
        let current = self.streams.get(node).filter(|current| current.welcomed)?;
        Some(StreamId { node: node.clone(), serial: current.serial })
    }

    /// Applies a message that follows a stream's hello.
    pub(crate) fn receive(&mut self, stream: &StreamId, message: Message) {
        if self.is_current(stream) {
            link::apply(&mut self.scheduler, &stream.node, message);
        }
    }

    /// Notes that a stream has ended, at either end.
    pub(crate) fn disconnect(&mut self, stream: &StreamId) {
        if self.is_current(stream) {
            self.streams.remove(&stream.node);
            self.scheduler.handle_disconnect(&stream.node);
        }
    }

    /// Everything that follows from what was applied since the last call.
    pub(crate) fn decide(&mut self) -> Batch {
        self.scheduler.advance()
    }

    /// When the next proof of leadership is due, if the store needs any.
    pub(crate) fn next_proof(&self) -> Option<Moment> {
        self.proven_at.map(|at| at + PROOF_INTERVAL)
    }

    /// Whether a commit must succeed before the batch's effects are sent. The store refuses a deposed
    /// leader's commits, so even an empty one proves that this controller still leads.
    pub(crate) fn must_commit(&self, batch: &Batch, now: Moment) -> bool {
        batch.has_rows() || self.next_proof().is_some_and(|due| due <= now)
    }

    /// Notes that the commit which was started at `began` has succeeded.
    pub(crate) fn committed(&mut self, began: Moment) {
        if let Some(proven_at) = &mut self.proven_at {
            *proven_at = began;
        }
    }

    /// What to send for the effects of a committed batch. Call it before applying anything else.
    pub(crate) fn deliveries(&mut self, effects: Vec<(NodeName, Effect)>) -> Vec<Delivery> {
        let mut deliveries: Vec<_> = self.replaced.drain(..).map(Delivery::Close).collect();
        for (node, effect) in effects {
            deliveries.extend(self.delivery_for(node, effect));
        }
        deliveries
    }

    /// The answer to a message that arrives while nothing can be committed. Only a heartbeat has one.
    pub(crate) fn answer_without_store(&mut self, stream: &StreamId, message: &Message) -> Option<Delivery> {
        match message {
            Message::Heartbeat(heartbeat) if self.is_current(stream) => {
                self.delivery_for(stream.node.clone(), Effect::HeartbeatAck(heartbeat.sequence))
            }
            _ => None,
        }
    }

    fn delivery_for(&mut self, node: NodeName, effect: Effect) -> Option<Delivery> {
        let current = self.streams.get_mut(&node)?;
        // A stream gets one welcome, and nothing before it. Anything else was meant for an earlier stream.
        match (current.welcomed, &effect) {
            (false, Effect::Welcome) => current.welcomed = true,
            (false, _) | (true, Effect::Welcome) => return None,
            (true, _) => {}
        }
        let stream = StreamId { node, serial: current.serial };
        if effect == Effect::Disconnect {
            self.disconnect(&stream);
            return Some(Delivery::Close(stream));
        }
        let message = link::message_for(&self.scheduler, &self.prices, effect)?;
        Some(Delivery::Send(stream, Box::new(message)))
    }
}
