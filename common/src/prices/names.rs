//! The many spellings of one model's name.

/// Dated snapshots that cost more than the model of the same name.
const PRICED_SNAPSHOTS: [&str; 1] = ["gpt-4o-2024-05-13"];

/// Words that any vendor may use for a model of its own: `openrouter/auto` is not Gemini's `auto`.
const COMMON_WORDS: [&str; 5] = ["auto", "best", "flash", "flash-lite", "pro"];
/// The prefixes under which those words are the aliases of Claude Code and the Gemini CLI.
const ALIAS_VENDORS: [&str; 4] = ["anthropic", "gemini", "google", "models"];

/// What Bedrock puts before a name: where the request may run, then the maker. Other makers stay, because
/// what follows them is not a whole name (`deepseek.r1`).
const BEDROCK_PREFIXES: [&str; 12] =
    ["global", "us", "us-gov", "eu", "apac", "au", "ca", "in", "jp", "anthropic", "google", "openai"];

/// Endings that leave the model the same. `#` stands for any digit.
const SUFFIXES: [&str; 8] =
    ["-20######", "-20##-##-##", "@20######", "@###", "@default", "@latest", "-latest", "-v#:#"];
/// The same, for Claude alone: in `deepseek-v3` the version is the model.
const CLAUDE_SUFFIXES: [&str; 4] = ["-v#", "-v#:#:##k", "-v#:#:###k", "-0"];

/// `model` without its vendor, date and context suffix.
pub fn base_name(model: &str) -> &str {
    let name = model.rsplit('/').next().unwrap_or(model);
    let name = name.split('[').next().unwrap_or(name);
    without_suffix(name, "-20######").or_else(|| without_suffix(name, "-20##-##-##")).unwrap_or(name)
}

/// One spelling for each model, whichever vendor, cloud or CLI wrote it. Aliases are not resolved.
pub fn canonical_name(model: &str) -> String {
    let model = model.to_ascii_lowercase();
    // A Bedrock ARN and a Vertex resource name both end in `/` and the model.
    let mut path = model.rsplit('/');
    let name = path.next().unwrap_or_default();
    let name = without_bedrock_prefixes(name.split('[').next().unwrap_or(name).trim());
    if name.starts_with("claude-") {
        return claude_name(name);
    }
    let name = without_suffixes(name, &[]);
    match path.next().map(str::trim) {
        Some(vendor) if COMMON_WORDS.contains(&name) && !ALIAS_VENDORS.contains(&vendor) => {
            format!("{vendor}/{name}")
        }
        _ => name.to_owned(),
    }
}

/// Anthropic's own spelling: dashes in the version, which since Claude 4 follows the family.
fn claude_name(name: &str) -> String {
    let name = name.replace('.', "-");
    let mut words: Vec<&str> = without_suffixes(&name, &CLAUDE_SUFFIXES).split('-').collect();
    let version_words = words.iter().skip(1).take_while(|word| word.parse::<u8>().is_ok()).count();
    let is_since_4 = words.get(1).is_some_and(|major| major.parse::<u8>().is_ok_and(|major| major >= 4));
    if is_since_4 && let Some(version_and_family) = words.get_mut(1..=version_words + 1) {
        version_and_family.rotate_right(1);
    }
    // The move can bring a `-0` to the end.
    without_suffixes(&words.join("-"), &CLAUDE_SUFFIXES).to_owned()
}

fn without_bedrock_prefixes(mut name: &str) -> &str {
    while let Some((_, rest)) = name.split_once('.').filter(|(prefix, _)| BEDROCK_PREFIXES.contains(prefix)) {
        name = rest;
    }
    name
}

fn without_suffixes<'a>(mut name: &'a str, more: &[&str]) -> &'a str {
    while !PRICED_SNAPSHOTS.contains(&name)
        && let Some(stem) = SUFFIXES.iter().chain(more).find_map(|shape| without_suffix(name, shape))
    {
        name = stem;
    }
    name
}

fn without_suffix<'a>(name: &'a str, shape: &str) -> Option<&'a str> {
    let (stem, suffix) = name.split_at_checked(name.len().checked_sub(shape.len())?)?;
    let fits = |(byte, wanted): (u8, u8)| if wanted == b'#' { byte.is_ascii_digit() } else { byte == wanted };
    suffix.bytes().zip(shape.bytes()).all(fits).then_some(stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_model_has_one_name() {
        for (spelling, name) in [
            ("claude-sonnet-5.5", "claude-sonnet-5-5"),
            (" Claude-Sonnet-5-5[1M] ", "claude-sonnet-5-5"),
            ("us.anthropic.claude-sonnet-5-5", "claude-sonnet-5-5"),
            ("openrouter/anthropic/claude-sonnet-5.5", "claude-sonnet-5-5"),
            ("claude-sonnet-4-5@20250929", "claude-sonnet-4-5"),
            ("vertex_ai/claude-sonnet-4-6@default", "claude-sonnet-4-6"),
            ("anthropic/claude-4.5-sonnet-20250929", "claude-sonnet-4-5"),
            ("claude-haiku-4-5-20251001", "claude-haiku-4-5"),
            ("global.anthropic.claude-haiku-4-5-20251001-v1:0[1m]", "claude-haiku-4-5"),
            ("us-gov.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
            ("anthropic.claude-sonnet-4-20250514-v1:0:200k", "claude-sonnet-4"),
            (
                "arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.claude-opus-5-v1:0",
                "claude-opus-5",
            ),
            ("projects/p/locations/global/publishers/anthropic/models/claude-opus-5", "claude-opus-5"),
            ("claude-opus-4-0", "claude-opus-4"),
            ("claude-4.0-opus", "claude-opus-4"),
            ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet"),
            ("claude-3.5-haiku-latest", "claude-3-5-haiku"),
            ("models/gemini-2.5-pro", "gemini-2.5-pro"),
            ("gemini-flash-latest", "gemini-flash"),
            ("us.openai.gpt-6.1-sol", "gpt-6.1-sol"),
            ("azure/GPT-4o-2024-08-06", "gpt-4o"),
            ("openai/gpt-4o-2024-05-13", "gpt-4o-2024-05-13"),
            ("us.deepseek.r1-v1:0", "deepseek.r1"),
            ("google/flash", "flash"),
            ("kilo/openrouter/auto", "openrouter/auto"),
        ] {
            assert_eq!(canonical_name(spelling), name, "{spelling}");
            assert_eq!(canonical_name(name), name);
        }
    }

    #[test]
    fn what_tells_models_apart_is_kept() {
        for name in [
            "gpt-5",
            "gpt-5-pro",
            "gpt-5.1",
            "claude-opus-5-fast",
            "deepseek-v3",
            "deepseek-v3:671b",
            "qwen3-coder:free",
            "sonnet",
        ] {
            assert_eq!(canonical_name(name), name);
        }
    }

    #[test]
    fn the_base_name_keeps_the_spelling() {
        assert_eq!(base_name("vendor/Claude-Sonnet-4.5-20250929[1m]"), "Claude-Sonnet-4.5");
    }

    #[test]
    fn odd_names_cause_no_panic() {
        let pieces =
            ["", "/", "[", ".", "-", "@", "é", "claude-", "4", "-0", "-v1", "us.", "-20251001", "auto"];
        for first in pieces {
            for second in pieces {
                for third in pieces {
                    let name = [first, second, third].concat();
                    assert!(canonical_name(&name).len() <= name.len(), "{name}");
                    assert!(name.contains(base_name(&name)));
                }
            }
        }
    }
}
