//! Why a step is held until a person acts, and the sentence that tells them what to do.

use std::collections::BTreeMap;
use std::fmt;

use remuda_common::failure::{Cause, Failure};
use remuda_common::usage::{Amount, Cap};
use serde::{Deserialize, Serialize};

use super::{BudgetTarget, NodeName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Remedy {
    /// The budget has less left than the `needed` that a turn starts with.
    RaiseBudget {
        budget: BudgetTarget,
        cap: Cap,
        spent: Amount,
        needed: Amount,
        /// `needed` comes from a real request, and not from the binding's `first_request_usd`.
        #[serde(default)]
        is_measured: bool,
    },
    /// The step is under a cap, and the binding does not report what it spends.
    MeterBinding {
        binding: String,
    },
    /// A budget demands a hard cap, and the binding's turn would not go through a gateway.
    HardenBinding {
        binding: String,
    },
    /// A turn under a cap used a model whose cost is not known.
    PriceModel {
        model: String,
        failure: Failure,
    },
    /// The binding is sidelined on every node that could take the step, such as this one.
    RepairBinding {
        binding: String,
        node: NodeName,
        failure: Failure,
    },
    /// A local run needs a node that its own machine is not.
    UseAnotherMachine(WantedNode),
    AllowRepository,
    /// From a row of the first release, which stored only the sentence.
    #[serde(skip)]
    Sentence(String),
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RaiseBudget { budget, cap, spent, needed, is_measured } => {
                f.write_str(&how_to_raise(budget, *cap, *spent, *needed, *is_measured))
            }
            Self::MeterBinding { binding } => {
                write!(f, "`{binding}`: {}; {}", Cause::Unmetered.summary(), Cause::Unmetered.hint())
            }
            Self::HardenBinding { binding } => {
                write!(f, "`{binding}`: {}; {}", Cause::NoGateway.summary(), Cause::NoGateway.hint())
            }
            Self::PriceModel { model, failure } => {
                write!(f, "model `{model}`: {failure}; {}", failure.hint())
            }
            Self::RepairBinding { binding, node, failure } => {
                write!(f, "`{binding}` is sidelined on node `{node}`: {failure}; {}", failure.hint())
            }
            Self::UseAnotherMachine(wanted) => write!(f, "this machine is not {wanted}"),
            Self::AllowRepository => f.write_str(
                "no node may use the repository's URL; list it under `[node] repositories` on one, and restart that",
            ),
            Self::Sentence(sentence) => f.write_str(sentence),
        }
    }
}

fn how_to_raise(budget: &BudgetTarget, cap: Cap, spent: Amount, needed: Amount, is_measured: bool) -> String {
    let (unit, state) = match cap.usd {
        Some(limit) if spent.usd + needed.usd > limit => {
            ("usd", format!("{} of {limit} is spent and a turn needs {}", spent.usd, needed.usd))
        }
        _ => {
            let (spent, limit, needed) = (spent.tokens, cap.amount().tokens, needed.tokens);
            ("tokens", format!("{spent} of {limit} tokens are spent and a turn needs {needed}"))
        }
    };
    let mut fix = format!("raise it with `remuda budget set {} --{unit} N`", budget.flags());
    if matches!(budget, BudgetTarget::Run(_)) && unit == "usd" {
        fix += " (or `--budget N`)";
    }
    if spent == Amount::ZERO && !is_measured {
        fix += &format!(", or lower the binding's `first_request_{unit}`");
    }
    format!("budget {budget} is reached: {state}; {fix}")
}

/// The node that could take a step, as far as a person can do something about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct WantedNode {
    /// It must offer one of these.
    pub bindings: Vec<String>,
    pub requires: Vec<String>,
    pub other_domains: Vec<String>,
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    pub allows_url: bool,
    pub follows_workspace_rules: bool,
    pub has_sandbox: bool,
    pub can_be_steered: bool,
    pub session_holder: Option<NodeName>,
    pub project: String,
}

impl fmt::Display for WantedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wants = Vec::new();
        if !self.bindings.is_empty() {
            wants.push(format!("offers `{}`", self.bindings.join("` or `")));
        }
        wants.extend(self.requires.iter().map(|required| format!("supports `{required}`")));
        wants.extend(self.other_domains.iter().map(|domain| format!("is independent of `{domain}`")));
        wants.extend(self.labels.iter().map(|(key, value)| format!("has the label {key}={value}")));
        wants.extend(self.system.iter().map(|system| format!("runs {system}")));
        if self.allows_url {
            wants.push("lists the URL under `[node] repositories`".to_owned());
        }
        if self.follows_workspace_rules {
            wants.push("is recent enough to follow the workspace's rules".to_owned());
        }
        if self.can_be_steered {
            wants.push("is recent enough for `--ask` and `--checks-only`".to_owned());
        }
        if self.has_sandbox {
            wants.push("can make a sandbox (`remuda doctor` on a node says why it cannot)".to_owned());
        }
        wants.extend(self.session_holder.iter().map(|name| format!("is `{name}`, which holds the session")));
        wants.push(format!("works for project `{}`", self.project));
        write!(f, "a node that {}", wants.join(" and "))
    }
}

/// A remedy's fields in a stored hold. The first release needs the sentence, and it may read this row: as a
/// standby during an upgrade, or after a rollback. Later releases read the sentence only if it is all there is.
pub(super) mod stored {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Remedy;

    #[derive(Serialize, Deserialize)]
    struct Fields<R> {
        #[serde(rename = "remedy")]
        sentence: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        action: Option<R>,
    }

    pub(in crate::model) fn serialize<S: Serializer>(
        remedy: &Remedy,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let action = Some(remedy).filter(|remedy| !matches!(remedy, Remedy::Sentence(_)));
        Fields { sentence: remedy.to_string(), action }.serialize(serializer)
    }

    pub(in crate::model) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Box<Remedy>, D::Error> {
        let Fields { sentence, action } = Fields::deserialize(deserializer)?;
        Ok(Box::new(action.unwrap_or(Remedy::Sentence(sentence))))
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::failure::Category;
    use remuda_common::money::Usd;
    use serde_json::{from_str, from_value, to_string, to_value};

    use super::*;
    use crate::model::{Hold, Moment, Scope};

    #[test]
    fn a_hold_of_the_first_release_is_read_and_written_unchanged() {
        for row in [r#"{"budget":{"remedy":"raise it","until":7}}"#, r#"{"operator":{"remedy":"raise it"}}"#]
        {
            let hold: Hold = from_str(row).unwrap();
            assert_eq!(hold.remedy().unwrap().to_string(), "raise it");
            assert_eq!(to_string(&hold).unwrap(), row);
        }
    }

    #[test]
    fn every_remedy_is_stored_whole_beside_the_sentence_that_the_first_release_reads() {
        let failure = Failure::because(Category::SpendCap, Cause::UnpricedModel);
        let spent = Amount { usd: Usd::from_micros(5), tokens: 6 };
        let cap = Cap { usd: Some(spent.usd), tokens: None };
        let raise = |budget| Remedy::RaiseBudget { budget, cap, spent, needed: spent, is_measured: true };
        for remedy in [
            raise(BudgetTarget::Shared(Scope::default())),
            raise(BudgetTarget::Step("r".into(), "1".to_owned())),
            Remedy::AllowRepository,
            Remedy::MeterBinding { binding: "b".to_owned() },
            Remedy::HardenBinding { binding: "b".to_owned() },
            Remedy::PriceModel { model: "m".to_owned(), failure },
            Remedy::RepairBinding { binding: "b".to_owned(), node: "n".into(), failure },
            Remedy::UseAnotherMachine(WantedNode { allows_url: true, ..WantedNode::default() }),
        ] {
            let hold = Hold::Budget { remedy: Box::new(remedy.clone()), until: Some(Moment(7)) };
            let row = to_value(&hold).unwrap();
            assert_eq!(row["budget"]["remedy"], remedy.to_string());
            assert_eq!(from_value::<Hold>(row).unwrap(), hold);
        }
    }
}
