//! The connections that an attempt's sandboxes have refused.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use remuda_common::hosts::Host;

/// Later ones are only counted.
const MAX_NAMED: usize = 10;

/// Its clones share one count. A turn chooses the hosts, so they must not reach a log.
#[derive(Clone, Default)]
pub(crate) struct Refusals(Arc<Mutex<Tally>>);

#[derive(Default)]
struct Tally {
    count: u32,
    hosts: Vec<String>,
}

impl Refusals {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the entry of `allow_hosts` that would have admitted the connection.
    pub(super) fn add(&self, host: &Host, port: u16) -> String {
        let entry = if [80, 443].contains(&port) { host.to_string() } else { format!("{host}:{port}") };
        let mut tally = self.tally();
        tally.count = tally.count.saturating_add(1);
        if tally.hosts.len() < MAX_NAMED && !tally.hosts.contains(&entry) {
            tally.hosts.push(entry.clone());
        }
        entry
    }

    pub(crate) fn count(&self) -> u32 {
        self.tally().count
    }

    /// Each is written as an entry of `allow_hosts`.
    pub(crate) fn hosts(&self) -> Vec<String> {
        self.tally().hosts.clone()
    }
}
