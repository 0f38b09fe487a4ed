//! Names that stand for whichever model a CLI or a vendor picks.
//!
//! From Claude Code's documentation and the source of Gemini CLI 0.61.0.

use super::names::canonical_name;

/// The alias, the dearest model that it usually stands for, and the models that can answer for it.
/// A turn is priced by the model that answers it.
const ALIASES: &[(&[&str], &str, Answers)] = &[
    (&["haiku", "claude-haiku"], "claude-haiku-5-5", Answers::Family("claude-", &["haiku"])),
    (&["sonnet", "claude-sonnet"], "claude-sonnet-5-6", Answers::Family("claude-", &["sonnet"])),
    (&["opus", "claude-opus"], "claude-opus-5-6", Answers::Family("claude-", &["opus"])),
    (&["fable", "claude-fable"], "claude-fable-5-2", Answers::Family("claude-", &["fable"])),
    (&["opusplan"], "claude-opus-5-6", Answers::Family("claude-", &["opus", "sonnet"])),
    (&["best"], "claude-fable-5-2", Answers::Family("claude-", &["fable", "opus"])),
    (&["pro", "gemini-pro"], "gemini-3.1-pro-preview", Answers::Family("gemini-", &["pro"])),
    (&["flash", "gemini-flash"], "gemini-3.5-flash", Answers::Family("gemini-", &["flash"])),
    (&["flash-lite", "gemini-flash-lite"], "gemini-3.5-flash-lite", Answers::Family("gemini-", &["lite"])),
    (&["auto", "auto-gemini-3"], "gemini-3.1-pro-preview", Answers::Any("gemini-")),
    (&["auto-gemini-2.5"], "gemini-2.5-pro", Answers::Any("gemini-")),
    // Resellers mean the preview by this name, but the Gemini CLI means 3.5 Flash, at three times the price.
    (&["gemini-3-flash"], "gemini-3.5-flash", Answers::Family("gemini-3", &["flash"])),
    (&["gemini-3-pro"], "gemini-3-pro-preview", Answers::Any("gemini-3-pro-preview")),
    (&["gemini-3.1-pro"], "gemini-3.1-pro-preview", Answers::Any("gemini-3.1-pro-preview")),
    (&["gpt-5.6"], "gpt-5.6-sol", Answers::Only("gpt-5.6-sol")),
];

enum Answers {
    /// This one model.
    Only(&'static str),
    /// Any model whose name starts so.
    Any(&'static str),
    /// A model whose name starts so, of one of these families.
    Family(&'static str, &'static [&'static str]),
}

/// `lite` comes before `flash`, because a Flash-Lite has both words in its name.
const FAMILIES: [&str; 7] = ["haiku", "sonnet", "opus", "fable", "lite", "flash", "pro"];

/// Whether `asked` is an alias that `model` can answer for.
pub fn is_alias_for(asked: &str, model: &str) -> bool {
    let (asked, model) = (canonical_name(asked), canonical_name(model));
    let family = FAMILIES.iter().find(|&&family| model.split('-').any(|word| word == family));
    ALIASES.iter().filter(|(names, ..)| names.contains(&asked.as_str())).any(|(.., answers)| match answers {
        Answers::Only(name) => model == *name,
        Answers::Any(start) => model.starts_with(start),
        Answers::Family(start, families) => {
            model.starts_with(start) && family.is_some_and(|family| families.contains(family))
        }
    })
}

/// The canonical name of the model that gives `model` its shipped figures.
pub(super) fn resolve(model: &str) -> String {
    let name = canonical_name(model);
    let alias = ALIASES.iter().find(|(names, ..)| names.contains(&name.as_str()));
    alias.map_or(name, |&(_, model, _)| model.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prices::shipped_rates;

    #[test]
    fn every_alias_is_priced_as_a_model_that_answers_for_it() {
        for (names, model, _) in ALIASES {
            for name in *names {
                assert!(shipped_rates(name).is_some(), "{name}");
                assert_eq!(shipped_rates(name), shipped_rates(model), "{name}");
                assert!(is_alias_for(name, model), "{name}");
            }
        }
    }

    #[test]
    fn an_alias_covers_its_family_in_any_spelling() {
        for (asked, model) in [
            ("sonnet", "claude-sonnet-9"),
            ("Sonnet[1m]", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
            ("haiku", "claude-3-5-haiku-20241022"),
            ("opusplan", "claude-opus-5-5"),
            ("opusplan", "claude-sonnet-5-5"),
            ("flash", "gemini-3-flash-preview"),
            ("gemini-flash-latest", "models/gemini-3.8-flash"),
            ("flash-lite", "gemini-3.1-flash-lite"),
            ("pro", "gemini-3.1-pro-preview-customtools"),
            ("auto", "gemini-2.5-flash"),
        ] {
            assert!(is_alias_for(asked, model), "{asked} for {model}");
        }
    }

    #[test]
    fn a_similar_name_is_not_an_alias() {
        for (asked, model) in [
            ("gpt-5", "gpt-5-pro"),
            ("gpt-5.6", "gpt-5.6-sol-pro"),
            ("claude-opus-5", "claude-opus-5-5"),
            ("sonnet", "claude-opus-5"),
            ("opusplan", "claude-haiku-4-5"),
            ("flash", "gemini-2.5-flash-lite"),
            ("pro", "gpt-5-pro"),
            ("auto", "claude-opus-5"),
            ("openrouter/auto", "gemini-2.5-pro"),
            ("", ""),
        ] {
            assert!(!is_alias_for(asked, model), "{asked} for {model}");
        }
    }
}
