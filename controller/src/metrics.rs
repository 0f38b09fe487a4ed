//! Prometheus metrics. Labels are names that operators chose, or closed sets; never ids.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{GaugeVec, Histogram, HistogramOpts, IntCounterVec, Opts, Registry, TextEncoder};

use crate::model::EventKind;
use crate::scheduler::{Batch, Presence, Scheduler};

const SECONDS: [f64; 12] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0];
/// A submitter can give a binding any alias, so past this many names the rest count as `other`.
const MAX_PROVIDERS: usize = 64;
const VALID: &str = "metric names are valid and distinct";

pub(crate) struct Metrics {
    registry: Registry,
    turns: IntCounterVec,
    providers: Mutex<BTreeSet<String>>,
    runs: IntCounterVec,
    dispatch_delay: Histogram,
    turn_duration: Histogram,
    commit_duration: Histogram,
}

fn registered<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect(VALID);
    registry.register(Box::new(metric.clone())).expect(VALID);
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            registered(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name, help| {
            registered(
                &registry,
                Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into())),
            )
        };
        Self {
            turns: counter(
                "remuda_turns_total",
                "Ended turns, by failure category or success.",
                &["provider", "category"],
            ),
            runs: counter("remuda_runs_total", "Ended runs.", &["outcome"]),
            dispatch_delay: histogram(
                "remuda_dispatch_delay_seconds",
                "From a step being ready to its assignment.",
            ),
            turn_duration: histogram(
                "remuda_attempt_duration_seconds",
                "From a turn's assignment to its report.",
            ),
            commit_duration: histogram("remuda_commit_duration_seconds", "One transaction of the store."),
            providers: Mutex::default(),
            registry,
        }
    }
}

impl Metrics {
    pub(crate) fn observe(&self, batch: &Batch, commit: Duration) {
        self.commit_duration.observe(commit.as_secs_f64());
        batch.dispatch_delays.iter().for_each(|delay| self.dispatch_delay.observe(delay.as_secs_f64()));
        for event in &batch.events {
            match event.kind {
                EventKind::AgentCompleted => self.runs.with_label_values(&[event.outcome]).inc(),
                EventKind::AttemptEnded => {
                    let category = event.failure.map_or("success", |failure| failure.category.name());
                    self.turns.with_label_values(&[self.provider_label(&event.provider), category]).inc();
                    self.turn_duration.observe(event.duration.unwrap_or_default().as_secs_f64());
                }
                _ => {}
            }
        }
    }

    fn provider_label<'a>(&self, provider: &'a str) -> &'a str {
        let mut known = self.providers.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() < MAX_PROVIDERS {
            known.insert(provider.to_owned());
        }
        if known.contains(provider) { provider } else { "other" }
    }

    /// The exposition text: this process's counters, then the leader's gauges if it leads.
    pub(crate) fn render(&self, gauges: Option<Registry>) -> String {
        let own = Registry::new();
        let leader = registered(
            &own,
            GaugeVec::new(Opts::new("remuda_leader", "1 on the controller that leads."), &[]),
        );
        leader.with_label_values::<&str>(&[]).set(f64::from(gauges.is_some()));
        let families: Vec<_> =
            [&self.registry, &own].into_iter().chain(&gauges).flat_map(Registry::gather).collect();
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }
}

/// The fleet as it stands. Made anew for each scrape, so that what is gone leaves no series.
pub(crate) fn gauges(scheduler: &Scheduler) -> Registry {
    let registry = Registry::new();
    let gauge =
        |name, help, labels: &[&str]| registered(&registry, GaugeVec::new(Opts::new(name, help), labels));
    let single =
        |name, help, value: usize| gauge(name, help, &[]).with_label_values::<&str>(&[]).set(value as f64);
    let nodes = || scheduler.nodes();

    single(
        "remuda_queued_steps",
        "Steps that are ready and wait for a node, an account or budget.",
        scheduler.queued_steps(),
    );
    let running = nodes().map(|node| node.attempts.len()).sum();
    single("remuda_running_attempts", "Attempts on nodes.", running);
    // Scaling on the queue alone would remove nodes as soon as they had taken its steps.
    single("remuda_wanted_slots", "Queued steps plus running attempts.", scheduler.queued_steps() + running);
    let ready = nodes().filter(|node| node.presence() == Presence::Ready);
    single(
        "remuda_slots",
        "Slots of ready nodes.",
        ready.map(|node| node.record.profile.slots as usize).sum(),
    );
    single(
        "remuda_sidelined_bindings",
        "Bindings that are sidelined on some node.",
        nodes().map(|n| n.record.sidelined.len()).sum(),
    );

    let by_state = gauge("remuda_nodes", "Known nodes.", &["state"]);
    for presence in Presence::ALL {
        let count = nodes().filter(|node| node.presence() == presence).count();
        by_state.with_label_values(&[format!("{presence:?}").to_lowercase()]).set(count as f64);
    }
    let by_state = gauge("remuda_unfinished_runs", "Runs that have not ended.", &["state"]);
    ["running", "paused"].into_iter().for_each(|state| by_state.with_label_values(&[state]).set(0.0));
    scheduler.live_runs().for_each(|run| by_state.with_label_values(&[run.state.status.name()]).inc());

    let parked = gauge("remuda_account_parked", "1 while a vendor account is parked.", &["account"]);
    scheduler.accounts().for_each(|(name, account)| {
        parked.with_label_values(&[name]).set(f64::from(account.parking.is_some()))
    });

    let labels = ["budget", "unit"];
    let limit = gauge("remuda_budget_limit", "An operator's cap.", &labels);
    let spent = gauge("remuda_budget_spent", "Spent against it in its current period.", &labels);
    let reserved = gauge("remuda_budget_reserved", "Promised to running turns.", &labels);
    for budget in scheduler.shared_budgets() {
        for (gauge, amount) in
            [(&limit, budget.cap.amount()), (&spent, budget.spent), (&reserved, budget.reserved)]
        {
            let shown = budget.cap.with(amount);
            let units = [
                ("usd", shown.usd.map(|usd| usd.dollars())),
                ("tokens", shown.tokens.map(|tokens| tokens as f64)),
            ];
            for (unit, value) in units.into_iter().filter_map(|(unit, value)| Some((unit, value?))) {
                gauge.with_label_values(&[budget.name().as_str(), unit]).set(value);
            }
        }
    }
    registry
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Event;

    #[test]
    fn aliases_cannot_make_series_without_end() {
        let ended = |n| Event { provider: format!("alias-{n}"), ..EventKind::AttemptEnded.event() };
        let metrics = Metrics::default();
        let events = (0..MAX_PROVIDERS + 10).chain([0]).map(ended).collect();
        metrics.observe(&Batch { events, ..Batch::default() }, Duration::ZERO);

        let text = metrics.render(None);
        assert_eq!(text.matches("remuda_turns_total{").count(), MAX_PROVIDERS + 1);
        assert!(
            text.contains(r#"provider="other"} 10"#) && text.contains(r#"provider="alias-0"} 2"#),
            "{text}"
        );
    }
}
