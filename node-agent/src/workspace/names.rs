//! Refusing a tree whose file names the node's disk cannot hold.
//!
//! Of two names that differ only in case, git would write one file, and then commit its content as a change to the other.

use std::collections::HashSet;
use std::path::Path;

use gix_validate::path::component::Options;
use remuda_common::failure::{Category, Cause, Failure};

use super::checkout::Checkout;
use super::git;

/// Most disks of macOS and Windows do. As `git init` does, this asks for the directory's `HEAD` by another spelling.
pub(super) fn ignores_case(git_directory: &Path) -> bool {
    !cfg!(target_os = "linux") && git_directory.join("hEaD").exists()
}

#[derive(Clone, Copy)]
struct Disk {
    ignores_case: bool,
    is_windows: bool,
}

impl Checkout {
    pub(super) async fn check_names(&self, tree: &str) -> Result<(), Failure> {
        let disk = Disk { ignores_case: ignores_case(&self.own), is_windows: cfg!(windows) };
        if !disk.ignores_case && !disk.is_windows {
            return Ok(());
        }
        let listing = self.git.call(&["ls-tree", "-r", "-z", "--name-only", tree]).run().await?;
        if disk.holds(git::fields(&listing)) {
            Ok(())
        } else {
            Err(Failure::because(Category::Workspace, Cause::FileName))
        }
    }
}

impl Disk {
    fn holds<'a>(self, mut paths: impl Iterator<Item = &'a [u8]>) -> bool {
        let rules = Options { protect_windows: true, protect_hfs: false, protect_ntfs: true };
        let is_allowed = |name: &[u8]| gix_validate::path::component(name.into(), None, rules).is_ok();
        let mut seen = HashSet::new();
        paths.all(|path| {
            (!self.is_windows || path.split(|&byte| byte == b'/').all(is_allowed))
                && (!self.ignores_case || seen.insert(String::from_utf8_lossy(path).to_lowercase()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_are_refused_where_case_is_ignored_and_forbidden_names_on_windows() {
        let disks = [false, true].map(|is_windows| Disk { ignores_case: true, is_windows });
        for (paths, on_macos_and_windows) in [
            (&["README", "docs/readme", "auxiliary.c", "a b/.gitignore"][..], [true, true]),
            (&["README", "readme"], [false, false]),
            (&["src/É.rs", "SRC/é.rs"], [false, false]),
            (&["src/aux.c"], [true, false]),
            (&["a:b/c"], [true, false]),
            (&["ends in a dot."], [true, false]),
        ] {
            let held = disks.map(|disk| disk.holds(paths.iter().map(|path| path.as_bytes())));
            assert_eq!(held, on_macos_and_windows, "{paths:?}");
        }
    }
}
