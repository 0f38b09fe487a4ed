//! Lays out a run's steps from left to right, so that no line passes behind a box.

use std::collections::{BTreeMap, BTreeSet};

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel, RankDir};
use remuda_proto::v1 as pb;

use crate::model::{StepSpec, Task};

pub(crate) const MAX_STEPS: usize = 300;
/// The layout's time grows with the number of columns that all the lines together pass.
const MAX_LINE_LENGTH: usize = 1500;
const STEP_SIZE: (f64, f64) = (200.0, 48.0);
const JUNCTION_SIZE: (f64, f64) = (8.0, 8.0);

/// What is drawn, before it has a place.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Shape {
    /// Each box's step, which is empty for a junction.
    boxes: Vec<String>,
    /// Places in `boxes`. The second waits for the first.
    lines: Vec<(usize, usize)>,
}

impl Shape {
    pub(crate) fn of(steps: &[&StepSpec]) -> Self {
        let drawn: Vec<_> = (0..steps.len()).filter(|&index| steps[index].task != Task::Baseline).collect();
        let place_of = |index: &usize| drawn.binary_search(index).ok();
        let mut shape =
            Self { boxes: drawn.iter().map(|&index| steps[index].id.clone()).collect(), lines: Vec::new() };

        let mut waiting_for: BTreeMap<Vec<usize>, Vec<usize>> = BTreeMap::new();
        for (index, earlier) in prerequisites(steps).iter().enumerate() {
            waiting_for
                .entry(earlier.iter().filter_map(place_of).collect())
                .or_default()
                .extend(place_of(&index));
        }
        for (earlier, later) in waiting_for {
            shape.join(&earlier, &later);
        }
        shape
    }

    /// Where several steps all wait for several others, a junction saves a line for each pair.
    fn join(&mut self, earlier: &[usize], later: &[usize]) {
        if earlier.len() > 1 && later.len() > 1 {
            let junction = self.boxes.len();
            self.boxes.push(String::new());
            self.join(earlier, &[junction]);
            self.join(&[junction], later);
        } else {
            self.lines.extend(earlier.iter().flat_map(|&from| later.iter().map(move |&to| (from, to))));
        }
    }

    fn is_too_tangled(&self) -> bool {
        if self.lines.len() > MAX_LINE_LENGTH {
            return true;
        }
        // Each round moves boxes to the right of what they wait for, and no chain is longer than all the boxes.
        let mut columns = vec![0; self.boxes.len()];
        for _ in &self.boxes {
            for &(from, to) in &self.lines {
                columns[to] = columns[to].max(columns[from] + 1);
            }
        }
        self.lines.iter().map(|&(from, to)| columns[to] - columns[from].min(columns[to])).sum::<usize>()
            > MAX_LINE_LENGTH
    }

    /// It may take a second, so it is not for the engine's thread.
    pub(crate) fn lay_out(&self) -> pb::GetGraphResponse {
        if self.boxes.is_empty() || self.is_too_tangled() {
            return pb::GetGraphResponse::default();
        }
        let mut graph =
            Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
        for (place, step) in self.boxes.iter().enumerate() {
            let (width, height) = if step.is_empty() { JUNCTION_SIZE } else { STEP_SIZE };
            graph.set_node(name(place), Some(NodeLabel { width, height, ..NodeLabel::default() }));
        }
        for &(from, to) in &self.lines {
            graph.set_edge(name(from), name(to), Some(EdgeLabel::default()), None);
        }
        let options = LayoutOptions {
            rankdir: RankDir::LR,
            nodesep: 14.0,
            edgesep: 14.0,
            ranksep: 44.0,
            marginx: 4.0,
            marginy: 4.0,
            // Of equally good orders, this keeps the plan's own.
            tie_keep_first: true,
            ..LayoutOptions::default()
        };
        dagre::layout(&mut graph, Some(options));

        let boxes = self.boxes.iter().enumerate().map(|(place, step)| placed(step, graph.node(&name(place))));
        let boxes: Vec<_> = boxes.collect();
        let lines = self.lines.iter().map(|&(from, to)| {
            let route = graph.edge(&name(from), &name(to), None).map_or(&[][..], |edge| &edge.points);
            pb::GraphLine { from: from as u32, to: to as u32, points: points(&boxes, from, to, route) }
        });
        let lines: Vec<_> = lines.collect();
        let lowest_point = lines.iter().flat_map(|line| &line.points).map(|point| point.y);
        pb::GetGraphResponse {
            width: boxes.iter().map(|own| own.x + own.width).fold(0.0, f32::max) + 4.0,
            height: boxes.iter().map(|own| own.y + own.height).chain(lowest_point).fold(0.0, f32::max) + 4.0,
            boxes,
            lines,
        }
    }
}

/// The layout knows boxes by name, and these sort as their places do.
fn name(place: usize) -> String {
    format!("box{place:04}")
}

/// What each step waits for. The steps that a later stage adds name nothing of the stages before, and wait for
/// all of it.
fn prerequisites(steps: &[&StepSpec]) -> Vec<BTreeSet<usize>> {
    let is_reviewer = |index: usize| matches!(steps[index].task, Task::Reviewer(_));
    let mut all: Vec<BTreeSet<usize>> = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let named: BTreeSet<_> = step.prerequisites().map(|earlier| earlier.0).collect();
        all.push(if step.task.is_submitted() || step.task == Task::Baseline || !named.is_empty() {
            named
        } else if index > 0 && is_reviewer(index) && is_reviewer(index - 1) {
            all[index - 1].clone()
        } else {
            (0..index).filter(|earlier| !all.iter().any(|others| others.contains(earlier))).collect()
        });
    }
    all
}

fn placed(step: &str, node: Option<&NodeLabel>) -> pb::GraphBox {
    let node = node.cloned().unwrap_or_default();
    pb::GraphBox {
        step_id: step.to_owned(),
        x: (node.x.unwrap_or_default() - node.width / 2.0) as f32,
        y: (node.y.unwrap_or_default() - node.height / 2.0) as f32,
        width: node.width as f32,
        height: node.height as f32,
    }
}

/// The layout keeps a height free for a line in each column that it passes, but gives only a point in the
/// column's middle. So the line runs level across the whole column, and turns only in the gaps.
fn points(boxes: &[pb::GraphBox], from: usize, to: usize, route: &[dagre::Point]) -> Vec<pb::GraphPoint> {
    let middle = |own: &pb::GraphBox| (own.x + own.width / 2.0, own.y + own.height / 2.0);
    let across_column = |(x, y): (f32, f32)| {
        let in_column = boxes.iter().filter(|own| (middle(own).0 - x).abs() < 1.0);
        let half = in_column.map(|own| own.width / 2.0).reduce(f32::max)?;
        Some([pb::GraphPoint { x: x - half, y }, pb::GraphPoint { x: x + half, y }])
    };
    let (start, end) = (&boxes[from], &boxes[to]);
    let bends =
        route.iter().skip(1).take(route.len().saturating_sub(2)).map(|bend| (bend.x as f32, bend.y as f32));
    let columns = [middle(start)].into_iter().chain(bends).chain([middle(end)]);
    let mut points: Vec<_> = columns.filter_map(across_column).flatten().collect();
    if let [first, .., last] = &mut points[..] {
        first.x = start.x + start.width;
        last.x = end.x;
    }
    points.dedup();
    points
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::StepIndex;

    fn step(task: Task, after: &[usize]) -> StepSpec {
        let after = after.iter().copied().map(StepIndex).collect();
        StepSpec { id: "step".to_owned(), task, after, ..StepSpec::default() }
    }

    fn shape(steps: &[StepSpec]) -> Shape {
        Shape::of(&steps.iter().collect::<Vec<_>>())
    }

    #[test]
    fn each_later_stage_follows_the_ends_of_the_one_before_and_the_base_is_left_out() {
        let reviewer = || step(Task::Reviewer(String::new()), &[]);
        let mut lines = shape(&[
            step(Task::Work, &[2]),
            step(Task::Work, &[0]),
            step(Task::Baseline, &[]),
            reviewer(),
            reviewer(),
            step(Task::FirstReview, &[3, 4]),
            step(Task::FinalCheck, &[]),
            step(Task::Push, &[]),
        ])
        .lines;
        lines.sort_unstable();
        assert_eq!(lines, [(0, 1), (1, 2), (1, 3), (2, 4), (3, 4), (4, 5), (5, 6)]);
    }

    #[test]
    fn no_line_of_a_random_plan_passes_through_a_box_or_runs_backwards() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let steps = (0..random.usize(1..25)).map(|index| {
                let after = (0..index).filter(|_| random.usize(..index) < 2).collect::<Vec<_>>();
                step(Task::Work, &after)
            });
            let drawing = shape(&steps.collect::<Vec<_>>()).lay_out();
            assert!(!drawing.boxes.is_empty(), "seed {seed}");
            for pair in drawing.lines.iter().flat_map(|line| line.points.windows(2)) {
                let (top, bottom) = (pair[0].y.min(pair[1].y), pair[0].y.max(pair[1].y));
                let is_crossed = |own: &pb::GraphBox| {
                    own.x + 1.0 < pair[1].x
                        && pair[0].x + 1.0 < own.x + own.width
                        && own.y < bottom
                        && top < own.y + own.height
                };
                assert!(
                    pair[0].x < pair[1].x && !drawing.boxes.iter().any(is_crossed),
                    "seed {seed}: {pair:?}"
                );
            }
        }
    }

    #[test]
    fn the_longest_chain_and_two_wide_groups_are_drawn_and_a_tangle_is_not() {
        let plan = |after: fn(usize) -> Vec<usize>| {
            let steps: Vec<_> = (0..MAX_STEPS).map(|index| step(Task::Work, &after(index))).collect();
            shape(&steps).lay_out().lines.len()
        };
        assert_eq!(plan(|index| index.checked_sub(1).into_iter().collect()), MAX_STEPS - 1);
        assert_eq!(plan(|index| (0..index / 150 * 150).collect()), MAX_STEPS);
        assert_eq!(
            plan(|index| [index / 2, index.saturating_sub(1)].into_iter().filter(|&at| at < index).collect()),
            0
        );
    }
}
