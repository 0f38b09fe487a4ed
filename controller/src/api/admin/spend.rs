//! Reads which budget a request names, and pages through the ledger and the daily spend.

use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::Period;
use remuda_common::limits::{NAME_RULE, is_name};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use tonic::Status;

use crate::access::{Caller, Role};
use crate::api::Api;
use crate::api::paging::{PageSize, page, page_from, page_number};
use crate::bad_request::{invalid, malformed};
use crate::model::{BudgetTarget, Day, Moment, Scope, SpendKey};
use crate::view;

const DEFAULT_SPEND_WINDOW: Duration = Duration::from_hours(31 * 24);

impl Api {
    /// The budget that `scope` names, if the caller may set it.
    pub(super) async fn budget_target(
        &self,
        caller: &Caller,
        scope: pb::BudgetScope,
    ) -> Result<BudgetTarget, Status> {
        let period = match pb::Period::try_from(scope.period) {
            Ok(pb::Period::Day) => Period::Day,
            Ok(pb::Period::Week) => Period::Week,
            Ok(pb::Period::Month) => Period::Month,
            Ok(pb::Period::Total | pb::Period::Unspecified) => Period::Total,
            Err(_) => return Err(invalid("scope.period", "is not known")),
        };
        if !scope.batch.is_empty() {
            if period != Period::Total || [&scope.provider, &scope.run_id, &scope.step_id] != [""; 3] {
                return Err(invalid("scope", "of a batch takes only a project"));
            }
            return self.batch_key(caller, &scope.project, scope.batch).map(BudgetTarget::Batch);
        }
        if !scope.run_id.is_empty() {
            if period != Period::Total || !scope.provider.is_empty() {
                return Err(invalid("scope", "of a run takes no provider and no period"));
            }
            let run = self.visible_run(caller, &scope.run_id).await?.spec.id;
            return Ok(if scope.step_id.is_empty() {
                BudgetTarget::Run(run)
            } else {
                BudgetTarget::Step(run, scope.step_id)
            });
        }
        if !scope.step_id.is_empty() {
            return Err(invalid("scope.run_id", "is needed with a step"));
        }
        if !scope.provider.is_empty() && !is_name(&scope.provider) {
            return Err(invalid("scope.provider", format!("is not valid: {NAME_RULE}")));
        }
        caller.require(Role::Admin)?;
        let project = match scope.project.as_str() {
            "" => caller.require_all_projects().map(|()| None)?,
            project => Some(self.declared_project(caller, project)?),
        };
        Ok(BudgetTarget::Shared(Scope {
            project,
            provider: Some(scope.provider).filter(|name| !name.is_empty()),
            period,
        }))
    }

    pub(super) async fn ledger_page(
        &self,
        caller: &Caller,
        request: pb::ListLedgerRequest,
    ) -> Result<pb::ListLedgerResponse, Status> {
        let project = caller.project_filter(&request.project)?;
        let is_wanted = |own: &str| caller.sees(own) && (project.is_empty() || own == project);
        let size = PageSize::USUAL.given(request.page_size);
        let since = request.since_time.and_then(wire::time).map(Moment::from).unwrap_or_default();
        // It reads on until the page is full, or the token would spell out another project's attempt.
        let mut entries = Vec::new();
        let mut after = request.page_token;
        while entries.len() <= size {
            let found = self.store.ledger(&request.run_id, since, &after, size + 1).await?;
            let next = found.get(size).map(|(key, _)| key.clone());
            entries.extend(found.into_iter().filter(|(_, entry)| is_wanted(&entry.project)));
            let Some(next) = next else { break };
            after = next;
        }
        let (entries, next_page_token) = page(entries, size, |(key, _)| key.clone());
        let entries = entries.into_iter().map(|(_, entry)| view::ledger_entry(entry)).collect();
        Ok(pb::ListLedgerResponse { entries, next_page_token })
    }

    pub(super) async fn spend_page(
        &self,
        caller: Arc<Caller>,
        request: pb::ListSpendRequest,
    ) -> Result<pb::ListSpendResponse, Status> {
        let window = wire::positive_duration("window", request.window).map_err(malformed)?;
        let since = self.clock.now().before(window.unwrap_or(DEFAULT_SPEND_WINDOW));
        let from = SpendKey { day: Day::of(since), ..SpendKey::default() };
        let first = page_number(&request.page_token, 0)?;
        let listed = self.engine.read(move |scheduler| {
            let visible = scheduler.spend_from(from).filter(|(key, _)| caller.sees(&key.project));
            let days = visible.map(|(key, &spent)| view::daily_spend(key, spent));
            page_from(days, first, PageSize::USUAL.given(request.page_size))
        });
        let (days, next_page_token) = listed.await?;
        Ok(pb::ListSpendResponse { days, next_page_token })
    }
}
