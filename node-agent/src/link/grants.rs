//! One attempt's allowance, which never exceeds what the controller has reserved.

use remuda_common::usage::{Cap, Usage};
use remuda_proto::v1 as pb;

use crate::spend::{Answer, Demand};

pub(super) struct Allowance {
    held: Cap,
    wanted: Cap,
    latest: Option<pb::UsageUpdate>,
    /// A grant for an earlier update may name money that has since been given back.
    oldest_valid_grant: u64,
    /// The revision of the gateway's demand, if `latest` came from one.
    revision: Option<u64>,
}

impl Allowance {
    pub(super) fn of(assignment: &pb::Assignment) -> Self {
        let held = match &assignment.work {
            Some(pb::assignment::Work::Turn(turn)) => turn.allowance.into(),
            _ => Cap::NONE,
        };
        Self { held, wanted: held, latest: None, oldest_valid_grant: 0, revision: None }
    }

    pub(super) fn latest(&self) -> Option<&pb::UsageUpdate> {
        self.latest.as_ref()
    }

    fn sequence(&self) -> u64 {
        self.latest.as_ref().map_or(0, |update| update.sequence)
    }

    /// The lower allowance, if this is a release, and the update to send once that is in force.
    pub(super) fn update(
        &mut self,
        attempt_id: &str,
        usage: &Usage,
        wanted: Cap,
    ) -> (Option<Cap>, pb::UsageUpdate) {
        let sequence = self.sequence() + 1;
        let wanted = self.in_own_units(wanted);
        if !wanted.covers(self.wanted.amount().max(self.held.amount())) {
            self.oldest_valid_grant = sequence;
        }
        self.wanted = wanted;
        let update = pb::UsageUpdate {
            attempt_id: attempt_id.to_owned(),
            sequence,
            usage: Some(usage.into()),
            wanted: wanted.is_set().then(|| wanted.into()),
            needed: None,
        };
        self.latest = Some(update.clone());
        self.revision = None;
        (self.hold(self.held.tightest(wanted)), update)
    }

    /// The update that passes on a gateway's demand.
    pub(super) fn demand(&mut self, attempt_id: &str, demand: &Demand) -> pb::UsageUpdate {
        let (_, mut update) = self.update(attempt_id, &demand.usage, self.held.with(demand.wanted));
        update.needed = Some(demand.needed.into());
        self.latest = Some(update.clone());
        self.revision = Some(demand.revision);
        update
    }

    /// The grant as an answer to the gateway, if it is for the gateway's latest demand.
    pub(super) fn answer(&self, grant: &pb::Grant) -> Option<Answer> {
        if grant.sequence != self.sequence() {
            return None;
        }
        let allowance = self.in_own_units(grant.allowance.into());
        Some(Answer { revision: self.revision?, allowance, more_may_come: grant.more_may_come })
    }

    /// The new allowance, if the grant changes it.
    pub(super) fn grant(&mut self, grant: &pb::Grant) -> Option<Cap> {
        if !(self.oldest_valid_grant..=self.sequence()).contains(&grant.sequence) {
            return None;
        }
        self.oldest_valid_grant = grant.sequence;
        self.hold(self.in_own_units(grant.allowance.into()))
    }

    /// `cap` in the assignment's units, with what is held for any that it leaves out.
    fn in_own_units(&self, cap: Cap) -> Cap {
        Cap {
            usd: self.held.usd.map(|held| cap.usd.unwrap_or(held)),
            tokens: self.held.tokens.map(|held| cap.tokens.unwrap_or(held)),
        }
    }

    fn hold(&mut self, cap: Cap) -> Option<Cap> {
        let has_changed = self.held != cap;
        self.held = cap;
        has_changed.then_some(cap)
    }
}
