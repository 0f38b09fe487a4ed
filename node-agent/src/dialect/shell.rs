//! A step's `sh` block, run as its turn.

use remuda_common::binding::SHELL;
use remuda_common::failure::{Category, Cause, Failure};

use super::{ARGUMENT_BYTES, Answer, Call, Dialect, Facts, Framing, Kind, Launch, rejected};
use crate::exec::ExitStatus;

pub(super) const KIND: Kind = Kind {
    name: SHELL,
    launch,
    framing: Framing::Raw,
    defaults_to_shell: true,
    is_free: true,
    ..Kind::DEFAULT
};

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let script = call.script.ok_or(rejected(Cause::InvalidRequest))?;
    let mut launch = Launch::new(Shell, "");
    // A command that fails half-way must not pass for a finished step.
    launch.args = call.config.args.clone().unwrap_or_else(|| vec!["-e".into()]);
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
    fn verdict(&mut self, status: ExitStatus, _: &mut Facts) -> Result<Answer, Failure> {
        if status == ExitStatus::SUCCESS { Ok(Answer::Stdout) } else { Err(Category::ProviderRuntime.into()) }
    }

    fn unreported_requests(&self, _: &Facts) -> u64 {
        0
    }
}
