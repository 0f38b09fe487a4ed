//! The same tests for both databases. `REMUDA_TEST_POSTGRES` is the URL of a server to make databases in.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use remuda_common::binding::{Metering, Offer};
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::CHUNK_BYTES;
use remuda_common::usage::{Amount, Cap, Usage};

use super::sql::sql;
use super::*;
use crate::model::{
    BudgetTarget, Moment, NodeProfile, NodeStatus, Report, RunStatus, Scope, StepStatus, TurnResult,
};
use crate::scheduler::{Hello, Policy, Scheduler};
use crate::simulation::{Disk, graph};

const NOW: Moment = Moment(1_800_000_000_000);

struct Subject {
    database: Database,
    store: Store,
    _folder: tempfile::TempDir,
}

impl Subject {
    fn at(database: Database, folder: tempfile::TempDir) -> Self {
        Self { store: Store::new(database.clone()), database, _folder: folder }
    }

    async fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::at(Database::sqlite(folder.path().join("remuda.db")), folder)
    }

    async fn postgres() -> Self {
        let server = std::env::var("REMUDA_TEST_POSTGRES").expect("REMUDA_TEST_POSTGRES names a server");
        let name = format!("test_{}", fastrand::u64(..));
        let create = format!("CREATE DATABASE {name}").leak();
        Store::new(server.parse().unwrap()).query(sql!(create)).await.unwrap();
        Self::at(
            format!("{}/{name}", server.rsplit_once('/').unwrap().0).parse().unwrap(),
            tempfile::tempdir().unwrap(),
        )
    }

    /// Waits for the last leader's connection to close, if there was one.
    async fn try_to_lead(&self) -> Result<Writer, StoreError> {
        for _ in 0..1000 {
            if let Some(writer) = self.store.elect(&Addresses::default()).await?.writer() {
                return Ok(writer);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("the lead never came free");
    }

    async fn lead(&self) -> (Writer, Scheduler) {
        let writer = self.try_to_lead().await.unwrap();
        let (records, runs, last_event) = self.store.load().await.unwrap();
        let policy = Policy { lease: Duration::from_mins(2), max_queued_steps: 1000, ..Policy::default() };
        (writer, Scheduler::restore(policy, NOW, records, runs, last_event))
    }
}

async fn commit(writer: &mut Writer, scheduler: &mut Scheduler) {
    writer.commit(statements_for(&scheduler.advance(), NOW)).await.unwrap();
}

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test] async fn $test() { super::$test(super::Subject::sqlite().await).await })+
        }
        mod postgres {
            $(
                #[tokio::test]
                #[ignore = "needs PostgreSQL"]
                async fn $test() { super::$test(super::Subject::postgres().await).await }
            )+
        }
    };
}

on_both!(
    a_new_leader_loads_open_runs_whole_and_ended_ones_not_at_all,
    the_simulations_disk_holds_what_the_database_does,
    a_transaction_is_all_or_nothing,
    there_is_one_leader_at_a_time,
    a_newer_format_is_refused_untouched,
    blobs_belong_to_a_project_and_go_with_the_last_run_that_names_them,
);

async fn a_new_leader_loads_open_runs_whole_and_ended_ones_not_at_all(subject: Subject) {
    let (mut writer, mut scheduler) = subject.lead().await;
    let mut open = graph("open", &["a"], &[vec![], vec![0]], NOW);
    open.spec.idempotency_key = Some("'; DROP TABLE runs; --".to_owned());
    open.steps[1].0.text = Content::Inline(b"NUL \0 and not UTF-8 \xff".to_vec().into());
    open.steps[1].0.title = "NUL \0 in text".to_owned();
    scheduler.submit(open.clone()).unwrap();
    scheduler.submit(graph("ended", &["a"], &[vec![]], NOW)).unwrap();
    scheduler.cancel("ended", "test", "enough");
    commit(&mut writer, &mut scheduler).await;

    let (_, runs, last_event) = subject.store.load().await.unwrap();

    assert_eq!(
        runs.iter().map(|run| (&run.spec, &run.steps)).collect::<Vec<_>>(),
        [(&open.spec, &open.steps)]
    );
    let events = subject.store.events(None, 0, 100).await.unwrap();
    assert_eq!(
        events.iter().map(|event| event.sequence).collect::<Vec<_>>(),
        (1..=last_event).collect::<Vec<_>>()
    );
    assert_eq!(subject.store.events(Some("ended"), 2, 100).await.unwrap(), events[2..]);
    let listed = subject.store.runs(&RunFilter::All, "default", u64::MAX, 10).await.unwrap();
    assert_eq!(
        listed.iter().map(|run| run.state.status).collect::<Vec<_>>(),
        [RunStatus::Canceled, RunStatus::Running]
    );
    assert!(subject.store.run_with_key("default", "'; DROP TABLE runs; --").await.unwrap().is_some());
    assert!(subject.store.run_with_key("other", "'; DROP TABLE runs; --").await.unwrap().is_none());
    assert!(subject.store.run("a\0b").await.unwrap().is_none());
}

/// A history that writes every kind of row, changes it, and deletes those that can be.
const HISTORY: &[fn(&mut Scheduler)] = &[
    |scheduler| {
        let offers = vec![Offer { name: "a".to_owned(), metering: Metering::Tokens, ..Offer::default() }];
        let profile = NodeProfile { slots: 2, offers, ..NodeProfile::default() };
        let hello =
            Hello { name: "n".into(), profile, status: NodeStatus::default(), attempts: BTreeSet::new() };
        scheduler.handle_hello(hello).unwrap();
    },
    |scheduler| cap_the_fleet(scheduler, Some(1_000_000)),
    |scheduler| {
        let mut image = graph("r", &["a"], &[vec![]], NOW);
        image.spec.options.final_check = Some("true".to_owned());
        scheduler.submit(image).unwrap();
    },
    |scheduler| {
        end_latest_attempt(
            scheduler,
            Report::failed(Failure::because(Category::ProviderRejected, Cause::Quota)),
        )
    },
    |scheduler| scheduler.resume_account("a", "test").unwrap(),
    |scheduler| {
        let commits = Some(Commits { tip: "1".repeat(40), bundle: Content::default() });
        let result = TurnResult { commits, ..TurnResult::default() };
        end_latest_attempt(scheduler, Report { succeeded: true, result, ..Report::default() });
    },
    |scheduler| cap_the_fleet(scheduler, None),
    // The node is lost with the final check, which keeps the run open until the node is forgotten.
    |scheduler| scheduler.set_time(NOW + Duration::from_hours(1)),
    |scheduler| scheduler.cancel("r", "test", "enough"),
    |scheduler| scheduler.set_time(NOW + Duration::from_hours(8 * 24)),
];

fn cap_the_fleet(scheduler: &mut Scheduler, tokens: Option<u64>) {
    scheduler.set_budget(&BudgetTarget::Shared(Scope::default()), Cap { usd: None, tokens }, "test").unwrap();
}

fn end_latest_attempt(scheduler: &mut Scheduler, report: Report) {
    let attempt = scheduler.run("r").unwrap().attempts().last().unwrap().clone();
    let usage = Usage { estimate: Amount { tokens: 7, ..Amount::ZERO }, ..Usage::default() };
    scheduler.handle_report(&attempt.node, attempt.id, Report { usage, ..report });
}

async fn the_simulations_disk_holds_what_the_database_does(subject: Subject) {
    let (mut writer, mut scheduler) = subject.lead().await;
    let (store, mut disk) = (&subject.store, Disk::default());
    for (stage, command) in HISTORY.iter().enumerate() {
        command(&mut scheduler);
        let batch = scheduler.advance();
        writer.commit(statements_for(&batch, NOW)).await.unwrap();
        disk.apply(&batch);
        assert_eq!(store.load().await.unwrap(), disk.load(), "after stage {stage}");
    }

    let image = store.image(store.run("r").await.unwrap().unwrap()).await.unwrap();
    let ledger = store.ledger("", Moment(0), "", 10).await.unwrap();
    assert_eq!(&image, disk.image("r"));
    assert_eq!(ledger.iter().map(|(_, entry)| entry.clone()).collect::<Vec<_>>(), disk.ledger());
    assert_eq!(store.events(None, 0, 100).await.unwrap(), disk.events);
    let (records, open, _) = disk.load();
    assert_eq!([image.steps.len(), image.attempts.len(), image.history.len(), ledger.len()], [2, 3, 1, 2]);
    assert!(open.is_empty() && records.nodes.is_empty() && records.parkings.is_empty());
}

async fn a_transaction_is_all_or_nothing(subject: Subject) {
    let (mut writer, mut scheduler) = subject.lead().await;
    scheduler.submit(graph("r", &["a"], &[vec![]], NOW)).unwrap();
    let batch = scheduler.advance();
    let twice = [statements_for(&batch, NOW), statements_for(&batch, NOW)].into_iter().flatten().collect();

    assert!(writer.commit(twice).await.is_err());

    assert!(subject.store.run("r").await.unwrap().is_none());
    assert_eq!(subject.store.last_sequence().await.unwrap(), 0);
}

async fn there_is_one_leader_at_a_time(subject: Subject) {
    let (writer, _) = subject.lead().await;
    let rival = Store::new(subject.database.clone());
    assert!(matches!(
        rival.elect(&Addresses::default()).await,
        Ok(Election::Lost(_)) | Err(StoreError::InUse(_))
    ));
    drop(writer);
    subject.lead().await.0.commit(vec![put_record(Kind::Probe, &(), Some(&1))]).await.unwrap();
}

async fn a_newer_format_is_refused_untouched(subject: Subject) {
    let (mut writer, _) = subject.lead().await;
    let newer = if subject.store.is_shared() {
        "INSERT INTO schema_version VALUES (99)"
    } else {
        "PRAGMA user_version = 99"
    };
    writer.commit(vec![sql!(newer)]).await.unwrap();
    drop(writer);
    let contents = async || match &subject.store.location {
        Location::Sqlite(path) => std::fs::read(path).unwrap(),
        Location::Postgres(_) => {
            format!("{:?}", subject.store.query(sql!("SELECT * FROM leader")).await.unwrap()[0].0).into()
        }
    };
    let before = contents().await;

    assert!(matches!(subject.try_to_lead().await, Err(StoreError::Newer { found: 99, .. })));

    assert!(contents().await == before);
}

async fn blobs_belong_to_a_project_and_go_with_the_last_run_that_names_them(subject: Subject) {
    let (store, text) = (&subject.store, "blob".repeat(CHUNK_BYTES) + "!");
    let (mut writer, mut scheduler) = subject.lead().await;
    let now = Moment::from(jiff::Timestamp::now());
    let (named, stray) = (
        store.keep("default", text.clone(), now).await.unwrap(),
        store.keep("default", text.repeat(2), now).await.unwrap(),
    );
    let mut run = graph("r", &["a"], &[vec![]], NOW);
    run.steps[0].0.text = named.clone();
    scheduler.submit(run).unwrap();
    scheduler.cancel("r", "test", "enough");
    commit(&mut writer, &mut scheduler).await;
    let has =
        async |project, content: &Content| store.has_blob(project, content.blob().unwrap()).await.unwrap();
    assert!(store.read("default", &named).await.unwrap() == text.as_bytes());
    assert!(!has("other", &named).await);

    store.sweep_blobs(now.before(Duration::from_mins(1))).await.unwrap();
    assert!(has("default", &stray).await, "a new blob may be about to be named");
    let later = now + Duration::from_mins(1);
    store.sweep_blobs(later).await.unwrap();
    assert_eq!([has("default", &named).await, has("default", &stray).await], [true, false]);

    assert!(store.expired(NOW, u64::MAX).await.unwrap().is_empty());
    for delivered in [1, 1] {
        writer.commit(store.expired(NOW + Duration::from_secs(1), delivered).await.unwrap()).await.unwrap();
    }
    store.sweep_blobs(later).await.unwrap();
    assert!(store.run("r").await.unwrap().is_none() && !has("default", &named).await);
    assert_eq!(store.events(None, 0, 1).await.unwrap()[0].sequence, 2, "what a webhook has yet to get stays");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_leader_whose_epoch_has_passed_can_write_nothing() {
    let subject = Subject::postgres().await;
    let (mut stale, _) = subject.lead().await;
    subject.store.query(sql!("UPDATE leader SET epoch = epoch + 1")).await.unwrap();

    assert!(stale.commit(Vec::new()).await.is_err());
    assert!(stale.commit(vec![put_record(Kind::Probe, &(), Some(&1))]).await.is_err());

    assert!(subject.store.records::<(), u32>(Kind::Probe).await.unwrap().is_empty());
}

/// The fixture is a store as the first release wrote it. Never write it again.
#[tokio::test]
async fn a_store_of_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("remuda.db");
    std::fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1.db"), &path).unwrap();
    let subject = Subject::at(Database::sqlite(path), folder);

    let (_writer, scheduler) = subject.lead().await;

    let store = &subject.store;
    let mut statuses = Vec::new();
    for run in store.runs(&RunFilter::All, "", u64::MAX, 10).await.unwrap() {
        let image = store.image(run).await.unwrap();
        statuses.push((
            image.state.status,
            image.steps.iter().map(|(_, state)| state.status).collect::<Vec<_>>(),
        ));
    }
    use StepStatus::{AwaitingApproval, Done, Failed, Running};
    assert_eq!(
        statuses,
        [
            (RunStatus::Running, vec![Done, Done, Running, AwaitingApproval, Done]),
            (RunStatus::Failed, vec![Failed])
        ]
    );
    assert_eq!(
        scheduler.live_runs().map(|run| (run.running.len(), run.history.len())).collect::<Vec<_>>(),
        [(1, 3)]
    );
    assert_eq!(
        scheduler.spend_from(Default::default()).map(|(_, spent)| spent.usd.micros()).collect::<Vec<_>>(),
        [4000]
    );
    assert_eq!(store.load().await.unwrap().0.budgets.len(), 1);
    assert_eq!(scheduler.node("a").unwrap().record.profile.offers.len(), 1);
    assert_eq!(store.ledger("", Moment(0), "", 10).await.unwrap().len(), 3);
    assert_eq!(store.records::<String, crate::access::TokenRecord>(Kind::Token).await.unwrap().len(), 2);
    assert_eq!(store.events(None, 0, 100).await.unwrap().len() as u64, store.last_sequence().await.unwrap());
}
