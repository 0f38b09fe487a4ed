//! Turning the scheduler's batches into statements.

use std::collections::BTreeSet;

use prost::Message;
use remuda_proto::v1 as pb;
use serde::Serialize;

use super::sql::{Statement, Value, json, sql};
use crate::model::Moment;
use crate::scheduler::{Batch, Records, RunRows};

/// The kinds of row in `records`.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Node,
    Parking,
    Budget,
    Batch,
    Spend,
    Token,
    TokenUse,
    Authority,
    WebhookCursor,
    Probe,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Parking => "parking",
            Self::Budget => "budget",
            Self::Batch => "batch",
            Self::Spend => "spend",
            Self::Token => "token",
            Self::TokenUse => "token_use",
            Self::Authority => "authority",
            Self::WebhookCursor => "webhook_cursor",
            Self::Probe => "probe",
        }
    }
}

// The kinds of row in `run_parts`.
pub(super) const STEP_SPEC: &str = "step_spec";
pub(super) const STEP: &str = "step";
pub(super) const ATTEMPT: &str = "attempt";
pub(super) const LANDING: &str = "landing";

/// Writes a record, or with no body deletes it.
pub(crate) fn put_record(kind: Kind, key: &impl Serialize, body: Option<&impl Serialize>) -> Statement {
    match body {
        Some(body) => sql!(
            "INSERT INTO records VALUES ($1, $2, $3)
             ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body",
            kind.name(),
            json(key),
            json(body)
        ),
        None => sql!("DELETE FROM records WHERE kind = $1 AND key = $2", kind.name(), json(key)),
    }
}

pub(crate) fn statements_for(batch: &Batch, now: Moment) -> Vec<Statement> {
    let mut out = Vec::new();
    batch.runs.iter().for_each(|rows| write_run(&mut out, rows, batch, now));
    let Records { nodes, parkings, budgets, batches, spend } = &batch.records;
    out.extend(nodes.iter().map(|(key, body)| put_record(Kind::Node, key, body.as_ref())));
    out.extend(parkings.iter().map(|(key, body)| put_record(Kind::Parking, key, body.as_ref())));
    out.extend(budgets.iter().map(|(key, body)| put_record(Kind::Budget, key, body.as_ref())));
    out.extend(batches.iter().map(|(key, body)| put_record(Kind::Batch, key, body.as_ref())));
    out.extend(spend.iter().map(|(key, body)| put_record(Kind::Spend, key, body.as_ref())));
    out.extend(batch.events.iter().map(|event| {
        let run = event.run.as_deref().unwrap_or_default();
        let body = Value::Bytes(pb::Event::from(event).encode_to_vec());
        sql!("INSERT INTO events VALUES ($1, $2, $3, $4)", event.sequence, event.at.0, run, body)
    }));
    out
}

pub(super) fn ledger_key(started: Moment, attempt: &str) -> String {
    format!("{:015}{attempt}", started.0)
}

fn write_run(out: &mut Vec<Statement>, rows: &RunRows, batch: &Batch, now: Moment) {
    let spec = &rows.spec;
    let (id, project) = (&*spec.id, spec.project.as_str());
    let mut blobs = BTreeSet::new();
    if rows.is_new {
        let first_event = batch.events.iter().find(|event| event.run.as_ref() == Some(&spec.id));
        out.push(sql!(
            "INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6)",
            id,
            project,
            spec.idempotency_key.as_deref().unwrap_or_default(),
            spec.series_key().unwrap_or_default(),
            first_event.map_or(0, |event| event.sequence),
            json(spec)
        ));
        blobs.extend(spec.contents().filter_map(|content| Some(&content.blob()?.sha256)));
    }
    out.extend(rows.state.iter().map(|state| {
        sql!(
            "INSERT INTO run_states VALUES ($1, $2, $3)
             ON CONFLICT (run) DO UPDATE SET closed_at = excluded.closed_at, state = excluded.state",
            id,
            if rows.open { 0 } else { now.0 },
            json(state)
        )
    }));

    let part = |kind: &str, position: usize, body: Value| {
        let upsert = "INSERT INTO run_parts VALUES ($1, $2, $3, $4)
                      ON CONFLICT (run, kind, position) DO UPDATE SET body = excluded.body";
        sql!(upsert, id, kind, position, body)
    };
    out.extend(rows.step_specs.iter().map(|(index, step)| part(STEP_SPEC, index.0, json(step))));
    out.extend(rows.steps.iter().map(|(index, step)| part(STEP, index.0, json(step))));
    out.extend(rows.attempts.iter().map(|(position, attempt)| part(ATTEMPT, position.0, json(attempt))));
    out.extend(rows.history.iter().map(|(position, landing)| part(LANDING, *position, json(landing))));

    out.extend(rows.ledger.iter().map(|entry| {
        let upsert =
            "INSERT INTO ledger VALUES ($1, $2, $3) ON CONFLICT (key) DO UPDATE SET body = excluded.body";
        sql!(upsert, ledger_key(entry.started, &entry.attempt).as_str(), id, json(entry))
    }));
    let sessions = rows
        .steps
        .iter()
        .filter_map(|(_, step)| step.session.as_ref().filter(|session| session.node.is_some()));
    out.extend(sessions.map(|session| {
        let upsert = "INSERT INTO sessions VALUES ($1, $2, $3, $4)
                      ON CONFLICT (project, id) DO UPDATE SET run = excluded.run, body = excluded.body";
        sql!(upsert, project, session.id.as_str(), id, json(session))
    }));

    let contents = (rows.step_specs.iter().flat_map(|(_, step)| step.contents()))
        .chain(rows.steps.iter().flat_map(|(_, step)| step.contents()))
        .chain(rows.attempts.iter().flat_map(|(_, attempt)| attempt.contents()))
        .chain(rows.history.iter().map(|(_, landing)| &landing.commits.bundle));
    blobs.extend(contents.filter_map(|content| Some(&content.blob()?.sha256)));
    out.extend(blobs.into_iter().map(|sha256| {
        sql!("INSERT INTO blob_uses VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", id, project, sha256.as_str())
    }));
}
