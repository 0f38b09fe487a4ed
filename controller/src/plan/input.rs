//! A plan, in the forms that readers look at it in.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use remuda_common::marks::boxes::{self, Checkbox};
use remuda_common::marks::{Mark, range_in};

use super::blocks::Document;
use super::headings::Headings;
use super::lines::{Kind, Source};
use super::{Choices, Options, PlanError};

pub(super) struct Input<'a> {
    /// The text with its spaces as they were saved, which is how a node will find it.
    pub(super) saved: &'a str,
    pub(super) source: &'a Source<'a>,
    pub(super) headings: Headings<'a>,
    pub(super) options: &'a Options,
    pub(super) choices: &'a Choices,
    saved_lines: Vec<&'a str>,
    document: OnceCell<Result<Document<'a>, PlanError>>,
    box_marks: OnceCell<HashMap<usize, Mark>>,
}

impl<'a> Input<'a> {
    pub(super) fn new(
        saved: &'a str,
        source: &'a Source<'a>,
        options: &'a Options,
        choices: &'a Choices,
    ) -> Self {
        Self {
            saved,
            source,
            headings: Headings::scan(source),
            options,
            choices,
            saved_lines: saved.lines().collect(),
            document: OnceCell::new(),
            box_marks: OnceCell::new(),
        }
    }

    /// It is parsed on demand, since its limits do not apply to the formats that are read by line.
    pub(super) fn document(&self) -> Result<&Document<'a>, PlanError> {
        self.document.get_or_init(|| Document::parse(self.source)).as_ref().map_err(PlanError::clone)
    }

    /// Whether it is written in the outline format's own terms, which no other format has.
    pub(super) fn is_marked_outline(&self) -> bool {
        self.document().is_ok_and(|document| document.is_strict() && document.has_outline_markers())
    }

    /// Whether its path says that Claude's plan mode or Cursor wrote it.
    pub(super) fn is_from_a_planner(&self) -> bool {
        [".claude/plans/", ".cursor/plans/", ".plan.md"].iter().any(|sign| self.has_in_path(sign))
    }

    /// Whether its path says that Kiro, spec-kit or OpenSpec wrote it.
    pub(super) fn is_a_tools_task_list(&self) -> bool {
        self.options.file_name.ends_with("tasks.md")
            && [".kiro/", "openspec/", "specs/"].iter().any(|folder| self.has_in_path(folder))
    }

    pub(super) fn has_in_path(&self, part: &str) -> bool {
        self.options.file_name.replace('\\', "/").contains(part)
    }

    pub(super) fn saved_line(&self, index: usize) -> &'a str {
        self.saved_lines[index].trim()
    }

    /// The position of the line that holds this byte of [`Self::saved`].
    pub(super) fn line_of(&self, offset: usize) -> usize {
        self.saved_lines.partition_point(|line| range_in(self.saved, line).start <= offset).saturating_sub(1)
    }

    pub(super) fn number(&self, index: usize) -> u32 {
        self.source.lines[index].number
    }

    pub(super) fn checkbox(&self, index: usize) -> Option<Checkbox<'a>> {
        let line = &self.source.lines[index];
        if line.kind == Kind::Prose { Checkbox::read(line.text) } else { None }
    }

    /// The boxes among `lines`, each with its line's position.
    pub(super) fn boxes(&self, lines: Range<usize>) -> impl Iterator<Item = (usize, Checkbox<'a>)> {
        lines.filter_map(|index| Some((index, self.checkbox(index)?)))
    }

    pub(super) fn all_boxes(&self) -> impl Iterator<Item = (usize, Checkbox<'a>)> {
        self.boxes(0..self.source.lines.len())
    }

    /// What ticks the box on this line.
    pub(super) fn mark(&self, index: usize) -> Option<Mark> {
        let find = || {
            let placed = |(mark, found): (Mark, Checkbox<'_>)| {
                (self.line_of(range_in(self.saved, found.state).start), mark)
            };
            boxes::all(self.saved).map(placed).collect()
        };
        self.box_marks.get_or_init(find).get(&index).cloned()
    }
}
