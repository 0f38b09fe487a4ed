//! Makes, lists and revokes tokens. A caller can touch only tokens whose projects are among its own.

use remuda_common::limits::{NAME_RULE, is_name};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use tonic::Status;

use crate::access::{Caller, Role, TokenRecord, new_secret};
use crate::api::Api;
use crate::api::paging::{PageSize, page};
use crate::bad_request::{invalid, malformed};
use crate::model::{Event, EventKind};
use crate::store::{Kind, put_record};
use crate::view;

const MAX_TOKENS: usize = 10_000;
const MAX_TOKEN_PROJECTS: usize = 64;

/// Whether everything that `token` reaches is within the caller's own reach.
fn governs(caller: &Caller, token: &TokenRecord) -> bool {
    caller.record.projects.is_empty()
        || (!token.projects.is_empty() && token.projects.iter().all(|project| caller.sees(project)))
}

impl Api {
    pub(super) async fn add_token(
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
        for project in &request.projects {
            self.config.check_project(project).map_err(|problem| invalid("projects", problem))?;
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
        let _guard = self.token_changes.lock().await;
        let known = self.tokens.records();
        let namesake = known.iter().find(|token| token.name == record.name);
        if namesake.is_some_and(|token| token.is_valid(now) || !governs(caller, token)) {
            return Err(Status::already_exists(format!(
                "there is a token `{}`; revoke it, or choose another name",
                record.name
            )));
        }
        if namesake.is_none() && known.len() >= MAX_TOKENS {
            return Err(Status::resource_exhausted(format!(
                "there are {MAX_TOKENS} tokens; reuse the name of a revoked one"
            )));
        }
        let token = self.save_token(caller, record, EventKind::TokenCreated).await?;
        Ok(pb::CreateTokenResponse { token: Some(token), secret })
    }

    pub(super) fn token_page(
        &self,
        caller: &Caller,
        request: &pb::ListTokensRequest,
    ) -> pb::ListTokensResponse {
        let records = self.tokens.records();
        let visible =
            records.iter().filter(|token| token.name > request.page_token && governs(caller, token));
        let size = PageSize::USUAL.given(request.page_size);
        let uses = self.tokens.last_uses();
        let describe = |record: &TokenRecord| pb::Token {
            last_use_time: uses.get(&record.name).map(|&at| at.into()),
            ..view::token(record)
        };
        let (tokens, next_page_token) = page(visible.map(describe), size, |token| token.name.clone());
        pb::ListTokensResponse { tokens, next_page_token }
    }

    pub(super) async fn revoke(&self, caller: &Caller, name: &str) -> Result<pb::Token, Status> {
        let _guard = self.token_changes.lock().await;
        match self.tokens.records().into_iter().find(|token| token.name == name && governs(caller, token)) {
            None => Err(Status::not_found("there is no such token; `remuda token list` shows them")),
            Some(record) if record.revoked => Ok(view::token(&record)),
            Some(record) => {
                self.save_token(caller, TokenRecord { revoked: true, ..record }, EventKind::TokenRevoked)
                    .await
            }
        }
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
        self.engine.store_with_event(row, event).await?;
        let shown = view::token(&record);
        self.tokens.put(record);
        let last_use_time = self.tokens.last_uses().get(&shown.name).map(|&at| at.into());
        Ok(pb::Token { last_use_time, ..shown })
    }
}
