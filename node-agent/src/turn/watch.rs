//! One run of a CLI, from its first byte to its last: the stall clock, the meter and the allowance.

use std::time::Duration;

use jiff::Timestamp;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::{Amount, Cap};
use tokio::time::{Instant, sleep_until};

use super::pace::Pace;
use super::process::{Event, Process, READ_BUFFER_BYTES, Stream};
use super::reader::Reader;
use super::trail::{Follower, POLL_INTERVAL};
use super::transcripts::Transcript;
use super::{Control, Progress, TurnRequest, allowance, prompts};
use crate::dialect::Trail;
use crate::shim::protocol::{Ending, Outcome};

/// How long a turn that is short of allowance stays frozen, waiting for a grant.
const GRANT_WAIT: Duration = Duration::from_secs(2);
/// How long a CLI may take to give up the usage that it holds back during a tool call.
const FLUSH_WAIT: Duration = Duration::from_secs(3);
/// More tool calls than one reply makes: past this, the CLI's usage is not reaching us.
const UNMETERED_TOOL_CALLS: u64 = 64;
const BYTES_PER_TOKEN: usize = 4;

/// Why the agent ends a run.
#[derive(Clone, Copy)]
enum Stop {
    /// It stands even if the CLI turns out to have exited.
    Found(Failure),
    /// It gives way to a natural exit.
    Interrupted(Failure),
}

pub(super) struct Watch<'a> {
    pub(super) reader: Reader<'a>,
    request: &'a TurnRequest,
    control: &'a mut Control,
    transcript: Option<Transcript>,
    buffer: Vec<u8>,
    follower: Follower,
    trails: Vec<Trail>,
    earlier: Progress,
    last_read: Instant,
    allowance: Cap,
    needed: Amount,
    /// Frozen until then, for want of allowance.
    held_until: Option<Instant>,
    /// A reply that seemed to be the last has already been let through without enough allowance.
    excused: bool,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        mut reader: Reader<'a>,
        request: &'a TurnRequest,
        control: &'a mut Control,
        transcript: Option<Transcript>,
    ) -> Self {
        reader.begin(request, Timestamp::now());
        let (earlier, allowance) = (*control.progress.borrow(), *control.allowance.borrow_and_update());
        Self {
            reader,
            request,
            control,
            transcript,
            buffer: vec![0; READ_BUFFER_BYTES],
            follower: Follower::new(),
            trails: Vec::new(),
            earlier,
            last_read: Instant::now(),
            allowance,
            needed: Amount::ZERO,
            held_until: None,
            excused: false,
        }
    }

    /// Gives how the process ended, and the failure unless it is for the dialect to judge.
    pub(super) async fn run(&mut self, process: &mut Process) -> (Outcome, Option<Failure>) {
        let stop = self.follow(process).await.err();
        let (mut found, asked) = match stop {
            Some(Stop::Found(failure)) => (Some(failure), Some(failure)),
            Some(Stop::Interrupted(failure)) => (None, Some(failure)),
            None => (None, None),
        };
        // Catch up first: a CLI that has already finished must not be prodded, and lose its result.
        if stop.is_some() && self.reader.parser.dialect.flush(&self.reader.parser.facts).is_some() {
            found = found.or(self.drain(process));
            self.poll_trails(false);
        }
        let was_finished = self.reader.parser.facts.finished;
        let has_failed = found.is_some_and(|failure| failure.category == Category::ProviderRejected);
        let flushed = stop.is_some() && !was_finished && !has_failed && self.flush_usage(process).await;
        let mut outcome = process.finish().await;
        found = found.or(self.drain(process));
        self.poll_trails(true);
        self.reader.parser.facts.settle();
        if flushed {
            // Whatever it said or did after being interrupted is our doing, not its result.
            outcome.ending = Ending::Ordered;
            self.reader.parser.facts.finished = was_finished;
        }
        let failure = match outcome.ending {
            Ending::Natural(_) => found,
            ending => Some(ending.failure(asked.or(found))),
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

    async fn follow(&mut self, process: &mut Process) -> Result<(), Stop> {
        let mut alarm = std::pin::pin!(sleep_until(self.last_read + self.request.clocks.stall));
        let mut next_poll = self.last_read;
        loop {
            self.account(process).map_err(Stop::Interrupted)?;
            let mut wake_at = self.held_until.unwrap_or_else(|| self.stalls_at());
            if !self.trails.is_empty() {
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
                           () = &mut alarm => {
                               // Bytes that wait in the kernel show that we were slow, not the CLI.
                               if let Some((stream, count)) = process.read_now(&mut self.buffer) {
                                   self.take(stream, count).map_err(Stop::Found)?;
                               } else if self.held_until.is_none() && Instant::now() >= self.stalls_at() {
                                   let category =
            if self.may_be_asking() { Category::InteractivePrompt } else { Category::StallTimeout };
            return Err(Stop::Interrupted(category.into()));
                               }
                           }
                       }
            if !self.trails.is_empty() && Instant::now() >= next_poll {
                self.poll_trails(false);
                next_poll = Instant::now() + POLL_INTERVAL;
            }
        }
    }

    fn stalls_at(&self) -> Instant {
        let clocks = self.request.clocks;
        let patience = if self.reader.parser.facts.in_tool() { clocks.tool } else { clocks.stall };
        self.last_read + if self.may_be_asking() { patience.min(prompts::SILENCE) } else { patience }
    }

    /// A CLI that has reported success has nothing left to ask.
    fn may_be_asking(&self) -> bool {
        self.reader.parser.has_asked && !self.reader.parser.facts.finished
    }

    fn take(&mut self, stream: Stream, count: usize) -> Result<(), Failure> {
        self.last_read = Instant::now();
        let bytes = &self.buffer[..count];
        if let Some(transcript) = &mut self.transcript {
            transcript.write(bytes);
        }
        self.reader.parser.facts.now = Timestamp::now();
        let taken = self.reader.push(stream, bytes);
        self.trails.append(&mut self.reader.parser.facts.new_trails);
        taken
    }

    fn poll_trails(&mut self, is_last: bool) {
        self.follower.poll(&self.trails, is_last, &mut self.buffer, |line| self.reader.record(line));
    }

    /// Publishes what is new, and applies the allowance to it.
    fn account(&mut self, process: &mut Process) -> Result<(), Failure> {
        let latest = *self.control.allowance.borrow_and_update();
        let has_changed = std::mem::replace(&mut self.allowance, latest) != latest;
        let facts = &mut self.reader.parser.facts;
        let is_due = std::mem::take(&mut facts.allowance_due) || has_changed && facts.meter.requests() > 0;
        if facts.meter.take_changed() || is_due {
            self.publish_usage()?;
        } else {
            self.publish_progress();
        }

        let facts = &self.reader.parser.facts;
        if self.allowance.is_set() && facts.tool_calls_since_usage > UNMETERED_TOOL_CALLS && facts.meters_live
        {
            return Err(Failure::because(Category::SpendCap, Cause::Unmetered));
        }
        if facts.finished || self.allowance.covers(self.needed) {
            if self.held_until.take().is_some() {
                self.last_read = Instant::now();
            }
        } else if let Some(until) = self.held_until {
            if Instant::now() >= until {
                return Err(Category::SpendCap.into());
            }
        } else if is_due && (!facts.said_last_word || std::mem::replace(&mut self.excused, true)) {
            self.held_until = Some(Instant::now() + GRANT_WAIT);
        }
        process.set_pace(if self.held_until.is_some() { Pace::HELD } else { Pace::under(self.allowance) });
        Ok(())
    }

    /// Fails if a dollar cap cannot hold.
    pub(super) fn publish_usage(&mut self) -> Result<(), Failure> {
        let facts = &self.reader.parser.facts;
        let usage = facts.meter.usage();
        let mut largest = usage.largest_request.max(self.request.request_estimate);
        if facts.meter.is_prepaid() {
            largest.usd = Default::default();
        }
        self.needed = allowance::needed(usage.charge(), largest, 1 + facts.subagents);
        let is_unpriced = self.allowance.usd.is_some() && usage.unpriced_model().is_some();
        self.publish_progress();
        self.control.usage.send_if_modified(|sent| {
            let differs = *sent != usage;
            *sent = usage;
            differs
        });
        if is_unpriced { Err(Failure::because(Category::SpendCap, Cause::UnpricedModel)) } else { Ok(()) }
    }

    fn publish_progress(&self) {
        let facts = &self.reader.parser.facts;
        let progress = Progress {
            bytes: self.earlier.bytes + self.reader.bytes,
            tool_calls: self.earlier.tool_calls + facts.tool_calls,
            tool_in_flight: facts.in_tool(),
            needed: self.needed,
        };
        // It is always stored, but mostly only sampled: waking anyone for each read would slow the reading.
        self.control.progress.send_if_modified(|stored| {
            let is_news = stored.needed != progress.needed;
            *stored = progress;
            is_news
        });
    }

    /// Some CLIs report a request only once its tools end. Prods such a CLI, and says whether it did.
    async fn flush_usage(&mut self, process: &mut Process) -> bool {
        let parser = &self.reader.parser;
        let Some(order) = parser.dialect.flush(&parser.facts).filter(|_| self.held_until.is_none()) else {
            return false;
        };
        let requests = parser.facts.meter.requests();
        if !process.prod(order, FLUSH_WAIT) {
            return false;
        }
        let give_up_at = Instant::now() + FLUSH_WAIT;
        while self.reader.parser.facts.meter.requests() == requests && Instant::now() < give_up_at {
            match tokio::time::timeout(POLL_INTERVAL, process.next(&mut self.buffer)).await {
                Ok(Event::Read(stream, count)) => drop(self.take(stream, count)),
                Ok(_) => break,
                Err(_) => {}
            }
            self.poll_trails(false);
        }
        self.reader.parser.facts.was_flushed = self.reader.parser.facts.meter.requests() > requests;
        true
    }

    /// Charges for the requests that a killed CLI may have had in flight.
    pub(super) fn charge_cut_off(&mut self, first_request: Amount) {
        let parser = &mut self.reader.parser;
        let requests = parser.dialect.unreported_requests(&parser.facts);
        let facts = &mut parser.facts;
        let mut size = facts.meter.usage().largest_request.max(self.request.request_estimate);
        if size == Amount::ZERO {
            let prompt =
                (self.request.system_prompt.len() + self.request.prompt.len()).div_ceil(BYTES_PER_TOKEN);
            size = first_request.max(facts.meter.quote(facts.model.as_deref(), prompt as u64));
        }
        facts.meter.add_estimate(size.times(requests) - facts.open_request);
    }
}
