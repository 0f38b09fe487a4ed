//! An operator's script that reviews a branch: it is given the prompt's file, and prints its findings.

use remuda_common::failure::Failure;

use super::declarative::require_success;
use super::{Answer, Call, Dialect, Facts, Framing, Kind, Launch};
use crate::exec::ExitStatus;

pub(super) const KIND: Kind =
    Kind { name: "review-script", launch, framing: Framing::Merged, works_in_silence: true, ..Kind::DEFAULT };

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let mut launch = Launch::new(ReviewScript, "");
    launch.args.extend_from_slice(call.args());
    let prompt = launch.file(call, "prompt", call.whole_prompt());
    launch.arg(prompt);
    Ok(launch)
}

struct ReviewScript;

impl Dialect for ReviewScript {
    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        require_success(status, facts).map(|()| Answer::Stdout)
    }
}
