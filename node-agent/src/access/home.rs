//! A sandbox's home folder and caches.
//!
//! They are its own, and are shared only among the sandboxes of one repository in one project. The user's own caches
//! hold code that runs outside the sandbox, so a turn must not be able to write there.

use std::path::{Path, PathBuf};
use std::{env, fs};

use remuda_common::variables::names_a_credential;

use crate::exec::{Environment, StandIn};

/// The variables that name a folder to which a toolchain writes.
const CACHE_VARIABLES: &str = "XDG_CACHE_HOME XDG_DATA_HOME XDG_STATE_HOME CARGO_HOME SCCACHE_DIR CCACHE_DIR GOPATH \
    GOCACHE GOMODCACHE PIP_CACHE_DIR UV_CACHE_DIR POETRY_CACHE_DIR npm_config_cache NPM_CONFIG_CACHE \
    YARN_CACHE_FOLDER COREPACK_HOME DENO_DIR GRADLE_USER_HOME NUGET_PACKAGES COMPOSER_HOME PUB_CACHE";
/// The files under the home folder that name a registry's mirror, or the version of a tool.
const SETTINGS: &str = ".gitconfig .config/git/config .config/git/ignore .npmrc .yarnrc .yarnrc.yml .pip/pip.conf \
    .config/pip/pip.conf .config/uv/uv.toml .config/go/env .m2/settings.xml .condarc .tool-versions \
    .config/mise/config.toml";

/// Common settings whose names only look like a credential's.
const HARMLESS_WORDS: [&str; 4] = ["always-auth", "signingkey", "[credential]", "init-author"];
/// Each program, and a folder that it makes in the home folder.
const USUAL_FOLDERS: [(&str, &str); 10] = [
    // Every node has git, and most programs use these three.
    ("git", ".cache"),
    ("git", ".config"),
    ("git", ".local/share"),
    ("npm", ".npm"),
    ("yarn", ".yarn"),
    ("bun", ".bun"),
    ("cargo", ".cargo"),
    ("go", "go"),
    ("mvn", ".m2"),
    ("java", ".gradle"),
];

/// The folders under `storage` that take the place of the home folder, and of each cache outside it.
pub(crate) fn stand_ins(environment: &Environment, storage: &Path) -> Vec<StandIn> {
    let home = environment.directory("", "");
    let mut stand_ins = vec![StandIn { place: home.clone(), folder: storage.join("home") }];
    for name in CACHE_VARIABLES.split_whitespace() {
        // Where a variable holds a list, the first entry is the one that is written to.
        let place = environment.get(name).and_then(|list| env::split_paths(list).next());
        let place = place.filter(|place| place.is_absolute() && !place.starts_with(&home));
        stand_ins.extend(place.map(|place| StandIn { place, folder: storage.join(name) }));
    }
    stand_ins
}

/// Makes the folders that toolchains would make in the home folder, for a command that cannot make any there.
pub(crate) fn make_usual_folders(environment: &Environment) {
    for (program, folder) in USUAL_FOLDERS {
        let folder = environment.directory("", folder);
        if !folder.exists() && environment.find_program(program).is_some() {
            let _ = fs::create_dir_all(folder);
        }
    }
}

/// The user's settings for git and the package managers.
pub(crate) struct Settings {
    pub(crate) harmless: Vec<PathBuf>,
    /// These show a sign of holding a credential.
    pub(crate) withheld: Vec<PathBuf>,
}

pub(crate) fn settings(environment: &Environment) -> Settings {
    let in_home = SETTINGS.split_whitespace().map(|name| environment.directory("", name));
    let cargo = environment.directory("CARGO_HOME", ".cargo").join("config.toml");
    let named =
        ["PIP_CONFIG_FILE", "UV_CONFIG_FILE", "NPM_CONFIG_USERCONFIG"].map(|name| environment.get(name));
    let mut settings = Settings { harmless: Vec::new(), withheld: Vec::new() };
    for file in in_home.chain([cargo]).chain(named.into_iter().flatten().map(PathBuf::from)) {
        match fs::read(&file).map(|bytes| may_hold_credential(&String::from_utf8_lossy(&bytes))) {
            Ok(true) => settings.withheld.push(file),
            Ok(false) => settings.harmless.push(file),
            Err(_) => {}
        }
    }
    settings
}

fn may_hold_credential(text: &str) -> bool {
    let text = HARMLESS_WORDS.iter().fold(text.to_lowercase(), |text, word| text.replace(word, ""));
    let has_user = |url: &str| url.split(['/', '\n']).next().is_some_and(|server| server.contains('@'));
    names_a_credential(&text) || text.contains("extraheader") || text.split("://").skip(1).any(has_user)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_with_a_token_or_a_password_stay_outside() {
        for text in
            ["//example.com/:_authToken=x", "index-url = https://me:x@example.com/simple", "<password>x"]
        {
            assert!(may_hold_credential(text), "{text}");
        }
        assert!(may_hold_credential("[http]\nextraHeader = Cookie: session=x"));
        assert!(!may_hold_credential("always-auth=false\n[user]\nsigningKey = ABCD"));
        assert!(!may_hold_credential("@ours:registry=https://example.com/npm/@ours\nemail = me@example.com"));
    }
}
