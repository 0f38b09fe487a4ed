//! A shim's watch over its command, and its account of how the command ended.

use std::io;
use std::time::Duration;

use super::{Instruction, Limits};
use crate::exec::{EndReason, ExitStatus, Flush, Outcome, uptime};

/// How often a kill may fail before the clean-up counts as failed.
pub(in crate::exec) const KILL_TRIES: u32 = 3;
/// How long reclaiming may take in all, however fast the processes fork.
pub(in crate::exec) const RECLAIM_LIMIT: Duration = Duration::from_secs(15);
pub(in crate::exec) const RECLAIM_PAUSE: Duration = Duration::from_millis(20);
/// Sleeps do not count a suspend, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// A command and everything that it starts, as one system holds them.
pub(in crate::exec) trait ProcessTree {
    /// This must leave the leader's id in our hands, so that it cannot be reused.
    fn leader_has_exited(&self) -> io::Result<bool>;

    /// Takes note of new members, if the system does not, and says how long it may be until the next call.
    fn keep_up(&mut self) -> Duration {
        Duration::MAX
    }

    fn set_frozen(&mut self, frozen: bool);

    fn flush(&mut self, flush: Flush);

    /// The memory of all members that no file backs.
    fn private_bytes(&mut self) -> u64;

    /// Whether the kernel killed a member for passing the memory limit.
    fn was_out_of_memory(&self) -> bool {
        false
    }

    /// Kills everything. Gives how the leader ended, and whether nothing is left.
    fn reclaim(self) -> (Option<EndReason>, bool);
}

/// What came from the agent during one sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::exec) enum Heard {
    Nothing,
    Instruction(Instruction),
    HangUp,
}

impl Heard {
    /// Blocks until the agent has spoken or gone.
    pub(in crate::exec) fn read(agent: impl io::Read) -> Self {
        Instruction::read(agent).map_or(Self::HangUp, Self::Instruction)
    }
}

/// The one place that decides between a natural exit and a forced end. `listen` sleeps until the agent speaks, the
/// leader exits or the time that it is given has passed.
pub(in crate::exec) fn supervise<T: ProcessTree>(
    mut tree: T,
    limits: Limits,
    listen: impl FnMut(&T, Duration) -> io::Result<Heard>,
) -> Outcome {
    let watched = watch(&mut tree, limits, listen);
    let out_of_memory = tree.was_out_of_memory();
    let (ended, clean) = tree.reclaim();
    let reason = match (&watched, ended) {
        _ if out_of_memory => EndReason::OutOfMemory,
        (Ok(Some(reason)), None | Some(EndReason::Natural(ExitStatus::KILLED))) => *reason,
        // Whatever we meant to do, the command got there first.
        (_, Some(ended)) => ended,
        (_, None) => EndReason::Lost,
    };
    Outcome { reason, clean: clean && watched.is_ok() }
}

/// Waits for a reason to end the command, or gives `None` once it has exited by itself.
fn watch<T: ProcessTree>(
    tree: &mut T,
    limits: Limits,
    mut listen: impl FnMut(&T, Duration) -> io::Result<Heard>,
) -> io::Result<Option<EndReason>> {
    let mut timer = limits.timer;
    let mut frozen = false;
    let memory_limit = limits.sampled_memory_limit;
    let mut next_sample =
        if memory_limit.is_some() { uptime() + MEMORY_SAMPLE_INTERVAL } else { Duration::MAX };
    loop {
        let freeze_at = if frozen { Duration::MAX } else { timer.freeze_at };
        let wake_at = limits.deadline.min(timer.end_at).min(freeze_at).min(next_sample);
        let sleep = tree.keep_up().min(wake_at.saturating_sub(uptime())).min(LONGEST_SLEEP);
        let heard = listen(tree, sleep)?;
        if tree.leader_has_exited()? {
            return Ok(None);
        }
        match heard {
            Heard::Nothing => {}
            Heard::Instruction(Instruction::Renew(renewed)) => timer = renewed,
            Heard::Instruction(Instruction::Flush(flush)) => tree.flush(flush),
            Heard::Instruction(Instruction::End) => return Ok(Some(EndReason::Stopped)),
            Heard::HangUp => return Ok(Some(EndReason::AgentSilent)),
        }

        let now = uptime();
        if now >= limits.deadline {
            return Ok(Some(EndReason::Deadline));
        }
        // A later renewal may be queued behind this instruction.
        if now >= timer.end_at && heard == Heard::Nothing {
            return Ok(Some(EndReason::AgentSilent));
        }
        if frozen != (now >= timer.freeze_at) {
            frozen = !frozen;
            tree.set_frozen(frozen);
        }
        if now >= next_sample {
            if memory_limit.is_some_and(|limit| tree.private_bytes() > limit) {
                return Ok(Some(EndReason::OutOfMemory));
            }
            next_sample = uptime() + MEMORY_SAMPLE_INTERVAL;
        }
    }
}
