//! One row for each shipped provider, with what the controller must know of it even when no node offers it.

/// Not an API: it may change in any release.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ProviderTraits {
    /// The name of its binding, its type and its binary.
    pub name: &'static str,
    /// What messages call it.
    pub title: &'static str,
    /// The prefixes of its own and its vendor's environment variables, which are kept from checks.
    pub variables: &'static str,
    /// It can take several steps in one turn. A node's offer overrides this.
    pub fans_out: bool,
    pub delegation: Delegation,
    /// It has a use for `pass_claude_md`, since it does not read `CLAUDE.md` by itself.
    pub takes_claude_md: bool,
}

/// How a prompt tells a provider to run a reviewer as a subagent.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delegation {
    /// In plain words.
    Plain,
    /// Through its Task tool, which takes the model and the type of agent from a reviewer's front matter.
    TaskTool,
    /// As a call of its `spawn_agent`, which has no place for a reviewer's front matter.
    SpawnAgent,
}

impl ProviderTraits {
    /// Those of a provider with nothing special about it.
    const fn plain(name: &'static str, title: &'static str, variables: &'static str) -> Self {
        Self {
            name,
            title,
            variables,
            fans_out: false,
            delegation: Delegation::Plain,
            takes_claude_md: false,
        }
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        ROWS.into_iter()
    }

    /// The row for a type of binding. A type that is not shipped gets a plain one.
    pub fn of(kind: &str) -> Self {
        Self::all().find(|row| row.name == kind).unwrap_or(Self::plain("", "", ""))
    }
}

const ROWS: [ProviderTraits; 6] = [
    ProviderTraits {
        fans_out: true,
        delegation: Delegation::TaskTool,
        ..ProviderTraits::plain("claude", "Claude", "CLAUDE_* ANTHROPIC_*")
    },
    ProviderTraits {
        delegation: Delegation::SpawnAgent,
        takes_claude_md: true,
        ..ProviderTraits::plain("codex", "Codex", "CODEX_* OPENAI_*")
    },
    ProviderTraits {
        fans_out: true,
        ..ProviderTraits::plain("opencode", "OpenCode", "OPENCODE_* OPENROUTER_*")
    },
    ProviderTraits::plain(
        "gemini",
        "Gemini",
        "GEMINI_* GOOGLE_GEMINI_* GOOGLE_GENAI_* GOOGLE_GENERATIVE_AI_*",
    ),
    ProviderTraits::plain("copilot", "Copilot", "COPILOT_*"),
    ProviderTraits::plain("pi", "Pi", "PI_*"),
];

/// Bindings that need no configuration. Each is also the name of its type and of its binary.
pub const SHIPPED: [&str; ROWS.len()] = {
    let mut names = [""; ROWS.len()];
    let mut row = 0;
    while row < ROWS.len() {
        names[row] = ROWS[row].name;
        row += 1;
    }
    names
};
