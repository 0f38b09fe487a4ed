//! Git's rules for names, URLs and patterns, as all three sides need them.

use gix_glob::pattern::Case;
use gix_glob::{Pattern, wildmatch};
use gix_url::Scheme;

/// Git's arguments for `pack-objects --revs` in a partial clone: it packs the objects that are there.
/// `pack-objects` can pass over a missing file by itself, but not over a missing tree.
pub const PACK_WHAT_IS_PRESENT: [&str; 3] = [
    "-c",
    "alias.pack-present=!git rev-list --objects --missing=allow-any --stdin | git pack-objects",
    "pack-present",
];

/// The key of a clone's configuration that says where its `origin` is.
pub const ORIGIN_SETTING: &str = "remote.origin.url";

/// Whether `name` is a whole ref's name, such as `refs/tags/v1`.
pub fn is_ref_name(name: &str) -> bool {
    name.starts_with("refs/") && gix_validate::reference::name(name.into()).is_ok()
}

/// Whether git allows `refs/heads/NAME`.
pub fn is_branch_name(name: &str) -> bool {
    is_ref_name(&format!("refs/heads/{name}"))
}

/// Whether `text` has the form of a URL or of `host:path`, rather than of a path.
pub fn is_url(text: &str) -> bool {
    text.contains("://") || gix_url::parse(text).is_ok_and(|url| url.scheme != Scheme::File)
}

/// Refuses a URL that would make git run a command, or that cannot be stored and shown. The message
/// does not repeat it.
pub fn check_url(text: &str) -> Result<(), &'static str> {
    const NOT_A_URL: &str = "is not a repository's URL";
    let url = gix_url::parse(text).map_err(|_| NOT_A_URL)?;
    let names_helper =
        text.split('/').next().is_some_and(|start| start.contains("::") && !start.contains('['));
    if text.starts_with('-') || names_helper || url.host().is_some_and(|host| host.starts_with('-')) {
        return Err(NOT_A_URL);
    }
    // Over HTTP a token can stand where the user's name does. A name that the path repeats is no secret.
    let path = url.path.to_string();
    let is_in_path = |user: &str| path.split('/').any(|part| part == user);
    let may_hold_token =
        is_web(&url) && (url.user().is_some_and(|user| !is_in_path(user)) || text.contains('?'));
    // With its scheme left out, `user:password@host/path` reads as a path on the host `user`.
    let lacks_scheme = !text.contains("://")
        && url.user().is_none()
        && url.host().is_some()
        && path.split('/').next().is_some_and(|start| start.contains('@'));
    if url.password().is_some() || may_hold_token || lacks_scheme {
        return Err("holds a password or a token, which would be stored and shown; \
                    leave it out, since nodes use their own git credentials");
    }
    Ok(())
}

fn is_web(url: &gix_url::Url) -> bool {
    ["http", "https"].iter().any(|scheme| url.scheme.as_str().eq_ignore_ascii_case(scheme))
}

/// `text` without its user and password, if it is a URL that has any.
pub fn without_credentials(text: &str) -> String {
    let Ok(mut url) = gix_url::parse(text) else { return text.to_owned() };
    if url.password().is_none() && !is_web(&url) {
        return text.to_owned();
    }
    url.set_password(None);
    url.set_user(None);
    url.to_bstring().to_string()
}

/// A repository at a code host.
#[derive(Debug, PartialEq)]
pub struct Hosted {
    pub host: String,
    pub owner: String,
    pub name: String,
}

impl Hosted {
    pub fn at(url: &str) -> Option<Self> {
        let url = gix_url::parse(url).ok()?;
        let path = url.path.to_string();
        let (owner, name) = path.trim_matches('/').trim_end_matches(".git").split_once('/')?;
        Some(Self { host: url.host()?.to_owned(), owner: owner.to_owned(), name: name.to_owned() })
    }
}

/// Patterns as in `.gitignore`: a folder covers what is in it, and a later `!pattern` takes back.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn new(patterns: &[String]) -> Self {
        // People write `./tests`, which git would never match.
        let anchored = patterns.iter().map(|pattern| match pattern.strip_prefix("./") {
            Some(rest) => format!("/{rest}"),
            None => pattern.clone(),
        });
        Self(anchored.filter_map(|pattern| gix_glob::parse(pattern.as_bytes())).collect())
    }

    /// `file` is relative to the repository's root.
    pub fn matches(&self, file: &[u8]) -> bool {
        let matches_at = |pattern: &Pattern, path: &[u8], is_folder: bool| {
            let name_start = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(
                path.into(),
                name_start,
                Some(is_folder),
                Case::Sensitive,
                mode,
            )
        };
        let folders = || (0..file.len()).filter(|&at| file[at] == b'/').map(|at| &file[..at]);
        let covers = |pattern: &&Pattern| {
            matches_at(pattern, file, false) || folders().any(|folder| matches_at(pattern, folder, true))
        };
        self.0.iter().rfind(covers).is_some_and(|pattern| !pattern.is_negative())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_that_would_run_a_command_or_store_a_secret_are_refused() {
        for url in [
            "--upload-pack=x",
            "ext::sh -c x",
            "ssh://-oProxyCommand=x/r.git",
            "",
            "https://me:secret@example.com/r.git",
            "https://ghp_secret@example.com/me/r.git",
            "HTTPS://ghp_secret@example.com/me/r.git",
            "http://:secret@example.com/r.git",
            "https://example.com/r.git?private_token=secret",
            "ssh://me:secret@example.com/r.git",
        ] {
            assert!(check_url(url).is_err(), "{url}");
        }
        for url in [
            "git@example.com:r.git",
            "ssh://git@[::1]/r.git",
            "file:///srv/r.git",
            "/srv/r.git",
            "https://example.com/@team/r.git",
            "https://acme@example.com/acme/project/_git/r",
        ] {
            assert_eq!(check_url(url), Ok(()), "{url}");
        }
    }

    #[test]
    fn a_hosted_repository_is_read_from_either_kind_of_url() {
        let expected = Hosted { host: "example.com".into(), owner: "me".into(), name: "app".into() };
        for url in [
            "git@example.com:me/app.git",
            "https://token@example.com/me/app/",
            "ssh://git@example.com:22/me/app",
        ] {
            assert_eq!(Hosted::at(url).as_ref(), Some(&expected), "{url}");
        }
        assert_eq!(Hosted::at("/srv/me/app.git"), None);
    }

    #[test]
    fn patterns_cover_folders_at_any_depth_and_can_be_taken_back() {
        let patterns = ["tests", "*.snap", "./ci/**", "!tests/data/"].map(String::from);
        let matches = |file: &str| Patterns::new(&patterns).matches(file.as_bytes());
        for file in ["tests/a.py", "app/tests/unit/a.py", "src/a.snap", "ci/deep/run"] {
            assert!(matches(file), "{file}");
        }
        for file in ["src/tests.py", "app/ci/run", "tests/data/a.json"] {
            assert!(!matches(file), "{file}");
        }
    }
}
