//! Landlock: what a turn may write, read and signal.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use serde::{Deserialize, Serialize};

/// The first version that also guards truncation.
const REQUIRED_ABI: ABI = ABI::V3;
/// Devices that ordinary programs write to.
const DEVICES: [&str; 8] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LandlockRules {
    pub(super) scope_signals: bool,
    /// It can connect only to Unix sockets of its own making, on a kernel that can enforce that.
    pub(super) scope_sockets: bool,
    pub(super) confinement: Option<Confinement>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Confinement {
    pub(super) writable: Vec<PathBuf>,
    /// Exceptions to `hidden`. All else is readable anyway.
    pub(super) readable: Vec<PathBuf>,
    pub(super) hidden: Vec<PathBuf>,
}

impl LandlockRules {
    /// Restricts this process. It fails unless the kernel can enforce all of it.
    pub(super) fn enforce(&self) -> io::Result<()> {
        let sockets = socket_access();
        let handled = match &self.confinement {
            Some(_) => guarded() | sockets,
            // Once Landlock handles anything about files, it refuses renames between folders unless told otherwise.
            None if self.scope_sockets && !sockets.is_empty() => sockets | AccessFs::Refer,
            None if self.scope_signals => BitFlags::EMPTY,
            None => return Ok(()),
        };
        let mut rules = ruleset(self.scope_signals, handled).map_err(io::Error::other)?;
        if let Some(Confinement { writable, readable, hidden }) = &self.confinement {
            let hidden = real_places(hidden);
            for path in real_places(readable).iter().map(PathBuf::as_path).chain([Path::new("/")]) {
                grant(&mut rules, path, sockets | AccessFs::ReadFile, &hidden)?;
            }
            for path in [real_places(writable), real_places(&DEVICES)].concat() {
                grant(&mut rules, &path, handled, &hidden)?;
            }
        } else if !handled.is_empty() {
            grant(&mut rules, Path::new("/"), AccessFs::Refer.into(), &[])?;
        }
        rules.restrict_self().map(drop).map_err(io::Error::other)
    }
}

pub(super) fn can_confine() -> bool {
    ruleset(false, guarded()).is_ok()
}

pub(super) fn can_scope_signals() -> bool {
    ruleset(true, BitFlags::EMPTY).is_ok()
}

/// The right to connect to a Unix socket that another process made, if this kernel knows it.
fn socket_access() -> BitFlags<AccessFs> {
    let access = AccessFs::ResolveUnix.into();
    if ruleset(false, access).is_ok() { access } else { BitFlags::EMPTY }
}

fn guarded() -> BitFlags<AccessFs> {
    AccessFs::from_write(REQUIRED_ABI) | AccessFs::ReadFile
}

fn ruleset(signals: bool, files: BitFlags<AccessFs>) -> Result<RulesetCreated, landlock::RulesetError> {
    let mut ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if signals {
        ruleset = ruleset.scope(Scope::Signal)?;
    }
    if !files.is_empty() {
        ruleset = ruleset.handle_access(files)?;
    }
    ruleset.create()
}

fn real_places(paths: &[impl AsRef<Path>]) -> Vec<PathBuf> {
    paths.iter().filter_map(|path| path.as_ref().canonicalize().ok()).collect()
}

/// Landlock can only allow, so a directory above something hidden is allowed entry by entry.
fn grant(
    rules: &mut RulesetCreated,
    path: &Path,
    access: BitFlags<AccessFs>,
    hidden: &[PathBuf],
) -> io::Result<()> {
    if hidden.iter().any(|secret| secret == path) {
        return Ok(());
    }
    if hidden.iter().any(|secret| secret.starts_with(path)) {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            // A link is judged by where it leads.
            if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                grant(rules, &entry.path(), access, hidden)?;
            }
        }
        return Ok(());
    }
    // What has vanished since it was listed needs no rule.
    let Ok(handle) = PathFd::new(path) else { return Ok(()) };
    let is_directory = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode).is_dir();
    let access = if is_directory { access } else { access & AccessFs::from_file(ABI::V9) };
    rules.add_rule(PathBeneath::new(handle, access)).map(drop).map_err(io::Error::other)
}
