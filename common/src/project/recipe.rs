//! How to install for a project that was recognised, and how to test it.

use std::path::Path;

use super::{Ecosystem, Manifests, Project};

/// Names under which Python projects list what their tests need.
const TEST_GROUPS: [&str; 4] = ["test", "tests", "testing", "dev"];
const REQUIREMENT_FILES: [&str; 9] = [
    "requirements.txt",
    "requirements-dev.txt",
    "requirements_dev.txt",
    "requirements-test.txt",
    "dev-requirements.txt",
    "test-requirements.txt",
    "requirements/test.txt",
    "requirements/tests.txt",
    "tests/requirements.txt",
];
const NODE_DEPENDENCIES: [&str; 5] =
    ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies", "workspaces"];
/// Words in `pyproject.toml` that show that installing the project writes files beside its sources.
const BUILDS_IN_PLACE: [&str; 7] =
    ["maturin", "scikit-build", "meson", "ext-modules", "hatch-vcs", "setuptools_scm", "setuptools-scm"];

/// What a recipe needs to know of the place where it would run.
pub trait Host {
    /// The text of a tracked file, by its path from the repository's root. Empty if there is none.
    fn read(&self, file: &Path) -> String;
    fn has_program(&self, name: &str) -> bool;
}

/// How to install and test one project. The commands run in the project's folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    pub tool: &'static str,
    /// The command that installs its dependencies. One that uses `pip` expects an active virtualenv.
    pub install: Option<String>,
    pub test: Option<String>,
}

impl Recipe {
    fn new(tool: &'static str, install: Option<&str>, test: Option<&str>) -> Self {
        Self { tool, install: install.map(str::to_owned), test: test.map(str::to_owned) }
    }

    pub fn needs_virtualenv(&self) -> bool {
        self.tool == "pip"
    }
}

impl Project {
    /// The project as it is named to people, such as `Node in web/`.
    pub fn name(&self) -> String {
        let language = match self.ecosystem {
            Ecosystem::Python => "Python",
            Ecosystem::Node => "Node",
            Ecosystem::Rust => "Rust",
            Ecosystem::Go => "Go",
        };
        if self.folder.as_os_str().is_empty() {
            language.to_owned()
        } else {
            format!("{language} in {}/", self.folder.display())
        }
    }

    /// What a node does for it, in a few words.
    pub fn summary(&self, recipe: &Recipe) -> String {
        let doing = match (self.ecosystem, &recipe.install) {
            (Ecosystem::Rust, _) => "keeps target/".to_owned(),
            (_, Some(_)) => format!("installs with {}", recipe.tool),
            (_, None) => "nothing to install".to_owned(),
        };
        format!("{} ({doing})", self.name())
    }

    pub fn recipe(&self, manifests: &Manifests, host: &impl Host) -> Recipe {
        match self.ecosystem {
            Ecosystem::Python => self.python(manifests, host),
            Ecosystem::Node => self.node(manifests, host),
            // Both fetch what they need as they build.
            Ecosystem::Rust if host.read(&self.folder.join("Cargo.toml")).contains("[workspace]") => {
                Recipe::new("cargo", None, Some("cargo test --workspace"))
            }
            Ecosystem::Rust => Recipe::new("cargo", None, Some("cargo test")),
            // `./...` matches nothing at the root of a workspace of modules.
            Ecosystem::Go if manifests.has(&self.folder, "go.work") => {
                Recipe::new("go", None, Some("go test $(go list -m -f '{{.Path}}/...')"))
            }
            Ecosystem::Go => Recipe::new("go", None, Some("go test ./...")),
        }
    }

    fn node(&self, manifests: &Manifests, host: &impl Host) -> Recipe {
        let has = |name| manifests.has(&self.folder, name);
        let text = host.read(&self.folder.join("package.json"));
        let package: serde_json::Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        let is_listed = |key: &&str| match &package[key] {
            serde_json::Value::Object(entries) => !entries.is_empty(),
            other => !other.is_null(),
        };
        let needs_install = NODE_DEPENDENCIES.iter().any(is_listed);
        let named = package["packageManager"].as_str().unwrap_or_default();
        // pnpm's usual hard links would carry an edit in `node_modules` to its store and the user's checkout.
        let pnpm = |lock: &str| {
            format!(
                "pnpm install {lock} --prefer-offline --package-import-method=copy --config.confirmModulesPurge=false"
            )
        };
        let locked = pnpm("--frozen-lockfile");
        let unlocked = pnpm("--no-lockfile");
        let (tool, install) = if has("pnpm-lock.yaml") {
            ("pnpm", Some(locked.as_str()))
        } else if has("pnpm-workspace.yaml") || named.starts_with("pnpm@") {
            ("pnpm", Some(unlocked.as_str()))
        } else if has("yarn.lock") && host.read(&self.folder.join("yarn.lock")).contains("\n__metadata:") {
            ("yarn", Some("yarn install --immutable"))
        } else if has("yarn.lock") {
            ("yarn", Some("yarn install --frozen-lockfile --prefer-offline"))
        } else if !needs_install {
            ("npm", None)
        } else if has("package-lock.json") || has("npm-shrinkwrap.json") {
            ("npm", Some("npm ci --prefer-offline --no-audit --no-fund"))
        } else {
            ("npm", Some("npm install --no-package-lock --prefer-offline --no-audit --no-fund"))
        };
        // `npm init` writes a test script that only fails.
        let has_tests =
            package["scripts"]["test"].as_str().is_some_and(|script| !script.contains("no test specified"));
        Recipe::new(tool, install, has_tests.then(|| format!("{tool} test")).as_deref())
    }

    fn python(&self, manifests: &Manifests, host: &impl Host) -> Recipe {
        let has = |name: &&str| manifests.has(&self.folder, name);
        let read = |name: &str| host.read(&self.folder.join(name));
        let manifest = read("pyproject.toml");
        let project: toml::Table = manifest.parse().unwrap_or_default();
        let mentioning = ["pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini"];
        let uses_pytest =
            mentioning.iter().chain(&REQUIREMENT_FILES).any(|name| read(name).contains("pytest"));
        let test = |runner: &str| uses_pytest.then(|| format!("{runner} pytest -q"));
        let extra = test_group(project.get("project").and_then(|table| table.get("optional-dependencies")));
        let group = test_group(project.get("dependency-groups"));
        let flag =
            |flag: &str, name: Option<&str>| name.map(|name| format!(" {flag} {name}")).unwrap_or_default();

        // Neither removes what it did not install, since the environment may be a mirror of the user's.
        if has(&"uv.lock") && host.has_program("uv") {
            let mut install =
                format!("uv sync --frozen --inexact{}{}", flag("--extra", extra), flag("--group", group));
            if project.get("tool").and_then(|tools| tools.get("uv")?.get("workspace")).is_some() {
                install += " --all-packages";
            }
            // Otherwise uv takes the project from its cache, and what the build would write here is missing.
            if has(&"setup.py") || BUILDS_IN_PLACE.iter().any(|word| manifest.contains(word)) {
                let name = project.get("project").and_then(|table| table.get("name")?.as_str());
                install += &flag(
                    "--reinstall-package",
                    name.and_then(|name| shlex::try_quote(name).ok()).as_deref(),
                );
            }
            return Recipe { tool: "uv", install: Some(install), test: test("uv run --no-sync python -m") };
        }
        let is_poetry =
            has(&"poetry.lock") || project.get("tool").is_some_and(|tools| tools.get("poetry").is_some());
        if is_poetry && host.has_program("poetry") {
            // Poetry always writes a lock file, and refuses one that the manifest has outgrown.
            let install = format!(
                "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction{}{}",
                flag("--extras", extra),
                if has(&"poetry.lock") { "" } else { " && rm -f poetry.lock" }
            );
            return Recipe { tool: "Poetry", install: Some(install), test: test("poetry run python -m") };
        }

        let mut wanted: String =
            REQUIREMENT_FILES.into_iter().filter(has).map(|file| format!(" -r {file}")).collect();
        if has(&"setup.py") || ["project", "build-system"].iter().any(|key| project.contains_key(*key)) {
            wanted += &extra.map_or(" -e .".to_owned(), |extra| format!(" -e '.[{extra}]'"));
        }
        // Named one by one, since only recent versions of pip read these groups.
        let listed = group.and_then(|group| project["dependency-groups"][group].as_array());
        let requirements = listed.into_iter().flatten().filter_map(toml::Value::as_str);
        for requirement in requirements.chain(uses_pytest.then_some("pytest")) {
            wanted += &format!(" {}", shlex::try_quote(requirement).unwrap_or_default());
        }
        let install = (!wanted.is_empty()).then(|| format!("python -m pip install --quiet{wanted}"));
        Recipe { tool: "pip", install, test: test("python -m") }
    }
}

/// The first of a table's keys that names what tests need.
fn test_group(groups: Option<&toml::Value>) -> Option<&'static str> {
    TEST_GROUPS.into_iter().find(|name| groups.is_some_and(|groups| groups.get(name).is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Files(&'static [(&'static str, &'static str)]);

    impl Host for Files {
        fn read(&self, file: &Path) -> String {
            self.0.iter().find(|(name, _)| Path::new(name) == file).map_or("", |(_, text)| text).to_owned()
        }

        fn has_program(&self, name: &str) -> bool {
            name != "poetry"
        }
    }

    fn install(files: &'static [(&str, &str)]) -> Option<String> {
        let manifests: Manifests = files.iter().map(|(name, _)| name).collect();
        manifests.projects(Path::new(""))[0].recipe(&manifests, &Files(files)).install
    }

    #[test]
    fn a_python_project_is_installed_with_what_its_tests_need() {
        const PROJECT: (&str, &str) = (
            "pyproject.toml",
            "[project.optional-dependencies]\ntest = ['pytest']\n[dependency-groups]\ntests = ['x>=1', {a = 'b'}]",
        );
        assert_eq!(
            install(&[PROJECT, ("uv.lock", "")]).unwrap(),
            "uv sync --frozen --inexact --extra test --group tests"
        );
        assert_eq!(
            install(&[PROJECT, ("poetry.lock", ""), ("requirements/test.txt", "")]).unwrap(),
            "python -m pip install --quiet -r requirements/test.txt -e '.[test]' 'x>=1' pytest",
            "a tool that the host lacks gives way to pip"
        );
        assert_eq!(install(&[("pyproject.toml", "[tool.ruff]")]), None);
    }

    #[test]
    fn uv_installs_every_member_of_a_workspace_and_builds_an_extension_again() {
        const PROJECT: (&str, &str) = ("pyproject.toml", "[project]\nname = 'fast'\n[tool.uv.workspace]");
        assert_eq!(
            install(&[PROJECT, ("setup.py", ""), ("uv.lock", "")]).unwrap(),
            "uv sync --frozen --inexact --all-packages --reinstall-package fast"
        );
    }

    #[test]
    fn a_node_project_is_installed_by_the_tool_whose_lock_file_it_has() {
        const PACKAGE: (&str, &str) = ("package.json", r#"{"dependencies": {"a": "1"}}"#);
        assert!(install(&[PACKAGE, ("package-lock.json", "")]).unwrap().starts_with("npm ci"));
        assert!(install(&[PACKAGE]).unwrap().starts_with("npm install --no-package-lock"));
        assert_eq!(install(&[PACKAGE, ("yarn.lock", "#\n__metadata:")]).unwrap(), "yarn install --immutable");
        assert_eq!(install(&[("package.json", r#"{"dependencies": {}}"#)]), None);
        assert_eq!(install(&[("package.json", "not JSON")]), None);
    }
}
