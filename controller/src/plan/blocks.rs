//! A plan as CommonMark: its sections, and the blocks and list items in each.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use remuda_common::limits;

use super::PlanError;
use super::acceptance::{self, Span};
use super::lines::{self, Source};

/// Lists and quotes inside one another.
const MAX_DEPTH: usize = 32;
/// No marker within the depth limit stands further right. Checked before parsing, whose cost for
/// each line grows with the depth.
const MAX_MARKER_COLUMN: usize = 5 * MAX_DEPTH;

pub(super) struct Document<'a> {
    source: &'a Source<'a>,
    /// The first is whatever stands above the first heading, at level 0.
    pub(super) sections: Vec<Section>,
    /// The lines of `ralph-task` blocks that are not directly inside a step.
    pub(super) stray_metadata: Vec<u32>,
    /// The lines of acceptance spans in headings, quotes and nested lists.
    pub(super) stray_spans: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Section {
    pub(super) level: usize,
    pub(super) line: u32,
    pub(super) heading: String,
    /// From the heading up to the next heading of any level.
    pub(super) range: Range<usize>,
    pub(super) is_leaf: bool,
    /// Top-level blocks other than lists.
    pub(super) prose: Vec<Range<usize>>,
    pub(super) opens_with_paragraph: bool,
    pub(super) spans: Vec<Span>,
    pub(super) items: Vec<Item>,
}

/// An item of a top-level list.
#[derive(Default)]
pub(super) struct Item {
    pub(super) line: u32,
    pub(super) numbered: bool,
    pub(super) range: Range<usize>,
    /// From the start of its first own paragraph to the end of its last.
    pub(super) own: Option<Range<usize>>,
    /// Its own paragraphs as plain text, a line each, without acceptance spans.
    pub(super) plain: String,
    pub(super) spans: Vec<Span>,
    pub(super) metadata: Vec<(Range<usize>, String)>,
    pub(super) script: String,
}

impl Item {
    pub(super) fn own_text<'a>(&self, source: &Source<'a>) -> &'a str {
        self.own.clone().map_or("", |own| &source.text[own])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Heading,
    Paragraph,
    List { numbered: bool },
    Item,
    Quote,
    Metadata,
    Shell,
    Other,
}

impl<'a> Document<'a> {
    pub(super) fn parse(source: &'a Source<'a>) -> Result<Self, PlanError> {
        if let Some(line) = source.lines.iter().find(|line| is_too_deep(line.text)) {
            return Err(too_deep(line.number));
        }
        let start = source.body_start;
        let preamble = Section { line: source.line_at(start), range: start..start, ..Section::default() };
        let mut document =
            Self { source, sections: vec![preamble], stray_metadata: Vec::new(), stray_spans: Vec::new() };
        let mut open = Vec::new();
        let mut items = 0;
        for (event, range) in Parser::new(&source.text[start..]).into_offset_iter() {
            let range = range.start + start..range.end + start;
            match event {
                Event::Start(tag) => match block_of(&tag) {
                    Some(block) => {
                        items += usize::from(block == Block::Item && open.len() == 1);
                        // Lists that are only context count too, hence the margin.
                        if items > 10 * limits::PLAN_STEPS {
                            return Err(PlanError::too_many_steps(source.line_at(range.start)));
                        }
                        document.open_block(&mut open, block, &tag, range)?;
                    }
                    None => document.add_inline(&open, literal_delimiter(source.text, &range), range),
                },
                Event::End(TagEnd::Emphasis | TagEnd::Strong) => {
                    document.add_inline(&open, literal_delimiter(source.text, &range), range);
                }
                Event::End(TagEnd::Link | TagEnd::Image) => {}
                Event::End(_) => drop(open.pop()),
                Event::Code(text) if Span::is_acceptance(&text) => document.add_span(&open, &text, range),
                Event::Text(text) | Event::Code(text) | Event::InlineHtml(text) => {
                    document.add_inline(&open, &text, range);
                }
                Event::SoftBreak | Event::HardBreak => document.add_inline(&open, " ", range),
                _ => {}
            }
        }
        document.end_section(0, source.text.len());
        Ok(document)
    }

    /// Whether every section without a subheading opens with a list.
    pub(super) fn is_strict(&self) -> bool {
        let headed = &self.sections[1..];
        let is_list = |section: &Section| !section.items.is_empty() && !section.opens_with_paragraph;
        !headed.is_empty() && headed.iter().filter(|section| section.is_leaf).all(is_list)
    }

    /// Whether it uses anything that only an outline has.
    pub(super) fn has_outline_markers(&self) -> bool {
        self.sections.iter().any(|section| !section.spans.is_empty()) || self.has_marked_items()
    }

    pub(super) fn has_marked_items(&self) -> bool {
        self.items().any(|item| {
            let (_, gates) = acceptance::Gates::split(item.own_text(self.source));
            gates.approval || gates.sign_off || !item.spans.is_empty() || !item.metadata.is_empty()
        })
    }

    pub(super) fn has_metadata(&self) -> bool {
        self.items().any(|item| !item.metadata.is_empty())
    }

    pub(super) fn has_scripts(&self) -> bool {
        self.items().any(|item| !item.script.is_empty())
    }

    /// Whether its lists are mostly checkboxes, with nothing that only an outline has.
    pub(super) fn is_plain_checklist(&self) -> bool {
        let boxes = self.items().filter(|item| lines::checkbox(item.own_text(self.source)).is_some()).count();
        2 * boxes >= self.items().count() && !self.has_outline_markers()
    }

    fn items(&self) -> impl Iterator<Item = &Item> {
        self.sections.iter().flat_map(|section| &section.items)
    }

    fn section(&mut self) -> &mut Section {
        self.sections.last_mut().expect("there is always a preamble")
    }

    fn end_section(&mut self, next_level: usize, end: usize) {
        let section = self.section();
        section.is_leaf = next_level <= section.level;
        section.range.end = end;
    }

    fn open_block(
        &mut self,
        open: &mut Vec<Block>,
        block: Block,
        tag: &Tag<'_>,
        range: Range<usize>,
    ) -> Result<(), PlanError> {
        let line = self.source.line_at(range.start);
        match (open.as_slice(), block, tag) {
            ([], _, Tag::Heading { level, .. }) => {
                let level = *level as usize;
                self.end_section(level, range.start);
                self.sections.push(Section { level, line, range, ..Section::default() });
            }
            ([], Block::List { .. }, _) => {}
            ([], ..) => {
                let section = self.section();
                section.opens_with_paragraph |= block == Block::Paragraph && section.items.is_empty();
                section.prose.push(range);
                self.stray_metadata.extend((block == Block::Metadata).then_some(line));
            }
            (&[Block::List { numbered }], Block::Item, _) => {
                self.section().items.push(Item { line, numbered, range, ..Item::default() });
            }
            ([Block::List { .. }, Block::Item], Block::Metadata, _) => {
                if let Some(item) = self.section().items.last_mut() {
                    item.metadata.push((range, String::new()));
                }
            }
            ([Block::List { .. }, Block::Item], Block::Paragraph, _) => {
                if let Some(item) = self.section().items.last_mut() {
                    item.plain.push('\n');
                }
            }
            (_, Block::Metadata, _) => self.stray_metadata.push(line),
            _ => {}
        }
        open.push(block);
        let depth = open.iter().filter(|block| matches!(block, Block::Item | Block::Quote)).count();
        if depth > MAX_DEPTH { Err(too_deep(line)) } else { Ok(()) }
    }

    fn add_inline(&mut self, open: &[Block], text: &str, range: Range<usize>) {
        let section = self.section();
        match (open, section.items.last_mut()) {
            ([Block::Heading], _) => section.heading.push_str(text),
            (
                [Block::List { .. }, Block::Item] | [Block::List { .. }, Block::Item, Block::Paragraph],
                Some(item),
            ) => {
                item.plain.push_str(text);
                let own = item.own.get_or_insert(range.clone());
                own.end = own.end.max(range.end);
            }
            ([Block::List { .. }, Block::Item, Block::Metadata], Some(item)) => {
                if let Some((_, json)) = item.metadata.last_mut() {
                    json.push_str(text);
                }
            }
            ([Block::List { .. }, .., Block::Shell], Some(item)) => item.script.push_str(text),
            _ => {}
        }
    }

    fn add_span(&mut self, open: &[Block], text: &str, range: Range<usize>) {
        let span = Span { line: self.source.line_at(range.start), text: text.to_owned() };
        self.add_inline(open, "", range);
        let section = self.section();
        match (open, section.items.last_mut()) {
            ([Block::Paragraph], _) => section.spans.push(span),
            (
                [Block::List { .. }, Block::Item] | [Block::List { .. }, Block::Item, Block::Paragraph],
                Some(item),
            ) => {
                item.spans.push(span);
            }
            _ => self.stray_spans.push(span.line),
        }
    }
}

/// `None` for inline markup.
fn block_of(tag: &Tag<'_>) -> Option<Block> {
    Some(match tag {
        Tag::Emphasis | Tag::Strong | Tag::Link { .. } | Tag::Image { .. } => return None,
        Tag::Heading { .. } => Block::Heading,
        Tag::Paragraph => Block::Paragraph,
        Tag::List(first) => Block::List { numbered: first.is_some() },
        Tag::Item => Block::Item,
        Tag::BlockQuote(_) => Block::Quote,
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => match info.split_whitespace().next() {
            Some(tag) if tag.eq_ignore_ascii_case("ralph-task") => Block::Metadata,
            Some(tag) if lines::is_shell(tag) => Block::Shell,
            _ => Block::Other,
        },
        _ => Block::Other,
    })
}

/// The delimiter of emphasis that is rather part of a name, as in `__init__.py` and `2*3*4`. Empty for
/// other inline markup.
fn literal_delimiter<'a>(text: &'a str, range: &Range<usize>) -> &'a str {
    let inside = &text[range.clone()];
    let Some(mark) = inside.chars().next().filter(|&c| c == '_' || c == '*') else { return "" };
    let width = if inside.len() > 4 && inside[1..].starts_with(mark) { 2 } else { 1 };
    let is_of_a_name = |c: char| c.is_ascii_alphanumeric() || c == '/';
    let after = &text[range.end..];
    let touches_a_name = text[..range.start].ends_with(is_of_a_name)
        || after.strip_prefix('.').unwrap_or(after).starts_with(is_of_a_name);
    let is_dunder = mark == '_' && width == 2 && !inside.contains(' ');
    if touches_a_name || is_dunder { &inside[..width] } else { "" }
}

fn is_too_deep(line: &str) -> bool {
    let mut rest = line.trim_start();
    let mut last_marker = 0;
    while let Some(inner) = rest.strip_prefix('>').or_else(|| lines::list_item(rest)) {
        last_marker = line.len() - rest.len();
        rest = inner.trim_start();
    }
    lines::width(&line[..last_marker]) > MAX_MARKER_COLUMN
}

fn too_deep(line: u32) -> PlanError {
    PlanError::at(line, format!("lists and quotes nest at most {MAX_DEPTH} deep; flatten this one"))
}
