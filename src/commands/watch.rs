//! Shows a run's stream of updates as progress, and opens the stream again whenever it breaks.

use std::time::Duration;

use remuda_proto::v1 as pb;
use remuda_proto::v1::watch_run_response::Update;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tonic::{Status, Streaming};

use super::actions::Actions;
use crate::client::Client;
use crate::exit::Result;
use crate::output::progress::Progress;
use crate::output::status;

const FRAME: Duration = Duration::from_millis(100);
/// With nothing running for this long, the user is told what the run waits for.
const IDLE: Duration = Duration::from_secs(3);
const IDLE_RECHECK: Duration = Duration::from_secs(30);

/// By default a watch lasts until the run ends or pauses.
#[derive(Clone, Copy, Default)]
pub(super) struct WatchLimits {
    /// Give up after this long with no news.
    pub silence: Option<Duration>,
    pub through_pauses: bool,
}

/// The run once it has ended or paused, or `None` if it was silent for too long.
pub(super) async fn until_settled(
    client: &mut Client,
    run: pb::Run,
    limits: WatchLimits,
) -> Result<Option<pb::Run>> {
    let mut watch = Watch {
        progress: Progress::new(&run, &client.steps(&run.id).await?),
        known_warnings: run.warnings.len(),
        id: run.id,
        after: run.event_sequence,
        last_update: Instant::now(),
        limits,
    };
    loop {
        match watch.follow_one_stream(client).await? {
            StreamEnd::Settled(run) => return Ok(Some(*run)),
            StreamEnd::Silent => return Ok(None),
            StreamEnd::Broken(status) => {
                watch.progress.clear();
                client.recover(status).await?;
            }
        }
    }
}

/// How one stream ended.
enum StreamEnd {
    Settled(Box<pb::Run>),
    Silent,
    Broken(Status),
}

struct Watch {
    id: String,
    /// The sequence number of the last event seen.
    after: u64,
    /// Those that the run had when the watch began. It only ever adds to them.
    known_warnings: usize,
    progress: Progress,
    last_update: Instant,
    limits: WatchLimits,
}

impl Watch {
    async fn open(&self, client: &mut Client) -> Result<Streaming<pb::WatchRunResponse>> {
        let is_local = client.is_local();
        let (run_id, caller) = (self.id.clone(), client.caller()?);
        let resume = pb::ResumeRunRequest { run_id, only_if_interrupted: true, budget: None, caller };
        let watch = pb::WatchRunRequest { run_id: self.id.clone(), after_sequence: self.after };
        let opened = client.ask(async |c| {
            if is_local {
                // Whoever follows a local run runs it, also after the process that did has gone.
                c.client.resume_run(resume.clone()).await?;
            }
            c.client.watch_run(watch.clone()).await
        });
        opened.await
    }

    async fn follow_one_stream(&mut self, client: &mut Client) -> Result<StreamEnd> {
        let mut updates = self.open(client).await?;
        let mut frames = interval(FRAME);
        frames.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut next_explanation = Instant::now() + IDLE;
        let mut paused = None;
        let mut actions = Actions::default();
        loop {
            let message = tokio::select! {
                message = updates.message() => message,
                _ = frames.tick() => {
                    // After a frame, so that the events which led to the pause have been shown.
                    if !self.limits.through_pauses && let Some(run) = paused {
                        return Ok(StreamEnd::Settled(run));
                    }
                    if self.limits.silence.is_some_and(|limit| self.last_update.elapsed() > limit) {
                        return Ok(StreamEnd::Silent);
                    }
                    if self.progress.is_idle() && next_explanation <= Instant::now() {
                        next_explanation = Instant::now() + IDLE_RECHECK;
                        self.explain_waits(client).await?;
                    }
                    actions.update(client, &mut self.progress);
                    self.progress.draw();
                    continue;
                }
            };
            let update = match message {
                Ok(Some(message)) => message.update,
                Ok(None) => return Ok(StreamEnd::Broken(Status::unavailable("the stream ended early"))),
                Err(status) => return Ok(StreamEnd::Broken(status)),
            };
            match update {
                Some(Update::Run(run)) => {
                    for warning in run.warnings.iter().skip(self.known_warnings) {
                        self.progress.notice(&format!("warning: {}", warning.message));
                    }
                    match run.state() {
                        pb::RunState::Running => paused = None,
                        pb::RunState::Paused => paused = Some(Box::new(run)),
                        _ => return Ok(StreamEnd::Settled(Box::new(run))),
                    }
                }
                Some(Update::Event(event)) => {
                    self.after = event.sequence;
                    self.last_update = Instant::now();
                    next_explanation = self.last_update + IDLE;
                    if !self.progress.knows(&event.step_id) {
                        self.progress.learn(&client.steps(&self.id).await?);
                    }
                    self.progress.event(&event);
                }
                Some(Update::Progress(progress)) => {
                    self.last_update = Instant::now();
                    self.progress.attempt(&progress);
                }
                None => {}
            }
        }
    }

    async fn explain_waits(&mut self, client: &mut Client) -> Result<()> {
        use pb::WaitReason::{Backoff, Merge, Steps};
        for wait in client.steps(&self.id).await?.iter().filter_map(|step| step.wait.as_ref()) {
            if !matches!(wait.reason(), Steps | Backoff | Merge) {
                self.progress.notice(&format!("The run {}", status::waiting(wait)));
            }
        }
        Ok(())
    }
}
