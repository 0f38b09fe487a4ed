//! Tests the scheduler's rules, on virtual time and with no database.

mod calendar;
mod leftovers;
mod marks;
mod placement;
mod resubmission;
mod retries;

use std::collections::BTreeSet;
use std::time::Duration;

use remuda_common::binding::{Metering, Offer};
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Cap;

use super::{Effect, Hello, Policy, Scheduler};
use crate::model::{
    Attempt, AttemptId, Moment, NodeName, NodeProfile, Report, RunImage, RunStatus, StepStatus, TurnResult,
};
use crate::simulation::{Disk, graph};

const LEASE: Duration = Duration::from_mins(2);
const DAY: Duration = Duration::from_hours(24);

struct Bench {
    scheduler: Scheduler,
    disk: Disk,
    nodes: BTreeSet<NodeName>,
    effects: Vec<(NodeName, Effect)>,
}

fn offer(name: &str) -> Offer {
    Offer { name: name.to_owned(), resumes: true, metering: Metering::TokensAndCost, ..Offer::default() }
}

/// A run of `count` steps that wait for nothing.
fn parallel(id: &str, pool: &[&str], count: usize) -> RunImage {
    graph(id, pool, &vec![Vec::new(); count], Moment::default())
}

fn tokens(limit: u64) -> Cap {
    Cap { usd: None, tokens: Some(limit) }
}

fn rejected(cause: Cause) -> Failure {
    Failure::because(Category::ProviderRejected, cause)
}

impl Bench {
    fn new() -> Self {
        let mut disk = Disk::default();
        let scheduler = disk.restore(
            Policy { lease: LEASE, max_queued_steps: 1000, ..Policy::default() },
            Moment(1_800_000_000_000),
        );
        Self { scheduler, disk, nodes: BTreeSet::new(), effects: Vec::new() }
    }

    fn commit(&mut self) {
        let mut batch = self.scheduler.advance();
        self.disk.apply(&batch);
        self.effects.append(&mut batch.effects);
    }

    fn join(&mut self, name: &str, slots: u32, offers: &[Offer]) {
        let profile = NodeProfile { slots, offers: offers.to_vec(), ..NodeProfile::default() };
        let hello =
            Hello { name: name.into(), profile, status: Default::default(), attempts: BTreeSet::new() };
        self.scheduler.handle_hello(hello).unwrap();
        self.nodes.insert(name.into());
        self.commit();
    }

    fn submit(&mut self, image: RunImage) {
        self.scheduler.submit(image).unwrap();
        self.commit();
    }

    /// Lets time pass, with heartbeats from every node that is not cut off.
    fn wait(&mut self, duration: Duration) {
        self.scheduler.set_time(self.scheduler.now() + duration);
        self.nodes.iter().for_each(|node| self.scheduler.handle_heartbeat(node, 0));
        self.commit();
    }

    fn running(&self, run: &str) -> Vec<Attempt> {
        self.disk
            .image(run)
            .attempts
            .iter()
            .filter(|attempt| attempt.standing.is_on_node())
            .cloned()
            .collect()
    }

    /// Each running turn as `binding@node`.
    fn places(&self, run: &str) -> Vec<String> {
        self.running(run)
            .iter()
            .filter_map(|attempt| Some(format!("{}@{}", attempt.turn()?.binding, attempt.node)))
            .collect()
    }

    fn report(&mut self, attempt: &Attempt, report: Report) {
        self.scheduler.handle_report(&attempt.node, attempt.id.clone(), report);
        self.commit();
    }

    fn succeed(&mut self, attempt: &Attempt) {
        self.report(attempt, Report { succeeded: true, ..Report::default() });
    }

    fn succeed_with_commit(&mut self, attempt: &Attempt, tip: &str) {
        let commits = Some(Commits { tip: tip.to_owned(), bundle: Content::default() });
        self.report(
            attempt,
            Report {
                succeeded: true,
                result: TurnResult { commits, ..TurnResult::default() },
                ..Report::default()
            },
        );
    }

    /// Fails the run's first running attempt.
    fn fail(&mut self, run: &str, failure: impl Into<Failure>) -> AttemptId {
        let attempt = self.running(run).remove(0);
        self.report(&attempt, Report::failed(failure));
        attempt.id
    }

    fn statuses(&self, run: &str) -> Vec<StepStatus> {
        self.disk.image(run).steps.iter().map(|(_, state)| state.status).collect()
    }

    fn status(&self, run: &str) -> RunStatus {
        self.disk.image(run).state.status
    }
}
