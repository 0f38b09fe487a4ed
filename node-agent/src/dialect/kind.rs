//! A [`Kind`] describes one type of provider, with all that the rest of the node needs to know about it.

use std::path::PathBuf;

use remuda_common::binding::{Metering, ProviderTraits};
use remuda_common::failure::Failure;

use super::{Call, Launch, Routing, unsupported};
use crate::exec::{Environment, Wiring};

pub(super) const MIB: usize = 1024 * 1024;
pub(crate) const MAX_LINE_BYTES: usize = 8 * MIB;
/// The ceiling on output for CLIs that print a frame for each token.
pub(super) const STREAMING_CEILING_BYTES: u64 = 256 * MIB as u64;
/// The keys of CLIs that can talk to any vendor.
pub(crate) const COMMON_KEYS: &[&str] =
    &["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"];

/// A binding's `type`.
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) launch: fn(&Call<'_>) -> Result<Launch, Failure>,
    pub(crate) framing: Framing,
    /// The binding's `args` hold tokens to expand.
    pub(crate) has_template: bool,
    /// The longest line that is read, unless the binding says otherwise.
    pub(crate) line_bytes: usize,
    /// The most output that is read, unless the binding says otherwise.
    pub(crate) ceiling_bytes: u64,
    /// The variables that it gets without `pass_env`, separated by spaces.
    pub(crate) variables: &'static str,
    /// It runs the system's POSIX shell when the binding names no program. A shipped CLI is found by its own name.
    pub(crate) defaults_to_shell: bool,
    /// It calls no model, so its turns cost nothing.
    pub(crate) is_free: bool,
    /// It takes the name of a tier, such as `sonnet`, for a model.
    pub(crate) knows_tiers: bool,
    /// It prints nothing until it is done, so only its binding's own `stall_timeout` applies to it.
    pub(crate) works_in_silence: bool,
    pub(crate) shipped: Option<Shipped>,
}

impl Kind {
    /// The values of the fields that a `Kind` leaves out. Each one must give `name` and `launch`.
    pub(super) const DEFAULT: Self = Self {
        name: "",
        launch: |_| Err(unsupported()),
        framing: Framing::Terminal,
        has_template: false,
        line_bytes: MAX_LINE_BYTES,
        ceiling_bytes: 16 * MIB as u64,
        variables: "",
        defaults_to_shell: false,
        is_free: false,
        knows_tiers: false,
        works_in_silence: false,
        shipped: None,
    };

    /// What the controller must know of it too, and so is kept in `remuda-common`.
    pub(crate) fn traits(&self) -> ProviderTraits {
        ProviderTraits::of(self.name)
    }
}

/// Where a CLI prints its frames, which are lines of JSON, and its answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Frames and stderr share the terminal.
    Terminal,
    /// Frames and text come through a pipe.
    Pipe,
    /// What comes through a pipe is the answer.
    Raw,
    /// Stdout and stderr share a pipe, and together are the answer.
    Merged,
}

impl Framing {
    pub(crate) fn wiring(self) -> Wiring {
        match self {
            Self::Terminal => Wiring::Terminal,
            Self::Pipe | Self::Raw => Wiring::PipeAndTerminal,
            Self::Merged => Wiring::OnePipe,
        }
    }
}

/// What is known about a CLI that Remuda supports with no configuration.
pub(crate) struct Shipped {
    /// The version that the tests run against.
    pub(crate) verified_version: [u32; 3],
    /// An older version would ignore a request for subagents or for `CLAUDE.md`, and is refused one.
    pub(crate) takes_overrides_since: Option<[u32; 3]>,
    pub(crate) metering: Metering,
    pub(crate) has_subagents: bool,
    /// It can be restricted to `allowed_tools`.
    pub(crate) limits_tools: bool,
    /// It has a way to add to its system prompt. Otherwise ours goes before the user's prompt.
    pub(crate) appends_system_prompt: bool,
    /// It resumes a session in the directory where that began, and cannot be told otherwise.
    pub(crate) resumes_in_original_directory: bool,
    /// The variable that names its model when the request does not.
    pub(crate) model_variable: Option<&'static str>,
    /// The variables that may hold its API key.
    pub(crate) keys: &'static [&'static str],
    /// Those of its `keys` that sign in to a subscription, and so do not mean a metered bill.
    pub(crate) subscription_keys: &'static [&'static str],
    /// The variables that send it to another server or account. Like its keys, they need `pass_env`.
    pub(crate) reroutes: &'static str,
    pub(crate) routing: Routing,
    pub(crate) root_refusal: Option<RootRefusal>,
    pub(crate) login: Login,
    pub(crate) how_to_sign_in: &'static str,
    /// Where it writes, apart from its working directory.
    pub(crate) state: fn(&Environment) -> Vec<PathBuf>,
    /// The entries of `allow_hosts` that it needs without the gateway, separated by spaces.
    pub(crate) hosts: &'static str,
    /// If it runs read-only turns in a sandbox of its own: arguments with which it exits 0 when that can start.
    pub(crate) sandbox_trial: Option<&'static [&'static str]>,
}

impl Shipped {
    /// What a row gets for the traits that its CLI lacks. Every row gives `verified_version`, `keys`,
    /// `login`, `how_to_sign_in` and `state`.
    pub(super) const DEFAULT: Self = Self {
        verified_version: [0; 3],
        takes_overrides_since: None,
        metering: Metering::Tokens,
        has_subagents: false,
        limits_tools: false,
        appends_system_prompt: false,
        resumes_in_original_directory: false,
        model_variable: None,
        keys: &[],
        subscription_keys: &[],
        reroutes: "",
        routing: Routing::NONE,
        root_refusal: None,
        login: Login::Command { args: &[], file: "" },
        how_to_sign_in: "",
        state: |_| Vec::new(),
        hosts: "",
        sandbox_trial: None,
    };
}

/// A CLI that will not run as root with all of its tools allowed.
pub(crate) struct RootRefusal {
    /// The variable that lifts the refusal when it is `1`.
    pub(crate) unless: &'static str,
    /// What `doctor` says.
    pub(crate) detail: &'static str,
}

/// How to tell, for free, that a CLI is signed in.
#[derive(Clone, Copy)]
pub(crate) enum Login {
    /// It exits 0 when given these arguments.
    Command {
        args: &'static [&'static str],
        /// The file among its state in which it usually keeps the login.
        file: &'static str,
    },
    /// This file in its state holds this text.
    File(&'static str, &'static str),
}
