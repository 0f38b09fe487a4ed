//! Which of a turn's processes get which signal, to freeze the turn or to flush its usage.

use rustix::process::Signal;

use crate::exec::Flush;

/// One process of a turn.
pub(in crate::exec) trait Member {
    fn pid(&self) -> i32;
    fn session(&self) -> i32;
    /// It may have exited, or changed user; reclaiming deals with whatever is left.
    fn signal(&self, signal: Signal);
}

/// All the processes of a turn.
pub(in crate::exec) trait Members {
    /// The command itself, whose pid is also the id of the turn's first session.
    fn leader(&self) -> i32;
    /// Visits each, parents first.
    fn walk(&mut self, visit: impl FnMut(&dyn Member));
}

pub(in crate::exec) fn set_frozen(members: &mut impl Members, frozen: bool) {
    members.walk(|member| member.signal(if frozen { Signal::STOP } else { Signal::CONT }));
}

pub(in crate::exec) fn flush(members: &mut impl Members, flush: Flush) {
    match flush {
        Flush::KillTools => kill_tools(members),
        Flush::Terminate => terminate(members),
        Flush::Interrupt => {
            let leader = members.leader();
            signal_each(members, Signal::INT, |member| member.session() == leader);
        }
    }
}

/// Kills what the CLI's tool shells run. Each shell leads a session, and is left to exit by itself.
fn kill_tools(members: &mut impl Members) {
    let leader = members.leader();
    // Stopped first: a killed parent hands its children over before the walk can find them.
    for signal in [Signal::STOP, Signal::KILL, Signal::KILL, Signal::KILL] {
        signal_each(members, signal, |member| ![leader, member.pid()].contains(&member.session()));
    }
}

/// Asks the CLI's own processes to stop, but not its launcher, whose exit would end the turn first.
fn terminate(members: &mut impl Members) {
    let leader = members.leader();
    let is_launched = |member: &dyn Member| member.session() == leader && member.pid() != leader;
    if !signal_each(members, Signal::TERM, is_launched) {
        signal_each(members, Signal::TERM, |member| member.pid() == leader);
    }
}

/// Says whether any was chosen.
fn signal_each(members: &mut impl Members, signal: Signal, is_chosen: impl Fn(&dyn Member) -> bool) -> bool {
    let mut was_any_chosen = false;
    members.walk(|member| {
        if is_chosen(member) {
            was_any_chosen = true;
            member.signal(signal);
        }
    });
    was_any_chosen
}
