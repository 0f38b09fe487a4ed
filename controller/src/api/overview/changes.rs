//! Streams word of changes to the fleet, and the changes to one run.

use std::time::Duration;

use remuda_proto::v1 as pb;
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::access::Caller;
use crate::api::{Api, Sink};
use crate::model::RunId;
use crate::overview::run_changes::Cursor;
use crate::scheduler::{Run, Scheduler};

/// Changes that come closer together than this share a message.
const LEAST_GAP: Duration = Duration::from_millis(250);
const MOST_GAP: Duration = Duration::from_secs(1);

/// What the reader has been told of its run.
struct Followed {
    id: RunId,
    cursor: Cursor,
    run: Option<pb::Run>,
    counts: Option<pb::RunCounts>,
    /// The run is no longer in memory, and all of it has been sent.
    is_final: bool,
}

impl Api {
    pub(super) async fn follow_changes(
        &self,
        caller: &Caller,
        id: Option<RunId>,
        sink: Sink<pb::WatchChangesResponse>,
    ) -> Result<(), Status> {
        let mut log = self.engine.watch_log();
        let mut followed =
            id.map(|id| Followed { id, cursor: Cursor::default(), run: None, counts: None, is_final: false });
        let mut known_revision = None;
        loop {
            // The engine's own answer also proves that it is still at work.
            let revision = Some(self.engine.read(Scheduler::revision).await?);
            let changed = revision != known_revision;
            known_revision = revision;
            let message = match &mut followed {
                Some(followed) if changed => self.changes_to(caller, followed, &sink).await?,
                _ => pb::WatchChangesResponse::default(),
            };
            sink.send(pb::WatchChangesResponse { changed, ..self.stamped(message) }).await?;

            sleep(LEAST_GAP).await;
            // Usage and a node's connection change with no event, and are seen when the time is up.
            let _ = timeout(MOST_GAP - LEAST_GAP, log.changed()).await;
        }
    }

    fn stamped(&self, message: pb::WatchChangesResponse) -> pb::WatchChangesResponse {
        pb::WatchChangesResponse { time: Some(self.clock.now().into()), ..message }
    }

    /// Sends all but the last message of the run's changes, and returns that.
    async fn changes_to(
        &self,
        caller: &Caller,
        followed: &mut Followed,
        sink: &Sink<pb::WatchChangesResponse>,
    ) -> Result<pb::WatchChangesResponse, Status> {
        let mut message = pb::WatchChangesResponse {
            run: followed.run.clone(),
            counts: followed.counts,
            ..Default::default()
        };
        let mut stored = None;
        while !followed.is_final {
            message = self.next_steps(caller, followed, &mut stored).await?;
            if !message.more {
                followed.is_final = stored.is_some();
                break;
            }
            let steps = std::mem::take(&mut message.steps);
            sink.send(self.stamped(pb::WatchChangesResponse { steps, more: true, ..Default::default() }))
                .await?;
        }
        if let Some(run) =
            message.run.as_mut().filter(|run| run.end_time.is_some() && run.next_run_id.is_empty())
        {
            run.next_run_id = self.next_run_id(&self.visible_run(caller, &followed.id).await?).await?;
        }
        if message.run == followed.run && message.counts == followed.counts {
            return Ok(pb::WatchChangesResponse { steps: message.steps, ..Default::default() });
        }
        followed.run.clone_from(&message.run);
        followed.counts = message.counts;
        Ok(message)
    }

    /// `stored` is filled once the run has left memory, so that it is read only once.
    async fn next_steps(
        &self,
        caller: &Caller,
        followed: &mut Followed,
        stored: &mut Option<Run>,
    ) -> Result<pb::WatchChangesResponse, Status> {
        let (id, mut cursor) = (followed.id.clone(), followed.cursor.clone());
        let live = self.engine.read(move |scheduler| {
            let message = cursor.advance(scheduler.run(&id)?, Some(scheduler));
            Some((cursor, message))
        });
        if let Some((cursor, message)) = live.await? {
            followed.cursor = cursor;
            return Ok(message);
        }
        let run = match stored {
            Some(run) => run,
            None => stored
                .insert(Run::stored(self.store.image(self.visible_run(caller, &followed.id).await?).await?)),
        };
        Ok(followed.cursor.advance(run, None))
    }
}
