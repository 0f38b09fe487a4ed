//! Following one run of a CLI from its first byte to its last.
//!
//! It feeds the output to the reader, runs the stall clock, and does to the process what the guard or the
//! gateway decides.

use std::time::Duration;

use jiff::Timestamp;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::{Cap, Usage};
use tokio::time::{Instant, sleep_until, timeout};

use super::gated::{TurnGateway, no_gateway};
use super::usage_logs::{POLL_INTERVAL, Poll, UsageLogReader};
use super::{Clocks, Control, Progress, TurnRequest};
use crate::activity::Pending;
use crate::dialect::{QUESTION_SILENCE, Reader};
use crate::exec::{
    EndReason, Event, Feed, Outcome, OutputStream, Process, READ_BUFFER_BYTES, Transcript, Transcripts,
    Watchdog,
};
use crate::spend::Verdict;

/// How long a CLI may take to print the usage that it holds back during a tool call.
const FLUSH_WAIT: Duration = Duration::from_secs(3);

/// Nothing meters a turn while its agent is away, so a capped one must not run unwatched.
pub(super) fn watchdog_under(allowance: Cap) -> Watchdog {
    if allowance.is_set() { Watchdog::STRICT } else { Watchdog::RELAXED }
}

/// Why the agent ends a run.
#[derive(Clone, Copy)]
enum Stop {
    /// The output shows a failure, which stands even if the CLI turns out to have exited.
    Found(Failure),
    /// A clock, a cancel or the cap. It is forgotten if the CLI turns out to have exited.
    Interrupted(Failure),
}

pub(super) struct Watch<'a, 'r> {
    reader: &'a mut Reader<'r>,
    control: &'a mut Control,
    gateway: &'a mut TurnGateway,
    clocks: Clocks,
    max_repeats: u32,
    transcript: Option<Transcript>,
    feed: Option<Feed>,
    buffer: Vec<u8>,
    usage_logs: UsageLogReader,
    /// The progress of this turn's earlier runs.
    earlier: Progress,
    /// The zero of the guard's clock.
    started: Instant,
    last_read: Instant,
    /// The CLI is frozen until then, for want of allowance.
    held_until: Option<Instant>,
    /// The gateway is holding a request, so the CLI's silence is no stall.
    is_request_held: bool,
}

impl<'a, 'r> Watch<'a, 'r> {
    pub(super) fn new(
        reader: &'a mut Reader<'r>,
        control: &'a mut Control,
        gateway: &'a mut TurnGateway,
        request: &TurnRequest,
        clocks: Clocks,
        transcripts: &Transcripts,
    ) -> Self {
        let feed = transcripts.feed_for_turn(&request.attempt_id);
        *reader.activity() = feed.as_ref().map(|_| Pending::default());
        let earlier = *control.progress.borrow();
        let started = Instant::now();
        Self {
            reader,
            control,
            gateway,
            clocks,
            max_repeats: request.max_repeats,
            transcript: transcripts.open_for_turn(&request.attempt_id),
            feed,
            buffer: vec![0; READ_BUFFER_BYTES],
            usage_logs: UsageLogReader::new(),
            earlier,
            started,
            last_read: started,
            held_until: None,
            is_request_held: false,
        }
    }

    /// Gives how the process ended, and the failure unless that is for the dialect to judge.
    pub(super) async fn run(&mut self, process: &mut Process) -> (Outcome, Option<Failure>) {
        let stop = self.follow(process).await.err();
        let (mut found, asked) = match stop {
            Some(Stop::Found(failure)) => (Some(failure), Some(failure)),
            Some(Stop::Interrupted(failure)) => (None, Some(failure)),
            None => (None, None),
        };
        let mut flush_brought_usage = None;
        if stop.is_some() && !self.is_gated() && self.reader.flush().is_some() {
            // Catch up first: a CLI that has already finished must not be flushed, and lose its result.
            found = found.or(self.drain(process));
            self.read_usage_logs(Poll::Routine);
            let has_failed = found.is_some_and(|failure| failure.category == Category::ProviderRejected);
            if !has_failed && !self.reader.facts().is_finished() {
                flush_brought_usage = self.flush_usage(process).await;
            }
        }
        let mut outcome = process.finish().await;
        found = found.or(self.drain(process));
        self.read_usage_logs(Poll::Last);
        self.reader.end_records();
        found = found.or(self.leave_unused_gateway().err());
        if let Some(has_reported) = flush_brought_usage {
            outcome.reason = EndReason::Stopped;
            self.reader.end_flush(has_reported);
        }
        let failure = match outcome.reason {
            EndReason::Natural(_) => found,
            reason => Some(reason.failure(asked.or(found))),
        };
        (outcome, failure)
    }

    /// Gives the first failure in what the kernel holds, and reads on: the last lines may hold usage.
    fn drain(&mut self, process: &mut Process) -> Option<Failure> {
        let mut found = None;
        while let Some((stream, count)) = process.drain(&mut self.buffer) {
            found = found.or(self.take(stream, count).err());
        }
        found
    }

    /// Runs until the process has ended, or must be ended.
    async fn follow(&mut self, process: &mut Process) -> Result<(), Stop> {
        let mut alarm = std::pin::pin!(sleep_until(self.stalls_at()));
        let mut next_poll = self.started;
        loop {
            self.leave_unused_gateway().map_err(Stop::Found)?;
            if self.is_gated() {
                self.obey_gateway().map_err(Stop::Found)?;
            } else {
                self.apply_allowance(process).map_err(Stop::Interrupted)?;
            }
            let mut wake_at = self.held_until.unwrap_or_else(|| self.stalls_at());
            if self.has_usage_logs() {
                wake_at = wake_at.min(next_poll);
            }
            // An alarm that rings early is harmless, and cheaper than moving it for every read.
            if wake_at < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                event = process.next(&mut self.buffer) => match event {
                    Event::Read(stream, count) => self.take(stream, count).map_err(Stop::Found)?,
                    Event::Interrupted(category) => return Err(Stop::Interrupted(category.into())),
                    Event::Over => return Ok(()),
                },
                Ok(()) = self.control.allowance.changed() => {}
                Some(()) = async { self.gateway.gated()?.status.changed().await.ok() } => {}
                () = &mut alarm => self.check_for_stall(process)?,
            }
            if self.max_repeats > 0 && self.reader.facts().repeats() >= self.max_repeats {
                return Err(Stop::Interrupted(Failure::because(
                    Category::ProviderRuntime,
                    Cause::Repetition,
                )));
            }
            if self.has_usage_logs() && Instant::now() >= next_poll {
                self.read_usage_logs(Poll::Routine);
                next_poll = Instant::now() + POLL_INTERVAL;
            }
        }
    }

    fn check_for_stall(&mut self, process: &mut Process) -> Result<(), Stop> {
        // Bytes that wait in the kernel show that we were slow, not the CLI.
        let waiting = process.read_now(&mut self.buffer);
        if let Some((stream, count)) = waiting {
            return self.take(stream, count).map_err(Stop::Found);
        }
        if self.held_until.is_some() || self.is_request_held || Instant::now() < self.stalls_at() {
            return Ok(());
        }
        let category =
            if self.reader.may_be_asking() { Category::InteractivePrompt } else { Category::StallTimeout };
        Err(Stop::Interrupted(category.into()))
    }

    fn stalls_at(&self) -> Instant {
        let patience = if self.reader.facts().in_tool() { self.clocks.tool } else { self.clocks.stall };
        self.last_read + if self.reader.may_be_asking() { patience.min(QUESTION_SILENCE) } else { patience }
    }

    /// Takes the first `count` bytes of the buffer.
    fn take(&mut self, stream: OutputStream, count: usize) -> Result<(), Failure> {
        self.last_read = Instant::now();
        let bytes = &self.buffer[..count];
        if let Some(transcript) = &mut self.transcript {
            transcript.write(bytes);
        }
        let pushed = self.reader.push(stream, bytes, Timestamp::now());
        self.write_activity();
        pushed
    }

    fn write_activity(&mut self) {
        let activity = self.reader.activity();
        if let Some((feed, pending)) = self.feed.as_mut().zip(activity.as_mut()) {
            feed.write(pending.take());
            activity.take_if(|_| !feed.is_open());
        }
    }

    /// Writes the last of the activity, once the run has been judged.
    pub(super) fn end_activity(&mut self) {
        self.reader.activity().iter_mut().for_each(Pending::end_line);
        self.write_activity();
    }

    fn has_usage_logs(&self) -> bool {
        !self.reader.facts().usage_logs().is_empty()
    }

    fn read_usage_logs(&mut self, poll: Poll) {
        self.usage_logs.find_files(self.reader.facts().usage_logs(), poll);
        self.usage_logs.read_lines(poll, &mut self.buffer, |line| self.reader.record(line));
    }

    pub(super) fn is_gated(&self) -> bool {
        self.gateway.keeps_account()
    }

    /// A CLI that reports usage which the gateway never saw has some other way to a model, such as a login. Its
    /// turn goes on under the guard, if that is allowed.
    fn leave_unused_gateway(&mut self) -> Result<(), Failure> {
        let Some(gated) = self.gateway.gated() else { return Ok(()) };
        if gated.status.borrow().is_in_use || self.reader.facts().guard().meter().requests() == 0 {
            return Ok(());
        }
        tracing::warn!("the provider does not use the turn's gateway, so its cap is only estimated");
        let is_required = gated.is_required;
        *self.gateway = TurnGateway::None;
        if is_required { Err(no_gateway()) } else { Ok(()) }
    }

    fn obey_gateway(&mut self) -> Result<(), Failure> {
        let Some(gated) = self.gateway.gated() else { return Ok(()) };
        let status = *gated.status.borrow_and_update();
        if self.is_request_held {
            self.last_read = Instant::now();
        }
        self.is_request_held = status.is_holding;
        self.publish(None);
        status.failure.map_or(Ok(()), Err)
    }

    /// Publishes the usage of a run that has ended. Fails if a cap in dollars could not be kept for want of a price.
    pub(super) fn take_stock(&mut self) -> Result<(), Failure> {
        if self.is_gated() {
            self.publish(None);
            return Ok(());
        }
        let guard = self.reader.guard_mut();
        let usage = guard.take_stock();
        let priced = guard.require_prices(&usage);
        self.publish(Some(usage));
        priced
    }

    /// Asks the guard, publishes what is new, and freezes or thaws the CLI.
    fn apply_allowance(&mut self, process: &mut Process) -> Result<(), Failure> {
        let allowance = *self.control.allowance.borrow_and_update();
        let stage = self.reader.facts().stage();
        let guard = self.reader.guard_mut();
        guard.set_allowance(allowance);
        let decision = guard.decide(self.started.elapsed(), stage);
        self.publish(decision.usage);
        match decision.verdict {
            Verdict::Stop(failure) => return Err(failure),
            Verdict::HoldUntil(until) => {
                self.held_until = Some(self.started + until);
                process.set_watchdog(Watchdog::FROZEN);
            }
            Verdict::Go => {
                // A CLI that we froze was silent through no fault of its own.
                if self.held_until.is_some() {
                    self.last_read = Instant::now();
                }
                self.held_until = None;
                process.set_watchdog(watchdog_under(allowance));
            }
        }
        Ok(())
    }

    pub(super) fn reader(&mut self) -> &mut Reader<'r> {
        self.reader
    }

    /// Publishes the turn's progress, and then its usage if that is given.
    fn publish(&self, usage: Option<Usage>) {
        let facts = self.reader.facts();
        let progress = Progress {
            bytes: self.earlier.bytes + self.reader.bytes(),
            tool_calls: self.earlier.tool_calls + facts.tool_calls(),
            tool_in_flight: facts.in_tool(),
            needed: facts.guard().needed(),
        };
        // It is always stored, but mostly only sampled: waking anyone for each read would slow the reading.
        self.control.progress.send_if_modified(|stored| {
            let is_news = stored.needed != progress.needed;
            *stored = progress;
            is_news
        });
        if let Some(usage) = usage {
            self.control.usage.send_if_modified(|sent| {
                let is_news = *sent != usage;
                *sent = usage;
                is_news
            });
        }
    }

    /// Some CLIs report a request only once its tools end. Makes such a CLI report now, and says whether
    /// its usage came. Gives `None` if the CLI was left alone.
    async fn flush_usage(&mut self, process: &mut Process) -> Option<bool> {
        // Thawing a CLI that is out of allowance would let it spend more.
        if self.held_until.is_some() {
            return None;
        }
        let reports = |watch: &Self| watch.reader.facts().guard().meter().reports();
        let before = reports(self);
        let was_flushed = process.flush(self.reader.flush()?, FLUSH_WAIT);
        if !was_flushed {
            return None;
        }
        let give_up_at = Instant::now() + FLUSH_WAIT;
        while reports(self) == before && Instant::now() < give_up_at {
            match timeout(POLL_INTERVAL, process.next(&mut self.buffer)).await {
                Ok(Event::Read(stream, count)) => drop(self.take(stream, count)),
                Ok(Event::Over | Event::Interrupted(_)) => break,
                Err(_) => {}
            }
            self.read_usage_logs(Poll::Routine);
        }
        Some(reports(self) > before)
    }
}
