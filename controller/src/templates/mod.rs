//! The templates of prompts and reviewers: the built-in ones, a run's overrides, and their `{{VARIABLES}}`.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

use std::collections::BTreeMap;

use remuda_common::binding::SHIPPED;

use crate::model::{Options, Task};

/// With these bounds, the largest expansion still fits one assignment.
const MAX_TEMPLATE_BYTES: usize = 32 * 1024;
const MAX_PLACEHOLDERS: usize = 48;
const MAX_REVIEWERS: usize = 12;

pub(crate) const PROMPT_NAMES: [&str; 9] = [
    "task",
    "review_first",
    "review_second",
    "codex_review",
    "custom_review",
    "codex",
    "custom_eval",
    "finalize",
    "make_plan",
];

fn built_in_prompt(name: &str) -> &'static str {
    match name {
        "review_first" => include_str!("prompts/review_first.txt"),
        "review_second" => include_str!("prompts/review_second.txt"),
        "codex_review" | "custom_review" => include_str!("prompts/external_review.txt"),
        "codex" | "custom_eval" => include_str!("prompts/evaluation.txt"),
        "finalize" => include_str!("prompts/finalize.txt"),
        "make_plan" => include_str!("prompts/make_plan.txt"),
        _ => "",
    }
}

fn built_in_reviewer(name: &str) -> Option<&'static str> {
    Some(match name {
        "quality" => include_str!("reviewers/quality.txt"),
        "implementation" => include_str!("reviewers/implementation.txt"),
        "testing" => include_str!("reviewers/testing.txt"),
        "simplification" => include_str!("reviewers/simplification.txt"),
        "documentation" => include_str!("reviewers/documentation.txt"),
        _ => return None,
    })
}

/// A leading block of two or more `#` lines is a comment; one alone is a heading.
pub(crate) fn prompt<'a>(overrides: &'a BTreeMap<String, String>, name: &str) -> &'a str {
    let text = overrides.get(name).map_or(built_in_prompt(name), String::as_str);
    let comment: Vec<_> = text.split_inclusive('\n').take_while(|line| line.starts_with('#')).collect();
    if comment.len() < 2 { text } else { text[comment.iter().map(|line| line.len()).sum()..].trim_start() }
}

pub(crate) struct Reviewer<'a> {
    pub instructions: &'a str,
    pub front_matter: FrontMatter<'a>,
}

/// What a reviewer asks of Claude. Other providers have no use for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct FrontMatter<'a> {
    pub model: Option<&'a str>,
    /// The type of subagent.
    pub agent: Option<&'a str>,
}

impl FrontMatter<'_> {
    pub(crate) fn is_empty(self) -> bool {
        self.model.is_none() && self.agent.is_none()
    }
}

pub(crate) fn reviewer<'a>(overrides: &'a BTreeMap<String, String>, name: &str) -> Option<Reviewer<'a>> {
    let text = overrides.get(name).map(String::as_str).or(built_in_reviewer(name))?;
    let (front_matter, instructions) =
        text.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---")).unwrap_or(("", text));
    let key = |key: &str| {
        let value = front_matter.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim().trim_matches(['"', '\''])).filter(|value| !value.is_empty())
    };
    let front_matter = FrontMatter { model: key("model"), agent: key("agent") };
    Some(Reviewer { instructions: instructions.trim(), front_matter })
}

pub(crate) enum Piece<'a> {
    Text(&'a str),
    /// The name between the braces, and the whole as written.
    Variable(&'a str, &'a str),
    Reviewer(&'a str, &'a str),
}

/// Splits a template once. Whatever is then put in a placeholder's place is never looked at again.
pub(crate) fn pieces(template: &str) -> Vec<Piece<'_>> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let mut pieces = Vec::new();
    let mut rest = template;
    while let Some(close) = rest.find("}}") {
        let end = close + 2;
        let placeholder = rest[..close].rfind("{{").and_then(|open| {
            let (name, whole) = (&rest[open + 2..close], &rest[open..end]);
            match name.strip_prefix("agent:") {
                Some(name) => is_name(name).then_some((open, Piece::Reviewer(name, whole))),
                None => is_name(name).then_some((open, Piece::Variable(name, whole))),
            }
        });
        match placeholder {
            Some((open, piece)) => pieces.extend([Piece::Text(&rest[..open]), piece]),
            None => pieces.push(Piece::Text(&rest[..end])),
        }
        rest = &rest[end..];
    }
    pieces.push(Piece::Text(rest));
    pieces
}

/// The external review has one pair of templates for a shipped binding, and one for any other.
pub(crate) fn template_name(options: &Options, task: &Task) -> &'static str {
    let external =
        options.review.as_ref().and_then(|review| options.members.get(review.external_provider.as_ref()?));
    let shipped = external.is_some_and(|member| SHIPPED.contains(&member.binding.as_str()));
    match task {
        Task::FirstReview => "review_first",
        Task::SecondReview => "review_second",
        Task::ExternalReview if shipped => "codex_review",
        Task::ExternalReview => "custom_review",
        Task::Evaluation if shipped => "codex",
        Task::Evaluation => "custom_eval",
        Task::Finalize => "finalize",
        _ => "task",
    }
}

/// The known reviewers that a review's template names, once each.
pub(crate) fn reviewers_of(options: &Options, task: &Task) -> Vec<String> {
    let mut names = Vec::new();
    for piece in pieces(prompt(&options.prompts, template_name(options, task))) {
        if let Piece::Reviewer(name, _) = piece
            && reviewer(&options.reviewers, name).is_some()
            && !names.iter().any(|known| known == name)
        {
            names.push(name.to_owned());
        }
    }
    names
}

pub(crate) fn front_matter_of<'a>(options: &'a Options, name: &str) -> FrontMatter<'a> {
    reviewer(&options.reviewers, name).map(|reviewer| reviewer.front_matter).unwrap_or_default()
}

/// Says what would keep a run from taking `text` as the prompt or the reviewer of that name.
pub fn check_override(name: &str, is_prompt: bool, text: &str) -> Result<(), String> {
    if is_prompt && !PROMPT_NAMES.contains(&name) {
        return Err(format!("must be named one of {}", PROMPT_NAMES.join(", ")));
    }
    if !remuda_common::limits::is_name(name) {
        return Err("must be named with letters, digits, `_` and `-`".to_owned());
    }
    check_template(text, &BTreeMap::new()).map(drop)
}

/// Refuses a template that is too large, and lists the reviewers that it names and nobody defines.
pub(crate) fn check_template<'a>(
    text: &'a str,
    reviewers: &BTreeMap<String, String>,
) -> Result<Vec<&'a str>, String> {
    let pieces = pieces(text);
    let named: Vec<_> = pieces
        .iter()
        .filter_map(|piece| if let Piece::Reviewer(name, _) = piece { Some(*name) } else { None })
        .collect();
    let placeholders = pieces.iter().filter(|piece| !matches!(piece, Piece::Text(_))).count();
    if text.len() > MAX_TEMPLATE_BYTES || placeholders > MAX_PLACEHOLDERS || named.len() > MAX_REVIEWERS {
        return Err(format!(
            "must be at most 32 KiB, with at most {MAX_PLACEHOLDERS} placeholders and {MAX_REVIEWERS} reviewers"
        ));
    }
    Ok(named.into_iter().filter(|name| reviewer(reviewers, name).is_none()).collect())
}
