//! How each provider's CLI is called, and how its output is understood.
//!
//! This layer is pure. A dialect turns a [`Call`] into a [`Launch`], which is a command line. It is then
//! given the CLI's frames, which are lines of JSON, and says what each means as an [`Observation`].
//! [`Reader`] cuts the output into frames, and [`Facts`] adds the observations up.
//!
//! To add a provider, write one file like `pi.rs`, with a [`Kind`] and a [`Dialect`], and list it in
//! [`KINDS`]. Then give it a row in `common/src/binding/shipped.rs`, for the controller. "Adding things" in
//! `docs/architecture.md` says how to test and document it.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod cause;
mod claude;
mod codex;
mod copilot;
mod declarative;
mod facts;
mod gemini;
mod kind;
mod launch;
mod observation;
mod opencode;
mod pi;
mod questions;
mod reader;
mod reset;
mod review_script;
mod routing;
mod shell;
mod startup;
mod template;
mod tool_calls;
mod usage_fields;
mod wrapper;

use remuda_common::binding::BindingConfig;
use remuda_common::failure::{Category, Cause, Causes, Failure};
use remuda_common::limits::OUTPUT_BYTES;

pub(crate) use self::cause::{ErrorFields, rejection};
pub(crate) use self::facts::{Facts, Summary};
pub(crate) use self::kind::{COMMON_KEYS, Framing, Kind, Login, MAX_LINE_BYTES, Shipped};
use self::kind::{MIB, RootRefusal, STREAMING_CEILING_BYTES};
pub(crate) use self::launch::{Call, Launch};
use self::observation::Observation;
pub(crate) use self::observation::UsageLog;
pub(crate) use self::questions::QUESTION_SILENCE;
pub(crate) use self::reader::{OutputRules, Reader};
pub(crate) use self::reset::is_plausible as is_plausible_reset;
pub(crate) use self::routing::{
    GATEWAY_PLACEHOLDERS, GatewayAccess, GatewayUrl, Routing, STANDARD_VENDORS, Vendor,
};
pub(crate) use self::template::uses_token;
use self::tool_calls::{ToolCall, ToolResult};
use crate::exec::{ExitStatus, Flush};
use crate::frame::Frame;

/// Linux refuses an argument of 128 KiB, and Windows a whole command line of 32 Ki characters.
const ARGUMENT_BYTES: usize = if cfg!(windows) { 24 * 1024 } else { 120 * 1024 };
/// How many searches one call of a CLI's search tool is taken to make, when the CLI does not say.
const USUAL_SEARCHES: u64 = 2;

/// Every type of binding.
pub(crate) const KINDS: &[&Kind] = &[
    &claude::KIND,
    &codex::KIND,
    &opencode::KIND,
    &gemini::KIND,
    &copilot::KIND,
    &pi::KIND,
    &shell::KIND,
    &declarative::STREAM_JSON,
    &declarative::PLAIN_STDOUT,
    &declarative::LAST_MESSAGE_FILE,
    &wrapper::KIND,
    &review_script::KIND,
];

/// Where a successful turn's output is.
pub(crate) enum Answer {
    Text(String),
    Stdout,
    File { may_be_empty: bool },
}

/// Reads one run of a CLI. An error from any method ends the turn at once.
pub(crate) trait Dialect: Send + Sync {
    /// How the CLI begins the frames that only repeat, token by token, what a later frame says whole.
    /// They are most of its output, and are skipped unparsed. Spelled another way, they are parsed.
    fn previews(&self) -> &'static [&'static str] {
        &[]
    }

    /// Takes a frame of the CLI's output.
    fn frame(&mut self, _frame: &Frame<'_>, _facts: &mut Facts) -> Result<(), Failure> {
        Ok(())
    }

    /// A line of a piped stdout that is not a frame.
    fn text(&mut self, _line: &str, _facts: &mut Facts) -> Result<(), Failure> {
        Ok(())
    }

    /// The start of a line that is over the limit.
    fn too_long(&mut self, _prefix: &[u8]) -> Result<(), Failure> {
        Err(Category::OutputLimit.into())
    }

    /// A line of one of the [`UsageLog`]s that it named.
    fn record(&mut self, _record: &Frame<'_>, _facts: &mut Facts) {}

    /// Judges a run that exited by itself.
    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure>;

    /// A failure, with whatever the CLI's records have since added to it.
    fn explain(&self, failure: Failure) -> Failure {
        failure
    }

    /// How many requests may have been billed and not reported, were the CLI killed now.
    fn unreported_requests(&self, facts: &Facts) -> u64 {
        facts.subagents() + u64::from(facts.may_be_requesting())
    }

    /// What makes the CLI report a request that it is holding back.
    fn flush(&self, _facts: &Facts) -> Option<Flush> {
        None
    }
}

/// Checks the keys that only some types take.
pub(crate) fn validate(kind: &Kind, config: &BindingConfig) -> Result<(), String> {
    config.usage.iter().try_for_each(usage_fields::validate)?;
    if kind.has_template {
        declarative::validate(kind, config)
    } else if config.output_file.is_some() || config.supports_resume == Some(true) && kind.shipped.is_none() {
        Err(format!("`output_file` and `supports_resume` do not apply to a `{}` binding", kind.name))
    } else {
        Ok(())
    }
}

pub(crate) fn rejected(cause: Cause) -> Failure {
    Failure::because(Category::ProviderRejected, cause)
}

/// The binding cannot honour the request, and never will.
pub(crate) fn unsupported() -> Failure {
    let causes = Causes::from_iter([Cause::Unsupported, Cause::InvalidRequest]);
    Failure { causes, ..Category::ProviderRejected.into() }
}

/// Adds to an answer, within the limit on output.
fn append(answer: &mut String, text: &str) -> Result<(), Failure> {
    if answer.len() + text.len() > OUTPUT_BYTES {
        return Err(Category::OutputLimit.into());
    }
    answer.push_str(text);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use remuda_common::binding::SHIPPED;
    use remuda_common::variables::{is_a_providers_own, steers_a_provider};

    use super::*;

    #[test]
    fn the_controller_knows_each_shipped_cli_by_name() {
        let shipped = KINDS.iter().filter(|kind| kind.shipped.is_some());
        let names: BTreeSet<_> = shipped.map(|kind| kind.name).collect();
        assert_eq!(names, SHIPPED.into(), "give it a row in common/src/binding/shipped.rs");
    }

    #[test]
    fn no_repository_can_set_a_variable_that_moves_a_key_or_turns_the_gateway_off() {
        for routing in KINDS.iter().filter_map(|kind| Some(&kind.shipped.as_ref()?.routing)) {
            let clues = [routing.other_server, routing.subscription, routing.cloud].join(" ");
            let clues = clues.split_whitespace().filter_map(|clue| clue.strip_prefix('$')?.split('=').next());
            let own = routing
                .vendors
                .iter()
                .flat_map(|vendor| vendor.keys.iter().copied().chain([vendor.url_variable]));
            for name in clues.chain(own).chain(routing.vendor_variable) {
                assert!(steers_a_provider(name), "{name}");
            }
        }
    }

    #[test]
    fn no_shipped_clis_key_reaches_a_check() {
        let keys = KINDS.iter().filter_map(|kind| kind.shipped.as_ref()).flat_map(|cli| cli.keys);
        assert_eq!(keys.filter(|key| !is_a_providers_own(key)).collect::<Vec<_>>(), [&""; 0]);
    }
}
