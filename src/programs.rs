//! Which programs the user's own shell would find.

use std::env;
use std::os::unix::fs::PermissionsExt;

pub(crate) fn is_on_path(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut files = env::split_paths(&path).filter_map(|folder| folder.join(name).metadata().ok());
    !name.contains('/') && files.any(|about| about.is_file() && about.permissions().mode() & 0o111 != 0)
}
