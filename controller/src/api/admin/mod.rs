//! Handles `AdminService`: nodes, accounts, budgets, spend and tokens.

mod spend;
mod tokens;

use std::collections::BTreeSet;

use remuda_common::usage::Cap;
use remuda_common::wire::{SANDBOX, STEERING, SYSTEMS, TEAMS};
use remuda_proto::v1 as pb;
use remuda_proto::v1::admin_service_server::AdminService;
use tonic::{Request, Response, Status};

use super::paging::{PageBytes, PageSize, page, page_from, page_number};
use super::{Api, Reply, run_to_completion};
use crate::access::Caller;
use crate::bad_request::{invalid, malformed};
use crate::model::BudgetTarget;
use crate::overview::budgets::Budgets;
use crate::overview::fleet;
use crate::scheduler::Scheduler;
use crate::view;

impl Api {
    async fn set_drained(&self, caller: &Caller, name: String, drained: bool) -> Result<pb::Node, Status> {
        caller.require_all_projects()?;
        let actor = caller.name().to_owned();
        let node = self.engine.command(move |scheduler| {
            scheduler.set_drained(&name.as_str().into(), drained, &actor).map(view::node)
        });
        Ok(node.await??)
    }
}

#[tonic::async_trait]
impl AdminService for Api {
    async fn get_server_info(
        &self,
        request: Request<pb::GetServerInfoRequest>,
    ) -> Reply<pb::GetServerInfoResponse> {
        let caller = Caller::of(&request)?;
        Ok(Response::new(pb::GetServerInfoResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            caller: Some(view::token(&caller.record)),
            default_project: caller.default_project().to_owned(),
            capabilities: [SANDBOX, STEERING, "overview", TEAMS, SYSTEMS].map(str::to_owned).into(),
            local: self.is_local,
        }))
    }

    async fn list_nodes(&self, request: Request<pb::ListNodesRequest>) -> Reply<pb::ListNodesResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let listed = self.engine.read(move |scheduler| {
            let sees = |project: &str| caller.sees(project);
            let size = PageSize::NODES.given(request.page_size);
            let visible =
                scheduler.nodes_after(&request.page_token).filter(|node| fleet::is_visible(node, &sees));
            let nodes: Vec<_> =
                visible.take(size + 1).map(|node| fleet::node(scheduler, node, &sees)).collect();
            let mut bytes = PageBytes::default();
            let size = nodes.iter().take(size).take_while(|&node| bytes.admit(node)).count();
            page(nodes, size, |node| node.name.clone())
        });
        let (nodes, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListNodesResponse { nodes, next_page_token }))
    }

    async fn drain_node(&self, request: Request<pb::DrainNodeRequest>) -> Reply<pb::DrainNodeResponse> {
        let (caller, name) = (Caller::of(&request)?, request.into_inner().name);
        let node = self.set_drained(&caller, name, true).await?;
        Ok(Response::new(pb::DrainNodeResponse { node: Some(node) }))
    }

    async fn resume_node(&self, request: Request<pb::ResumeNodeRequest>) -> Reply<pb::ResumeNodeResponse> {
        let (caller, name) = (Caller::of(&request)?, request.into_inner().name);
        let node = self.set_drained(&caller, name, false).await?;
        Ok(Response::new(pb::ResumeNodeResponse { node: Some(node) }))
    }

    async fn clean_node(&self, request: Request<pb::CleanNodeRequest>) -> Reply<pb::CleanNodeResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        caller.require_all_projects()?;
        let name = request.name.clone();
        let inquiry = self.engine.read(move |scheduler| {
            scheduler.node(&name)?;
            let keys: BTreeSet<_> =
                scheduler.live_runs().filter_map(|run| Some(&run.spec.git()?.key)).collect();
            Some(pb::CleanInquiry {
                remove: request.remove,
                open_run_ids: scheduler.live_runs().map(|run| run.spec.id.to_string()).collect(),
                open_repository_keys: keys.into_iter().cloned().collect(),
            })
        });
        let inquiry = inquiry
            .await?
            .ok_or_else(|| Status::not_found("there is no such node; `remuda nodes` lists them"))?;
        let reply = self.inquire(&request.name.as_str().into(), pb::inquiry::Subject::Clean(inquiry)).await?;
        Ok(Response::new(pb::CleanNodeResponse { leftovers: reply.leftovers }))
    }

    async fn list_accounts(
        &self,
        request: Request<pb::ListAccountsRequest>,
    ) -> Reply<pb::ListAccountsResponse> {
        let request = request.into_inner();
        let listed = self.engine.read(move |scheduler| {
            let after = scheduler.accounts().filter(|(name, _)| **name > request.page_token);
            let ready = scheduler.accounts_with_ready_node();
            let accounts =
                after.map(|(name, account)| view::account(name, account, ready.contains(name.as_str())));
            page(accounts, PageSize::USUAL.given(request.page_size), |account| account.name.clone())
        });
        let (accounts, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListAccountsResponse { accounts, next_page_token }))
    }

    async fn resume_account(
        &self,
        request: Request<pb::ResumeAccountRequest>,
    ) -> Reply<pb::ResumeAccountResponse> {
        let (caller, name) = (Caller::of(&request)?, request.into_inner().name);
        caller.require_all_projects()?;
        self.engine.command(move |scheduler| scheduler.resume_account(&name, caller.name())).await??;
        Ok(Response::new(pb::ResumeAccountResponse {}))
    }

    async fn list_budgets(&self, request: Request<pb::ListBudgetsRequest>) -> Reply<pb::ListBudgetsResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let first = page_number(&request.page_token, 0)?;
        let listed = self.engine.read(move |scheduler| {
            let sees = |project: &str| caller.sees(project);
            let budgets = Budgets::new(scheduler, &sees);
            let (page, next) = page_from(budgets.visible(), first, PageSize::USUAL.given(request.page_size));
            let caps = request.detailed.then(|| scheduler.caps());
            let describe = |budget| match &caps {
                Some(caps) => budgets.describe_in_detail(budget, caps),
                None => budgets.describe(budget),
            };
            (page.into_iter().map(describe).collect(), next)
        });
        let (budgets, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListBudgetsResponse { budgets, next_page_token }))
    }

    async fn set_budget(&self, request: Request<pb::SetBudgetRequest>) -> Reply<pb::SetBudgetResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let target = self.budget_target(&caller, request.scope.unwrap_or_default()).await?;
        let cap = Cap::checked("limit", request.limit).map_err(malformed)?;
        if request.hard.is_some() && matches!(target, BudgetTarget::Step(..)) {
            return Err(invalid("hard", "is not for one step; set it on the run's budget"));
        }
        let set = move |scheduler: &mut Scheduler| {
            scheduler.set_budget_and_hardness(&target, cap, request.hard, caller.name())
        };
        let budget = self.engine.command(set).await??;
        Ok(Response::new(pb::SetBudgetResponse { budget: Some(view::budget(budget)) }))
    }

    async fn list_ledger(&self, request: Request<pb::ListLedgerRequest>) -> Reply<pb::ListLedgerResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        self.ledger_page(&caller, request).await.map(Response::new)
    }

    async fn list_spend(&self, request: Request<pb::ListSpendRequest>) -> Reply<pb::ListSpendResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        self.spend_page(caller, request).await.map(Response::new)
    }

    async fn create_token(&self, request: Request<pb::CreateTokenRequest>) -> Reply<pb::CreateTokenResponse> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        run_to_completion(async move { api.add_token(&caller, request.into_inner()).await })
            .await
            .map(Response::new)
    }

    async fn list_tokens(&self, request: Request<pb::ListTokensRequest>) -> Reply<pb::ListTokensResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        Ok(Response::new(self.token_page(&caller, &request)))
    }

    async fn revoke_token(&self, request: Request<pb::RevokeTokenRequest>) -> Reply<pb::RevokeTokenResponse> {
        let (api, caller, name) = (self.clone(), Caller::of(&request)?, request.into_inner().name);
        let revoked = run_to_completion(async move { api.revoke(&caller, &name).await });
        Ok(Response::new(pb::RevokeTokenResponse { token: Some(revoked.await?) }))
    }
}
