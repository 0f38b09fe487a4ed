//! Finding the question that an agent ends its reply on.

use remuda_common::limits::QUESTION_BYTES;
use remuda_common::signal::Signal;
use remuda_common::text::{head, tail};
use serde::Deserialize;

const START: &str = "<<<RALPHEX:QUESTION>>>";
const END: &str = "<<<RALPHEX:END>>>";
const NO_WORDS: &str = "(It stopped to ask, but did not say what.)";

/// The form in which a question is asked while a plan is drafted. An agent may use it here too.
#[derive(Deserialize)]
struct Choice {
    question: String,
    #[serde(default)]
    options: Vec<String>,
}

/// An agent that gives a signal after its question has changed its mind, and is taken at its last word.
pub(super) fn find(output: &str) -> Option<String> {
    let (before, after) = output.rsplit_once(START)?;
    if Signal::last_in(after).is_some() {
        return None;
    }
    let asked = after.split(END).next().unwrap_or_default().trim();
    let question = match serde_json::from_str::<Choice>(asked) {
        Ok(Choice { question, options }) => [vec![question], options].concat().join("\n- "),
        // The marker came last, as the other signals do.
        Err(_) if asked.is_empty() => tail(before.trim(), QUESTION_BYTES).to_owned(),
        Err(_) => asked.to_owned(),
    };
    // It has stopped to ask all the same, so its step is not done.
    Some(if question.is_empty() { NO_WORDS } else { head(&question, QUESTION_BYTES) }.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_is_found_in_each_way_that_an_agent_may_put_it() {
        for (output, question) in [
            (format!("I looked.\n{START}\nWhich port?\n"), Some("Which port?")),
            (format!("{START} Which port? {END} Thanks."), Some("Which port?")),
            (format!("Which port?\n{START}"), Some("Which port?")),
            (format!(r#"{START}{{"question":"Which?","options":["a","b"]}}{END}"#), Some("Which?\n- a\n- b")),
            (format!("{START} Which port? Never mind. <<<RALPHEX:TASK_FAILED>>>"), None),
            (START.to_owned(), Some(NO_WORDS)),
            ("Which port?".to_owned(), None),
        ] {
            assert_eq!(find(&output).as_deref(), question, "{output}");
        }
    }
}
