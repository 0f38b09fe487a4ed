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

/// Those of the user's settings for git and the package managers that show no sign of holding a credential.
pub(crate) fn harmless_settings(environment: &Environment) -> Vec<PathBuf> {
    let in_home = SETTINGS.split_whitespace().map(|name| environment.directory("", name));
    let cargo = environment.directory("CARGO_HOME", ".cargo").join("config.toml");
    let named =
        ["PIP_CONFIG_FILE", "UV_CONFIG_FILE", "NPM_CONFIG_USERCONFIG"].map(|name| environment.get(name));
    let is_harmless = |file: &PathBuf| fs::read_to_string(file).is_ok_and(|text| !may_hold_credential(&text));
    in_home.chain([cargo]).chain(named.into_iter().flatten().map(PathBuf::from)).filter(is_harmless).collect()
}

fn may_hold_credential(text: &str) -> bool {
    let has_user = |url: &str| url.split(['/', '\n']).next().is_some_and(|server| server.contains('@'));
    names_a_credential(text) || text.split("://").skip(1).any(has_user)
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
        assert!(!may_hold_credential("@ours:registry=https://example.com/npm/@ours\nemail = me@example.com"));
    }
}
