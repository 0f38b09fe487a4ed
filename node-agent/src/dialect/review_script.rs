//! An operator's script that reviews a branch: it is given the prompt's file, and prints its findings.

use remuda_common::failure::Failure;

use super::declarative::require_success;
use super::{Answer, Call, DEFAULT_CEILING_BYTES, Dialect, Facts, Framing, Kind, Launch, MAX_LINE_BYTES};
use crate::platform::Status;

pub(super) const KIND: Kind = Kind {
    name: "review-script",
    launch,
    framing: Framing::Merged,
    has_template: false,
    line_bytes: MAX_LINE_BYTES,
    ceiling_bytes: DEFAULT_CEILING_BYTES,
    variables: "",
    shipped: None,
};

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let mut launch = Launch::new(ReviewScript, "");
    launch.args.extend_from_slice(call.binding.args());
    let prompt = launch.file(call, "prompt", call.prompt(true, true));
    launch.arg(prompt);
    Ok(launch)
}

struct ReviewScript;

impl Dialect for ReviewScript {
    fn verdict(&mut self, status: Status, facts: &mut Facts) -> Result<Answer, Failure> {
        require_success(status, facts).map(|()| Answer::Stdout)
    }
}
