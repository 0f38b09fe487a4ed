//! Where the node's user keeps the credentials that a confined command must not read.

use std::fs;
use std::path::{Path, PathBuf};

use crate::exec::Environment;

/// Under the home folder.
const GIT_FILES: &str = ".ssh .git-credentials .git-credential-cache .netrc .gnupg";
/// Under the folder of the user's settings.
const GIT_SETTINGS: &str = "git/credentials gh hub glab-cli";
/// The options of `ssh` and of git's `store` helper that are followed by the path of a secret.
const PATH_OPTIONS: [&str; 3] = ["-i", "--file", "IdentityFile"];

/// The files and sockets with which git and ssh sign in.
pub(crate) fn of_git(environment: &Environment) -> Vec<PathBuf> {
    let home = environment.directory("", "");
    let settings = environment.directory("XDG_CONFIG_HOME", ".config");
    let mut paths: Vec<_> = GIT_FILES.split(' ').map(|name| home.join(name)).collect();
    paths.extend(GIT_SETTINGS.split(' ').map(|name| settings.join(name)));
    paths.push(environment.directory("XDG_CACHE_HOME", ".cache").join("git/credential"));
    paths.extend(
        ["SSH_AUTH_SOCK", "GH_CONFIG_DIR"]
            .map(|name| environment.get(name))
            .into_iter()
            .flatten()
            .map(PathBuf::from),
    );

    let commands =
        environment.filter(|name, _| name == "GIT_SSH_COMMAND" || name.starts_with("GIT_CONFIG_VALUE_"));
    let commands = commands.iter().map(|(_, value)| value.to_string_lossy().into_owned());
    let files = [environment.directory("GIT_CONFIG_GLOBAL", ".gitconfig"), settings.join("git/config")];
    let texts =
        files.into_iter().chain([home.join(".ssh/config")]).filter_map(|file| fs::read_to_string(file).ok());
    for text in commands.chain(texts) {
        paths.extend(named_in(&text).map(|path| environment.expand(path)).filter(|path| path.is_absolute()));
    }
    paths
}

/// Tokens that lie beside a toolchain, and so could come into a sandbox with it.
pub(crate) fn of_registries(environment: &Environment) -> Vec<PathBuf> {
    let cargo = environment.directory("CARGO_HOME", ".cargo");
    vec![cargo.join("credentials"), cargo.join("credentials.toml")]
}

/// The paths that follow one of [`PATH_OPTIONS`] in a command or a file of settings.
fn named_in(text: &str) -> impl Iterator<Item = &Path> {
    let words =
        || text.split(|c: char| c.is_whitespace() || "=\"';".contains(c)).filter(|word| !word.is_empty());
    let is_option = |word: &str| PATH_OPTIONS.iter().any(|option| option.eq_ignore_ascii_case(word));
    words().zip(words().skip(1)).filter(move |(word, _)| is_option(word)).map(|(_, path)| Path::new(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_and_stores_that_settings_name_are_found() {
        let text = "ssh -i /keys/a -o IdentityFile=/keys/b -o UserKnownHostsFile=/known\n\
            helper = store --file ~/c\n!f() { git credential-store --file=/keys/d get; }; f\nidentityfile \"/keys/e\"";
        let found: Vec<_> = named_in(text).collect();
        assert_eq!(found, ["/keys/a", "/keys/b", "~/c", "/keys/d", "/keys/e"].map(Path::new));
    }
}
