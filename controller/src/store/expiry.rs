//! Finding the rows that retention may remove.

use super::sql::{Statement, sql};
use super::{Store, StoreError};
use crate::model::{Moment, RunId};

impl Store {
    /// Statements that remove some of what was last needed before `cutoff`; none when nothing is left.
    /// Events after `delivered` stay, for a webhook has yet to get them. The ledger always stays.
    pub(crate) async fn expired(&self, cutoff: Moment, delivered: u64) -> Result<Vec<Statement>, StoreError> {
        const RUNS_AT_ONCE: u64 = 50;
        const EVENTS_AT_ONCE: u64 = 5000;
        let mut out = Vec::new();
        let old_runs = "SELECT run FROM run_states WHERE closed_at > 0 AND closed_at < $1 LIMIT $2";
        for row in self.query(sql!(old_runs, cutoff.0, RUNS_AT_ONCE)).await? {
            let id = RunId::from(row.text(0)?);
            let deletions = [
                "DELETE FROM runs WHERE id = $1",
                "DELETE FROM run_states WHERE run = $1",
                "DELETE FROM run_parts WHERE run = $1",
                "DELETE FROM sessions WHERE run = $1",
                "DELETE FROM blob_uses WHERE run = $1",
            ];
            out.extend(deletions.map(|deletion| sql!(deletion, &*id)));
        }
        // The newest event stays too, since the next leader counts on from it.
        let removable = delivered.min(self.last_sequence().await?.saturating_sub(1));
        let old_events = "SELECT sequence FROM events WHERE sequence <= $1 AND at < $2
                          AND NOT EXISTS (SELECT 1 FROM runs WHERE id = events.run)
                          ORDER BY sequence LIMIT $3";
        for row in self.query(sql!(old_events, removable, cutoff.0, EVENTS_AT_ONCE)).await? {
            out.push(sql!("DELETE FROM events WHERE sequence = $1", row.number(0)?));
        }
        Ok(out)
    }
}
