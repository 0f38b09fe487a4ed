//! Who may call what: tokens, roles, projects, and the guard in front of every RPC.

mod guard;
mod runs;
mod tls;
mod tokens;

use std::sync::Arc;

use remuda_common::limits::{NAME_RULE, is_name};
use serde::{Deserialize, Serialize};
use tonic::{Request, Status};

pub(crate) use self::guard::{Guard, GuardLayer};
pub(crate) use self::runs::LookupError;
pub use self::tls::TlsOptions;
pub(crate) use self::tls::{Authority, Certificates};
pub(crate) use self::tokens::{Caller, TokenRecord, Tokens, new_secret};
use crate::bad_request::invalid;

pub(crate) const DEFAULT_PROJECT: &str = "default";

/// A token's role. A submitter may do all that a viewer may, and an admin all that a submitter may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Viewer,
    Submitter,
    Admin,
    Node,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Submitter => "submitter",
            Self::Admin => "admin",
            Self::Node => "node",
        }
    }
}

/// What an RPC asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    Public,
    AnyToken,
    AtLeast(Role),
    Node,
}

impl Access {
    /// `None` for anything not listed, so that a new RPC is closed until someone decides.
    fn of(path: &str) -> Option<Self> {
        Some(match path.strip_prefix('/')?.split_once('/')? {
            (
                "grpc.health.v1.Health"
                | "grpc.reflection.v1.ServerReflection"
                | "grpc.reflection.v1alpha.ServerReflection",
                _,
            ) => Self::Public,
            (
                "remuda.v1.NodeService",
                "Link" | "ReadAttemptBlob" | "WriteAttemptBlob" | "ListAttemptHistory" | "SaveCheckpoint",
            ) => Self::Node,
            (
                "remuda.v1.ClientService",
                "GetRun" | "ListRuns" | "ListSteps" | "WatchRun" | "StreamEvents" | "GetReport",
            )
            | (
                "remuda.v1.AdminService",
                "ListNodes" | "ListAccounts" | "ListBudgets" | "ListLedger" | "ListSpend",
            )
            | (
                "remuda.v1.OverviewService",
                "WatchChanges" | "GetOverview" | "ListConcerns" | "GetStep" | "GetGraph" | "SummarizeSpend",
            ) => Self::AtLeast(Role::Viewer),
            (
                "remuda.v1.ClientService",
                "SubmitRun" | "ParsePlan" | "CancelRun" | "PauseRun" | "ResumeRun" | "ApproveStep"
                | "RetryStep" | "SkipStep" | "GetDraft" | "ListHistory" | "ReadTranscript" | "ReadBlob"
                | "CancelBatch" | "ListBaseBundles" | "WriteBlob" | "StopStep" | "TellStep" | "AnswerStep"
                | "ReadActivity" | "ReadDiff",
            )
            | ("remuda.v1.AdminService", "SetBudget") => Self::AtLeast(Role::Submitter),
            (
                "remuda.v1.AdminService",
                "DrainNode" | "ResumeNode" | "CleanNode" | "ResumeAccount" | "CreateToken" | "ListTokens"
                | "RevokeToken",
            ) => Self::AtLeast(Role::Admin),
            ("remuda.v1.AdminService", "GetServerInfo") => Self::AnyToken,
            _ => return None,
        })
    }
}

impl Caller {
    pub(crate) fn of<T>(request: &Request<T>) -> Result<Arc<Self>, Status> {
        request
            .extensions()
            .get::<Arc<Self>>()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("the call passed no guard"))
    }

    pub(crate) fn name(&self) -> &str {
        &self.record.name
    }

    pub(crate) fn require(&self, role: Role) -> Result<(), Status> {
        let own = self.record.role;
        if self.unrestricted || own == role || (own != Role::Node && role != Role::Node && own > role) {
            return Ok(());
        }
        let (own, role) = (own.name(), role.name());
        Err(Status::permission_denied(format!(
            "this needs the `{role}` role, and token `{}` has `{own}`",
            self.name()
        )))
    }

    /// For whatever reaches beyond one project.
    pub(crate) fn require_all_projects(&self) -> Result<(), Status> {
        if self.record.projects.is_empty() {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "this needs a token for all projects, and `{}` is for some",
            self.name()
        )))
    }

    /// Whether it may see what agents and checks printed.
    pub(crate) fn reads_content(&self) -> bool {
        self.require(Role::Submitter).is_ok()
    }

    pub(crate) fn sees(&self, project: &str) -> bool {
        self.record.projects.is_empty() || self.record.projects.iter().any(|own| own == project)
    }

    pub(crate) fn default_project(&self) -> &str {
        match &self.record.projects[..] {
            [only] => only,
            _ => DEFAULT_PROJECT,
        }
    }

    /// The project that a request means, if the caller may use it.
    pub(crate) fn project(&self, requested: &str) -> Result<String, Status> {
        let project = if requested.is_empty() { self.default_project() } else { requested };
        if !is_name(project) {
            return Err(invalid("project", format!("is not valid: {NAME_RULE}")));
        }
        if !self.sees(project) {
            let own = self.record.projects.join(", ");
            return Err(Status::permission_denied(format!(
                "token `{}` is not for project `{project}`; use --project with: {own}",
                self.name()
            )));
        }
        Ok(project.to_owned())
    }

    /// As [`Self::project`], for a filter in which empty means every project that the caller sees.
    pub(crate) fn project_filter(&self, requested: &str) -> Result<String, Status> {
        if requested.is_empty() && self.record.projects.len() != 1 {
            Ok(String::new())
        } else {
            self.project(requested)
        }
    }
}
