//! Where a CLI sends its requests, and what it is told so that it sends them to the gateway instead.

use std::path::PathBuf;

use crate::exec::Environment;

/// The tokens with which a binding of the operator's own asks for the gateway.
pub(crate) const GATEWAY_PLACEHOLDERS: [&str; 2] = ["{gateway_url}", "{gateway_token}"];

/// How a CLI reaches one vendor with an API key.
#[derive(Clone, Copy)]
pub(crate) struct Vendor {
    /// What a CLI with several vendors puts before the names of this one's models. Otherwise it is empty.
    pub(crate) name: &'static str,
    /// The variables that may hold the key.
    pub(crate) keys: &'static [&'static str],
    pub(crate) url_variable: &'static str,
    /// Where requests go when that variable is not set.
    pub(crate) default_url: Option<&'static str>,
    /// The path that a base URL must end in for this CLI, which other CLIs add by themselves.
    pub(crate) version: &'static str,
}

impl Vendor {
    pub(super) const ANTHROPIC: Self = Self {
        name: "",
        keys: &["ANTHROPIC_API_KEY"],
        url_variable: "ANTHROPIC_BASE_URL",
        default_url: Some("https://api.anthropic.com"),
        version: "",
    };
    pub(super) const OPENAI: Self = Self {
        name: "",
        keys: &["OPENAI_API_KEY"],
        url_variable: "OPENAI_BASE_URL",
        default_url: Some("https://api.openai.com/v1"),
        version: "/v1",
    };
    pub(super) const GOOGLE: Self = Self {
        name: "",
        keys: &["GEMINI_API_KEY"],
        url_variable: "GOOGLE_GEMINI_BASE_URL",
        default_url: Some("https://generativelanguage.googleapis.com"),
        version: "",
    };
}

/// The vendors whose keys are recognised in a binding of the operator's own.
pub(crate) const STANDARD_VENDORS: [Vendor; 3] = [Vendor::ANTHROPIC, Vendor::OPENAI, Vendor::GOOGLE];

/// What decides where a shipped CLI's requests go.
///
/// Remuda does not interpret a CLI's settings. It only looks in them, and in the binding's `args`, for *clues*:
/// words which show that they have a say. A clue that starts with `$` is a variable that is turned on instead, or that has the value after a `=`. Each list
/// of clues is separated by spaces, and is matched against the text with its white space removed.
pub(crate) struct Routing {
    pub(crate) vendors: &'static [Vendor],
    /// The variable that chooses among several vendors, in place of the model's name.
    pub(crate) vendor_variable: Option<&'static str>,
    /// A key that the CLI takes only from a provider that is configured to use it, as the gateway's is.
    pub(crate) key_for_other_servers: Option<&'static str>,
    /// The files of the user's own settings. A repository's are left out, since it may not redirect the key.
    pub(crate) settings: fn(&Environment) -> Vec<PathBuf>,
    /// The variables that hold more settings.
    pub(crate) settings_variables: &'static [&'static str],
    /// Clues of another server or key. The binding's `upstream` overrules them.
    pub(crate) other_server: &'static str,
    /// Clues of a subscription's login, which the gateway never handles.
    pub(crate) subscription: &'static str,
    /// Clues of a cloud's login, such as Bedrock's. The gateway never handles it, and it is billed by the token.
    pub(crate) cloud: &'static str,
    /// Clues of a stored login that is really an API key, and so is billed by the token.
    pub(crate) stored_key: &'static str,
}

impl Routing {
    pub(crate) const NONE: Self = Self {
        vendors: &[],
        vendor_variable: None,
        key_for_other_servers: None,
        settings: |_| Vec::new(),
        settings_variables: &[],
        other_server: "",
        subscription: "",
        cloud: "",
        stored_key: "",
    };
}

/// How a turn reaches its gateway. It has no `Debug`, since the token spends money.
pub(crate) struct GatewayAccess {
    pub(crate) token: String,
    /// One for each vendor.
    pub(crate) urls: Vec<GatewayUrl>,
    /// The gateway keeps a cap, so no request may go to a vendor that is not in `urls`.
    pub(crate) is_capped: bool,
}

pub(crate) struct GatewayUrl {
    /// As in [`Vendor::name`].
    pub(crate) vendor: &'static str,
    /// It takes the place of the vendor's base URL.
    pub(crate) url: String,
}

impl GatewayAccess {
    /// For a CLI with one vendor.
    pub(super) fn url(&self) -> &str {
        self.urls.first().map_or("", |first| &first.url)
    }

    /// `text` with its [`GATEWAY_PLACEHOLDERS`] filled in.
    pub(crate) fn fill_in(&self, text: &str) -> String {
        let [url, token] = GATEWAY_PLACEHOLDERS;
        text.replace(url, self.url()).replace(token, &self.token)
    }
}
