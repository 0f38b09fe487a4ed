use remuda_common::usage::Amount;

use super::*;
use crate::testing::fixture;

fn assignment(id: &str) -> pb::Assignment {
    let work = Some(pb::assignment::Work::Turn(pb::TurnWork::default()));
    pb::Assignment { attempt_id: id.into(), work, ..Default::default() }
}

fn report(id: &str) -> pb::Report {
    pb::Report { attempt_id: id.into(), succeeded: true, summary: "done".into(), ..Default::default() }
}

/// Each attempt, the tokens that it used, and whether it has a report.
fn held(directory: &Path) -> Vec<(String, u64, bool)> {
    let left = Spool::open(directory).unwrap().1.into_iter().map(|left| left.recovered);
    left.map(|left| (left.attempt_id, left.usage.charge().tokens, left.report.is_some())).collect()
}

fn with_first_format() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::copy(fixture("spool-format-1"), directory.path().join("journal")).unwrap();
    directory
}

#[tokio::test]
async fn what_was_not_acknowledged_survives_and_the_file_stays_small() {
    let directory = tempfile::tempdir().unwrap();
    let (spool, _) = Spool::open(directory.path()).unwrap();
    assert!(spool.begin(&assignment("running")).await && spool.begin(&assignment("finished")).await);
    let usage = Usage { estimate: Amount { tokens: 7, ..Amount::ZERO }, ..Usage::default() };
    spool.note_usage("running", &usage, false).await;
    assert!(spool.finish(&report("finished")).await);
    for _ in 0..40 {
        assert!(spool.finish(&pb::Report { summary: "x".repeat(100_000), ..report("acknowledged") }).await);
        spool.forget("acknowledged").await;
    }
    spool.close().await;
    assert!(fs::metadata(directory.path().join("journal")).unwrap().len() < 1 << 20);
    assert_eq!(held(directory.path()), [("finished".into(), 0, true), ("running".into(), 7, false)]);
    assert_eq!(Spool::open(directory.path()).unwrap().0.secret(), spool.secret());
}

#[test]
fn the_first_format_is_read_up_to_a_torn_write() {
    let directory = with_first_format();
    assert_eq!(held(directory.path()), [("finished".into(), 0, true), ("running".into(), 7, false)]);
    let journal = directory.path().join("journal");
    let mut bytes = fs::read(&journal).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&journal, bytes).unwrap();
    assert_eq!(held(directory.path()), [("finished".into(), 0, false), ("running".into(), 7, false)]);
}

#[test]
fn a_newer_spool_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("journal"), "remuda-spool 2\nanything").unwrap();
    assert!(matches!(Spool::open(directory.path()), Err(SpoolError::Newer { found: 2, .. })));
    assert_eq!(fs::read(directory.path().join("journal")).unwrap(), b"remuda-spool 2\nanything");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_report_that_the_disk_refused_is_written_once_it_can_be() {
    let directory = with_first_format();
    let (spool, _) = Spool::open(directory.path()).unwrap();
    let obstacle = directory.path().join("journal.next");
    fs::create_dir(&obstacle).unwrap();
    assert!(!spool.finish(&report("running")).await && !spool.is_writable().await);
    fs::remove_dir(obstacle).unwrap();
    assert!(spool.is_writable().await);
    assert!(held(directory.path()).iter().all(|&(_, _, reported)| reported));
}
