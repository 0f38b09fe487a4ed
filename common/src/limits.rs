//! Bounds that both sides enforce. `docs/limits.md` lists them for users.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// A plan's Markdown.
pub const PLAN_BYTES: usize = 8 * MIB;
/// Steps in one plan.
pub const PLAN_STEPS: usize = 10_000;
/// Assistant output of one turn, and any transcript kept.
pub const OUTPUT_BYTES: usize = 16 * MIB;
/// The end of a failed check's output that is kept and shown to the next attempt.
pub const CHECK_OUTPUT_BYTES: usize = 12 * KIB;
/// One check or set-up command.
pub const COMMAND_BYTES: usize = 16 * KIB;
/// Checks on one step, and separately on a project.
pub const CHECKS: usize = 64;
/// One blob, which in practice is a git bundle.
pub const BLOB_BYTES: u64 = 512 * MIB as u64;
/// The bundles that may go before the one that holds a run's base.
#[doc(hidden)]
pub const EARLIER_BUNDLES: usize = 16;
/// Content up to this size travels inside its message, which saves a round trip and a flush.
pub const INLINE_BYTES: usize = 16 * KIB;
/// One piece of a blob on the wire.
pub const CHUNK_BYTES: usize = 256 * KIB;
/// One message to or from a node, and one reply to a client.
pub const MESSAGE_BYTES: usize = 4 * MIB;
/// One client request: the largest plan and its settings.
pub const REQUEST_BYTES: usize = PLAN_BYTES + MIB;
/// Steps that one turn may take on under native fan-out.
pub const FANOUT_STEPS: usize = 8;
/// Slots on one node.
pub const NODE_SLOTS: u32 = 1024;
/// Changed files that are listed for one step.
pub const LISTED_CHANGES: usize = 200;
/// Notes on one attempt.
pub const NOTES: usize = 50;
/// A description of the submitter's clone or shell.
pub const DESCRIPTION_BYTES: usize = 256 * KIB;
/// A question that an agent asks.
#[doc(hidden)]
pub const QUESTION_BYTES: usize = 4 * KIB;
/// One patch. It travels on a node's control stream, in one message.
#[doc(hidden)]
pub const PATCH_BYTES: usize = 2 * MIB;
/// A model or session id.
pub const ID_BYTES: usize = 128;

pub const DEFAULT_TURN_TIMEOUT: Duration = Duration::from_mins(30);
pub const MAX_TURN_TIMEOUT: Duration = Duration::from_hours(24);
pub const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_mins(3);
pub const MAX_STALL_TIMEOUT: Duration = Duration::from_hours(1);
pub const DEFAULT_TOOL_TIMEOUT: Duration = Duration::from_mins(15);
pub const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_mins(30);
pub const DEFAULT_CHECK_RETRIES: u32 = 1;
pub const MAX_CHECK_RETRIES: u32 = 10;
/// GitHub refuses a push with a larger file.
pub const DEFAULT_MAX_FILE_BYTES: u64 = 100 * MIB as u64;

/// Whether `text` may be kept as a model or session id: the only provider text that is.
/// A leading dash is refused so that an id can never be read as a flag.
pub fn is_identifier(text: &str) -> bool {
    (1..=ID_BYTES).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._:/@+-[]".contains(c))
}

/// Whether `text` may name a project, node, binding, account or token.
pub fn is_name(text: &str) -> bool {
    (1..=ID_BYTES).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// How [`is_name`] reads in an error.
pub const NAME_RULE: &str =
    "use up to 128 letters, digits, `.`, `_` and `-`, starting with a letter or digit";

/// The name that a node's shims go by. It leaves out "remuda", so that whoever kills the agent by name spares
/// those who clean up after it.
#[doc(hidden)]
pub const SHIM_NAME: &str = "turn-shim";

/// Reads `512M`, `4GiB` or a number of bytes. Units are powers of 1024.
#[doc(hidden)]
pub fn parse_memory_limit(text: &str) -> Result<u64, String> {
    let read = || {
        let text = text.trim().to_uppercase();
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim_start().trim_end_matches("IB").trim_end_matches('B');
        let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == unit)?;
        digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power)).filter(|&bytes| bytes > 0)
    };
    read().ok_or_else(|| format!("`memory_limit` cannot be {text:?}; write it like 512M or 4G"))
}
