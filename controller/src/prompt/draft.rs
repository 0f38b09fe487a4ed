//! Drafting a plan by question and answer. Each round is a turn of its own that is told all before it.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::plan;
use crate::templates::{self, Piece};

const END: &str = "<<<RALPHEX:END>>>";

/// What the agent asked or drafted, and what was said to it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Exchange {
    Question { question: String, answer: String },
    Draft { plan: String, feedback: String },
}

#[derive(Debug, PartialEq)]
pub(crate) enum DraftReply {
    Question(Question),
    Plan(String),
    /// The reply cannot be used, and the agent is to be told so.
    Correction(Exchange),
}

#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct Question {
    pub question: String,
    pub options: Vec<String>,
    #[serde(default)]
    pub context: String,
}

pub(crate) fn draft_prompt(
    overrides: &BTreeMap<String, String>,
    goal: &str,
    exchanges: &[Exchange],
) -> String {
    let mut prompt = String::new();
    for piece in templates::pieces(templates::prompt(overrides, "make_plan")) {
        prompt += match piece {
            Piece::Variable("PLAN_DESCRIPTION" | "GOAL", _) => goal,
            Piece::Variable("PROGRESS_FILE", _) => "the end of this prompt",
            Piece::Variable("PLANS_DIR", _) => "docs/plans",
            Piece::Variable("DEFAULT_BRANCH", _) => "HEAD",
            Piece::Text(text) | Piece::Variable(_, text) | Piece::Reviewer(_, text) => text,
        };
    }
    for exchange in exchanges {
        prompt += &match exchange {
            Exchange::Question { question, answer } => format!("\n\nQUESTION: {question}\nANSWER: {answer}"),
            Exchange::Draft { plan, feedback } => {
                format!(
                    "\n\nYOUR DRAFT:\n{}DRAFT REVIEW: revise\nFEEDBACK: {feedback}",
                    super::code_block(plan)
                )
            }
        };
    }
    prompt
}

fn payload<'a>(output: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = output.rsplit_once(&format!("<<<RALPHEX:{name}>>>"))?;
    Some(rest.split_once(END)?.0.trim())
}

/// A draft outranks a question.
pub(crate) fn read_draft_reply(output: &str) -> DraftReply {
    if let Some(draft) = payload(output, "PLAN_DRAFT") {
        let options = plan::Options { file_name: String::new(), validation_commands: true };
        return match plan::parse(draft.as_bytes(), &options) {
            Ok(_) => DraftReply::Plan(format!("{draft}\n")),
            Err(error) => {
                let place = error.line.map(|line| format!(" at line {line}")).unwrap_or_default();
                let feedback = format!("This draft cannot be run{place}: {error}");
                DraftReply::Correction(Exchange::Draft { plan: draft.to_owned(), feedback })
            }
        };
    }
    let question = payload(output, "QUESTION").and_then(|json| serde_json::from_str::<Question>(json).ok());
    match question.filter(|asked| !asked.question.trim().is_empty() && !asked.options.is_empty()) {
        Some(question) => DraftReply::Question(question),
        None => DraftReply::Correction(Exchange::Question {
            question: "(your last reply held no well-formed question or draft)".to_owned(),
            answer: "Reply with one question or one draft, between the markers described above.".to_owned(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUESTION: &str =
        r#"<<<RALPHEX:QUESTION>>>{"question": "Which?", "options": ["a"]}<<<RALPHEX:END>>>"#;

    #[test]
    fn a_draft_outranks_a_question() {
        assert!(matches!(read_draft_reply(QUESTION), DraftReply::Question(asked) if asked.options == ["a"]));
        let both = format!("<<<RALPHEX:PLAN_DRAFT>>>\n# P\n- do it\n{END} {QUESTION}");
        assert_eq!(read_draft_reply(&both), DraftReply::Plan("# P\n- do it\n".to_owned()));
    }

    #[test]
    fn a_malformed_payload_is_sent_back_to_the_agent() {
        let no_options = QUESTION.replace(r#"["a"]"#, "[]");
        for reply in [
            "just prose",
            &no_options,
            &QUESTION.replace(END, ""),
            &format!("<<<RALPHEX:PLAN_DRAFT>>> {END}"),
        ] {
            assert!(matches!(read_draft_reply(reply), DraftReply::Correction(_)), "{reply}");
        }
    }
}
