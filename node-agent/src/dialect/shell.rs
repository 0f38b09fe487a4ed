//! A step's `sh` block, run as its turn.

use remuda_common::binding::SHELL;
use remuda_common::failure::{Category, Cause, Failure};

use super::{
    ARGUMENT_BYTES, Answer, Call, DEFAULT_CEILING_BYTES, Dialect, Facts, Framing, Kind, Launch,
    MAX_LINE_BYTES, rejected,
};
use crate::platform::Status;

pub(super) const KIND: Kind = Kind {
    name: SHELL,
    launch,
    framing: Framing::Raw,
    has_template: false,
    line_bytes: MAX_LINE_BYTES,
    ceiling_bytes: DEFAULT_CEILING_BYTES,
    variables: "",
    shipped: None,
};

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let script = call.request.script.as_deref().ok_or(rejected(Cause::InvalidRequest))?;
    let mut launch = Launch::new(Shell, "");
    // A command that fails half-way must not pass for a finished step.
    launch.args = call.binding.config.args.clone().unwrap_or_else(|| vec!["-e".into()]);
    if script.len() <= ARGUMENT_BYTES && !script.starts_with(['-', '+']) {
        launch.option("-c", Some(script));
    } else {
        let file = launch.file(call, "script", script);
        launch.arg(file);
    }
    Ok(launch)
}

struct Shell;

impl Dialect for Shell {
    /// What a script prints says nothing about any vendor, so it is never given a cause.
    fn verdict(&mut self, status: Status, _: &mut Facts) -> Result<Answer, Failure> {
        if status == Status::SUCCESS { Ok(Answer::Stdout) } else { Err(Category::ProviderRuntime.into()) }
    }

    fn unreported_requests(&self, _: &Facts) -> u64 {
        0
    }
}
