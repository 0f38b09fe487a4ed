//! Serialises requests that look something up by a key and then create it.

use std::hash::{BuildHasher, RandomState};

use tokio::sync::{Mutex, MutexGuard};

/// Keys share this many locks, so that a key leaves nothing behind.
const LOCKS: usize = 64;

pub(super) struct KeyLocks {
    hasher: RandomState,
    locks: [Mutex<()>; LOCKS],
}

impl KeyLocks {
    pub(super) fn new() -> Self {
        Self { hasher: RandomState::new(), locks: std::array::from_fn(|_| Mutex::default()) }
    }

    /// With no key there is nothing to wait for.
    pub(super) async fn lock(&self, project: &str, key: Option<&str>) -> Option<MutexGuard<'_, ()>> {
        let hash = self.hasher.hash_one((project, key?));
        Some(self.locks[hash as usize % LOCKS].lock().await)
    }
}
