//! Rebuilds the scheduler from the store's rows when a term begins. Commands are never replayed.

use std::collections::BTreeMap;

use super::{BatchBudgets, Fleet, Policy, Records, Run, Scheduler};
use crate::model::{AttemptIndex, Moment, Pause, RunImage, Standing};

impl Scheduler {
    pub(crate) fn restore(
        policy: Policy,
        now: Moment,
        records: Records,
        runs: Vec<RunImage>,
        last_event: u64,
    ) -> Self {
        let mut fleet = Fleet { policy, now, last_event, ..Fleet::default() };
        for (name, record) in records.nodes {
            if let Some(record) = record {
                fleet.restore_node(&name, record);
            }
        }
        for (name, parking) in records.parkings {
            if let Some(parking) = parking {
                fleet.set_parking(&name, parking);
            }
        }
        let budgets_changed = fleet.restore_budgets(records.budgets, records.spend);
        fleet.batch_budgets = BatchBudgets::stored(records.batches);
        let mut scheduler = Self { runs: BTreeMap::new(), fleet };
        for image in runs {
            let mut run = Run::stored(image);
            scheduler.fleet.restore_attempts(&run);
            if scheduler.fleet.policy.local {
                run.state.pause.get_or_insert(Pause::Interrupted);
                // Otherwise one that its node never journalled would be sent again, and start.
                scheduler.fleet.stop_attempts(&mut run);
            }
            scheduler.adopt(run);
        }
        scheduler.forget_old_batches();
        if budgets_changed {
            scheduler.apply_changed_budgets();
        }
        scheduler
    }
}

impl Fleet {
    fn restore_attempts(&mut self, run: &Run) {
        for (position, attempt) in (0..).map(AttemptIndex).zip(run.attempts()) {
            if attempt.standing.is_on_node() {
                self.claim_resources(run, position);
            } else if attempt.standing == Standing::Lost {
                self.unsettled.insert(attempt.id.clone(), (run.spec.id.clone(), position));
                self.nodes.update(&attempt.node, |node| node.lost.insert(attempt.id.clone()));
            }
        }
    }
}
