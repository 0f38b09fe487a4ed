//! Telling the spool and the controller what a running turn spends.

use std::convert::Infallible;
use std::time::Duration;

use remuda_common::usage::{Amount, Usage};

use super::Attempt;
use crate::link::Input;
use crate::spend;

/// How often a reservation is written again while the disk will not take it.
const SPOOL_RETRY: Duration = Duration::from_millis(500);

impl Attempt<'_> {
    /// Journals and passes on each of the gateway's demands. Its requests wait for the journal.
    pub(super) fn relay_demands(&self) -> impl Future<Output = Infallible> {
        let account = &self.controls.turn.account;
        let is_capped = self.controls.turn.allowance.borrow().is_set();
        let attempt_id = &self.assignment.attempt_id;
        let mut demands = account.demand.subscribe();
        async move {
            let mut told = Usage::default();
            loop {
                let _ = demands.changed().await;
                let demand = demands.borrow_and_update().clone();
                let at_worst = demand.usage_at_worst();
                while !self.services.spool.note_reservations(attempt_id, &at_worst).await && is_capped {
                    tokio::time::sleep(SPOOL_RETRY).await;
                }
                account.spooled.send_replace(demand.revision);
                if is_capped || demand.usage != told {
                    told.clone_from(&demand.usage);
                    self.services
                        .tell(Input::Demand { attempt_id: attempt_id.clone(), demand: demand.into() })
                        .await;
                }
            }
        }
    }

    /// Journals and passes on each change in what a turn without the gateway has used or needs.
    pub(super) fn relay_usage(&self, estimate: Amount) -> impl Future<Output = Infallible> {
        let control = &self.controls.turn;
        let mut usages = control.usage.subscribe();
        let mut progress = control.progress.subscribe();
        let first_allowance = control.allowance.borrow().amount();
        async move {
            let mut needed = Amount::ZERO;
            loop {
                tokio::select! {
                    _ = usages.changed() => {}
                    () = async { drop(progress.wait_for(|progress| progress.needed != needed).await) } => {}
                }
                let usage = usages.borrow_and_update().clone();
                needed = progress.borrow().needed;
                let wanted = spend::wanted(&usage, needed, estimate, first_allowance);
                self.services.spool.note_usage(&self.assignment.attempt_id, &usage, false).await;
                self.tell_usage(usage, wanted).await;
            }
        }
    }

    pub(super) async fn tell_usage(&self, usage: Usage, wanted: Amount) {
        let wanted = self.controls.turn.allowance.borrow().with(wanted);
        self.services
            .tell(Input::Usage { attempt_id: self.assignment.attempt_id.clone(), usage, wanted })
            .await;
    }
}
