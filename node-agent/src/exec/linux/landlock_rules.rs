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
    pub(super) confinement: Option<Confinement>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Confinement {
    pub(super) writable: Vec<PathBuf>,
    /// Neither readable nor writable, apart from any writable path beneath them.
    pub(super) hidden: Vec<PathBuf>,
}

/// Rules that are built and not yet in force.
pub(super) struct Restrictions(Option<RulesetCreated>);

impl Restrictions {
    pub(super) fn enforce(&mut self) -> io::Result<()> {
        self.0.take().map_or(Ok(()), |rules| rules.restrict_self().map(drop).map_err(io::Error::other))
    }
}

impl LandlockRules {
    /// Fails unless the kernel can enforce all of it.
    pub(super) fn prepare(&self) -> io::Result<Restrictions> {
        if !self.scope_signals && self.confinement.is_none() {
            return Ok(Restrictions(None));
        }
        let mut rules = ruleset(self.scope_signals, self.confinement.is_some()).map_err(io::Error::other)?;
        if let Some(confinement) = &self.confinement {
            let hidden: Vec<_> = confinement.hidden.iter().filter_map(|path| resolve(path)).collect();
            grant(&mut rules, Path::new("/"), AccessFs::ReadFile.into(), &hidden)?;
            let writable = confinement.writable.iter().map(PathBuf::as_path).chain(DEVICES.map(Path::new));
            for path in writable.filter_map(|path| path.canonicalize().ok()) {
                grant(&mut rules, &path, guarded(), &hidden)?;
            }
        }
        Ok(Restrictions(Some(rules)))
    }
}

pub(super) fn can_confine() -> bool {
    ruleset(false, true).is_ok()
}

pub(super) fn can_scope_signals() -> bool {
    ruleset(true, false).is_ok()
}

fn guarded() -> BitFlags<AccessFs> {
    AccessFs::from_write(REQUIRED_ABI) | AccessFs::ReadFile
}

fn ruleset(signals: bool, files: bool) -> Result<RulesetCreated, landlock::RulesetError> {
    let mut ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if signals {
        ruleset = ruleset.scope(Scope::Signal)?;
    }
    if files {
        ruleset = ruleset.handle_access(guarded())?;
    }
    ruleset.create()
}

/// The real place of `path`, which need not exist yet.
fn resolve(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().or_else(|| Some(resolve(path.parent()?)?.join(path.file_name()?)))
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
    let access = if is_directory { access } else { access & AccessFs::from_file(REQUIRED_ABI) };
    rules.add_rule(PathBeneath::new(handle, access)).map(drop).map_err(io::Error::other)
}
