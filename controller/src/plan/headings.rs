//! A plan's headings as a tree.

use std::ops::{Deref, Range};

use super::labels::{self, Label};
use super::lines::{Kind, Line, Source};
use super::roles::{self, Role};

/// The level of a numbered line in bold, which some plans write in place of a heading.
pub(super) const BOLD_LEVEL: usize = 7;

pub(super) struct Heading<'a> {
    /// Its line's position in the source.
    pub(super) index: usize,
    pub(super) level: usize,
    pub(super) text: &'a str,
    pub(super) label: Option<Label>,
    pub(super) title: String,
    pub(super) role: Role,
    /// Its title says no more than its role.
    pub(super) is_generic: bool,
    /// It heads a list of to-dos that repeats the plan's steps, to record their progress.
    pub(super) is_tracker: bool,
    /// Its position in the tree, as with `parent`.
    pub(super) position: usize,
    pub(super) parent: Option<usize>,
    /// Where its section ends, and where its own text does: at its first subheading.
    pub(super) end: usize,
    pub(super) own_end: usize,
}

impl Heading<'_> {
    pub(super) fn lines(&self) -> Range<usize> {
        self.index..self.end
    }

    pub(super) fn own_lines(&self) -> Range<usize> {
        self.index..self.own_end
    }

    pub(super) fn names_a_step(&self) -> bool {
        self.label.as_ref().is_some_and(Label::names_a_step)
    }

    pub(super) fn is_manual_check(&self) -> bool {
        let is_verification = self.role == Role::Verification && self.is_generic;
        (is_verification && self.title.to_lowercase().contains("manual"))
            || roles::names_a_manual_check(&self.title)
    }

    /// Whether it heads context, a list of files or verification, beyond doubt.
    pub(super) fn is_plainly_reference(&self) -> bool {
        self.role.is_reference() && self.is_generic && !self.names_a_step()
    }
}

pub(super) struct Headings<'a>(Vec<Heading<'a>>);

impl<'a> Deref for Headings<'a> {
    type Target = [Heading<'a>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a> Headings<'a> {
    pub(super) fn scan(source: &Source<'a>) -> Self {
        let mut all = Vec::<Heading<'a>>::new();
        let mut open = Vec::<usize>::new();
        let end = source.lines.len();
        for (index, line) in source.lines.iter().enumerate() {
            let Some((level, text)) = line.heading().or_else(|| bold_heading(line)) else { continue };
            while let Some(closed) = open.pop_if(|outer| all[*outer].level >= level) {
                all[closed].end = index;
            }
            if let Some(previous) = all.last_mut() {
                previous.own_end = index;
            }
            let (label, title) = labels::split(text);
            let (role, is_generic) = roles::of(&title);
            let (position, parent) = (all.len(), open.last().copied());
            open.push(position);
            all.push(Heading {
                index,
                level,
                text,
                label,
                title,
                role,
                is_generic,
                is_tracker: false,
                position,
                parent,
                end,
                own_end: end,
            });
        }
        // A title may hold any words, `Phase 2` among them, unless others like it follow.
        let numbered_tops =
            all.iter().filter(|heading| heading.level == 1 && heading.label.is_some()).count();
        let is_title =
            |first: &&mut Heading<'a>| first.level == 1 && (first.label.is_none() || numbered_tops == 1);
        if let Some(title) = all.first_mut().filter(is_title) {
            title.role = Role::Title;
            title.label = None;
        }
        let mut headings = Self(all);
        headings.find_trackers(source);
        headings
    }

    /// Cursor appends "To-dos" to a plan. A checklist of a like name is the work itself, unless numbered
    /// headings beside it are.
    fn find_trackers(&mut self, source: &Source<'_>) {
        let has_numbered = self.iter().filter(|heading| heading.label.is_some()).count() > 1;
        for position in 0..self.len() {
            let heading = &self[position];
            let name = heading.text.to_lowercase().replace([' ', '-', ':'], "");
            let repeats_steps = has_numbered
                && labels::is_among(&name, "todo todos todolist progress")
                && heading.own_end == heading.end
                && self.ancestors(heading).all(|outer| outer.label.is_none())
                && source.lines[heading.lines()].iter().any(|line| line.checkbox().is_some());
            self.0[position].is_tracker = repeats_steps || heading.text.eq_ignore_ascii_case("to-dos");
        }
    }

    /// The innermost heading whose section holds this line.
    pub(super) fn around(&self, index: usize) -> Option<&Heading<'a>> {
        self.get(self.partition_point(|heading| heading.index <= index).checked_sub(1)?)
    }

    /// That heading and those around it, from the inside out.
    pub(super) fn path_to(&self, index: usize) -> impl Iterator<Item = &Heading<'a>> {
        std::iter::successors(self.around(index), |heading| self.parent(heading))
    }

    pub(super) fn parent(&self, heading: &Heading<'_>) -> Option<&Heading<'a>> {
        self.get(heading.parent?)
    }

    pub(super) fn ancestors(&self, heading: &Heading<'_>) -> impl Iterator<Item = &Heading<'a>> {
        self.path_to(heading.index).skip(1)
    }

    pub(super) fn within(&self, lines: Range<usize>) -> &[Heading<'a>] {
        let before = |index: usize| self.partition_point(|heading| heading.index < index);
        &self[before(lines.start)..before(lines.end.max(lines.start))]
    }

    pub(super) fn children(&self, parent: &Heading<'_>) -> impl Iterator<Item = &Heading<'a>> {
        let position = Some(parent.position);
        self.within(parent.lines()).iter().filter(move |heading| heading.parent == position)
    }

    /// Whether the line is in a section that is there to be read rather than done.
    pub(super) fn is_reference(&self, index: usize) -> bool {
        self.path_to(index).any(|heading| heading.role.is_reference() && heading.label.is_none())
    }
}

fn bold_heading<'a>(line: &Line<'a>) -> Option<(usize, &'a str)> {
    if line.kind != Kind::Prose {
        return None;
    }
    let (bold, rest) = line.text.strip_prefix("**")?.split_once("**")?;
    let (label, title) = labels::split(bold);
    let label = label?;
    // `**Phase 2 verification**: ...` is a remark about a phase.
    let after_number = bold.split_once(&label.number).map_or("", |(_, after)| after.trim_start());
    let is_heading =
        !after_number.starts_with(char::is_alphabetic) && (label.names_a_step() || rest.is_empty());
    // The title is the bold part, unless that is only the label.
    is_heading.then_some((BOLD_LEVEL, if title == bold { line.text } else { bold }))
}
