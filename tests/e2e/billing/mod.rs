//! The ledger and the caps against a model server that bills as vendors do, and keeps its own bill.

mod caps;
mod estimated;
mod keys;
mod ledger;
mod settings;

use serde_json::Value;

use crate::money::{attempts, write_plan};
use crate::support::{Bill, Sandbox};

/// A shell command that asks the vendor for a reply with the turn's own variables, as any tool could.
const ASK_VENDOR: &str = r#"curl -sf "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" \
    -d "{\"model\":\"claude-opus-5-6\",\"max_tokens\":20000,\"messages\":[{\"role\":\"user\",\"content\":\"${1:-hello}\"}]}""#;

fn dollars(run: &Value, field: &str) -> f64 {
    run[field].as_f64().unwrap_or_else(|| panic!("no {field} in {run:#}"))
}

/// All that the ledger holds, estimates included.
fn charged(sandbox: &Sandbox) -> f64 {
    let ledger = sandbox.json(&["budget", "list"]);
    ledger["ledger"].as_array().unwrap().iter().map(|line| dollars(line, "cost_usd")).sum()
}

#[track_caller]
fn assert_equals_bill(charged: f64, bill: &Bill, case: &str) {
    assert_eq!(bill.unauthorized, 0, "{case}");
    let is_equal = bill.usd() > 0.0 && (charged / bill.usd() - 1.0).abs() < 0.001;
    assert!(is_equal, "{case}: the ledger has ${charged}, and the bill is {bill:#?}");
}

/// One of the findings about a binding in `doctor`'s JSON.
fn finding<'a>(report: &'a Value, binding: &str, check: &str) -> &'a Value {
    let named = |list: &'a Value, field: &str, name: &str| {
        list.as_array().unwrap().iter().find(|item| item[field] == name)
    };
    named(&named(&report["providers"], "name", binding).unwrap()["findings"], "check", check).unwrap()
}
