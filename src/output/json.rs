//! The JSON that `--json` prints. Keys may be added; none may change.

use remuda_common::binding::{Metering, Offer};
use remuda_common::failure::Failure;
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Tokens, Usage};
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use super::{short_name, time};

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn dollars(micros: i64) -> f64 {
    Usd::from_wire(micros).unwrap_or_default().dollars()
}

pub(crate) fn check(check: &pb::Check) -> String {
    match &check.condition {
        Some(pb::check::Condition::Command(command)) => command.clone(),
        Some(pb::check::Condition::File(path)) => {
            format!("test -e {}", shlex::try_quote(path).unwrap_or_default())
        }
        None => String::new(),
    }
}

pub(crate) fn warnings(warnings: &[pb::Warning]) -> Value {
    let warning = |warning: &pb::Warning| {
        let line = (warning.line > 0).then_some(warning.line);
        json!({"line": line, "message": warning.message})
    };
    warnings.iter().map(warning).collect()
}

/// A run without its steps.
pub(crate) fn run(run: &pb::Run) -> Value {
    let review =
        (run.review_outcome != 0).then(|| short_name(run.review_outcome().as_str_name(), "REVIEW_OUTCOME_"));
    json!({
        "run_id": run.id,
        "state": short_name(run.state().as_str_name(), "RUN_STATE_"),
        "reason": given(&run.reason),
        "project": run.project,
        "title": run.title,
        "branch": given(&run.branch),
        "base": given(&run.base),
        "head": given(&run.head),
        "base_branch": given(&run.base_branch),
        "cost_usd": Amount::from(run.spent).usd.dollars(),
        "estimated_usd": Amount::from(run.estimated).usd.dollars(),
        "cost_incomplete": run.cost_incomplete,
        "created_at": time(run.create_time),
        "ended_at": time(run.end_time),
        "sandbox": run.sandbox,
        "system": given(&run.system),
        "previous_run_id": given(&run.previous_run_id),
        "review": review,
        "metadata": run.metadata,
        "batch": given(&run.batch),
        "warnings": warnings(&run.warnings),
    })
}

pub(crate) fn step(step: &pb::Step, output: Option<String>) -> Value {
    let tests = step.changed_files.iter().filter(|change| change.existing_test);
    json!({
        "id": step.id,
        "title": step.title,
        "kind": short_name(step.kind().as_str_name(), "STEP_KIND_"),
        "state": short_name(step.state().as_str_name(), "STEP_STATE_"),
        "verified": step.verified,
        "reason": given(&step.reason),
        "output": output,
        "last_reply": given(&step.last_reply),
        "question": given(&step.question),
        "session_id": given(&step.session_id),
        "commit": given(&step.commit),
        "saved_commit": step.saved_work.as_ref().map(|saved| &saved.tip),
        "waiting": step.wait.as_ref().map(|wait| json!({
            "reason": short_name(wait.reason().as_str_name(), "WAIT_REASON_"),
            "detail": wait.detail,
            "until": time(wait.end_time),
        })),
        "changed_files": step.changed_files.iter().map(file_change).collect::<Value>(),
        "changed_file_count": step.changed_file_count,
        "changed_tests": tests.map(|change| change.path.as_str()).collect::<Value>(),
        "notes": notes(&step.notes),
        "attempts": step.attempts.iter().map(attempt).collect::<Value>(),
    })
}

fn file_change(change: &pb::FileChange) -> Value {
    json!({"path": change.path, "change": change_kind(change), "existing_test": change.existing_test})
}

pub(crate) fn change_kind(change: &pb::FileChange) -> String {
    short_name(change.kind().as_str_name(), "FILE_CHANGE_KIND_")
}

fn notes(notes: &[pb::Note]) -> Value {
    notes
        .iter()
        .map(|note| json!({"kind": note.kind, "subject": note.subject, "message": note.message}))
        .collect()
}

fn attempt(attempt: &pb::Attempt) -> Value {
    let failure = attempt.failure.as_ref().map(Failure::from);
    let causes = failure.iter().flat_map(|failure| failure.causes.iter());
    let usage = Usage::from(attempt.usage.as_ref());
    json!({
        "id": attempt.id,
        "node": attempt.node,
        "provider": given(&attempt.provider),
        "model": given(&attempt.model),
        "started_at": time(attempt.start_time),
        "ended_at": time(attempt.end_time),
        "failure_category": failure.map(|failure| failure.category.name()),
        "failure_causes": causes.map(|cause| cause.name()).collect::<Value>(),
        "failure_summary": attempt.failure.as_ref().map(|failure| &failure.summary),
        "failure_hint": attempt.failure.as_ref().map(|failure| &failure.hint),
        "failed_check": attempt.failed_check.as_ref().map(check),
        "conflicting_files": attempt.conflicting_files,
        "notes": notes(&attempt.notes),
        "permission_denials": attempt.permission_denials,
        "refused_connections": attempt.refused_connections,
        "retry_at": time(attempt.retry_time),
        "cost_usd": attempt.cost_usd_micros.map(dollars),
        "estimated_usd": usage.estimate.usd.dollars(),
        "usage": tokens(usage.tokens()),
    })
}

fn tokens(tokens: Tokens) -> Value {
    json!({
        "input_tokens": tokens.input,
        "cache_read_tokens": tokens.cache_read,
        "cache_write_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
    })
}

/// How firm a cap is on a binding's own model. `None` for a binding that no cap applies to.
pub(crate) fn cap(offer: &pb::Offer) -> Option<&'static str> {
    let offer = Offer::try_from(offer.clone()).ok()?;
    if offer.metering.is_free() || offer.metering == Metering::None {
        return None;
    }
    Some(if offer.has_hard_cap(offer.settings.resolved_model()) { "hard" } else { "estimated" })
}

pub(crate) fn node(node: &pb::Node) -> Value {
    json!({
        "name": node.name,
        "state": short_name(node.state().as_str_name(), "NODE_STATE_"),
        "reason": node.unavailable.as_ref().map(|failure| &failure.summary),
        "slots": node.slots,
        "running": node.running_attempts,
        "labels": node.labels,
        "projects": node.projects,
        "bindings": node.offers.iter().map(|offer| json!({
            "name": offer.name,
            "version": offer.version,
            "cap": cap(offer),
            "signed_out": node.signed_out.contains(&offer.name),
            "account": offer.account.as_ref().unwrap_or(&offer.name),
            "sidelined": node.sidelined.get(&offer.name).map(|failure| &failure.summary),
        })).collect::<Value>(),
        "system": given(&node.system),
        "containment": node.containment,
        "version": node.version,
        "token": given(&node.token),
        "last_seen_at": time(node.last_seen_time),
    })
}

pub(crate) fn account(account: &pb::Account) -> Value {
    let parked_for = account.parked_for.as_ref().and_then(|failure| Failure::from(failure).cause());
    json!({
        "name": account.name,
        "running": account.running_attempts,
        "max_concurrent": account.max_concurrent,
        "parked_until": time(account.parked_until_time),
        "parked_for": parked_for.map(|cause| cause.name()),
    })
}

pub(crate) fn budget(budget: &pb::Budget) -> Value {
    let (scope, limit) = (budget.scope.clone().unwrap_or_default(), Cap::from(budget.limit));
    let (spent, reserved) = (Amount::from(budget.spent), Amount::from(budget.reserved));
    json!({
        "project": given(&scope.project),
        "provider": given(&scope.provider),
        "batch": given(&scope.batch),
        "run_id": given(&scope.run_id),
        "step_id": given(&scope.step_id),
        "period": period(&scope),
        "usd": limit.usd.map(|usd| usd.dollars()),
        "tokens": limit.tokens,
        "hard": budget.hard,
        "spent_usd": spent.usd.dollars(),
        "spent_tokens": spent.tokens,
        "reserved_usd": reserved.usd.dollars(),
        "reserved_tokens": reserved.tokens,
        "resets_at": time(budget.reset_time),
    })
}

pub(crate) fn period(scope: &pb::BudgetScope) -> String {
    short_name(scope.period().as_str_name(), "PERIOD_").replace("unspecified", "total")
}

pub(crate) fn token(token: &pb::Token) -> Value {
    json!({
        "name": token.name,
        "role": short_name(token.role().as_str_name(), "ROLE_"),
        "projects": token.projects,
        "created_at": time(token.create_time),
        "expires_at": time(token.expire_time),
        "revoked": token.revoked,
        "last_used_at": time(token.last_use_time),
    })
}
