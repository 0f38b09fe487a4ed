//! Reading committed rows.

use std::collections::BTreeMap;

use prost::Message;
use remuda_proto::v1 as pb;
use serde::de::DeserializeOwned;

use super::sql::{Row, Statement, damaged, sql};
use super::write::{ATTEMPT, Kind, LANDING, STEP, STEP_SPEC, ledger_key};
use super::{Store, StoreError};
use crate::model::{Landing, LedgerEntry, Moment, RunImage, RunSpec, RunState, Session};
use crate::scheduler::Records;

/// Enough to reach past the lone steps that have added to a plan's branch.
const RUNS_ON_BRANCH: usize = 50;

/// A run without its steps.
#[derive(Clone, Debug)]
pub(crate) struct RunSummary {
    /// Orders runs, oldest first.
    pub serial: u64,
    pub spec: RunSpec,
    pub state: RunState,
}

pub(crate) enum RunFilter<'a> {
    All,
    /// Those that the leader holds in memory.
    Open,
    PlanKey(&'a str),
}

macro_rules! select_runs {
    ($rest:literal) => {
        concat!("SELECT serial, spec, state FROM runs JOIN run_states ON run = id ", $rest)
    };
}

impl Store {
    async fn summaries(&self, statement: Statement) -> Result<Vec<RunSummary>, StoreError> {
        let read =
            |row: &Row| Ok(RunSummary { serial: row.number(0)?, spec: row.json(1)?, state: row.json(2)? });
        self.query(statement).await?.iter().map(read).collect()
    }

    pub(crate) async fn run(&self, id: &str) -> Result<Option<RunSummary>, StoreError> {
        Ok(self.summaries(sql!(select_runs!("WHERE id = $1"), id)).await?.pop())
    }

    pub(crate) async fn run_with_key(
        &self,
        project: &str,
        key: &str,
    ) -> Result<Option<RunSummary>, StoreError> {
        let select = select_runs!("WHERE project = $1 AND idempotency_key = $2 AND idempotency_key <> ''");
        Ok(self.summaries(sql!(select, project, key)).await?.pop())
    }

    pub(crate) async fn latest_run_of_plan(
        &self,
        project: &str,
        key: &str,
    ) -> Result<Option<RunSummary>, StoreError> {
        Ok(self.runs(&RunFilter::PlanKey(key), project, u64::MAX, 1).await?.pop())
    }

    /// The run that goes on from an ended one: the next of its series, or the one that retried or skipped a step.
    pub(crate) async fn next_run(&self, run: &RunSummary) -> Result<Option<RunSummary>, StoreError> {
        let RunSummary { serial, spec, state } = run;
        let next = match spec.series_key() {
            _ if !state.status.has_ended() => None,
            Some(key) => {
                let select = select_runs!(
                    "WHERE plan_key = $1 AND plan_key <> '' AND project = $2 AND serial > $3 ORDER BY serial LIMIT 1"
                );
                self.summaries(sql!(select, key, spec.project.as_str(), *serial)).await?.pop()
            }
            None => self.run_with_key(&spec.project, &spec.id.key_of_next()).await?,
        };
        Ok(next)
    }

    /// The latest runs that have failed since that time and have no [`Self::next_run`]. `projects` is empty for all.
    pub(crate) async fn failed_runs_not_followed(
        &self,
        projects: &[String],
        since: Moment,
        limit: usize,
    ) -> Result<Vec<RunSummary>, StoreError> {
        // No column holds the status, which is the first field of the state's JSON.
        let select = select_runs!(
            r#"WHERE closed_at >= $1 AND state LIKE '{"status":"failed"%'
               AND ($2 = '' OR replace($2, ' ' || project || ' ', '') <> $2)
               AND NOT EXISTS (SELECT 1 FROM runs later WHERE later.plan_key = runs.plan_key AND later.plan_key <> ''
                               AND later.project = runs.project AND later.serial > runs.serial)
               AND NOT EXISTS (SELECT 1 FROM runs later WHERE later.project = runs.project
                               AND later.idempotency_key = 'after ' || runs.id AND later.idempotency_key <> '')
               ORDER BY closed_at DESC LIMIT $3"#
        );
        // A project's name holds no space.
        let listed: String = projects.iter().map(|project| format!(" {project} ")).collect();
        self.summaries(sql!(select, since.0, listed.as_str(), limit)).await
    }

    /// The project's latest run on the repository with that key.
    pub(crate) async fn latest_run_on(
        &self,
        project: &str,
        repository: &str,
    ) -> Result<Option<RunSummary>, StoreError> {
        let pattern = format!(r#"%"git":{{"key":"{repository}",%"#);
        let select = select_runs!("WHERE project = $1 AND spec LIKE $2 ORDER BY serial DESC LIMIT 1");
        let found = self.summaries(sql!(select, project, pattern.as_str())).await?.pop();
        Ok(found.filter(|run| run.spec.git().is_some_and(|git| git.key == repository)))
    }

    /// The latest runs that deliver that branch of the repository with that key, newest first.
    pub(crate) async fn runs_on_branch(
        &self,
        project: &str,
        repository: &str,
        branch: &str,
    ) -> Result<Vec<RunSummary>, StoreError> {
        // No column holds these, so the JSON is searched loosely, and what is found is checked.
        let quoted = serde_json::Value::from(branch).to_string().replace(['\\', '%'], "_");
        let pattern = format!(r#"%"key":"{repository}",%"branch":{quoted}%"#);
        let select = select_runs!("WHERE project = $1 AND spec LIKE $2 ORDER BY serial DESC LIMIT $3");
        let mut runs = self.summaries(sql!(select, project, pattern.as_str(), RUNS_ON_BRANCH)).await?;
        runs.retain(|run| run.spec.git().is_some_and(|git| git.key == repository && git.branch == branch));
        Ok(runs)
    }

    /// Newest first, from below `before`. `project` is empty for all.
    pub(crate) async fn runs(
        &self,
        filter: &RunFilter<'_>,
        project: &str,
        before: u64,
        limit: usize,
    ) -> Result<Vec<RunSummary>, StoreError> {
        self.summaries(match filter {
            RunFilter::All => {
                let select = select_runs!(
                    "WHERE ($1 = '' OR project = $1) AND serial < $2 ORDER BY serial DESC LIMIT $3"
                );
                sql!(select, project, before, limit)
            }
            // `+ 0` keeps the planner from walking every run in order.
            RunFilter::Open => {
                let select = select_runs!(
                    "WHERE closed_at = 0 AND ($1 = '' OR project = $1) AND serial + 0 < $2
                     ORDER BY serial + 0 DESC LIMIT $3"
                );
                sql!(select, project, before, limit)
            }
            RunFilter::PlanKey(key) => {
                let select = select_runs!(
                    "WHERE plan_key = $1 AND plan_key <> '' AND ($2 = '' OR project = $2) AND serial < $3
                     ORDER BY serial DESC LIMIT $4"
                );
                sql!(select, *key, project, before, limit)
            }
        })
        .await
    }

    /// The projects that the newest runs belong to. No index leads to the projects of all runs.
    pub(crate) async fn projects_of_latest_runs(&self) -> Result<Vec<String>, StoreError> {
        let select =
            "SELECT DISTINCT project FROM (SELECT project FROM runs ORDER BY serial DESC LIMIT 1000) latest";
        self.query(sql!(select)).await?.iter().map(|row| Ok(row.text(0)?.to_owned())).collect()
    }

    /// The whole of a run. If the run is still changing, its steps may be newer than `summary`.
    pub(crate) async fn image(&self, summary: RunSummary) -> Result<RunImage, StoreError> {
        let select = "SELECT kind, body FROM run_parts WHERE run = $1 ORDER BY kind, position";
        let mut image = RunImage { spec: summary.spec, state: summary.state, ..RunImage::default() };
        let (mut specs, mut states) = (Vec::new(), Vec::new());
        for row in self.query(sql!(select, &*image.spec.id)).await? {
            match row.text(0)? {
                STEP_SPEC => specs.push(row.json(1)?),
                STEP => states.push(row.json(1)?),
                ATTEMPT => image.attempts.push(row.json(1)?),
                LANDING => image.history.push(row.json(1)?),
                _ => return Err(damaged("a part of a run")),
            }
        }
        if specs.len() != states.len() {
            return Err(damaged("a run"));
        }
        image.steps = specs.into_iter().zip(states).collect();
        Ok(image)
    }

    /// All that a new leader needs: the records, the open runs and the last event's number. Ended runs
    /// are not read, so their number does not slow it.
    pub(crate) async fn load(&self) -> Result<(Records, Vec<RunImage>, u64), StoreError> {
        let records = Records {
            nodes: self.records(Kind::Node).await?,
            parkings: self.records(Kind::Parking).await?,
            budgets: self.records(Kind::Budget).await?,
            batches: self.records(Kind::Batch).await?,
            spend: self.records(Kind::Spend).await?,
        };
        let mut runs = Vec::new();
        for summary in self.runs(&RunFilter::Open, "", u64::MAX, usize::MAX).await?.into_iter().rev() {
            runs.push(self.image(summary).await?);
        }
        Ok((records, runs, self.last_sequence().await?))
    }

    pub(crate) async fn records<K, V>(&self, kind: Kind) -> Result<BTreeMap<K, V>, StoreError>
    where
        K: DeserializeOwned + Ord,
        V: DeserializeOwned,
    {
        let rows = self.query(sql!("SELECT key, body FROM records WHERE kind = $1", kind.name())).await?;
        rows.iter().map(|row| Ok((row.json(0)?, row.json(1)?))).collect()
    }

    pub(crate) async fn last_sequence(&self) -> Result<u64, StoreError> {
        self.query(sql!("SELECT max(sequence) FROM events")).await?.first().map_or(Ok(0), |row| row.number(0))
    }

    /// Of one run, or of the whole log.
    pub(crate) async fn events(
        &self,
        run: Option<&str>,
        after: u64,
        limit: usize,
    ) -> Result<Vec<pb::Event>, StoreError> {
        let select = match run {
            Some(run) => sql!(
                "SELECT body FROM events WHERE run = $1 AND sequence > $2 ORDER BY sequence LIMIT $3",
                run,
                after,
                limit
            ),
            None => {
                sql!("SELECT body FROM events WHERE sequence > $1 ORDER BY sequence LIMIT $2", after, limit)
            }
        };
        let rows = self.query(select).await?;
        rows.iter().map(|row| pb::Event::decode(row.bytes(0)?).map_err(|_| damaged("an event"))).collect()
    }

    pub(crate) async fn history(
        &self,
        run: &str,
        from: usize,
        limit: usize,
    ) -> Result<Vec<Landing>, StoreError> {
        let select = "SELECT body FROM run_parts WHERE run = $1 AND kind = $2 AND position >= $3
                      ORDER BY position LIMIT $4";
        self.query(sql!(select, run, LANDING, from, limit)).await?.iter().map(|row| row.json(0)).collect()
    }

    pub(crate) async fn session(&self, project: &str, id: &str) -> Result<Option<Session>, StoreError> {
        let rows =
            self.query(sql!("SELECT body FROM sessions WHERE project = $1 AND id = $2", project, id)).await?;
        rows.first().map(|row| row.json(0)).transpose()
    }

    /// Entries from `since` whose keys follow `after`, with their keys. `run` is empty for all.
    pub(crate) async fn ledger(
        &self,
        run: &str,
        since: Moment,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, LedgerEntry)>, StoreError> {
        let first = ledger_key(since, "");
        let after = after.max(&first);
        let select = match run {
            "" => sql!("SELECT key, body FROM ledger WHERE key > $1 ORDER BY key LIMIT $2", after, limit),
            run => sql!(
                "SELECT key, body FROM ledger WHERE run = $1 AND key > $2 ORDER BY key LIMIT $3",
                run,
                after,
                limit
            ),
        };
        self.query(select).await?.iter().map(|row| Ok((row.text(0)?.to_owned(), row.json(1)?))).collect()
    }
}
