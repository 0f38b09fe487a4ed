//! `{token}`s in a declarative binding's arguments.

pub(super) const TOKENS: [&str; 13] = [
    "model",
    "effort",
    "prompt_file",
    "schema_file",
    "working_dir",
    "allowed_tools",
    "output_file",
    "session_id",
    "prompt",
    "system_prompt",
    "user_prompt",
    "gateway_url",
    "gateway_token",
];

#[derive(Clone, Copy)]
enum Segment<'a> {
    Text(&'a str),
    Token(&'a str),
}

/// Only a lower-case name in braces is a token, so JSON and a shell's `${name}` need no escaping.
fn parts(mut template: &str) -> impl Iterator<Item = Segment<'_>> {
    std::iter::from_fn(move || {
        let token = template.match_indices('{').find_map(|(start, _)| {
            let rest = &template[start + 1..];
            let name = &rest[..rest.find(|c: char| !c.is_ascii_lowercase() && c != '_')?];
            let is_token =
                !name.is_empty() && rest[name.len()..].starts_with('}') && !template[..start].ends_with('$');
            is_token.then_some((start, name))
        });
        let (part, length) = match token {
            _ if template.is_empty() => return None,
            Some((0, name)) => (Segment::Token(name), name.len() + 2),
            Some((start, _)) => (Segment::Text(&template[..start]), start),
            None => (Segment::Text(template), template.len()),
        };
        template = &template[length..];
        Some(part)
    })
}

pub(super) fn tokens(template: &str) -> impl Iterator<Item = &str> {
    parts(template).filter_map(|part| match part {
        Segment::Token(name) => Some(name),
        Segment::Text(_) => None,
    })
}

pub(crate) fn uses_token(templates: &[String], token: &str) -> bool {
    templates.iter().any(|template| tokens(template).any(|name| name == token))
}

/// One pass: a value is never looked at again. A token with no value is empty.
pub(super) fn expand(template: &str, value: &impl Fn(&str) -> Option<String>) -> String {
    let expand = |part| match part {
        Segment::Text(text) => text.to_owned(),
        Segment::Token(name) => value(name).unwrap_or_default(),
    };
    parts(template).map(expand).collect()
}

/// `--flag {token}` and `--flag={token}` are left out when the token has no value.
pub(super) fn expand_arguments(templates: &[String], value: &impl Fn(&str) -> Option<String>) -> Vec<String> {
    let is_flag =
        |text: &str| text.starts_with('-') && text != "-" && text != "--" && !text.contains(['=', '{', ' ']);
    let mut arguments = Vec::new();
    for (index, template) in templates.iter().enumerate() {
        let follows_flag = index > 0 && is_flag(&templates[index - 1]);
        match parts(template).take(3).collect::<Vec<_>>()[..] {
            [Segment::Token(name)] if follows_flag && value(name).is_none() => drop(arguments.pop()),
            [Segment::Text(flag), Segment::Token(name)]
                if flag.strip_suffix('=').is_some_and(is_flag) && value(name).is_none() => {}
            _ => arguments.push(expand(template, value)),
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_flag_goes_with_its_missing_value_and_other_braces_stay() {
        let templates =
            ["-m", "{model}", "--effort={effort}", "x", "{model}", r#"{"a":{}} ${model} {prompt}!"#];
        let value = |name: &str| (name == "prompt").then(|| "hi".to_owned());
        assert_eq!(
            expand_arguments(&templates.map(String::from), &value),
            ["x", "", r#"{"a":{}} ${model} hi!"#]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_is_one_argument_and_is_never_expanded(prompt in "(\\{model\\}|\\{prompt\\}|[ ;$'\"é]){0,12}") {
            let value = |name: &str| Some(if name == "prompt" { prompt.clone() } else { "m".into() });
            let arguments = expand_arguments(&["{prompt}".into(), "{model}{prompt}".into()], &value);
            prop_assert_eq!(arguments, [prompt.clone(), format!("m{prompt}")]);
        }

        #[test]
        fn any_template_survives_expansion_to_itself(templates in prop::collection::vec("[-={}$a_é]{0,12}", 0..6)) {
            prop_assert_eq!(&expand_arguments(&templates, &|name| Some(format!("{{{name}}}"))), &templates);
            prop_assert!(expand_arguments(&templates, &|_| None).concat().len() <= templates.concat().len());
        }
    }
}
