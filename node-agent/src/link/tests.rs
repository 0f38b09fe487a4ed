use remuda_common::money::Usd;

use super::*;

const LEASE: u64 = 20;

struct Rig {
    link: Link,
    now: Duration,
}

fn dollars(dollars: u64) -> Cap {
    Cap { usd: Some(Usd::from_micros(dollars * 1_000_000)), tokens: None }
}

fn assignment(id: &str) -> FromController {
    let turn = pb::TurnWork { allowance: Some(dollars(5).into()), ..Default::default() };
    let work = Some(pb::assignment::Work::Turn(turn));
    FromController::Assignment(pb::Assignment { attempt_id: id.into(), work, ..Default::default() })
}

fn send(message: ToController) -> Action {
    Action::Send(Box::new(message))
}

fn concluded(id: &str, category: Category) -> Action {
    Action::Conclude(Box::new(failed(id, category.into())))
}

impl Rig {
    fn connected() -> Self {
        let mut rig = Self { link: Link::new(pb::Hello::default(), Vec::new()).0, now: Duration::ZERO };
        rig.feed(Input::Connected);
        rig.welcome();
        rig
    }

    fn running(id: &str) -> Self {
        let mut rig = Self::connected();
        assert!(matches!(rig.receive(assignment(id))[..], [Action::Journal(_)]));
        assert!(matches!(rig.feed(Input::Journalled(id.into()))[..], [Action::Start(_)]));
        rig
    }

    fn feed(&mut self, input: Input) -> Vec<Action> {
        self.link.handle(self.now, input)
    }

    fn receive(&mut self, message: FromController) -> Vec<Action> {
        self.feed(Input::Message(Box::new(message)))
    }

    fn welcome(&mut self) -> Vec<Action> {
        let [lease, heartbeat_interval] =
            [LEASE, 2].map(|seconds| Some(wire::duration(Duration::from_secs(seconds))));
        self.receive(FromController::Welcome(pb::Welcome { lease, heartbeat_interval, ..Default::default() }))
    }

    fn at(&mut self, seconds: u64) -> &mut Self {
        self.now = Duration::from_secs(seconds);
        self
    }

    fn ack_heartbeat(&mut self, sequence: u64) -> Vec<Action> {
        self.receive(FromController::HeartbeatAck(pb::HeartbeatAck { sequence }))
    }

    fn want(&mut self, amount: u64) -> Vec<Action> {
        self.feed(Input::Usage { attempt_id: "a".into(), usage: Usage::default(), wanted: dollars(amount) })
    }

    fn grant(&mut self, sequence: u64, amount: u64) -> Vec<Action> {
        let allowance = Some(dollars(amount).into());
        self.receive(FromController::Grant(pb::Grant {
            attempt_id: "a".into(),
            sequence,
            allowance,
            more_may_come: false,
        }))
    }
}

#[test]
fn a_report_is_resent_until_acknowledged_and_repeats_start_nothing() {
    let mut rig = Rig::running("a");
    assert_eq!(rig.receive(assignment("a")), []);
    rig.feed(Input::Disconnected);
    let report = pb::Report { attempt_id: "a".into(), succeeded: true, ..Default::default() };
    assert_eq!(rig.feed(Input::Reported(Box::new(report.clone()))), []);
    let hello =
        pb::Hello { attempt_ids: vec!["a".into()], status: Some(Default::default()), ..Default::default() };
    assert_eq!(rig.feed(Input::Connected), [send(ToController::Hello(hello))]);
    assert!(rig.welcome().contains(&send(ToController::Report(report))));
    let ack = FromController::ReportAck(pb::ReportAck { attempt_id: "a".into() });
    assert_eq!(rig.receive(ack.clone()), [Action::Forget("a".into())]);
    assert_eq!([rig.receive(ack), rig.receive(assignment("a"))], [[], []]);
}

#[test]
fn the_lease_counts_from_the_sending_and_a_late_renewal_revives_nothing() {
    let mut rig = Rig::running("a");
    rig.at(2).feed(Input::Tick);
    rig.at(4).feed(Input::Tick);
    assert_eq!(rig.at(7).ack_heartbeat(1), [Action::SetLease(Duration::from_secs(2 + LEASE))]);
    assert_eq!(rig.ack_heartbeat(1), []);
    let ended = Action::Cancel { attempt_id: "a".into(), category: Category::NodeLost };
    assert_eq!(rig.at(2 + LEASE).ack_heartbeat(2)[0], ended);
}

#[test]
fn nothing_starts_without_a_lease() {
    let mut rig = Rig::connected();
    rig.receive(assignment("a"));
    assert_eq!(rig.at(LEASE).feed(Input::Journalled("a".into())), [concluded("a", Category::NodeLost)]);
}

#[test]
fn a_silent_stream_is_given_up() {
    let mut rig = Rig::running("a");
    assert!(!rig.at(7).feed(Input::Tick).contains(&Action::Reconnect));
    assert_eq!(rig.at(8).feed(Input::Tick), [Action::Reconnect]);
    rig.feed(Input::Connected);
    assert_eq!(rig.at(18).feed(Input::Tick), [Action::Reconnect]);
}

#[test]
fn a_cancel_that_overtakes_its_assignment_fences_it() {
    let mut rig = Rig::connected();
    let cancel = |id: &str| FromController::Cancel(pb::CancelAttempt { attempt_id: id.into() });
    assert_eq!(rig.receive(cancel("a")), [concluded("a", Category::Canceled)]);
    assert_eq!(rig.receive(assignment("a")), []);
    rig.receive(assignment("b"));
    rig.receive(cancel("b"));
    assert_eq!(rig.feed(Input::Journalled("b".into())), [concluded("b", Category::Canceled)]);
}

#[test]
fn a_release_lowers_the_allowance_first_and_voids_earlier_grants() {
    let mut rig = Rig::running("a");
    let allowed = |amount| Action::SetAllowance { attempt_id: "a".into(), allowance: dollars(amount) };
    assert!(matches!(rig.want(9)[..], [Action::Send(_)]));
    assert_eq!(rig.want(3)[0], allowed(3));
    assert_eq!(rig.grant(1, 9), []);
    rig.want(8);
    rig.want(6);
    assert_eq!([rig.grant(3, 8), rig.grant(5, 8)], [[], []]);
    assert_eq!(rig.grant(4, 6), [allowed(6)]);
}

#[test]
fn an_attempt_that_died_with_its_agent_is_lost_with_incomplete_usage() {
    let (_, actions) =
        Link::new(pb::Hello::default(), vec![Recovered { attempt_id: "a".into(), ..Default::default() }]);
    let [Action::Conclude(report)] = &actions[..] else { panic!("{actions:?}") };
    assert!(report.usage_incomplete && report.failure == Some(Failure::new(Category::NodeLost).into()));
}

#[test]
fn a_drain_ends_only_when_the_controller_has_heard_of_it() {
    let mut rig = Rig::connected();
    rig.feed(Input::Drain);
    assert!(!rig.link.is_drained());
    rig.ack_heartbeat(1);
    assert!(rig.link.is_drained());
    assert_eq!(rig.receive(assignment("a")), [concluded("a", Category::NodeLost)]);
}

#[test]
fn a_full_disk_is_announced_before_the_attempt_fails_and_then_clears() {
    let mut rig = Rig::connected();
    rig.receive(assignment("a"));
    let full = Failure::because(Category::Workspace, Cause::DiskFull);
    let status =
        |unavailable| send(ToController::Status(pb::NodeStatus { unavailable, ..Default::default() }));
    let expected = [status(Some(full.into())), Action::Conclude(Box::new(failed("a", full)))];
    assert_eq!(rig.feed(Input::JournalFailed("a".into())), expected);
    assert_eq!(rig.feed(Input::DiskFull(false)), [status(None)]);
}

#[test]
fn progress_is_sent_at_most_once_a_second() {
    let mut rig = Rig::running("a");
    let progress = |output_bytes| {
        Input::Progress(pb::Progress { attempt_id: "a".into(), output_bytes, ..Default::default() })
    };
    assert_eq!(
        [rig.feed(progress(1)).len(), rig.feed(progress(2)).len(), rig.at(1).feed(progress(2)).len()],
        [1, 0, 1]
    );
}
