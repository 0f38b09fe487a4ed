//! What makes the reading of a document doubtful.

use std::sync::LazyLock;

use regex::Regex;

use super::search::{Found, Kind};
use crate::plan::doubts::{self, Signs};
use crate::plan::headings::Heading;
use crate::plan::input::Input;
use crate::plan::roles::{self, Role};
use crate::plan::warnings::Warnings;
use crate::plan::{PlanStep, one_line, pattern};

static PUT_OFF: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"[(\[](?:out of scope|future|deferred|postponed|later|skip|skipped|cancell?ed)(?: work| pr)?[,)\]]",
    )
});
static ALTERNATIVE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:option|alternative|approach) (?:[a-z]|[0-9]+)(?:$|[ :.])"));

pub(super) fn note(input: &Input<'_>, found: &Found, steps: &[PlanStep], warnings: &mut Warnings) {
    let Some(first) = steps.first().map(|step| step.line) else { return };
    if steps.len() == 1 {
        warnings.doubt(first, "this is the only step, so the whole plan would be done in one turn");
    } else if found.kind == Kind::Unlikely {
        warnings.doubt(first, "the only numbered headings stand in a section that reads as context");
    } else if found.kind == Kind::Sections {
        warnings
            .doubt(first, "nothing numbers the steps, so this section and those like it are taken for them");
    } else if found.kind == Kind::List {
        note_remarks(input, found, warnings);
    }
    let open = found.steps.iter().zip(steps).filter(|(_, step)| !step.done);
    let own =
        open.filter_map(|(step, _)| input.headings.within(step.lines.start..step.lines.start + 1).first());
    let closing = closing_chapter(input, found);
    for heading in own {
        if let Some(cause) = why_no_work(found, heading, closing) {
            let message = format!("`{}` {cause}, but runs as a step", one_line(heading.text));
            warnings.doubt(input.number(heading.index), message);
        }
    }
    note_alternatives(input, found, warnings);
    note_left_out(input, found, warnings);
}

/// Where the count goes on past the work, to a chapter such as `5. Verification` or `6. Out of scope`.
fn closing_chapter(input: &Input<'_>, found: &Found) -> Option<usize> {
    let first = input.headings.around(found.steps.first()?.lines.start)?;
    let closes = |heading: &&Heading<'_>| {
        heading.parent == first.parent && heading.label.is_some() && heading.is_plainly_reference()
    };
    let later = input.headings.within(first.end..input.source.lines.len());
    later.iter().find(closes).map(|heading| heading.index)
}

fn why_no_work(found: &Found, heading: &Heading<'_>, closing: Option<usize>) -> Option<&'static str> {
    let is_appendix = closing.is_some_and(|closing| closing < heading.index);
    let only_frames = heading.is_generic && matches!(heading.role, Role::Work | Role::Approach);
    let describes = match found.kind {
        _ if heading.names_a_step() || heading.role == Role::Action => false,
        Kind::Numbered => {
            found.may_be_chapters && (only_frames || is_appendix || roles::names_a_topic(&heading.title))
        }
        Kind::Subheadings => only_frames && heading.role == Role::Approach,
        Kind::Ordered | Kind::List | Kind::Unlikely | Kind::Sections => false,
    };
    if PUT_OFF.is_match(&heading.text.to_lowercase()) {
        Some("says that it is not to be done now")
    } else {
        describes.then_some("reads like context")
    }
}

/// The items under "Implementation details" are as often remarks on the work as the work itself.
fn note_remarks(input: &Input<'_>, found: &Found, warnings: &mut Warnings) {
    let mut sections = found.steps.iter().filter_map(|step| input.headings.around(step.lines.start));
    if let Some(heading) = sections.find(|heading| roles::names_details(&heading.title)) {
        let message = format!("`{}` reads like context, but its items run as steps", one_line(heading.text));
        warnings.doubt(input.number(heading.index), message);
    }
}

/// Steps under both "Option A" and "Option B" would do the work twice.
fn note_alternatives(input: &Input<'_>, found: &Found, warnings: &mut Warnings) {
    let is_alternative = |heading: &&Heading<'_>| ALTERNATIVE.is_match(&heading.title.to_lowercase());
    let mut around =
        found.steps.iter().filter_map(|step| input.headings.path_to(step.lines.start).find(is_alternative));
    let first = around.next().map(|heading| heading.index);
    if let Some(other) = around.find(|heading| Some(heading.index) != first) {
        let message = "the steps of this option would run after those of another; remove all but one";
        warnings.doubt(input.number(other.index), message);
    }
}

fn note_left_out(input: &Input<'_>, found: &Found, warnings: &mut Warnings) {
    let trackers = input.headings.iter().filter(|heading| heading.is_tracker);
    let mut covered: Vec<_> = found.steps.iter().map(|step| step.lines.clone()).collect();
    covered.extend(found.described_in.iter().cloned().chain(trackers.map(Heading::own_lines)));
    covered.sort_by_key(|lines| lines.start);
    covered.dedup_by(|inner, outer| inner.end <= outer.end);
    doubts::note_left_out(input, &covered, Signs::Wording, warnings);
    for heading in
        input.headings.iter().filter(|heading| heading.label.is_some() && heading.is_manual_check())
    {
        let next = covered.partition_point(|lines| lines.end <= heading.index);
        if covered.get(next).is_none_or(|lines| heading.index < lines.start) {
            warnings.add(input.number(heading.index), "this is a check by hand, so it is left to you");
        }
    }
}
