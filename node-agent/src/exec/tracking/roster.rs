//! Who belongs to a turn, and how they are killed.
//!
//! A process belongs if it has been seen to belong before, if its parent belongs, or if it is in a session that a
//! member is or was in. No stranger can join such a session, since a process can only inherit one or make its own.
//! What gets away is a process that makes a session and loses its parent between two looks.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::Signal;

use super::{Identity, Listed, ProcessTable};
use crate::exec::shim::{KILL_TRIES, RECLAIM_LIMIT};
use crate::exec::unix::signals::{Member, Members};

/// A look is not one instant, so it can miss the child of a member that exits meanwhile. The next one finds it.
const EMPTY_LOOKS: u32 = 2;
/// A token goes bad when its process runs another program.
const SIGNAL_TRIES: u32 = 3;

pub(super) struct Roster<T> {
    pub(super) table: T,
    /// The caller leaves it unreaped, so neither its pid nor the session of that id can go to a stranger.
    leader: i32,
    /// The members at the last look, oldest first, and so parents before their children.
    members: Vec<Listed>,
}

impl<T: ProcessTable> Roster<T> {
    pub(super) fn new(table: T, leader: i32) -> Self {
        Self { table, leader, members: Vec::new() }
    }

    /// Brings the members up to date.
    pub(super) fn look(&mut self) -> io::Result<&[Listed]> {
        let mut all: Vec<_> =
            self.table.pids()?.into_iter().filter_map(|pid| self.table.describe(pid)).collect();
        all.sort_by_key(|process| process.identity);
        let known: BTreeSet<_> = self.members.iter().map(|member| member.identity).collect();
        let mut sessions: BTreeSet<_> = self.members.iter().map(|member| member.session).collect();
        // A session's id is free once the session is empty, and so may be a stranger's pid by now.
        for stranger in all.iter().filter(|process| !known.contains(&process.identity)) {
            sessions.remove(&stranger.identity.pid);
        }
        sessions.insert(self.leader);

        let mut pids = BTreeSet::new();
        all.retain(|process| {
            let belongs = known.contains(&process.identity)
                || sessions.contains(&process.session)
                || pids.contains(&process.parent);
            if belongs {
                pids.insert(process.identity.pid);
                sessions.insert(process.session);
            }
            belongs
        });
        self.members = all;
        Ok(&self.members)
    }

    /// As of the last look.
    pub(super) fn private_bytes(&self) -> u64 {
        self.members.iter().map(|member| self.table.private_bytes(member.identity.pid)).sum()
    }

    /// Kills every member, and says whether none is left. `pause` gives the killed time to go.
    pub(super) fn reclaim(&mut self, mut pause: impl FnMut()) -> bool {
        let started = Instant::now();
        let (mut empty_looks, mut failed_rounds) = (0, 0);
        while empty_looks < EMPTY_LOOKS {
            let Ok(members) = self.look() else { return false };
            if members.is_empty() {
                empty_looks += 1;
                continue;
            } else if failed_rounds == KILL_TRIES || started.elapsed() > RECLAIM_LIMIT {
                return false;
            }
            // Or a shell would see its child die, and go on to its next command or exit as if by itself.
            for member in &self.members {
                let _ = signal(&self.table, member.identity, Signal::STOP);
            }
            // Children first, since a child that was not listed is found only while its parent lives.
            let kills =
                self.members.iter().rev().map(|member| signal(&self.table, member.identity, Signal::KILL));
            failed_rounds += u32::from(kills.filter(Result::is_err).count() > 0);
            empty_looks = 0;
            pause();
        }
        true
    }
}

/// A process that has gone is no error. No signal goes to a bare pid, which may have been reused.
fn signal(table: &impl ProcessTable, identity: Identity, signal: Signal) -> Result<(), Errno> {
    for _ in 0..SIGNAL_TRIES {
        let Some(token) = table.token(identity.pid) else { break };
        // Checked after the token is taken: only then is the token known to be that of the process that was listed.
        if table.describe(identity.pid).is_none_or(|now| now.identity != identity) {
            break;
        }
        match table.signal(token, signal) {
            Err(Errno::SRCH) => {}
            sent => return sent,
        }
    }
    Ok(())
}

struct Tracked<'a, T>(&'a T, Listed);

impl<T: ProcessTable> Member for Tracked<'_, T> {
    fn pid(&self) -> i32 {
        self.1.identity.pid
    }

    fn session(&self) -> i32 {
        self.1.session
    }

    fn signal(&self, chosen: Signal) {
        let _ = signal(self.0, self.1.identity, chosen);
    }
}

impl<T: ProcessTable> Members for Roster<T> {
    fn leader(&self) -> i32 {
        self.leader
    }

    fn walk(&mut self, mut visit: impl FnMut(&dyn Member)) {
        // If it fails, the members of the last look are the best that is known.
        let _ = self.look();
        self.members.iter().for_each(|&member| visit(&Tracked(&self.table, member)));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const LEADER: i32 = 10;

    /// Stands in for what a real kernel cannot be made to do on cue.
    #[derive(Default)]
    struct Staged {
        processes: RefCell<Vec<Listed>>,
        /// Takes the place of the process with its pid, just as a token is taken.
        usurper: Cell<Option<Listed>>,
        refusals: Cell<u32>,
        is_blind: bool,
        stopped: RefCell<Vec<i32>>,
        killed: RefCell<Vec<i32>>,
    }

    impl ProcessTable for Staged {
        type Token = i32;

        fn pids(&self) -> io::Result<Vec<i32>> {
            let pids = self.processes.borrow().iter().map(|process| process.identity.pid).collect();
            if self.is_blind { Err(Errno::PERM.into()) } else { Ok(pids) }
        }

        fn describe(&self, pid: i32) -> Option<Listed> {
            self.processes.borrow().iter().find(|process| process.identity.pid == pid).copied()
        }

        fn token(&self, pid: i32) -> Option<i32> {
            if let Some(usurper) = self.usurper.take() {
                self.processes.borrow_mut().retain(|process| process.identity.pid != usurper.identity.pid);
                self.processes.borrow_mut().push(usurper);
            }
            Some(pid)
        }

        fn signal(&self, pid: i32, signal: Signal) -> Result<(), Errno> {
            if signal == Signal::STOP {
                self.stopped.borrow_mut().push(pid);
                return Ok(());
            }
            self.killed.borrow_mut().push(pid);
            if self.refusals.replace(self.refusals.get().saturating_sub(1)) > 0 {
                return Err(Errno::PERM);
            }
            self.processes.borrow_mut().retain(|process| process.identity.pid != pid);
            Ok(())
        }

        fn private_bytes(&self, _: i32) -> u64 {
            0
        }
    }

    fn process(birth: u64, pid: i32, parent: i32, session: i32) -> Listed {
        Listed { identity: Identity { birth, pid }, parent, session }
    }

    fn roster(processes: &[Listed]) -> Roster<Staged> {
        Roster::new(Staged { processes: processes.to_vec().into(), ..Staged::default() }, LEADER)
    }

    fn members_among(roster: &mut Roster<Staged>, processes: &[Listed]) -> Vec<i32> {
        roster.table.processes.replace(processes.to_vec());
        roster.look().unwrap().iter().map(|member| member.identity.pid).collect()
    }

    #[test]
    fn children_die_before_their_parents_and_strangers_are_spared() {
        let (orphan, in_own_session, stranger) =
            (process(2, 30, 1, LEADER), process(3, 20, LEADER, 20), process(4, 40, 1, 40));
        let mut roster =
            roster(&[process(5, 7, 20, 20), stranger, in_own_session, orphan, process(1, LEADER, 9, LEADER)]);
        assert!(roster.reclaim(|| ()));
        assert_eq!(roster.table.killed.take(), [7, 20, 30, LEADER]);
        assert_eq!(roster.table.stopped.take(), [LEADER, 30, 20, 7]);
    }

    #[test]
    fn a_session_outlives_its_leader_until_a_stranger_has_its_id() {
        let mut roster = roster(&[]);
        assert_eq!(
            members_among(&mut roster, &[process(1, LEADER, 9, LEADER), process(2, 20, LEADER, 20)]),
            [LEADER, 20]
        );
        assert_eq!(members_among(&mut roster, &[process(3, 21, 1, 20)]), [21]);
        assert_eq!(members_among(&mut roster, &[process(8, 20, 1, 20), process(9, 21, 20, 20)]), [0; 0]);
    }

    #[test]
    fn a_pid_that_is_reused_after_the_look_is_not_signalled() {
        let mut roster = roster(&[process(2, 20, 1, LEADER)]);
        roster.table.usurper.set(Some(process(9, 20, 1, 20)));
        assert!(roster.reclaim(|| ()));
        assert_eq!((roster.table.stopped.take(), roster.table.killed.take()), (vec![], vec![]));
    }

    #[test]
    fn a_failing_kill_is_tried_three_times() {
        for (refusals, clean) in [(2, true), (3, false)] {
            let mut roster = roster(&[process(2, 20, 1, LEADER)]);
            roster.table.refusals.set(refusals);
            assert_eq!((roster.reclaim(|| ()), roster.table.killed.take()), (clean, vec![20; 3]));
        }
    }

    #[test]
    fn a_table_that_cannot_be_read_proves_nothing() {
        assert!(!Roster::new(Staged { is_blind: true, ..Staged::default() }, LEADER).reclaim(|| ()));
    }
}
