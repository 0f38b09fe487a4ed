//! OpenSpec's `tasks.md`: sections of tasks such as `- [ ] 1.2 Title`.

use std::sync::LazyLock;

use regex::Regex;

use super::Reader;
use super::phases::Convention;
use crate::plan::pattern;

static ID: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^[*_]*([0-9]+[a-zA-Z]?(?:\.[0-9]+[a-zA-Z]?)+)[*_:.)]*(?:\s+|$)"));

pub(super) static CONVENTION: Convention = Convention {
    format: "openspec",
    example: "tasks such as `- [ ] 1.1 Title`",
    summary: "a step for each section, in order",
    id: &ID,
    headings_are_tasks: false,
};

pub(super) const READER: Reader = Reader {
    name: "openspec",
    documents: &["proposal.md", "design.md", "specs/"],
    recognises: |input| CONVENTION.recognises(input),
    read: |input, warnings| CONVENTION.read(input, warnings),
};
