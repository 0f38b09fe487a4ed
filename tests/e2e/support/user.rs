//! Running a test as an ordinary user, since file modes do not stop root.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::stub::run_this_test;
use super::{REMUDA, tool};

/// The ordinary user's id, and its group's.
pub(super) const NOBODY: u32 = 65534;
const COPIED_BINARY: &str = "REMUDA_TEST_COPIED_BINARY";

/// Today's `remuda`, at a path from which the current user can run it.
pub(super) fn binary() -> PathBuf {
    env::var_os(COPIED_BINARY).map_or_else(|| REMUDA.into(), PathBuf::from)
}

/// Root runs the calling test again as `nobody`; anyone else just goes on. True where the work is to be done:
/// begin a test with `if !as_ordinary_user() { return; }`. Start `remuda` through the sandbox, since
/// [`REMUDA`] may be out of that user's reach.
pub(crate) fn as_ordinary_user() -> bool {
    if !nix::unistd::geteuid().is_root() {
        return true;
    }
    let copies = ReadableCopies::new();
    let home = copies.folder.path().join("home");
    fs::create_dir(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
    let mut command = Command::new(copies.tests());
    command.uid(NOBODY).gid(NOBODY).current_dir(&home).env("HOME", &home).env("TMPDIR", &home);
    run_this_test(command.envs([copies.variable()]));
    false
}

/// The test program and `remuda` in a folder that every user can enter, as root's home is not.
pub(super) struct ReadableCopies {
    folder: tempfile::TempDir,
}

impl ReadableCopies {
    pub(super) fn new() -> Self {
        // Root's own TMPDIR may be private too.
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        for (name, program) in [("tests", env::current_exe().unwrap()), ("remuda", REMUDA.into())] {
            // Copied by a child, for the reason given in `Sandbox::script`.
            let mut install = Command::new(tool("install"));
            install.args(["-m", "755"]).arg(program).arg(folder.path().join(name));
            assert!(install.status().unwrap().success());
        }
        Self { folder }
    }

    pub(super) fn tests(&self) -> PathBuf {
        self.folder.path().join("tests")
    }

    /// The variable that leads the copied tests to the copied `remuda`.
    pub(super) fn variable(&self) -> (&'static str, PathBuf) {
        (COPIED_BINARY, self.folder.path().join("remuda"))
    }
}
