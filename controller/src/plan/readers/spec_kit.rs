//! spec-kit's `tasks.md`: phases of tasks such as `- [ ] T001 [P] [US1] Title`.

use std::sync::LazyLock;

use regex::Regex;

use super::Reader;
use super::phases::Convention;
use crate::plan::pattern;

static ID: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:(?:\[[ xX]\]|✅) *)?[*_`\[]*(T-?[0-9]{2,}[a-zA-Z]?(?:[.-][0-9a-z]+)?)[*_`\]:.]*(?:\s+|$)")
});

pub(super) static CONVENTION: Convention = Convention {
    format: "spec-kit",
    example: "tasks such as `- [ ] T001 Title`",
    summary: "a step for each phase, in order",
    id: &ID,
    headings_are_tasks: true,
};

pub(super) const READER: Reader = Reader {
    name: "spec-kit",
    documents: &["spec.md", "plan.md", "research.md", "data-model.md", "contracts/", "quickstart.md"],
    recognises: |input| CONVENTION.recognises(input),
    read: |input, warnings| CONVENTION.read(input, warnings),
};
