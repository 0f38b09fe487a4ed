//! Finds the steps of a document, from the surest sign of them to the weakest.

use std::ops::Range;

use crate::plan::blocks::Section;
use crate::plan::headings::Heading;
use crate::plan::input::Input;
use crate::plan::labels::telling_words;
use crate::plan::lines;
use crate::plan::roles::Role;

/// Comparing every item of an order with every step is worth its time only up to here.
const MAX_REORDERED: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Numbered,
    /// The items of a list that regroups the numbered headings.
    Ordered,
    /// The subheadings of a section such as "Changes".
    Subheadings,
    /// The items of a list in such a section.
    List,
    /// Numbered headings in a section that reads as context.
    Unlikely,
    /// Whole sections, for want of anything else.
    Sections,
}

pub(super) struct Step {
    pub(super) lines: Range<usize>,
    pub(super) title: String,
}

pub(super) struct Found {
    pub(super) kind: Kind,
    /// In the order of the file, and never empty.
    pub(super) steps: Vec<Step>,
    /// Their labels or their section say that they are work.
    pub(super) is_labelled_as_work: bool,
    /// Only their numbers suggest it, and the chapters of a design have those too.
    pub(super) may_be_chapters: bool,
    /// Sections that are no steps, though the steps do their work.
    pub(super) described_in: Vec<Range<usize>>,
}

/// How likely a numbered heading is to be a step, going by its label and by where it stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    InContext,
    InFiles,
    Anywhere,
    InApproach,
    InWork,
    Named,
}

impl Found {
    fn of(kind: Kind, steps: Vec<Step>) -> Option<Self> {
        (!steps.is_empty()).then(|| Self {
            kind,
            steps,
            is_labelled_as_work: false,
            may_be_chapters: false,
            described_in: Vec::new(),
        })
    }
}

pub(super) fn steps(input: &Input<'_>) -> Option<Found> {
    match numbered(input) {
        Some(found) if found.kind == Kind::Numbered => Some(in_stated_order(input, &found).unwrap_or(found)),
        unlikely => subheadings(input).or_else(|| list(input)).or(unlikely).or_else(|| sections(input)),
    }
}

pub(super) fn numbered(input: &Input<'_>) -> Option<Found> {
    let mut ranks = Vec::new();
    for heading in input.headings.iter() {
        ranks.push(rank(input, heading, &ranks));
    }
    let ranked: Vec<_> =
        input.headings.iter().zip(ranks).filter_map(|(heading, rank)| Some((heading, rank?))).collect();
    let best = ranked.iter().map(|&(_, rank)| rank).max()?;
    let mut chosen = Vec::<&Heading<'_>>::new();
    for &(heading, rank) in &ranked {
        let last = chosen.last();
        let goes_on = last.is_some_and(|last| goes_on(input, last, heading));
        if last.is_none_or(|last| last.end <= heading.index)
            && (rank == best || (goes_on && rank >= Rank::InFiles))
        {
            chosen.push(heading);
        }
    }
    if let [only] = chosen[..] {
        let inner: Vec<_> = input.headings.children(only).filter(|child| child.label.is_some()).collect();
        if inner.len() > 1 {
            chosen = inner;
        }
    }
    let is_outranked = best == Rank::InFiles && list(input).is_some();
    let kind = if best == Rank::InContext || is_outranked { Kind::Unlikely } else { Kind::Numbered };
    let described_in = described_before(input, chosen.first()?);
    let found = Found::of(kind, chosen.into_iter().map(|heading| step_of(input, heading)).collect())?;
    Some(Found {
        is_labelled_as_work: best >= Rank::InWork,
        may_be_chapters: best == Rank::Anywhere,
        described_in,
        ..found
    })
}

/// Whether `heading` goes on with the count of `last`, as it may under another heading such as "Tests".
fn goes_on(input: &Input<'_>, last: &Heading<'_>, heading: &Heading<'_>) -> bool {
    let value = |heading: &Heading<'_>| heading.label.as_ref()?.number.parse::<u32>().ok();
    // A chapter `## 6.` may follow `### Phase 5` by chance.
    let is_alike = last.names_a_step() == heading.names_a_step() || last.level == heading.level;
    let is_put_off = |outer: &Heading<'_>| {
        outer.role == Role::Background && (outer.is_generic || outer.title.to_lowercase().contains("future"))
    };
    value(last).is_some_and(|last| value(heading) == Some(last + 1))
        && is_alike
        && !input.headings.ancestors(heading).any(is_put_off)
}

/// A plan may number its findings or its components, and then give the phases that deal with them.
fn described_before(input: &Input<'_>, first: &Heading<'_>) -> Vec<Range<usize>> {
    let is_work = |heading: &Heading<'_>| matches!(heading.role, Role::Work | Role::Approach);
    // Phases that stand deep inside one numbered chapter say nothing of the other chapters.
    let is_nested = input.headings.ancestors(first).skip(1).any(|outer| outer.label.is_some());
    if !first.names_a_step() || !input.headings.parent(first).is_some_and(is_work) || is_nested {
        return Vec::new();
    }
    let describes = |heading: &&Heading<'_>| {
        heading.label.is_some()
            && heading.end <= first.index
            && !heading.names_a_step()
            && heading.role != Role::Action
            && !input
                .headings
                .path_to(heading.index)
                .any(|outer| outer.role == Role::Work && outer.is_generic)
    };
    input.headings.iter().filter(describes).map(Heading::lines).collect()
}

/// `None` for a heading that cannot be a step. `earlier` has the ranks of the headings above it.
fn rank(input: &Input<'_>, heading: &Heading<'_>, earlier: &[Option<Rank>]) -> Option<Rank> {
    heading.label.as_ref()?;
    let headings = &input.headings;
    let around: Vec<_> = headings.ancestors(heading).filter(|outer| outer.role != Role::Title).collect();
    let is_in_work = around.first().is_some_and(|parent| matches!(parent.role, Role::Work | Role::Approach));
    // The sections of a document may be numbered too: `1. Context`, `2. Changes`, `3. Verification`.
    let is_part_of_document = !heading.names_a_step()
        && if is_in_work {
            heading.is_plainly_reference() && heading.role != Role::Verification
        } else {
            frames_steps(input, heading)
        };

    let is_in_verification =
        around.iter().any(|outer| outer.role == Role::Verification && outer.is_plainly_reference());
    if is_part_of_document || heading.is_manual_check() || is_in_verification {
        return None;
    }
    // The parts of a step rank no higher than it does.
    if let Some(outer) = around.iter().find_map(|outer| earlier[outer.position]) {
        return Some(if heading.names_a_step() && outer < Rank::InWork { Rank::Named } else { outer });
    }
    let by_place = around.iter().find_map(|outer| match outer.role {
        Role::Work => Some(Rank::InWork),
        Role::Approach | Role::Order => Some(Rank::InApproach),
        Role::Files => Some(Rank::InFiles),
        Role::Background | Role::Design | Role::Verification => Some(Rank::InContext),
        Role::Title | Role::Action | Role::Unknown => None,
    });
    Some(match (by_place, heading.names_a_step()) {
        (Some(Rank::InContext), true) => Rank::Anywhere,
        (_, true) => Rank::Named,
        (by_place, false) => by_place.unwrap_or(Rank::Anywhere),
    })
}

/// Whether a heading with a bare number holds context, or only wraps the steps.
fn frames_steps(input: &Input<'_>, heading: &Heading<'_>) -> bool {
    let wraps = || input.headings.children(heading).filter(|child| child.label.is_some()).count() > 1;
    (heading.is_generic || heading.role == Role::Order)
        && match heading.role {
            Role::Order => true,
            Role::Work | Role::Approach => wraps(),
            Role::Design => !heading.title.to_lowercase().contains("testing"),
            role => role.is_reference(),
        }
}

/// A plan that ends in its own order of work, which regroups or reorders its changes, is done in that.
fn in_stated_order(input: &Input<'_>, numbered: &Found) -> Option<Found> {
    let is_named = |step: &Step| input.headings.around(step.lines.start).is_some_and(Heading::names_a_step);
    let order =
        input.headings.iter().find(|heading| heading.role == Role::Order && !heading.names_a_step())?;
    let is_apart = |step: &Step| step.lines.end <= order.index || order.end <= step.lines.start;
    if numbered.steps.iter().any(is_named) || !numbered.steps.iter().all(is_apart) {
        return None;
    }
    let items = items_of(input, order, true);
    let found = Found::of(Kind::Ordered, items).filter(|found| found.steps.len() > 1)?;
    let described_in = numbered.steps.iter().map(|step| step.lines.clone()).collect();
    let differs = found.steps.len() != numbered.steps.len() || reorders(&found.steps, &numbered.steps);
    differs.then_some(Found { described_in, is_labelled_as_work: true, ..found })
}

/// Whether each item is worded most like a step of its own, and they name the steps in another order.
fn reorders(items: &[Step], steps: &[Step]) -> bool {
    if steps.len() > MAX_REORDERED {
        return false;
    }
    let titles: Vec<_> = steps.iter().map(|step| telling_words(&step.title)).collect();
    let closest = |item: &Step| {
        let words = telling_words(&item.title);
        let shared = titles.iter().map(|title| title.intersection(&words).count()).enumerate();
        shared.filter(|&(_, count)| count > 0).max_by_key(|&(_, count)| count).map(|(position, _)| position)
    };
    let named: Vec<_> = items.iter().filter_map(closest).collect();
    !named.is_sorted() && (0..steps.len()).all(|position| named.contains(&position))
}

fn subheadings(input: &Input<'_>) -> Option<Found> {
    let mut steps = Vec::<Step>::new();
    for section in
        input.headings.iter().filter(|h| h.role == Role::Work && !input.headings.is_reference(h.index))
    {
        if steps.last().is_none_or(|last| last.lines.end <= section.index) {
            let children = input.headings.children(section).filter(|child| !child.is_plainly_reference());
            let children = children.filter(|child| !is_tracker(input, child.index));
            steps.extend(children.map(|child| step_of(input, child)));
        }
    }
    Found::of(Kind::Subheadings, steps).filter(|found| found.steps.len() > 1)
}

fn list(input: &Input<'_>) -> Option<Found> {
    let choices = [(Role::Work, true), (Role::Order, true), (Role::Approach, true), (Role::Work, false)];
    choices.into_iter().find_map(|(role, numbered)| {
        let sections =
            input.headings.iter().filter(|h| h.role == role && !input.headings.is_reference(h.index));
        Found::of(Kind::List, sections.flat_map(|heading| items_of(input, heading, numbered)).collect())
    })
}

fn sections(input: &Input<'_>) -> Option<Found> {
    let is_top = |heading: &&Heading<'_>| {
        input.headings.parent(heading).is_none_or(|parent| parent.role == Role::Title)
    };
    let is_work = |heading: &&Heading<'_>| {
        !heading.role.is_reference() && !matches!(heading.role, Role::Title | Role::Design)
    };
    Found::of(
        Kind::Sections,
        input.headings.iter().filter(is_top).filter(is_work).map(|h| step_of(input, h)).collect(),
    )
}

/// A heading's section, up to any part of it that closes the whole plan.
fn step_of(input: &Input<'_>, heading: &Heading<'_>) -> Step {
    let inner = input.headings.within(heading.index + 1..heading.end);
    let end =
        inner.iter().find(|inner| is_tracker(input, inner.index) && inner.end == input.source.lines.len());
    Step {
        lines: heading.index..end.map_or(heading.end, |tracker| tracker.index),
        title: heading.title.clone(),
    }
}

/// The items of a section's own lists, each with whatever follows it up to the next.
fn items_of(input: &Input<'_>, heading: &Heading<'_>, numbered: bool) -> Vec<Step> {
    let sections = input.document().map_or(&[][..], |document| &document.sections);
    let place = sections.binary_search_by_key(&input.number(heading.index), |section: &Section| section.line);
    let items = place.map_or(&[][..], |place| &sections[place].items);
    let starts = items.iter().filter(|item| item.numbered == numbered).map(|item| item.line as usize - 1);
    let starts: Vec<_> = starts.filter(|&start| start < heading.own_end).collect();
    let ends = starts.iter().skip(1).copied().chain([heading.own_end]);
    let step = |(&start, end): (&usize, usize)| {
        let line = input.source.lines[start].text;
        let title = input.checkbox(start).map(|found| found.text).or(lines::list_item(line)).unwrap_or(line);
        Step { lines: start..end, title: title.to_owned() }
    };
    starts.iter().zip(ends).map(step).filter(|step| !step.lines.is_empty()).collect()
}

/// Whether the line is in a list of to-dos that repeats the steps.
pub(super) fn is_tracker(input: &Input<'_>, index: usize) -> bool {
    input.headings.around(index).is_some_and(|heading| heading.is_tracker)
}
