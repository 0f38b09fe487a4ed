//! Which turns go through the gateway. No test here sends a request.

use std::fs;

use super::routes::NoRoute;
use super::*;
use crate::testing::providers;

const ANTHROPIC_KEY: (&str, &str) = ("ANTHROPIC_API_KEY", "secret");

/// The binding `it` on a node with these variables, all of them passed, and with `files` in its home.
fn binding(table: &str, variables: &[(&str, &str)], files: &[(&str, &str)]) -> Result<Binding, String> {
    let home = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = home.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let names: Vec<_> = variables.iter().map(|(name, _)| name).collect();
    let tables = format!("[it]\nbinary = '/bin/true'\npass_env = {names:?}\n{table}");
    let variables = [variables, &[("HOME", home.path().to_str().unwrap())]].concat();
    Ok(providers(&tables, &variables).map_err(|error| error.problem)?.require("it").unwrap().clone())
}

fn upstream(table: &str, variables: &[(&str, &str)], files: &[(&str, &str)]) -> Result<String, NoRoute> {
    let binding = binding(table, variables, files).unwrap();
    Ok(binding.route_for(binding.config.model.as_deref())?.upstream.to_string())
}

#[test]
fn a_key_goes_where_the_cli_would_have_sent_it() {
    let openai_key = ("OPENAI_API_KEY", "secret");
    for (table, variables, expected) in [
        ("type = 'claude'", &[ANTHROPIC_KEY][..], "https://api.anthropic.com/"),
        (
            "type = 'claude'",
            &[("ANTHROPIC_AUTH_TOKEN", "t"), ("ANTHROPIC_BASE_URL", "http://a/b/")],
            "http://a/b",
        ),
        ("type = 'claude'", &[ANTHROPIC_KEY, ("CLAUDE_CODE_USE_BEDROCK", "0")], "https://api.anthropic.com/"),
        (
            "type = 'claude'\nupstream = 'http://u'",
            &[ANTHROPIC_KEY, ("ANTHROPIC_BASE_URL", "http://a")],
            "http://u/",
        ),
        ("type = 'codex'", &[("CODEX_API_KEY", "secret")], "https://api.openai.com/v1"),
        ("type = 'codex'\nupstream = 'http://u'", &[openai_key], "http://u/v1"),
        ("type = 'codex'\ngateway = true", &[openai_key, ("OPENAI_BASE_URL", "http://a/v2")], "http://a/v2"),
        ("type = 'gemini'", &[("GEMINI_API_KEY", "secret")], "https://generativelanguage.googleapis.com/"),
        (
            "type = 'opencode'\nmodel = 'openai/gpt-5'",
            &[ANTHROPIC_KEY, openai_key],
            "https://api.openai.com/v1",
        ),
        (
            "type = 'pi'\nmodel = 'haiku-4'",
            &[ANTHROPIC_KEY, ("PI_PROVIDER", "anthropic")],
            "https://api.anthropic.com/",
        ),
        ("type = 'plain-stdout'\nargs = ['{gateway_url}']", &[openai_key], "https://api.openai.com/v1"),
        (
            "type = 'claude-wrapper'\nupstream = 'http://u'\nenv.K = '{gateway_token}'",
            &[("K", "secret")],
            "http://u/",
        ),
    ] {
        assert_eq!(upstream(table, variables, &[]).as_deref(), Ok(expected), "{table}");
    }
}

#[test]
fn a_set_up_that_is_in_doubt_keeps_its_own_way_to_the_vendor() {
    use NoRoute::*;
    let (claude, codex) = ("type = 'claude'", "type = 'codex'");
    let opencode = "type = 'opencode'\nmodel = 'anthropic/m'";
    let gemini_key = [("GEMINI_API_KEY", "secret")];
    for (table, variables, file, reason) in [
        (claude, &[("CLAUDE_CODE_OAUTH_TOKEN", "t")][..], None, NoKey),
        (claude, &[("ANTHROPIC_AUTH_TOKEN", "sk-ant-oat01-x")], None, OtherLogin("sk-ant-oat")),
        (
            claude,
            &[ANTHROPIC_KEY, ("CLAUDE_CODE_USE_VERTEX", "1")],
            None,
            OtherLogin("CLAUDE_CODE_USE_VERTEX"),
        ),
        (claude, &[ANTHROPIC_KEY, ("ANTHROPIC_AUTH_TOKEN", "other")], None, SeveralKeys),
        (
            claude,
            &[ANTHROPIC_KEY, ("ANTHROPIC_BASE_URL", "http://me:pw@a")],
            None,
            BadUrl("ANTHROPIC_BASE_URL"),
        ),
        (
            claude,
            &[ANTHROPIC_KEY, ("ALL_PROXY", "socks5://p")],
            None,
            Network("its proxy is not an HTTP proxy"),
        ),
        (
            claude,
            &[ANTHROPIC_KEY],
            Some((".claude/settings.json", r#"{"apiKeyHelper": "x"}"#)),
            OtherServer("apiKeyHelper"),
        ),
        ("type = 'claude'\ngateway = false", &[ANTHROPIC_KEY], None, TurnedOff),
        ("type = 'claude'\nflat_usd = 1", &[ANTHROPIC_KEY], None, FlatCharge),
        (codex, &[("OPENAI_API_KEY", "for its tools")], None, NoKey),
        (
            codex,
            &[("CODEX_API_KEY", "k")],
            Some((".codex/config.toml", "model_provider = 'x'")),
            OtherServer("model_provider"),
        ),
        ("type = 'codex'\nargs = ['--oss']", &[("CODEX_API_KEY", "k")], None, OtherServer("--oss")),
        (
            "type = 'gemini'\nupstream = 'http://u'",
            &gemini_key,
            Some((".gemini/settings.json", "oauth-personal")),
            OtherLogin("oauth-personal"),
        ),
        ("type = 'copilot'", &[("COPILOT_PROVIDER_API_KEY", "k")], None, NoServer),
        (
            opencode,
            &[ANTHROPIC_KEY],
            Some((".local/share/opencode/auth.json", r#"{"anthropic": {}}"#)),
            OtherLogin("anthropic"),
        ),
        (
            opencode,
            &[ANTHROPIC_KEY],
            Some((".config/opencode/opencode.jsonc", "baseURL")),
            OtherServer("baseURL"),
        ),
        ("type = 'opencode'\nmodel = 'ollama/m'", &[ANTHROPIC_KEY], None, OtherVendor),
        ("type = 'plain-stdout'", &[ANTHROPIC_KEY], None, NotAskedFor),
    ] {
        assert_eq!(upstream(table, variables, file.as_slice()), Err(reason), "{table} with {variables:?}");
    }
}

#[test]
fn a_binding_that_needs_the_gateway_and_cannot_have_it_is_refused_with_the_fix() {
    for (table, variables, fix) in [
        ("type = 'claude'\ngateway = true", &[][..], "pass_env"),
        ("type = 'plain-stdout'\nargs = ['{gateway_url}']", &[("OTHER_API_KEY", "k")], "`upstream`"),
        (
            "type = 'plain-stdout'\nargs = ['{gateway_url}']\ngateway = false",
            &[ANTHROPIC_KEY],
            "remove `gateway",
        ),
        ("type = 'claude'\nupstream = 'api.example.com'", &[ANTHROPIC_KEY], "https://"),
    ] {
        let problem = binding(table, variables, &[]).err().unwrap();
        assert!(problem.contains(fix), "{problem}");
    }
}

#[test]
fn an_upstream_gets_the_key_of_one_vendor_only() {
    let keys = [("ANTHROPIC_API_KEY", "one\r"), ("OPENAI_API_KEY", "other")];
    let pi = binding("type = 'pi'\nupstream = 'http://u'\nmodel = 'anthropic/m'", &keys, &[]).unwrap();
    let routes = pi.routes().unwrap();
    let servers: Vec<_> = routes.iter().map(|route| (route.key.as_str(), route.server())).collect();
    assert_eq!(servers, [("one", "u"), ("other", "api.openai.com")]);
    assert_eq!(upstream("type = 'pi'\nupstream = 'http://u'", &keys, &[]), Err(NoRoute::SeveralKeys));
}

#[test]
fn an_offer_says_which_models_have_a_hard_cap() {
    let opencode = binding("type = 'opencode'", &[ANTHROPIC_KEY], &[]).unwrap().offer();
    let models = [Some("anthropic/m"), Some("openai/m"), None];
    assert_eq!(models.map(|model| opencode.has_hard_cap(model)), [true, false, false]);
    assert!(binding("type = 'claude'", &[ANTHROPIC_KEY], &[]).unwrap().offer().has_hard_cap(None));
    assert!(!binding("type = 'claude'", &[], &[]).unwrap().offer().has_hard_cap(None));
}

#[test]
fn a_login_that_is_billed_by_the_token_is_no_subscription() {
    let stored_key = (".codex/auth.json", "{\n  \"auth_mode\": \"apikey\"\n}");
    let stored_login = (".codex/auth.json", "{\n  \"auth_mode\": \"chatgpt\"\n}");
    for (kind, variable, file, is_subscription) in [
        ("claude", None, None, true),
        ("claude", Some(("CLAUDE_CODE_USE_VERTEX", "1")), None, false),
        (
            "claude",
            None,
            Some((".claude/settings.json", r#"{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}"#)),
            false,
        ),
        ("gemini", Some(("GOOGLE_GENAI_USE_VERTEXAI", "true")), None, false),
        ("codex", None, Some(stored_key), false),
        ("codex", None, Some(stored_login), true),
    ] {
        let binding =
            binding(&format!("type = '{kind}'\nsubscription = true"), variable.as_slice(), file.as_slice());
        assert_eq!(binding.unwrap().is_subscription(), is_subscription, "{kind}: {variable:?} {file:?}");
    }
}
