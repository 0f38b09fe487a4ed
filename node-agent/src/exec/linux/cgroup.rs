//! A cgroup v2 per turn, where one is delegated.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access, getxattr};
use serde::{Deserialize, Serialize};

const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// The cgroup that systemd delegated to this service: our own, or with `DelegateSubgroup` its parent.
/// Merely being able to write, as root always is, does not make a cgroup ours.
pub(super) fn delegated() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let mount = MOUNTS.into_iter().map(Path::new).find(|mount| mount.join("cgroup.controllers").exists())?;
    let own = mount.join(own);
    let is_marked = |path: &Path| {
        ["user.delegate", "trusted.delegate"]
            .into_iter()
            .any(|name| getxattr(path, name, &mut [0; 8]).is_ok())
    };
    own.ancestors().take(2).find(|path| is_marked(path) && is_usable(path)).map(Path::to_owned)
}

pub(super) fn is_usable(path: &Path) -> bool {
    path.join("cgroup.controllers").exists()
        && path.metadata().is_ok_and(|about| about.uid() == rustix::process::geteuid().as_raw())
        && access(path.join("cgroup.procs"), Access::WRITE_OK).is_ok()
}

/// Whether cgroups made under `path` can limit memory.
pub(super) fn enable_memory(path: &Path) -> bool {
    fs::write(path.join("cgroup.subtree_control"), "+memory").is_ok()
}

/// The cgroup that a shim is to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CgroupPlan {
    pub(super) path: PathBuf,
    pub(super) memory_limit: Option<u64>,
}

/// Removed when dropped, which succeeds once it is empty.
pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    pub(super) fn create(plan: &CgroupPlan) -> io::Result<Self> {
        fs::create_dir(&plan.path)?;
        let cgroup = Self(plan.path.clone());
        if let Some(bytes) = plan.memory_limit {
            limit_memory(&plan.path, bytes)?;
        }
        Ok(cgroup)
    }

    /// Takes over the cgroup of a shim that died.
    pub(super) fn adopt(plan: &CgroupPlan) -> Self {
        Self(plan.path.clone())
    }

    /// The file to which a process writes `0` in order to join.
    pub(super) fn entrance(&self) -> PathBuf {
        self.0.join("cgroup.procs")
    }

    pub(super) fn kill(&self) {
        // Absent before Linux 5.14; the subreaper does not depend on it.
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
    }

    pub(super) fn is_empty(&self) -> bool {
        match fs::read_to_string(self.0.join("cgroup.events")) {
            Ok(events) => events.lines().any(|line| line == "populated 0"),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    pub(super) fn was_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

fn limit_memory(path: &Path, bytes: u64) -> io::Result<()> {
    fs::write(path.join("memory.max"), bytes.to_string())?;
    // The turn fails as a whole, rather than going on without one of its processes.
    fs::write(path.join("memory.oom.group"), "1")?;
    // Absent where swap is not accounted.
    let _ = fs::write(path.join("memory.swap.max"), "0");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_controller_is_set_and_read_through_its_files() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("turn");
        let cgroup = Cgroup::create(&CgroupPlan { path: path.clone(), memory_limit: Some(4096) }).unwrap();
        let written =
            ["memory.max", "memory.oom.group"].map(|name| fs::read_to_string(path.join(name)).unwrap());
        assert_eq!(written, ["4096", "1"]);
        for (events, killed) in [("oom 1\noom_kill 0\n", false), ("oom 1\noom_kill 2\n", true)] {
            fs::write(path.join("memory.events"), events).unwrap();
            assert_eq!(cgroup.was_out_of_memory(), killed);
        }
    }
}
