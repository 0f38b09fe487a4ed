//! Follows a run until it ends or pauses, and then delivers its branch and prints the result.

use std::time::Duration;

use remuda_proto::v1 as pb;

use super::inspect::{self, Printed};
use super::stop::Stop;
use super::watch::{self, WatchLimits};
use super::{delivery, hosting, prompts};
use crate::args::DeliveryArgs;
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::git::{Repository, current_repository};
use crate::local::Hosting;
use crate::output;
use crate::settings::Settings;

pub(super) struct Following<'a> {
    /// Where to deliver; otherwise the current repository, if the run is its own.
    pub repository: Option<&'a Repository>,
    /// The branch that the work is for, in case the controller does not record it.
    pub base_branch: String,
    pub delivery: &'a DeliveryArgs,
    pub limits: WatchLimits,
    pub printed: Printed,
}

/// `remuda watch`.
pub(super) async fn run(
    settings: &Settings,
    id: &str,
    silence: Option<Duration>,
    delivery: DeliveryArgs,
) -> Result<Exit> {
    let mut client = Client::open(settings, Hosting::shared()).await?;
    let mut stop = Stop::listen()?;
    let following = Following {
        repository: None,
        base_branch: String::new(),
        delivery: &delivery,
        limits: WatchLimits { silence, through_pauses: false },
        printed: Printed::json_or_table(settings.global.json),
    };
    let outcome = match client.named_run(id).await {
        Ok(run) => following.follow_and_deliver(&mut client, run, &mut stop).await.map_err(Failure::midway),
        Err(failure) => Err(failure),
    };
    match outcome {
        // Staying for the very run that it gave up on would not be giving up. The run stays resumable.
        Ok(Exit::StillRunning) => client.stop_hosting().await,
        _ => hosting::leave(&mut client, Some(stop)).await,
    }
    outcome
}

impl Following<'_> {
    pub(super) async fn follow_and_deliver(
        &self,
        client: &mut Client,
        run: pb::Run,
        stop: &mut Stop,
    ) -> Result<Exit> {
        let id = run.id.clone();
        tokio::select! {
            settled = self.until_settled(client, run) => match settled? {
                Some(run) => self.conclude(client, &run).await,
                None => self.give_up(client, &id).await,
            },
            () = stop.asked() => self.interrupt(client, &id).await,
        }
    }

    /// As [`watch::until_settled`]. On a terminal, a run that pauses for a person asks them, and goes on.
    async fn until_settled(&self, client: &mut Client, mut run: pb::Run) -> Result<Option<pb::Run>> {
        loop {
            let Some(settled) = watch::until_settled(client, run, self.limits).await? else {
                return Ok(None);
            };
            let may_ask = settled.state() == pb::RunState::Paused
                && self.printed != Printed::Json
                && prompts::is_attended();
            if !may_ask || !prompts::ask_about(client, &settled).await? {
                return Ok(Some(settled));
            }
            // From where the last watch ended, so that what the answer set off is shown too.
            run = settled;
        }
    }

    /// Delivers the run's branch, and prints the result.
    async fn conclude(&self, client: &mut Client, run: &pb::Run) -> Result<Exit> {
        let steps = client.steps(&run.id).await?;
        let here = if self.repository.is_none() { current_repository_of(run) } else { None };
        let repository = self.repository.or(here.as_ref());
        let base_branch = if run.base_branch.is_empty() { &self.base_branch } else { &run.base_branch };
        let run = &pb::Run { base_branch: base_branch.clone(), ..run.clone() };
        // A failed delivery is reported last, so that the result is printed all the same.
        let delivered = delivery::deliver(client, repository, run, &steps, self.delivery).await;
        inspect::print_run(client, run, &steps, self.printed).await?;
        if self.printed == Printed::Json && !run.reason.is_empty() {
            output::note(output::harmless(&run.reason));
        }
        for line in delivered? {
            self.printed.remark(&line);
        }
        Ok(match run.state() {
            pb::RunState::Succeeded => Exit::Done,
            pb::RunState::Paused | pb::RunState::Running => Exit::Paused,
            pb::RunState::Failed | pb::RunState::Canceled | pb::RunState::Unspecified => Exit::Failed,
        })
    }

    async fn give_up(&self, client: &mut Client, id: &str) -> Result<Exit> {
        output::note(format_args!(
            "Run {id} has been silent, and has not failed. Look again with `remuda watch {id}`."
        ));
        let run = client.run(id).await?;
        inspect::show(client, &run, self.printed).await?;
        Ok(Exit::StillRunning)
    }

    async fn interrupt(&self, client: &mut Client, id: &str) -> Result<Exit> {
        if !client.is_local() {
            output::note(format_args!(
                "The run goes on. Follow it with `remuda watch {id}`, or end it with `remuda cancel {id}`."
            ));
            return Ok(Exit::Detached);
        }
        if client.host().is_some() {
            output::note("Stopping the turns and saving their work.");
            client.stop_hosting().await;
        } else {
            output::note("Another remuda runs this run's turns; they will finish, and no more will start.");
            pause_unless_ended(client, id).await?;
        }
        let run = client.run(id).await?;
        self.conclude(client, &run).await
    }
}

/// The current repository, if `run` started from one of its commits.
fn current_repository_of(run: &pb::Run) -> Option<Repository> {
    if run.branch.is_empty() {
        return None;
    }
    current_repository().filter(|here| here.has_commit(&run.source_commit) || here.has_commit(&run.base))
}

async fn pause_unless_ended(client: &mut Client, id: &str) -> Result<()> {
    let request = pb::PauseRunRequest { run_id: id.to_owned() };
    match client.ask(async |c| c.client.pause_run(request.clone()).await).await {
        // It has ended meanwhile.
        Err(failure) if failure.exit == Exit::Usage => Ok(()),
        paused => paused.map(drop),
    }
}

/// Without `--timeout`, the limit is the one that radioactive-ralph's observer would have.
pub(super) fn timeout_or_default(given: Option<Duration>) -> Result<Option<Duration>> {
    const VARIABLE: &str = "RALPH_TERMINAL_OBSERVER_TIMEOUT_MS";
    let set = std::env::var(VARIABLE).unwrap_or_default();
    if given.is_some() || set.trim().is_empty() {
        return Ok(given);
    }
    match set.trim().parse() {
        Ok(0) | Err(_) => {
            Err(Failure::usage(format!("{VARIABLE} must be a number of milliseconds above zero")))
        }
        Ok(milliseconds) => Ok(Some(Duration::from_millis(milliseconds))),
    }
}
