//! Which environment variables reach set-up, turns and checks. Each list holds names, and prefixes
//! that end in `*`.

use std::borrow::Cow;

use crate::binding::ProviderTraits;
use crate::config::matches_pattern;
use crate::text::excerpt;

/// The path, the user, the locale and folders of the user's own.
const BASICS: &str = "PATH HOME USER LOGNAME LANG LANGUAGE LC_* TZ TMPDIR XDG_*";
/// What programs on Windows take for granted. Without `SYSTEMROOT`, few can open a socket.
const WINDOWS_BASICS: &str = "\
    SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT OS NUMBER_OF_PROCESSORS PROCESSOR_* COMPUTERNAME USERNAME \
    USERDOMAIN USERPROFILE HOMEDRIVE HOMEPATH APPDATA LOCALAPPDATA TEMP TMP PUBLIC ALLUSERSPROFILE PROGRAMDATA \
    PROGRAMFILES* PROGRAMW6432 COMMONPROGRAM* PSMODULEPATH INCLUDE LIB LIBPATH VSINSTALLDIR VCINSTALLDIR";
/// Which of Apple's tools and kits to build with.
const MACOS_TOOLCHAINS: &str = "DEVELOPER_DIR SDKROOT MACOSX_DEPLOYMENT_TARGET";
const NETWORK: &str = "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE";
/// Where toolchains and their caches are, and how they are set to build. `CARGO_TARGET_DIR` and
/// `UV_PROJECT_ENVIRONMENT` are not among them: workspaces that shared one would see each other's builds.
const TOOLCHAINS: &str = "\
    CC CXX AR CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH \
    LD_LIBRARY_PATH PKG_CONFIG_PATH PKG_CONFIG_LIBDIR CMAKE_PREFIX_PATH LIBCLANG_PATH OPENSSL_DIR PROTOC \
    CCACHE_DIR VCPKG_ROOT CONAN_HOME CUDA_HOME CUDA_PATH CUDA_VISIBLE_DEVICES \
    RUSTUP_* CARGO_HOME CARGO_BUILD_JOBS CARGO_NET_* CARGO_HTTP_* CARGO_REGISTRIES_* RUSTFLAGS RUSTDOCFLAGS \
    RUSTC_WRAPPER SCCACHE_DIR \
    GOROOT GOPATH GOBIN GOCACHE GOMODCACHE GOFLAGS GOPROXY GOPRIVATE GONOPROXY GONOSUMDB GOSUMDB GOTOOLCHAIN \
    GOENV CGO_* \
    VIRTUAL_ENV PYTHONPATH PYTHONUSERBASE PYTHONDONTWRITEBYTECODE PYTHONUTF8 PYENV_* PIP_* PIPX_* UV_* \
    POETRY_* CONDA_* MAMBA_* \
    NODE_PATH NODE_OPTIONS NVM_* FNM_* VOLTA_HOME PNPM_HOME COREPACK_* YARN_* npm_config_* NPM_CONFIG_* \
    BUN_INSTALL DENO_DIR PLAYWRIGHT_BROWSERS_PATH \
    JAVA_HOME JDK_HOME CLASSPATH M2_HOME MAVEN_HOME MAVEN_OPTS GRADLE_HOME GRADLE_USER_HOME SDKMAN_DIR \
    ANDROID_HOME ANDROID_SDK_ROOT ANDROID_NDK_HOME \
    GEM_HOME GEM_PATH RBENV_ROOT RBENV_VERSION BUNDLE_PATH PERL5LIB DOTNET_ROOT NUGET_PACKAGES COMPOSER_HOME \
    MIX_HOME HEX_HOME OPAM_SWITCH_PREFIX STACK_ROOT PUB_CACHE FLUTTER_ROOT \
    ASDF_* MISE_* NIX_* LOCALE_ARCHIVE HOMEBREW_PREFIX";
/// Matched by a prefix above, but tied to the place where the caller's own command was started.
const NOT_TOOLCHAINS: &str = "UV_PROJECT* UV_WORKING_DIR* PYENV_DIR npm_config_local_prefix";
const CREDENTIAL_WORDS: [&str; 6] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "AUTH"];
/// Remuda's own settings and the node's way into git, which nothing can pass or set.
const RESERVED: &str = "REMUDA_* GIT_ASKPASS GIT_CONFIG_* GIT_SSH GIT_SSH_COMMAND SSH_ASKPASS SSH_AUTH_SOCK";
/// How providers sign in through a cloud or a code host.
const CLOUD_CREDENTIALS: &str = "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN \
    AWS_BEARER_TOKEN_BEDROCK GOOGLE_APPLICATION_CREDENTIALS GH_TOKEN GITHUB_TOKEN";

fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|pattern| matches_pattern(&folded(pattern), &folded(name)))
}

/// The one spelling of a name by which it is compared. Only Windows ignores case.
#[doc(hidden)]
pub fn folded(name: &str) -> Cow<'_, str> {
    if cfg!(windows) { name.to_uppercase().into() } else { name.into() }
}

fn is_a_vendors(name: &str) -> bool {
    ProviderTraits::all().any(|provider| is_in(provider.variables, name))
}

/// Whether a variable is passed although nobody named it. A toolchain's credentials are not, nor a
/// registry's URL with a password in it.
pub fn passes_by_default(name: &str, value: &str) -> bool {
    let is_credential = || names_a_credential(name) || (value.contains("://") && value.contains('@'));
    is_in(BASICS, name)
        || is_in(NETWORK, name)
        || (cfg!(windows) && is_in(WINDOWS_BASICS, name))
        || (cfg!(target_os = "macos") && is_in(MACOS_TOOLCHAINS, name))
        || (is_in(TOOLCHAINS, name) && !is_in(NOT_TOOLCHAINS, name) && !is_credential())
}

/// Whether a variable's name suggests that it holds a key or a password.
#[doc(hidden)]
pub fn names_a_credential(name: &str) -> bool {
    let upper = name.to_uppercase();
    CREDENTIAL_WORDS.iter().any(|word| upper.contains(word))
}

pub fn is_reserved(name: &str) -> bool {
    is_in(RESERVED, name)
}

/// Whether a variable that a binding names is for its provider alone, and so is kept from checks.
pub fn is_a_providers_own(name: &str) -> bool {
    is_a_vendors(name) || is_in(CLOUD_CREDENTIALS, name) || name.ends_with("_API_KEY")
}

/// Whether a variable decides where a provider's CLI finds its settings or sends its requests.
pub fn steers_a_provider(name: &str) -> bool {
    is_a_vendors(name)
        || is_in(NETWORK, name)
        || is_in("HOME XDG_* NODE_TLS_REJECT_UNAUTHORIZED", name)
        || (cfg!(windows) && is_in("USERPROFILE APPDATA LOCALAPPDATA", name))
}

pub fn check_assignment(name: &str, value: &str) -> Result<(), String> {
    check_name(name)?;
    if value.contains('\0') {
        return Err(format!("the value of {name} cannot hold a NUL"));
    }
    Ok(())
}

/// For a name, or a prefix that ends in `*`.
pub fn check_pattern(pattern: &str) -> Result<(), String> {
    check_name(pattern.strip_suffix('*').unwrap_or(pattern))
}

fn check_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(|c: char| c.is_control() || "=* ".contains(c)) {
        return Err(format!("{:?} cannot name a variable; write it like DATABASE_URL", excerpt(name)));
    }
    if is_reserved(name) {
        return Err(format!("{name} is kept from every workspace; use another name"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toolchains_settings_pass_and_its_credentials_do_not() {
        for name in ["RUSTUP_HOME", "npm_config_cache", "UV_CACHE_DIR", "CARGO_REGISTRIES_OURS_INDEX"] {
            assert!(passes_by_default(name, "/somewhere"), "{name}");
        }
        for name in
            ["npm_config__authToken", "UV_PUBLISH_TOKEN", "POETRY_HTTP_BASIC_OURS_PASSWORD", "NPM_TOKEN"]
        {
            assert!(!passes_by_default(name, "secret"), "{name}");
        }
        assert!(passes_by_default("PIP_INDEX_URL", "https://example.com/simple"));
        assert!(!passes_by_default("PIP_INDEX_URL", "https://me:secret@example.com/simple"));
        assert!(!passes_by_default("CARGO_TARGET_DIR", "/shared"));
    }
}
