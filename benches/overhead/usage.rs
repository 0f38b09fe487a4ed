//! What a process uses, from `/proc`.

use std::fs;

use crate::support::Fleet;

fn mebibytes(pid: u32, field: &str) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let line = rollup.lines().find_map(|line| line.strip_prefix(field));
    line.map_or(0.0, |line| line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0)
}

/// What no file backs: the heap and the stacks.
pub(crate) fn anonymous(pid: u32) -> f64 {
    mebibytes(pid, "Anonymous:")
}

pub(crate) fn resident(pid: u32) -> f64 {
    mebibytes(pid, "Rss:")
}

pub(crate) fn proportional(pid: u32) -> f64 {
    mebibytes(pid, "Pss:")
}

pub(crate) fn children(parent: u32) -> Vec<u32> {
    let everyone =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    everyone.filter(|&pid| stat(pid).get(1) == Some(&parent.to_string())).collect()
}

/// A node agent, its spawner and its shims, but not their providers.
pub(crate) fn node_processes(agent: u32) -> Vec<u32> {
    let spawners = children(agent);
    let shims: Vec<_> = spawners.iter().copied().flat_map(children).collect();
    [vec![agent], spawners, shims].concat()
}

pub(crate) fn fleet_processes(fleet: &Fleet) -> Vec<u32> {
    fleet.nodes.iter().flat_map(|node| node_processes(node.id())).chain([fleet.controller.id()]).collect()
}

/// The fields after the name.
fn stat(pid: u32) -> Vec<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .map(|(_, fields)| fields.split(' ').map(str::to_owned).collect())
        .unwrap_or_default()
}

/// Milliseconds of CPU: the process's own, and its reaped descendants'.
pub(crate) fn cpu(pid: u32) -> [f64; 2] {
    let ticks: Vec<f64> = stat(pid)[11..15].iter().map(|field| field.parse().unwrap()).collect();
    [10.0 * (ticks[0] + ticks[1]), 10.0 * (ticks[2] + ticks[3])]
}

pub(crate) fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
