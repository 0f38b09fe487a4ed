//! Describes nodes with what they run, and counts the fleet.

use std::collections::BTreeSet;

use remuda_proto::v1 as pb;

use super::Sees;
use crate::model::{RunStatus, SpendKey};
use crate::scheduler::{Node, Presence, Scheduler};
use crate::view;

const PROJECTS_NAMED: usize = 1000;

pub(crate) fn is_visible(node: &Node, sees: Sees<'_>) -> bool {
    let projects = &node.record.profile.projects;
    projects.is_empty() || projects.iter().any(|project| sees(project))
}

/// A node as the caller may see it, with its work for the caller's projects.
pub(crate) fn node(scheduler: &Scheduler, node: &Node, sees: Sees<'_>) -> pb::Node {
    let attempts = node.attempts.iter().filter_map(|id| scheduler.attempt(id));
    let work = attempts.filter(|(run, _)| sees(&run.spec.project)).map(|(run, attempt)| {
        let step = attempt.steps.first().map(|&index| &run.step(index).spec);
        pb::NodeWork {
            attempt_id: attempt.id.to_string(),
            run_id: run.spec.id.to_string(),
            step_id: step.map(|step| step.id.clone()).unwrap_or_default(),
            title: step.map_or(&run.spec.title, |step| &step.title).clone(),
        }
    });
    let mut described = pb::Node { work: work.collect(), ..view::node(node) };
    described.projects.retain(|project| sees(project));
    described
}

pub(crate) fn count(
    scheduler: &Scheduler,
    recent_projects: &[String],
    sees: Sees<'_>,
) -> pb::GetOverviewResponse {
    let mut counts = pb::GetOverviewResponse::default();
    for run in scheduler.live_runs().filter(|run| sees(&run.spec.project)) {
        counts.running_runs += u32::from(run.state.status == RunStatus::Running);
        counts.paused_runs += u32::from(run.state.status == RunStatus::Paused);
        counts.unfinished_steps += run.state.step_count - run.state.finished_steps;
    }
    for node in scheduler.nodes().filter(|node| is_visible(node, sees)) {
        let is_ready = node.presence() == Presence::Ready;
        let busy = node.attempts.len() as u32;
        counts.nodes += 1;
        counts.ready_nodes += u32::from(is_ready);
        counts.busy_slots += busy;
        counts.slots += if is_ready { node.record.profile.slots.max(busy) } else { busy };
    }
    let spenders = scheduler.spend_from(SpendKey::default()).map(|(key, _)| &key.project);
    let projects: BTreeSet<_> =
        scheduler.live_runs().map(|run| &run.spec.project).chain(spenders).chain(recent_projects).collect();
    counts.projects = projects.into_iter().filter(|name| sees(name)).take(PROJECTS_NAMED).cloned().collect();
    counts
}
