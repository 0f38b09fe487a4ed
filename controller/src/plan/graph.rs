//! Resolves the order of an outline's steps, and refuses one that cannot be run.

use std::collections::HashMap;
use std::ops::Range;

use super::{Plan, PlanError, PlanStep, one_line};

pub(super) const MAX_EDGES: usize = 1_000_000;
/// Steps of a cycle that its error names.
const CYCLE_SHOWN: usize = 8;

/// The ids that one step refers to.
#[derive(Default)]
pub(super) struct Links {
    pub(super) line: u32,
    /// `None` means document order.
    pub(super) after: Option<Vec<String>>,
    pub(super) different_from: Vec<String>,
}

pub(super) fn link(plan: &mut Plan, links: &[Links]) -> Result<(), PlanError> {
    let mut ids = HashMap::new();
    for (index, step) in plan.steps.iter().enumerate() {
        if let Some(first) = ids.insert(step.id.clone(), index) {
            let (id, first) = (&step.id, plan.steps[first].line);
            let message = format!("the id `{id}` is also that of the step on line {first}; rename one");
            return Err(PlanError::at(links[index].line, message));
        }
    }
    let mut edges = 0;
    // The steps that end the group before: all of a parallel one, and the last of any other.
    let mut previous_end: Range<usize> = 0..0;
    let mut group_start = 0;
    for (index, links) in links.iter().enumerate() {
        let group = plan.steps[index].group;
        if plan.steps[group_start].group != group {
            let parallel = plan.groups[plan.steps[group_start].group].parallel;
            previous_end = if parallel { group_start..index } else { index - 1..index };
            group_start = index;
        }
        let resolve = |key, names: &[String]| resolve(&ids, index, links.line, key, names);
        let step = &mut plan.steps[index];
        step.after = match &links.after {
            Some(names) => resolve("after", names)?,
            None if plan.groups[group].parallel || index == group_start => previous_end.clone().collect(),
            None => vec![index - 1],
        };
        step.different_from = resolve("differentFrom", &links.different_from)?;
        edges += step.after.len() + step.different_from.len();
        if edges > MAX_EDGES {
            let fix = "put a single step between two long lists of bullets";
            return Err(PlanError::at(
                step.line,
                format!("a plan has at most {MAX_EDGES} dependencies; {fix}"),
            ));
        }
    }
    let Some(cycle) = find_cycle(&plan.steps) else { return Ok(()) };
    let mut names: Vec<_> =
        cycle.iter().take(CYCLE_SHOWN).map(|&index| plan.steps[index].id.as_str()).collect();
    names.extend((cycle.len() > CYCLE_SHOWN).then_some("…"));
    names.push(names[0]);
    let message = format!("these steps wait for each other: {}; remove one of the links", names.join(" → "));
    Err(PlanError::at(links[cycle[0]].line, message))
}

fn resolve(
    ids: &HashMap<String, usize>,
    own: usize,
    line: u32,
    key: &str,
    names: &[String],
) -> Result<Vec<usize>, PlanError> {
    let find = |name: &String| match ids.get(name) {
        Some(&index) if index != own => Ok(index),
        Some(_) => Err(PlanError::at(line, format!("`{key}` names the step itself; remove `{name}`"))),
        None => {
            let nearest = ids.keys().map(|id| (strsim::levenshtein(id, name), id)).min();
            let fix = match nearest.filter(|&(distance, _)| distance <= 2) {
                Some((_, id)) => format!("did you mean `{id}`?"),
                None => "give that step the `id`, or remove the entry".to_owned(),
            };
            Err(PlanError::at(
                line,
                format!("`{key}` names `{}`, which is no step's id; {fix}", one_line(name)),
            ))
        }
    };
    let mut found = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    found.sort_unstable();
    found.dedup();
    Ok(found)
}

/// A cycle, starting at its first step in the file: the one that must hold a forward reference.
fn find_cycle(steps: &[PlanStep]) -> Option<Vec<usize>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Mark {
        Unseen,
        OnPath,
        Clear,
    }
    let waits_for = |index: usize| steps[index].after.iter().chain(&steps[index].different_from);
    let mut marks = vec![Mark::Unseen; steps.len()];
    for root in 0..steps.len() {
        let mut path = vec![(root, waits_for(root))];
        while let Some((index, remaining)) = path.last_mut() {
            marks[*index] = Mark::OnPath;
            match remaining.next().map(|&next| (next, marks[next])) {
                None => {
                    marks[*index] = Mark::Clear;
                    path.pop();
                }
                Some((next, Mark::Unseen)) => path.push((next, waits_for(next))),
                Some((_, Mark::Clear)) => {}
                Some((next, Mark::OnPath)) => {
                    let mut cycle: Vec<_> =
                        path.iter().map(|(index, _)| *index).skip_while(|&i| i != next).collect();
                    let first = (0..cycle.len()).min_by_key(|&at| cycle[at])?;
                    cycle.rotate_left(first);
                    return Some(cycle);
                }
            }
        }
    }
    None
}
