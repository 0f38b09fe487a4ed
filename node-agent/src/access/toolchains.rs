//! Finding the programs that a sandbox may read, from the operator's `PATH` and toolchain variables.

use std::path::{Path, PathBuf};
use std::{env, fs};

use remuda_system::files::is_executable;
use remuda_system::paths::RealPath;

use crate::exec::Environment;

/// The variables that name a toolchain, libraries or certificates. Each may hold a list.
const VARIABLES: &str = "RUSTUP_HOME GOROOT JAVA_HOME JDK_HOME M2_HOME MAVEN_HOME GRADLE_HOME SDKMAN_DIR ANDROID_HOME \
    ANDROID_SDK_ROOT ANDROID_NDK_HOME PYENV_ROOT CONDA_PREFIX NVM_DIR FNM_DIR VOLTA_HOME NODE_PATH RBENV_ROOT \
    GEM_HOME GEM_PATH DOTNET_ROOT FLUTTER_ROOT ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR HOMEBREW_PREFIX CUDA_HOME \
    VCPKG_ROOT PLAYWRIGHT_BROWSERS_PATH LD_LIBRARY_PATH LIBRARY_PATH CPATH PKG_CONFIG_PATH LIBCLANG_PATH OPENSSL_DIR \
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE";
/// Where version managers install, under the home folder.
const IN_HOME: &str = ".rustup .pyenv .nvm .volta .asdf .rbenv .rvm .sdkman .local/lib .local/share/uv/python \
    .local/share/mise .local/share/fnm .cache/ms-playwright";
/// A folder of programs that has one of these beside it is part of an installation.
const SIGNS_OF_INSTALLATION: [&str; 5] = ["lib", "libexec", "versions", "installs", "pyvenv.cfg"];
/// A sandbox has these anyway, and their many links are not worth following.
const SYSTEM_PROGRAMS: [&str; 4] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin"];
/// For each folder on `PATH`.
const MAX_ENTRIES: usize = 2000;

pub(crate) fn named_in(environment: &Environment) -> Vec<PathBuf> {
    let list =
        |name| env::split_paths(environment.get(name).unwrap_or_default()).filter(|path| path.is_absolute());
    let mut paths: Vec<_> = VARIABLES.split_whitespace().flat_map(list).collect();
    paths.extend(IN_HOME.split_whitespace().map(|name| environment.directory("", name)));
    for folder in list("PATH").filter(|folder| !SYSTEM_PROGRAMS.map(Path::new).contains(&folder.as_path())) {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten().take(MAX_ENTRIES);
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        paths.extend(links.flat_map(|link| of_program(&link.path(), environment)));
        paths.extend(folder.real_path().ok().and_then(|real| installation(&real)));
        paths.push(folder);
    }
    paths.retain(|path| !is_too_wide(path, environment));
    paths.sort();
    paths.dedup();
    paths
}

/// A program, with the installation that it is in, and that of the program which it is a link to.
pub(crate) fn of_program(program: &Path, environment: &Environment) -> Vec<PathBuf> {
    let Ok(real) = program.real_path() else { return Vec::new() };
    if !is_executable(&real) {
        return Vec::new();
    }
    let installations = [program, &real].into_iter().filter_map(|file| installation(file.parent()?));
    installations.filter(|folder| !is_too_wide(folder, environment)).chain([program.to_owned()]).collect()
}

/// The folder that holds both the programs in `folder` and what they load.
fn installation(folder: &Path) -> Option<PathBuf> {
    if let Some(packages) = folder.ancestors().filter(|above| above.ends_with("node_modules")).last() {
        return Some(packages.to_owned());
    }
    let prefix =
        folder.parent().filter(|_| ["bin", "sbin", "shims"].iter().any(|name| folder.ends_with(name)))?;
    let is_installation = SIGNS_OF_INSTALLATION.iter().any(|name| prefix.join(name).exists());
    // Somebody's checkout can have the same shape.
    (is_installation && !prefix.join(".git").exists()).then(|| prefix.to_owned())
}

/// Whether `path` holds the user's own files, or everybody's, and not just a toolchain.
fn is_too_wide(path: &Path, environment: &Environment) -> bool {
    let Ok(real) = path.real_path() else { return true };
    let home = environment.directory("", "");
    let home = home.real_path().unwrap_or(home);
    let shared =
        [home.join(".local/share"), home.join(".config"), "/tmp".into(), "/var/tmp".into(), "/run".into()];
    shared.iter().any(|folder| folder.starts_with(&real))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn an_installation_comes_whole_and_a_home_or_a_checkout_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().real_path().unwrap();
        let folders =
            "jdk/bin jdk/lib app/bin app/lib app/.git .local/bin .local/lib tools/node_modules/cli secrets";
        folders.split(' ').for_each(|name| fs::create_dir_all(home.join(name)).unwrap());
        for (file, mode) in [("tools/node_modules/cli/main.js", 0o755), ("secrets/key", 0o600)] {
            fs::write(home.join(file), "").unwrap();
            fs::set_permissions(home.join(file), fs::Permissions::from_mode(mode)).unwrap();
        }
        for (link, target) in
            [("cli", "tools/node_modules/cli/main.js"), ("key", "secrets/key"), ("all", "secrets")]
        {
            symlink(home.join(target), home.join(".local/bin").join(link)).unwrap();
        }
        let path =
            env::join_paths(["jdk/bin", "app/bin", ".local/bin", "", ".."].map(|name| home.join(name)));
        let mut environment = Environment::default();
        environment.extend([("HOME", home.clone().into_os_string()), ("PATH", path.unwrap())]);
        let expected = ".local/bin .local/bin/cli .local/lib app/bin jdk jdk/bin tools/node_modules";
        assert_eq!(
            named_in(&environment),
            expected.split(' ').map(|name| home.join(name)).collect::<Vec<_>>()
        );
    }
}
