//! `AdminService`.

use std::time::Duration;

use remuda_common::config::Period;
use remuda_common::limits::{NAME_RULE, is_name};
use remuda_common::usage::Cap;
use remuda_common::wire;
use remuda_proto::v1 as pb;
use remuda_proto::v1::admin_service_server::AdminService;
use tonic::{Request, Response, Status};

use super::client::fits;
use super::{Api, Reply, invalid, malformed, page, page_number, page_size, to_the_end, view};
use crate::access::{Caller, Role, TokenRecord, new_secret};
use crate::model::{Day, Event, EventKind, Moment, Scope, SpendKey};
use crate::scheduler::BudgetTarget;
use crate::store::{Kind, put_record};

const PAGE: usize = 1000;
const NODE_PAGE: usize = 200;
const MAX_TOKENS: usize = 10_000;
const MAX_TOKEN_PROJECTS: usize = 64;
const DEFAULT_SPEND_WINDOW: Duration = Duration::from_hours(31 * 24);

/// Whether everything that `token` reaches is within the caller's own reach.
fn governs(caller: &Caller, token: &TokenRecord) -> bool {
    caller.record.projects.is_empty()
        || (!token.projects.is_empty() && token.projects.iter().all(|project| caller.sees(project)))
}

impl Api {
    async fn set_drained(
        &self,
        caller: &Caller,
        name: String,
        drained: bool,
    ) -> Result<Option<pb::Node>, Status> {
        caller.require_all_projects()?;
        let actor = caller.name().to_owned();
        Ok(Some(
            self.engine
                .call(move |term| {
                    term.scheduler.set_drained(&name.as_str().into(), drained, &actor).map(view::node)
                })
                .await??,
        ))
    }

    async fn budget_target(&self, caller: &Caller, scope: pb::BudgetScope) -> Result<BudgetTarget, Status> {
        let period =
            match pb::Period::try_from(scope.period).map_err(|_| invalid("scope.period", "is not known"))? {
                pb::Period::Day => Period::Day,
                pb::Period::Week => Period::Week,
                pb::Period::Month => Period::Month,
                pb::Period::Total | pb::Period::Unspecified => Period::Total,
            };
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
            project => Some(caller.project(project)?),
        };
        Ok(BudgetTarget::Shared(Scope {
            project,
            provider: Some(scope.provider).filter(|name| !name.is_empty()),
            period,
        }))
    }

    /// Stores a token with its audit event, and only then lets it take effect.
    async fn save_token(
        &self,
        caller: &Caller,
        record: TokenRecord,
        kind: EventKind,
    ) -> Result<pb::Token, Status> {
        let row = put_record(Kind::Token, &record.name, Some(&record));
        let event = Event { subject: record.name.clone(), actor: caller.name().to_owned(), ..kind.event() };
        self.engine
            .call(|term| {
                term.writes.push(row);
                term.scheduler.record(event);
            })
            .await?;
        let shown = view::token(&record);
        self.tokens.put(record);
        Ok(shown)
    }

    async fn add_token(
        &self,
        caller: &Caller,
        request: pb::CreateTokenRequest,
    ) -> Result<pb::CreateTokenResponse, Status> {
        let role = match request.role() {
            pb::Role::Viewer => Role::Viewer,
            pb::Role::Submitter => Role::Submitter,
            pb::Role::Admin => Role::Admin,
            pb::Role::Node => Role::Node,
            pb::Role::Unspecified => return Err(invalid("role", "must be viewer, submitter, admin or node")),
        };
        if !is_name(&request.name) {
            return Err(invalid("name", format!("is not valid: {NAME_RULE}")));
        }
        if request.projects.len() > MAX_TOKEN_PROJECTS
            || !request.projects.iter().all(|project| is_name(project))
        {
            return Err(invalid("projects", format!("takes up to {MAX_TOKEN_PROJECTS} names: {NAME_RULE}")));
        }
        let (now, secret) = (self.clock.now(), new_secret(self.pin.as_deref()));
        let expires = wire::positive_duration("ttl", request.ttl).map_err(malformed)?.map(|ttl| now + ttl);
        let record = TokenRecord {
            projects: request.projects,
            // A token cannot outlast the one that made it, or expiry would mean nothing for an administrator.
            expires: expires.into_iter().chain(caller.record.expires).min(),
            ..TokenRecord::new(&request.name, role, &secret, now)
        };
        if !governs(caller, &record) {
            return Err(Status::permission_denied(
                "a token cannot be for more projects than the one that makes it",
            ));
        }
        if role == Role::Node {
            // A node names accounts and nodes, which all projects share.
            caller.require_all_projects()?;
        }
        let _guard = self.names.lock("", Some(&record.name)).await;
        let known = self.tokens.records();
        if known
            .iter()
            .any(|token| token.name == record.name && (token.is_valid(now) || !governs(caller, token)))
        {
            return Err(Status::already_exists(format!(
                "there is a token `{}`; revoke it, or choose another name",
                record.name
            )));
        }
        if known.len() >= MAX_TOKENS && known.iter().all(|token| token.name != record.name) {
            return Err(Status::resource_exhausted(format!(
                "there are {MAX_TOKENS} tokens; reuse the name of a revoked one"
            )));
        }
        Ok(pb::CreateTokenResponse {
            token: Some(self.save_token(caller, record, EventKind::TokenCreated).await?),
            secret,
        })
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
        }))
    }

    async fn list_nodes(&self, request: Request<pb::ListNodesRequest>) -> Reply<pb::ListNodesResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let listed = self.engine.call(move |term| {
            let serves_caller = |node: &&crate::scheduler::Node| {
                let projects = &node.record.profile.projects;
                projects.is_empty() || projects.iter().any(|project| caller.sees(project))
            };
            let size = page_size(request.page_size, NODE_PAGE, NODE_PAGE);
            let mut nodes: Vec<_> = term
                .scheduler
                .nodes_after(&request.page_token)
                .filter(serves_caller)
                .take(size + 1)
                .map(view::node)
                .collect();
            nodes.iter_mut().for_each(|node| node.projects.retain(|project| caller.sees(project)));
            let mut used = 0;
            let size = nodes.iter().take(size).take_while(|node| fits(&mut used, *node)).count();
            page(nodes.into_iter(), size, |node| node.name.clone())
        });
        let (nodes, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListNodesResponse { nodes, next_page_token }))
    }

    async fn drain_node(&self, request: Request<pb::DrainNodeRequest>) -> Reply<pb::DrainNodeResponse> {
        Ok(Response::new(pb::DrainNodeResponse {
            node: self.set_drained(&*Caller::of(&request)?, request.into_inner().name, true).await?,
        }))
    }

    async fn resume_node(&self, request: Request<pb::ResumeNodeRequest>) -> Reply<pb::ResumeNodeResponse> {
        Ok(Response::new(pb::ResumeNodeResponse {
            node: self.set_drained(&*Caller::of(&request)?, request.into_inner().name, false).await?,
        }))
    }

    async fn list_accounts(
        &self,
        request: Request<pb::ListAccountsRequest>,
    ) -> Reply<pb::ListAccountsResponse> {
        let request = request.into_inner();
        let listed = self.engine.call(move |term| {
            let accounts = term.scheduler.accounts().filter(|(name, _)| **name > request.page_token).map(
                |(name, account)| pb::Account {
                    name: name.clone(),
                    running_attempts: account.running,
                    max_concurrent: account.limit(),
                    parked_until_time: account.parking.map(|parking| view::time(parking.until)),
                    parked_for: account.parking.map(|parking| parking.failure.into()),
                },
            );
            page(accounts, page_size(request.page_size, PAGE, PAGE), |account| account.name.clone())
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
        self.engine.call(move |term| term.scheduler.resume_account(&name, caller.name())).await??;
        Ok(Response::new(pb::ResumeAccountResponse {}))
    }

    async fn list_budgets(&self, request: Request<pb::ListBudgetsRequest>) -> Reply<pb::ListBudgetsResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let first = page_number(&request.page_token, 0)?;
        let listed = self.engine.call(move |term| {
            let visible = term
                .scheduler
                .budgets()
                .filter(|budget| budget.project.as_ref().is_none_or(|project| caller.sees(project)));
            page(visible.enumerate().skip(first), page_size(request.page_size, PAGE, PAGE), |(place, _)| {
                (place + 1).to_string()
            })
        });
        let (budgets, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListBudgetsResponse {
            budgets: budgets.into_iter().map(|(_, budget)| view::budget(budget)).collect(),
            next_page_token,
        }))
    }

    async fn set_budget(&self, request: Request<pb::SetBudgetRequest>) -> Reply<pb::SetBudgetResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let target = self.budget_target(&caller, request.scope.unwrap_or_default()).await?;
        let cap = Cap::checked("limit", request.limit).map_err(malformed)?;
        let budget =
            self.engine.call(move |term| term.scheduler.set_budget(&target, cap, caller.name())).await??;
        Ok(Response::new(pb::SetBudgetResponse { budget: Some(view::budget(budget)) }))
    }

    async fn list_ledger(&self, request: Request<pb::ListLedgerRequest>) -> Reply<pb::ListLedgerResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let (project, size) =
            (caller.project_filter(&request.project)?, page_size(request.page_size, PAGE, PAGE));
        let since = request.since_time.and_then(wire::time).map(Moment::from).unwrap_or_default();
        let mut found = self.store().ledger(&request.run_id, since, &request.page_token, size + 1).await?;
        // The token would otherwise spell out the id of another project's attempt.
        let mut entries = Vec::new();
        let mut next_page_token = String::new();
        while let Some((last, _)) = found.last().cloned() {
            let more = found.len() > size;
            let visible = found.into_iter().filter(|(_, entry)| {
                caller.sees(&entry.project) && (project.is_empty() || entry.project == project)
            });
            entries.extend(visible);
            if entries.len() > size || !more {
                (entries, next_page_token) = page(entries.into_iter(), size, |(key, _)| key.clone());
                break;
            }
            found = self.store().ledger(&request.run_id, since, &last, size + 1).await?;
        }
        Ok(Response::new(pb::ListLedgerResponse {
            entries: entries.into_iter().map(|(_, entry)| view::ledger_entry(entry)).collect(),
            next_page_token,
        }))
    }

    async fn list_spend(&self, request: Request<pb::ListSpendRequest>) -> Reply<pb::ListSpendResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let window = wire::positive_duration("window", request.window)
            .map_err(malformed)?
            .unwrap_or(DEFAULT_SPEND_WINDOW);
        let from = SpendKey { day: Day::of(self.clock.now().before(window)), ..SpendKey::default() };
        let first = page_number(&request.page_token, 0)?;
        let listed = self.engine.call(move |term| {
            let visible = term.scheduler.spend_from(from).filter(|(key, _)| caller.sees(&key.project));
            let days = visible.map(|(key, spent)| pb::DailySpend {
                day_time: Some(view::time(key.day.start())),
                project: key.project.clone(),
                provider: key.provider.clone(),
                spent: Some((*spent).into()),
            });
            page(days.enumerate().skip(first), page_size(request.page_size, PAGE, PAGE), |(place, _)| {
                (place + 1).to_string()
            })
        });
        let (days, next_page_token) = listed.await?;
        Ok(Response::new(pb::ListSpendResponse {
            days: days.into_iter().map(|(_, day)| day).collect(),
            next_page_token,
        }))
    }

    async fn create_token(&self, request: Request<pb::CreateTokenRequest>) -> Reply<pb::CreateTokenResponse> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        to_the_end(async move { api.add_token(&caller, request.into_inner()).await }).await.map(Response::new)
    }

    async fn list_tokens(&self, request: Request<pb::ListTokensRequest>) -> Reply<pb::ListTokensResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let records = self.tokens.records();
        let visible =
            records.iter().filter(|token| token.name > request.page_token && governs(&caller, token));
        let (tokens, next_page_token) =
            page(visible.map(view::token), page_size(request.page_size, PAGE, PAGE), |token| {
                token.name.clone()
            });
        Ok(Response::new(pb::ListTokensResponse { tokens, next_page_token }))
    }

    async fn revoke_token(&self, request: Request<pb::RevokeTokenRequest>) -> Reply<pb::RevokeTokenResponse> {
        let (api, caller, name) = (self.clone(), Caller::of(&request)?, request.into_inner().name);
        let revoked = to_the_end(async move {
            let _guard = api.names.lock("", Some(&name)).await;
            let found =
                api.tokens.records().into_iter().find(|token| token.name == name && governs(&caller, token));
            match found
                .ok_or_else(|| Status::not_found("there is no such token; `remuda token list` shows them"))?
            {
                record if record.revoked => Ok(view::token(&record)),
                record => {
                    api.save_token(&caller, TokenRecord { revoked: true, ..record }, EventKind::TokenRevoked)
                        .await
                }
            }
        });
        Ok(Response::new(pb::RevokeTokenResponse { token: Some(revoked.await?) }))
    }
}
