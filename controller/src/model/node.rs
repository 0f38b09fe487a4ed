//! Nodes, and the vendor accounts that they use.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::binding::Offer;
use remuda_common::failure::Failure;
use remuda_common::wire::LOCAL_PATHS;
use serde::{Deserialize, Serialize};

use super::Moment;

/// What a node says about itself when it connects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeProfile {
    pub secret_sha256: String,
    pub incarnation: String,
    pub version: String,
    pub slots: u32,
    pub labels: BTreeMap<String, String>,
    /// Its own list, narrowed by its token's. Empty for all.
    pub projects: Vec<String>,
    pub offers: Vec<Offer>,
    pub capabilities: Vec<String>,
    pub repositories: Vec<String>,
    pub containment: Vec<String>,
    /// Empty for a node that does not say. Read it with [`NodeProfile::system`].
    #[serde(skip_serializing_if = "String::is_empty")]
    pub system: String,
    /// The name of the token that it connected with.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub token: String,
}

impl NodeProfile {
    pub(crate) fn offer(&self, binding: &str) -> Option<&Offer> {
        self.offers.iter().find(|offer| offer.name == binding)
    }

    pub(crate) fn can(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|own| own == capability)
    }

    /// A node that does not say is of a release that ran only on Linux.
    pub(crate) fn system(&self) -> &str {
        if self.system.is_empty() { "linux" } else { &self.system }
    }

    /// Whether it takes a run that asks for `system`. Few plans are written for Windows, so a node there takes one
    /// that does not ask only if it is the submitter's own machine.
    pub(crate) fn suits(&self, system: Option<&str>) -> bool {
        match system {
            Some(asked) => asked == self.system(),
            None => self.system() != "windows" || self.can(LOCAL_PATHS),
        }
    }

    pub(crate) fn serves(&self, project: &str) -> bool {
        self.projects.is_empty() || self.projects.iter().any(|served| served == project)
    }
}

/// What is stored of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeRecord {
    pub profile: NodeProfile,
    /// The length of lease that it was last told, which a later leader must honour.
    pub lease: Duration,
    /// When its lease ended, if it has.
    pub offline_since: Option<Moment>,
    /// An operator drained it.
    pub drained: bool,
    pub sidelined: BTreeMap<String, Sidelining>,
}

/// What a node itself says about whether it takes work.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NodeStatus {
    pub draining: bool,
    /// The bindings for which it finds no login.
    pub signed_out: Vec<String>,
    pub unavailable: Option<Failure>,
}

/// Why one binding gets no work on one node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sidelining {
    pub failure: Failure,
    pub until: Moment,
}

/// Why an account gets no work on any node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parking {
    pub failure: Failure,
    pub until: Moment,
    /// Failures in a row, which lengthen the wait when the vendor names no time.
    pub strikes: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_names_no_system_suits_every_node_but_a_fleet_s_on_windows() {
        // For a run that asks for nothing, for Linux, for macOS and for Windows.
        for (system, is_local, expected) in [
            ("", false, [true, true, false, false]),
            ("linux", false, [true, true, false, false]),
            ("macos", false, [true, false, true, false]),
            ("windows", false, [false, false, false, true]),
            ("windows", true, [true, false, false, true]),
        ] {
            let capabilities = Vec::from_iter(is_local.then(|| LOCAL_PATHS.to_owned()));
            let node = NodeProfile { system: system.to_owned(), capabilities, ..NodeProfile::default() };
            let asked = [None, Some("linux"), Some("macos"), Some("windows")];
            assert_eq!(asked.map(|asked| node.suits(asked)), expected, "{system}");
        }
    }
}
