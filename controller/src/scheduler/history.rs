//! The moves of a run's head. The store keeps the commits; memory keeps only what is needed to find them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use crate::model::Landing;

#[derive(Default)]
pub(crate) struct History {
    length: usize,
    /// Each head so far, and how many moves lead to it.
    tips: BTreeMap<String, usize>,
    /// The digests of the bundles that lead to the head.
    bundles: BTreeSet<String>,
    /// The latest moves, which the store does not have yet, each with its place in the history.
    unsaved: Vec<(usize, Landing)>,
}

impl History {
    pub(super) fn stored(landings: &[Landing]) -> Self {
        let mut history = Self::default();
        landings.iter().for_each(|landing| history.index(landing));
        history
    }

    pub(super) fn push(&mut self, landing: Landing) {
        let place = self.length;
        self.index(&landing);
        self.unsaved.push((place, landing));
    }

    fn index(&mut self, landing: &Landing) {
        self.length += 1;
        self.tips.insert(landing.commits.tip.clone(), self.length);
        self.bundles.extend(landing.commits.bundle.blob().map(|blob| blob.sha256.clone()));
    }

    pub(super) fn take_unsaved(&mut self) -> Vec<(usize, Landing)> {
        mem::take(&mut self.unsaved)
    }

    /// How many moves lead to `tip`, if it was ever the head.
    pub(crate) fn moves_to(&self, tip: &str) -> Option<usize> {
        self.tips.get(tip).copied()
    }

    pub(crate) fn bundles(&self) -> &BTreeSet<String> {
        &self.bundles
    }

    pub(crate) fn has_bundle(&self, sha256: &str) -> bool {
        self.bundles.contains(sha256)
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.length
    }
}
