//! The controller's decisions with a store in memory, for simulations. Not an API: it may change in any release.

mod disk;
mod leader;

use remuda_common::binding::BindingSettings;

pub use self::disk::Disk;
pub use self::leader::{Decision, Leader, Occupancy, Plan, Rules, SUBMITTER};
use crate::model::{
    Check, GitSpec, Member, Moment, Options, Origin, Place, RunImage, RunSpec, RunState, StepIndex, StepSpec,
    StepState,
};

/// A run on a repository whose steps each wait for the listed earlier ones, and each have a check.
pub(crate) fn graph(id: &str, pool: &[&str], after: &[Vec<usize>], now: Moment) -> RunImage {
    let step = |(index, after): (usize, &Vec<usize>)| {
        let checks = vec![Check::Command("true".to_owned())];
        let spec = StepSpec {
            id: index.to_string(),
            after: after.iter().copied().map(StepIndex).collect(),
            checks,
            ..StepSpec::default()
        };
        (spec, StepState::default())
    };
    let member = |&name: &&str| {
        (name.to_owned(), Member { binding: name.to_owned(), settings: BindingSettings::default() })
    };
    let git = GitSpec {
        key: "key".to_owned(),
        origin: Origin::Bundle,
        branch: "work".to_owned(),
        author_name: String::new(),
        author_email: String::new(),
        source_commit: String::new(),
        base_branch: String::new(),
        description: None,
        submodule_bundles: Vec::new(),
    };
    let options = Options {
        pool: pool.iter().map(|&name| name.to_owned()).collect(),
        members: pool.iter().map(member).collect(),
        attempts: 4,
        ..Options::default()
    };
    RunImage {
        spec: RunSpec {
            id: id.into(),
            project: "default".to_owned(),
            created: now,
            place: Place::Git(git),
            options,
            ..RunSpec::default()
        },
        state: RunState { base: "0".repeat(40), head: "0".repeat(40), ..RunState::default() },
        steps: after.iter().enumerate().map(step).collect(),
        ..RunImage::default()
    }
}
