//! The scripted model when it bills as a vendor does, and the bill that it keeps.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Sandbox, wait_for};

/// The one key that the vendor takes.
pub(crate) const VENDOR_KEY: &str = "sk-the-vendors-own-key";

/// Each shipped CLI, with a model, the variables that it needs, and any further keys of its binding.
const BINDINGS: [(&str, &str, &str, &str); 6] = [
    ("claude", "sonnet", "'ANTHROPIC_*', 'CLAUDE_*', 'DISABLE_*', 'ENABLE_*'", "env.IS_SANDBOX = '1'"),
    ("codex", "gpt-6.3-astra", "'OPENAI_*'", "upstream = 'STUB/v1'"),
    (
        "opencode",
        "anthropic/claude-sonnet-4-5",
        "'ANTHROPIC_*', 'OPENCODE_*', 'npm_config_offline'",
        "upstream = 'STUB'",
    ),
    ("gemini", "gemini-2.5-flash", "'GEMINI_*', 'GOOGLE_*'", ""),
    ("copilot", "gpt-4.1", "'COPILOT_*'", ""),
    ("pi", "openai/gpt-5.4", "'OPENAI_*', 'PI_*'", "upstream = 'STUB'"),
];

/// Make it only inside [`super::beside_stub`].
pub(crate) struct Vendor {
    pub(crate) url: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Bill {
    usd_micros: u64,
    pub(crate) in_flight: u64,
    pub(crate) unauthorized: u64,
    pub(crate) requests: Vec<Value>,
}

impl Bill {
    pub(crate) fn usd(&self) -> f64 {
        self.usd_micros as f64 / 1e6
    }

    /// How many requests have a true or positive `field`.
    pub(crate) fn count(&self, field: &str) -> usize {
        self.requests
            .iter()
            .filter(|request| request[field] == true || request[field].as_u64() > Some(0))
            .count()
    }
}

impl Vendor {
    /// Starts a new bill. `tests/tools/model-stub` lists the settings.
    pub(crate) fn open(mut settings: Value) -> Self {
        let url = std::env::var("MODEL_STUB_URL").unwrap();
        settings["key"] = json!(VENDOR_KEY);
        settings["log"] = json!(false);
        ureq::post(format!("{url}/stub/vendor")).send(settings.to_string()).unwrap();
        Self { url }
    }

    /// A sandbox in which each shipped CLI has the vendor's key, and so goes through the gateway. `more` is added
    /// to every binding.
    pub(crate) fn sandbox(&self, more: &str) -> Sandbox {
        let mut sandbox = Sandbox::new();
        for name in ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "COPILOT_PROVIDER_API_KEY"] {
            sandbox.set_env(name, VENDOR_KEY);
        }
        for (name, model, variables, keys) in BINDINGS {
            let keys = keys.replace("STUB", &self.url);
            sandbox.configure(&format!(
                "[bindings.{name}]\nmodel = '{model}'\npass_env = [{variables}, 'DO_NOT_TRACK']\n{keys}\n{more}"
            ));
        }
        sandbox
    }

    pub(crate) fn bill_so_far(&self) -> Bill {
        let mut response = ureq::get(format!("{}/stub/bill", self.url)).call().unwrap();
        serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap()
    }

    /// The bill once every reply has ended.
    pub(crate) fn bill(&self) -> Bill {
        wait_for("the vendor's last reply", || Some(self.bill_so_far()).filter(|bill| bill.in_flight == 0))
    }
}
