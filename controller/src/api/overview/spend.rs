//! Adds up the spend of the last days, without reading the whole ledger for each call.

use std::collections::BTreeSet;

use remuda_proto::v1 as pb;
use tonic::Status;

use crate::access::Caller;
use crate::api::Api;
use crate::model::{Day, LedgerEntry, Moment};
use crate::overview::spend::Sums;

const MAX_DAYS: u32 = 31;
const ENTRIES_AT_ONCE: usize = 1000;

/// The sums of the ledger's older part, which can no longer change. The ledger is in the order in which
/// attempts started, so that part ends at the oldest attempt on which a node may still report.
#[derive(Default)]
pub(in crate::api) struct SettledSpend {
    sums: Sums,
    /// The key of the last entry in `sums`.
    last_key: String,
}

impl Api {
    pub(super) async fn sum_spend(
        &self,
        caller: &Caller,
        days: u32,
    ) -> Result<pb::SummarizeSpendResponse, Status> {
        let mut settled = self.settled_spend.lock().await;
        let live =
            self.engine.read(|scheduler| (scheduler.now(), scheduler.unsettled_charges(), scheduler.caps()));
        let (now, unsettled, caps) = live.await?;
        let first_of = |days: u32| Day(Day::of(now).0.saturating_sub(u64::from(days) - 1));
        settled.sums.forget_before(first_of(MAX_DAYS));

        let settled_until = unsettled.iter().map(|entry| entry.started).min().unwrap_or(now);
        let mut sums =
            self.read_ledger(&mut settled, first_of(MAX_DAYS).start(), settled_until, &unsettled).await?;
        unsettled.iter().for_each(|entry| sums.add(entry));
        sums.include(&settled.sums);

        let first = first_of(if days == 0 { MAX_DAYS } else { days.min(MAX_DAYS) });
        Ok(pb::SummarizeSpendResponse {
            caps: caps.into_iter().map(|(provider, hard)| pb::ProviderCap { provider, hard }).collect(),
            ..sums.summarize(first, Day::of(now), &|project| caller.sees(project))
        })
    }

    /// Adds the entries from before `settled_until` to `settled`, and returns the sums of the later ones.
    async fn read_ledger(
        &self,
        settled: &mut SettledSpend,
        since: Moment,
        settled_until: Moment,
        unsettled: &[LedgerEntry],
    ) -> Result<Sums, Status> {
        // One of these may have reached the ledger meanwhile, and must not count twice.
        let unsettled: BTreeSet<_> = unsettled.iter().map(|entry| &entry.attempt).collect();
        let mut recent = Sums::default();
        let mut after = settled.last_key.clone();
        loop {
            let entries = self.store.ledger("", since, &after, ENTRIES_AT_ONCE).await?;
            let is_last_page = entries.len() < ENTRIES_AT_ONCE;
            for (key, entry) in entries {
                if entry.started < settled_until {
                    settled.sums.add(&entry);
                    settled.last_key.clone_from(&key);
                } else if !unsettled.contains(&entry.attempt) {
                    recent.add(&entry);
                }
                after = key;
            }
            if is_last_page {
                return Ok(recent);
            }
        }
    }
}
