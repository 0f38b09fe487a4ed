//! Gives a local run the environment of the command that submitted it, when another process hosts the
//! controller. That environment decides which bindings the run is offered.

use std::cmp::Ordering;
use std::mem;
use std::sync::Arc;

use remuda_common::binding::Offer;
use remuda_proto::v1 as pb;

use super::Scheduler;
use super::run::Ready;

/// It is never stored, and has no `Debug`, since it holds the command's keys.
#[derive(Clone)]
pub(crate) struct LocalCaller {
    pub offers: Offers,
    /// For the node.
    pub message: Arc<pb::LocalCaller>,
}

/// The bindings that a caller offers. They are compared by digest, so that they can be in a lane's key.
#[derive(Clone, Debug)]
pub(crate) struct Offers {
    pub digest: String,
    pub all: Arc<[Offer]>,
}

impl PartialEq for Offers {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Offers {}

impl PartialOrd for Offers {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Offers {
    fn cmp(&self, other: &Self) -> Ordering {
        self.digest.cmp(&other.digest)
    }
}

impl Scheduler {
    /// Has a run go on in a caller's environment. One that is at work keeps the environment that it has.
    pub(crate) fn set_caller(&mut self, id: &str, caller: Option<LocalCaller>) {
        let Some(caller) = caller else { return };
        self.with_run(id, |fleet, run| {
            let is_at_work = !run.running.is_empty() && run.state.pause.is_none();
            if is_at_work {
                return;
            }
            run.caller = Some(caller);
            // What its steps need has changed, so they move to other lanes.
            let waiting = mem::take(&mut run.ready).into_values().flatten();
            for index in waiting.filter_map(Ready::step) {
                fleet.make_ready(run, index);
            }
        });
    }
}
