//! Which of the host's files an isolated command needs, and which it must not have.
//!
//! Every function takes the operator's variables. A run's own must never be passed, since a repository can set them,
//! and could so choose what a sandbox is shown.

pub(crate) mod credentials;
pub(crate) mod home;
pub(crate) mod toolchains;

use crate::exec::{Environment, Isolation};

/// Shows a sandbox the toolchains and their settings, without the tokens that lie among them.
pub(crate) fn allow_toolchains(isolation: &mut Isolation, environment: &Environment) {
    isolation.readable.extend(toolchains::named_in(environment));
    isolation.readable.extend(home::settings(environment).harmless);
    isolation.hidden.extend(credentials::of_registries(environment));
}
