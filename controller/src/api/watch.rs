//! Streams the events of one run, or of the whole log. Both are read from the store by sequence number.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_proto::v1 as pb;
use remuda_proto::v1::watch_run_response::Update;
use tokio::time::{Instant, MissedTickBehavior};
use tonic::Status;

use super::{Api, Sink};
use crate::access::{Caller, Role};
use crate::model::{AttemptIndex, RunId};
use crate::view;

/// A reader that has stalled holds this many in memory.
const EVENTS_AT_ONCE: usize = 32;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

fn handing_over<E>(_: E) -> Status {
    Status::unavailable("the controller is handing over; watch again from the last sequence number")
}

impl Api {
    pub(super) async fn follow_run(
        &self,
        caller: &Caller,
        request: pb::WatchRunRequest,
        sink: Sink<pb::WatchRunResponse>,
    ) -> Result<(), Status> {
        let send = |update| sink.send(pb::WatchRunResponse { update: Some(update) });
        let mut run = self.visible_run(caller, &request.run_id).await?;
        let id = run.spec.id.clone();
        let mut commits = self.engine.watch_run(&id);
        let mut ticks = tokio::time::interval_at(Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut after = request.after_sequence;
        let mut shown_progress = BTreeMap::new();
        // A run that has ended is shown last, after its events; any other also first.
        if !run.state.status.has_ended() {
            send(Update::Run(view::run(&run.spec, &run.state))).await?;
        }
        // Whether the run must be read again once the events have been caught up with.
        let mut stale = run.state.status.has_ended() || after >= run.state.last_event;
        let mut shown = (run.state.status, run.state.reason.clone());
        loop {
            let events = self.store.events(Some(&id), after, EVENTS_AT_ONCE).await?;
            let caught_up = events.len() < EVENTS_AT_ONCE;
            for event in events {
                after = event.sequence;
                stale |= matches!(event.r#type.as_str(), "agent.completed" | "run.paused" | "run.resumed");
                send(Update::Event(event)).await?;
            }
            if !caught_up {
                continue;
            }
            if stale {
                run = self.visible_run(caller, &id).await?;
                stale = after < run.state.last_event;
                // It may have moved on since the events were read; they come first.
                if stale && !self.store.events(Some(&id), after, 1).await?.is_empty() {
                    continue;
                }
                let ended = run.state.status.has_ended();
                let latest = (run.state.status, run.state.reason.clone());
                if ended || latest != shown {
                    shown = latest;
                    send(Update::Run(view::run(&run.spec, &run.state))).await?;
                }
                if ended {
                    return Ok(());
                }
            }
            loop {
                tokio::select! {
                    changed = commits.changed() => break changed.map_err(handing_over)?,
                    _ = ticks.tick() => for progress in self.new_progress(&id, &mut shown_progress).await? {
                        send(Update::Progress(progress)).await?;
                    },
                }
            }
        }
    }

    /// The running attempts whose progress differs from what was last `shown`.
    async fn new_progress(
        &self,
        id: &RunId,
        shown: &mut BTreeMap<AttemptIndex, pb::AttemptProgress>,
    ) -> Result<Vec<pb::AttemptProgress>, Status> {
        let id = id.clone();
        let latest = self.engine.read(move |scheduler| {
            let Some(run) = scheduler.run(&id) else { return BTreeMap::new() };
            let describe = |position: AttemptIndex| {
                let attempt = run.attempt(position);
                pb::AttemptProgress {
                    step_ids: run.step_ids(attempt),
                    progress: view::progress(run, position, attempt),
                    spent: Some(attempt.usage.charge().into()),
                }
            };
            run.running.keys().map(|&position| (position, describe(position))).collect()
        });
        // Progress is not essential, so while the store is down the watch goes on without it.
        let Ok(latest) = latest.await else { return Ok(Vec::new()) };
        let before = std::mem::replace(shown, latest);
        Ok(shown
            .iter()
            .filter(|(position, now)| before.get(position) != Some(now))
            .map(|(_, now)| now.clone())
            .collect())
    }

    pub(super) async fn follow_log(
        &self,
        caller: &Caller,
        request: pb::StreamEventsRequest,
        sink: Sink<pb::StreamEventsResponse>,
    ) -> Result<(), Status> {
        let only = match request.project.as_str() {
            "" => None,
            project => Some(caller.project(project)?),
        };
        let audits_tokens = caller.require(Role::Admin).is_ok() && caller.require_all_projects().is_ok();
        let visible = |event: &pb::Event| match (event.project.as_str(), &only) {
            (project, Some(only)) => project == only,
            ("", None) => audits_tokens || !event.r#type.starts_with("token."),
            (project, None) => caller.sees(project),
        };
        let mut commits = self.engine.watch_log();
        let mut after = request.after_sequence;
        let last = self.store.last_sequence().await?;
        if after > last {
            return Err(Status::out_of_range(format!(
                "the log ends at event {last}, before {after}; if the store was restored from a backup, read \
                 again from an earlier event"
            )));
        }
        loop {
            let events = self.store.events(None, after, EVENTS_AT_ONCE).await?;
            let caught_up = events.len() < EVENTS_AT_ONCE;
            after = events.last().map_or(after, |event| event.sequence);
            for event in events.into_iter().filter(visible) {
                sink.send(pb::StreamEventsResponse { event: Some(event) }).await?;
            }
            match (caught_up, request.follow) {
                (true, true) => commits.changed().await.map_err(handing_over)?,
                (true, false) => return Ok(()),
                (false, _) => {}
            }
        }
    }
}
