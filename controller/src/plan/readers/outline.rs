//! The outline format: list items under headings. Bullets run together and numbers in order.
//!
//! This reader takes any file that no other reader recognises, so much of it warns about files that were not
//! written as plans. A *leaf* is a section with no subheading. An outline is *strict* if every leaf opens with a
//! list. A *span* is inline code that names a check, such as `accept: cargo test`. A *doubt* is a warning that the
//! user must accept before the plan runs.

use std::ops::Range;

use remuda_common::limits;

use super::{Reader, openspec, prose, spec_kit};
use crate::plan::acceptance::{self, Acceptance};
use crate::plan::blocks::{Document, Item, Section};
use crate::plan::doubts::{self, Signs};
use crate::plan::graph::{self, Links};
use crate::plan::headings::Heading;
use crate::plan::input::Input;
use crate::plan::lines::{self, Source};
use crate::plan::warnings::Warnings;
use crate::plan::{
    CheckLimits, Format, Group, Plan, PlanError, PlanStep, Reading, fingerprint, metadata, one_line,
    validation,
};

pub(super) const READER: Reader = Reader { name: "outline", documents: &[], recognises: |_| true, read };

/// Headings whose lists describe the work rather than ask for it.
const CONTEXT_HEADINGS: &[&str] = &[
    "acceptance criteria",
    "assumptions",
    "background",
    "constraints",
    "context",
    "goal",
    "goals",
    "non-goals",
    "notes",
    "open questions",
    "out of scope",
    "overview",
    "references",
    "risks",
    "summary",
    "tl;dr",
];

/// In a strict outline, every leaf's list is read as steps. Otherwise, lists under [`CONTEXT_HEADINGS`] are not.
fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let (source, options, document) = (input.source, input.options, input.document()?);
    let strict = document.is_strict();
    let title = document.sections.iter().find(|section| section.level == 1);
    let validating = !strict && options.validation_commands;
    let mut plan = Plan {
        format: Format::Outline,
        title: title.map(|section| one_line(&section.heading)).unwrap_or_default(),
        context: source.text[..source.body_start].to_owned(),
        groups: Vec::new(),
        steps: Vec::new(),
        validation: if validating { validation::read(source, warnings)? } else { Vec::new() },
        warnings: Vec::new(),
        reading: Reading {
            summary: "a step for each list item; bullets run together, and numbers in order",
            follows_from_text: true,
            ..Reading::default()
        },
    };
    // Steps normally come only from leaves. If no leaf has any, the lists above subheadings are the steps.
    let leaves_only =
        document.sections.iter().any(|s| s.is_leaf && !s.items.is_empty() && (strict || !is_context(s)));
    let mut positions = Positions::default();
    let mut check_limits = CheckLimits::default();
    let mut links = Vec::new();
    for section in &document.sections {
        let prefix = positions.enter(section.level);
        let placed = section.is_leaf || !leaves_only;
        if section.items.is_empty() || !placed || (!strict && is_context(section)) {
            warn_about_context(section, warnings);
            let is_title = title.is_some_and(|title| title.line == section.line && section.level == 1);
            let text = &source.text[section.range.clone()];
            let atx_title = is_title && text.starts_with('#');
            plan.context.push_str(if atx_title {
                text.split_once('\n').map_or("", |(_, rest)| rest)
            } else {
                text
            });
            continue;
        }
        plan.groups.push(read_group(source, section, warnings)?);
        let shared = Acceptance::read(&section.spans, warnings);
        for (position, item) in section.items.iter().enumerate() {
            if plan.steps.len() == limits::PLAN_STEPS {
                return Err(PlanError::too_many_steps(item.line));
            }
            let mut step = read_item(source, item, strict, warnings);
            step.id = format!("{prefix}{position}");
            step.group = plan.groups.len() - 1;
            step.checks = Acceptance::read(&item.spans, warnings).or(&shared);
            step.checks.extend(plan.validation.iter().cloned());
            check_limits.admit(&step)?;
            step.fingerprint = fingerprint::of_text(&step.text, &step.checks);
            links.push(read_metadata(source, item, &mut step, warnings)?);
            plan.steps.push(step);
        }
    }
    if plan.steps.is_empty() {
        let line = document.sections.get(1).map_or(1, |section| section.line);
        let fix = "write a list of steps under a heading, or sections headed `### Task 1: Title`";
        return Err(PlanError::at(line, format!("the plan has no steps; {fix}")));
    }
    warn_about_strays(source, document, warnings);
    note_doubts(input, document, &plan, warnings);
    spec_kit::CONVENTION.offer_instead_of_outline(input, warnings);
    openspec::CONVENTION.offer_instead_of_outline(input, warnings);
    graph::link(&mut plan, &links)?;
    plan.context = plan.context.trim().to_owned();
    Ok(plan)
}

/// The headings of context, files and verification whose lists an outline would run as steps.
pub(super) fn reference_lists<'a, 'b>(input: &'a Input<'b>, document: &Document<'_>) -> Vec<&'a Heading<'b>> {
    let strict = document.is_strict();
    let runs =
        |section: &&Section| section.is_leaf && !section.items.is_empty() && (strict || !is_context(section));
    let heading = |section: &Section| {
        input.headings.path_to(section.line as usize - 1).find(|h| h.is_plainly_reference())
    };
    document.sections.iter().filter(runs).filter_map(heading).collect()
}

/// Whether the first thing under the heading of these lines is a list.
pub(super) fn opens_with_list(input: &Input<'_>, lines: Range<usize>) -> bool {
    let first = input.source.lines[lines].iter().skip(1).find(|line| !line.text.is_empty());
    first.is_some_and(|line| lines::list_item(line.text).is_some())
}

/// Warns where the file may have been misread. An outline that is strict, or has checks, was probably written
/// as a plan. Any other may be an ordinary document that happens to have lists, so it is doubted more readily.
fn note_doubts(input: &Input<'_>, document: &Document<'_>, plan: &Plan, warnings: &mut Warnings) {
    let steps: Vec<_> = plan.steps.iter().map(|step| step.line as usize - 1..step.line as usize).collect();
    if document.is_strict() {
        if let Some(first) = plan.steps.first()
            && !document.has_outline_markers()
            && prose::has_numbered_steps(input)
        {
            warnings.add(
                first.line,
                "each list item is a step; `--format prose` makes one of each numbered heading",
            );
        }
        return note_unmeant_steps(input, document, plan, warnings);
    }
    if document.has_outline_markers() {
        return doubts::note_left_out(input, &steps, Signs::Boxes, warnings);
    }
    doubts::note_left_out(input, &steps, Signs::Wording, warnings);
    doubt_reference_lists(input, &reference_lists(input, document), warnings);
    let is_unread = |section: &&Section| {
        let is_explained = input.headings.is_reference(section.line as usize - 1);
        section.is_leaf && section.level > 1 && section.items.is_empty() && !is_explained
    };
    let unread = document.sections.iter().filter(is_unread).count();
    if unread > plan.groups.len()
        && let Some(first) = plan.steps.first()
    {
        warnings
            .doubt(first.line, "most sections have no list and so no steps; this list may not be the work");
    } else if input.is_from_a_planner()
        && unread > 0
        && let Some(first) = plan.steps.first()
    {
        warnings.doubt(
            first.line,
            "the plan names no steps, so its lists are taken for them, and its other sections are not",
        );
    }
}

/// A checklist, or a planner's notes, can have the shape of a strict outline by chance.
fn note_unmeant_steps(input: &Input<'_>, document: &Document<'_>, plan: &Plan, warnings: &mut Warnings) {
    if document.has_outline_markers() || document.has_scripts() {
        return;
    }
    let boxes =
        || plan.steps.iter().filter_map(|step| Some((step.line, input.checkbox(step.line as usize - 1)?)));
    let is_checklist = 2 * boxes().count() >= plan.steps.len();
    if let Some((line, _)) = boxes().find(|(_, found)| is_checklist && found.is_ticked()) {
        warnings.doubt(
            line,
            "the ticked items of this checklist would run again; remove them, or try `--format tasks`",
        );
    }
    if is_checklist || input.is_from_a_planner() {
        let mut headings = reference_lists(input, document);
        headings.dedup_by_key(|heading| heading.index);
        headings.retain(|heading| input.boxes(heading.lines()).next().is_none());
        doubt_reference_lists(input, &headings, warnings);
    }
}

fn doubt_reference_lists(input: &Input<'_>, headings: &[&Heading<'_>], warnings: &mut Warnings) {
    for heading in headings {
        let message = format!("`{}` reads like context, but its items run as steps", one_line(heading.text));
        warnings.doubt(input.number(heading.index), message);
    }
}

/// Numbers sections from 0 within their parent.
#[derive(Default)]
struct Positions {
    /// The level and position of each section that is still open.
    open: Vec<(usize, usize)>,
}

impl Positions {
    /// The prefix of the ids in the next section.
    fn enter(&mut self, level: usize) -> String {
        if level > 0 {
            let depth = self.open.iter().take_while(|&&(outer, _)| outer < level).count();
            let position = self.open.get(depth).map_or(0, |&(_, sibling)| sibling + 1);
            self.open.truncate(depth);
            self.open.push((level, position));
        }
        self.open.iter().map(|(_, position)| format!("{position}.")).collect()
    }
}

/// Whether a section's heading says that its list is not work. Under one of [`CONTEXT_HEADINGS`], an item with a
/// check, a `ralph-task` block or a script shows that the list is work after all.
fn is_context(section: &Section) -> bool {
    let heading = section.heading.trim().trim_end_matches(':');
    let is_marked =
        |item: &Item| !item.spans.is_empty() || !item.metadata.is_empty() || !item.script.is_empty();
    validation::is_heading(heading)
        || (CONTEXT_HEADINGS.iter().any(|name| heading.eq_ignore_ascii_case(name))
            && !section.items.iter().any(is_marked))
}

fn warn_about_context(section: &Section, warnings: &mut Warnings) {
    for span in &section.spans {
        warnings
            .add(span.line, "this span checks nothing; move it into a step, or into a section with steps");
    }
    match section.items.first() {
        _ if validation::is_heading(&section.heading) => {}
        Some(item) if is_context(section) => {
            warnings
                .add(item.line, "this list is read as context, going by its heading; rename that to run it");
        }
        Some(item) => {
            let message =
                "this list stands above a deeper heading, so it is context; give it a heading to run it";
            warnings.add(item.line, message);
        }
        None if section.is_leaf && section.level > 0 && !is_context(section) => {
            warnings.add(section.line, "this section has no list, so it is context and not a step");
        }
        None => {}
    }
}

fn warn_about_strays(source: &Source<'_>, document: &Document<'_>, warnings: &mut Warnings) {
    for &line in &document.stray_metadata {
        warnings.add(line, "this `ralph-task` block has no effect; indent it directly under its step's text");
    }
    for &line in &document.stray_spans {
        warnings.add(line, "this span checks nothing; move it into the step's own text");
    }
    for fence in source.fences.iter().filter(|fence| !fence.closed) {
        warnings.add(source.lines[fence.body.start - 1].number, "this code fence is never closed");
    }
}

fn read_group(source: &Source<'_>, section: &Section, warnings: &mut Warnings) -> Result<Group, PlanError> {
    let first = &section.items[0];
    if let Some(other) = section.items.iter().find(|item| item.numbered != first.numbered) {
        let cause = "this section mixes bullets, which run together, and numbers, which run in order";
        return Err(PlanError::at(
            other.line,
            format!("{cause}; use one kind, or add a heading between them"),
        ));
    }
    if is_context(section) {
        warnings.add(
            first.line,
            "each item of this list runs as a step; write it as paragraphs if it is context",
        );
    } else if section.opens_with_paragraph {
        warnings.add(first.line, "this list is read as steps, and the text above it as their context");
    }
    let detail: Vec<_> = section.prose.iter().map(|range| source.text[range.clone()].trim_end()).collect();
    Ok(Group { heading: one_line(&section.heading), detail: detail.join("\n\n"), parallel: !first.numbered })
}

fn read_item(source: &Source<'_>, item: &Item, strict: bool, warnings: &mut Warnings) -> PlanStep {
    let own = item.own_text(source).trim_end();
    let (ungated, gates) = acceptance::Gates::split(own);
    let mut cuts: Vec<_> = item.metadata.iter().map(|(range, _)| range.clone()).collect();
    if let Some(range) = item.own.as_ref().filter(|_| ungated.len() < own.len()) {
        cuts.push(range.start + ungated.len()..range.end);
    }
    let text = item_markdown(source, item, cuts);
    for marker in gates.misplaced(&text) {
        let rule = "holds a step only at the very end of its text; move it there";
        acceptance::note_misplaced(marker, item.line, rule, warnings);
    }
    if text.is_empty() {
        warnings.add(item.line, "this step has no text");
    }
    let ticked = lines::checkbox(own).is_some_and(|(ticked, _)| ticked);
    if ticked && strict {
        warnings.add(item.line, "a ticked item of an outline still runs; remove it if it is done");
    }
    let plain = item.plain.trim();
    let (plain, _) = acceptance::Gates::split(plain);
    let plain = plain.lines().next().unwrap_or_default();
    let title = one_line(lines::checkbox(plain).map_or(plain, |(_, rest)| rest));
    PlanStep {
        title: if title.is_empty() { one_line(&text) } else { title },
        line: item.line,
        text,
        script: Some(item.script.clone()).filter(|script| !script.trim().is_empty()),
        done: ticked && !strict,
        approval: gates.approval,
        sign_off: gates.sign_off,
        ..PlanStep::default()
    }
}

/// The item without its marker, its indentation and the `cuts`.
fn item_markdown(source: &Source<'_>, item: &Item, mut cuts: Vec<Range<usize>>) -> String {
    let mut from = source.text[..item.range.start].rfind('\n').map_or(0, |newline| newline + 1);
    let mut kept = String::new();
    cuts.sort_by_key(|cut| cut.start);
    for cut in cuts.into_iter().chain(std::iter::once(item.range.end..item.range.end)) {
        kept.push_str(&source.text[from..cut.start.max(from)]);
        from = from.max(cut.end);
    }
    let (first, rest) = kept.split_once('\n').unwrap_or((&kept, ""));
    let content = lines::after_marker(first.trim_start()).unwrap_or(first).trim_start();
    let indent = lines::width(&first[..first.len() - content.len()]) + usize::from(content.is_empty());
    let rest = rest.lines().flat_map(|line| ["\n", lines::dedent(line, indent).trim_end()]);
    std::iter::once(content).chain(rest).collect::<String>().trim().to_owned()
}

fn read_metadata(
    source: &Source<'_>,
    item: &Item,
    step: &mut PlanStep,
    warnings: &mut Warnings,
) -> Result<Links, PlanError> {
    match item.metadata.as_slice() {
        [] => Ok(Links { line: item.line, ..Links::default() }),
        [(range, json)] => metadata::apply(json, source.line_at(range.start), step, warnings),
        [_, (second, _), ..] => Err(PlanError::at(
            source.line_at(second.start),
            "this step has two `ralph-task` blocks; merge them into one",
        )),
    }
}
