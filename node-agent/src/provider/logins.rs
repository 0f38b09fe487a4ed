//! Finds the bindings that have no login. It looks only at variables and files, so a node can do so often.
//! `doctor` asks the CLIs themselves, and is surer.

use super::{Binding, Providers};
use crate::dialect::{Login, Shipped};

impl Providers {
    pub(crate) fn signed_out(&self) -> Vec<String> {
        let lacks_login = |binding: &&Binding| {
            binding.kind.shipped.as_ref().is_some_and(|cli| !binding.may_be_signed_in(cli))
        };
        self.bindings.values().filter(lacks_login).map(|binding| binding.name.clone()).collect()
    }
}

impl Binding {
    fn may_be_signed_in(&self, cli: &Shipped) -> bool {
        let tokens = self.kind.variables.split_whitespace().filter(|name| name.ends_with("_TOKEN"));
        let variables: Vec<_> =
            cli.keys.iter().copied().chain(cli.reroutes.split_whitespace()).chain(tokens).collect();
        // On macOS a login may be in the Keychain, which only the CLI can ask.
        let may_use_keychain = cfg!(target_os = "macos") && matches!(cli.login, Login::Command { .. });
        may_use_keychain
            || variables.iter().any(|name| self.environment.get(name).is_some())
            || self.has_stored_login(cli)
    }

    pub(super) fn has_stored_login(&self, cli: &Shipped) -> bool {
        let (name, mark) = match cli.login {
            Login::Command { file, .. } => (file, ""),
            Login::File(name, mark) => (name, mark),
        };
        let mut files = (cli.state)(&self.environment).into_iter().map(|directory| directory.join(name));
        // A turn can put a pipe there.
        files.any(|file| {
            file.is_file() && std::fs::read_to_string(file).is_ok_and(|content| content.contains(mark))
        })
    }
}
