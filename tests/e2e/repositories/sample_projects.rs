//! A small project for each ecosystem, checked out and installed as its developer would have it.
//!
//! Nothing here configures Remuda. The programs and packages come from `.ci/install-ecosystem-tools`.

use std::net::TcpStream;
use std::path::{Path, PathBuf};

use crate::support::{Outcome, Process, Sandbox, loopback_address, wait_until};

pub(super) struct Project {
    pub sandbox: Sandbox,
    pub check: String,
    pub changes: Changes,
    /// The folders before the sandbox's own on the developer's PATH, not counting a virtualenv.
    programs: Vec<PathBuf>,
    package_index: Option<Process>,
}

/// Two changes, chosen so that a check which looked at the developer's checkout would get both wrong.
pub(super) struct Changes {
    /// A script that adds a feature and a test of it.
    pub right: &'static str,
    /// The files that it changes, in git's order.
    pub right_files: &'static [&'static str],
    /// A script that breaks existing code.
    pub wrong: &'static str,
    /// What the existing test that then fails says.
    pub complaint: &'static str,
}

fn installed(relative: &str) -> PathBuf {
    let folder = std::env::var_os("REMUDA_TEST_ECOSYSTEMS");
    Path::new(&folder.expect("REMUDA_TEST_ECOSYSTEMS is what .ci/install-tools printed")).join(relative)
}

impl Project {
    fn new(check: &str, changes: Changes, programs: &[&str]) -> Self {
        let programs = programs.iter().map(|folder| installed(folder)).collect();
        let mut project =
            Self { sandbox: Sandbox::new(), check: check.to_owned(), changes, programs, package_index: None };
        project.set_path(None);
        project
    }

    fn set_path(&mut self, first: Option<PathBuf>) {
        let inherited = std::env::var_os("PATH").unwrap();
        let own = first.into_iter().chain(self.programs.clone()).chain([self.sandbox.path("bin")]);
        let path = std::env::join_paths(own.chain(std::env::split_paths(&inherited))).unwrap();
        self.sandbox.set_env("PATH", path.to_str().unwrap());
    }

    /// Does what `. .venv/bin/activate` does, for every later command.
    pub(super) fn activate_virtualenv(&mut self) {
        self.activate("repo/.venv");
    }

    pub(super) fn activate(&mut self, virtualenv: &str) {
        let virtualenv = self.sandbox.path(virtualenv);
        self.sandbox.set_env("VIRTUAL_ENV", virtualenv.to_str().unwrap());
        self.set_path(Some(virtualenv.join("bin")));
    }

    /// Runs a script in the developer's shell and checkout. `$INSTALLED` is the folder of the test tools.
    pub(super) fn shell(&self, script: &str) -> Outcome {
        let mut command = self.sandbox.command("/bin/sh");
        command.args(["-ec", &self.sandbox.expand(script)]).env("INSTALLED", installed(""));
        Process::spawn(&mut command).wait()
    }

    fn write(&self, files: &[(&str, &str)]) {
        for (path, text) in files {
            self.sandbox.write(&format!("repo/{path}"), text);
        }
    }

    /// From here on, nothing can be installed.
    pub(super) fn stop_serving_wheels(&mut self) {
        self.package_index = None;
    }

    /// Serves the downloaded wheels on loopback, points pip and uv at them, and gives their address.
    fn serve_wheels(&mut self) -> String {
        let address = loopback_address();
        let (host, port) = address.split_once(':').unwrap();
        let mut command = self.sandbox.command("python3");
        command.args(["-m", "http.server", "--bind", host, port]).current_dir(installed("wheels"));
        self.package_index = Some(Process::spawn(&mut command));
        wait_until("the package index", || TcpStream::connect(&address).is_ok());
        let url = format!("http://{address}/");
        self.sandbox.set_env("PIP_INDEX_URL", &url);
        self.sandbox.set_env("UV_DEFAULT_INDEX", &url);
        url
    }
}

const PYTHON_IGNORES: &str = ".venv/\n__pycache__/\n";

/// The real project from its source archive, installed editable in `.venv`.
pub(super) fn itsdangerous() -> Project {
    let changes = Changes {
        right: r#"
            printf '\n\nDEFAULT_SEPARATOR = b"."\n' >> src/itsdangerous/signer.py
            printf '%s\n' 'from itsdangerous.signer import DEFAULT_SEPARATOR, Signer' 'def test_separator():' \
                '    assert Signer("key").sep == DEFAULT_SEPARATOR' > tests/test_itsdangerous/test_separator.py"#,
        right_files: &["src/itsdangerous/signer.py", "tests/test_itsdangerous/test_separator.py"],
        wrong: "sed -i 's/if self.verify_signature(value, sig):/if True:/' src/itsdangerous/signer.py",
        complaint: "test_broken_signature",
    };
    let mut project = Project::new("pytest -q", changes, &[]);
    project.serve_wheels();
    project.write(&[(".gitignore", PYTHON_IGNORES)]);
    let install = r#"tar --extract --strip-components=1 --file "$INSTALLED/itsdangerous/source.tar.gz"
        python3 -m venv .venv
        .venv/bin/pip install --editable . pytest freezegun"#;
    project.shell(install).exits(0);
    project
}

/// The package is under `src`, so that the tests find it only through an installation.
fn python(check: &str, programs: &[&str], rest_of_manifest: impl Fn(&str) -> String) -> Project {
    let changes = Changes {
        right: r"
            printf '\n\ndef triple(number):\n    return 3 * number\n' >> src/sample/__init__.py
            printf 'from sample import triple\n\n\ndef test_triple():\n    assert triple(2) == 6\n' \
                > tests/test_triple.py",
        right_files: &["src/sample/__init__.py", "tests/test_triple.py"],
        wrong: "sed -i s/2/5/ src/sample/__init__.py",
        complaint: "assert 15 == 6",
    };
    let mut project = Project::new(check, changes, programs);
    let rest = rest_of_manifest(&project.serve_wheels());
    let manifest = format!(
        "[project]\nname = 'sample'\nversion = '1.0.0'\ndescription = 'A sample.'\nrequires-python = '>=3.11'\n\n{rest}"
    );
    project.write(&[
        (".gitignore", PYTHON_IGNORES),
        ("pyproject.toml", &manifest),
        ("src/sample/__init__.py", "def double(number):\n    return 2 * number\n"),
        (
            "tests/test_double.py",
            "from sample import double\n\n\ndef test_double():\n    assert double(3) == 6\n",
        ),
    ]);
    project
}

const FLIT: &str = "[build-system]\nrequires = ['flit_core']\nbuild-backend = 'flit_core.buildapi'\n";

pub(super) fn pip() -> Project {
    pip_into(".venv")
}

/// `virtualenv` is a word for the shell.
pub(super) fn pip_into(virtualenv: &str) -> Project {
    let project = python("pytest -q", &[], |_| FLIT.to_owned());
    project.write(&[("requirements.txt", "-e .\npytest\n")]);
    project
        .shell(&format!("python3 -m venv {virtualenv}; {virtualenv}/bin/pip install -r requirements.txt"))
        .exits(0);
    project
}

/// Its package is mapped to a folder by name, which setuptools installs as an import hook and not as a path.
pub(super) fn setuptools() -> Project {
    let project = python("pytest -q", &[], |_| {
        "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'\n\n\
         [tool.setuptools]\npackages = ['sample', 'other']\npackage-dir = {sample = 'src/sample', other = 'lib'}\n"
            .to_owned()
    });
    project.write(&[("lib/__init__.py", ""), (".gitignore", &format!("{PYTHON_IGNORES}*.egg-info/\n"))]);
    project.shell("python3 -m venv .venv; .venv/bin/pip install --editable . pytest").exits(0);
    project
}

pub(super) fn uv(check: &str) -> Project {
    let project =
        python(check, &["python/programs"], |_| format!("{FLIT}\n[dependency-groups]\ndev = ['pytest']\n"));
    project.shell("uv sync").exits(0);
    project
}

/// Its virtualenv is where Poetry puts one by default, outside the checkout.
pub(super) fn poetry() -> Project {
    let project = python("poetry run pytest -q", &["python/programs"], |index| {
        format!(
            "[build-system]\nrequires = ['poetry-core']\nbuild-backend = 'poetry.core.masonry.api'\n\n\
             [tool.poetry.group.dev.dependencies]\npytest = '*'\n\n\
             [[tool.poetry.source]]\nname = 'local'\nurl = '{index}'\n"
        )
    });
    project.shell("poetry install").exits(0);
    project
}

/// `manager` is `npm`, `pnpm` or `yarn`. The one dependency is in that manager's cache in the developer's home.
pub(super) fn node(manager: &str) -> Project {
    let changes = Changes {
        right: r#"
            echo 'exports.triple = (value) => (isNumber(value) ? 3 * value : null);' >> index.js
            sed 's/double/triple/g; s/, 6)/, 9)/' test/double.test.js > test/triple.test.js"#,
        right_files: &["index.js", "test/triple.test.js"],
        wrong: "sed -i s/2/5/ index.js",
        complaint: "15 == 6",
    };
    let project = Project::new(&format!("{manager} test"), changes, &["node/node_modules/.bin"]);
    let code = "const isNumber = require('is-number');\n\
                exports.double = (value) => (isNumber(value) ? 2 * value : null);\n";
    let test = "const assert = require('node:assert');\n\
                require('node:test')('double multiplies', () => assert.equal(require('..').double('3'), 6));\n";
    project.write(&[(".gitignore", "node_modules/\n"), ("index.js", code), ("test/double.test.js", test)]);
    let install = format!(
        r#"cp -R "$INSTALLED/node_projects/{manager}/project/." .
        cp -Rf "$INSTALLED/node_projects/{manager}/home/." "$HOME"
        echo offline=true >> "$HOME/.npmrc"
        echo '--install.offline true' > "$HOME/.yarnrc"
        {manager} install"#
    );
    project.shell(&install).exits(0);
    project
}

/// `cargo` is rustup's proxy, which finds no toolchain without `RUSTUP_HOME`.
pub(super) fn rust() -> Project {
    let changes = Changes {
        right: r"
            echo 'pub fn triple(number: u32) -> u32 { 3 * number }' >> src/lib.rs
            echo '#[test] fn triples() { assert_eq!(sample::triple(2), 6); }' > tests/triple.rs",
        right_files: &["src/lib.rs", "tests/triple.rs"],
        wrong: "sed -i 's/2 \\*/5 */' src/lib.rs",
        complaint: "left: 15",
    };
    let mut project = Project::new("cargo test", changes, &["rust/cargo/bin"]);
    project.sandbox.set_env("RUSTUP_HOME", installed("rust/rustup").to_str().unwrap());
    project.sandbox.set_env("CARGO_HOME", installed("rust/cargo").to_str().unwrap());
    project.write(&[
        (".gitignore", "/target\n"),
        ("Cargo.toml", "[package]\nname = 'sample'\nversion = '1.0.0'\nedition = '2021'\n"),
        ("src/lib.rs", "pub fn double(number: u32) -> u32 { 2 * number }\n"),
        ("tests/double.rs", "#[test] fn doubles() { assert_eq!(sample::double(3), 6); }\n"),
    ]);
    project.shell("cargo generate-lockfile").exits(0);
    project
}

/// Its dependency can be found only through the developer's `GOPATH` or `GOPROXY`.
pub(super) fn go() -> Project {
    let changes = Changes {
        right: r"
            echo 'func Triple(number int) int { return times.Times(3, number) }' >> sample.go
            sed 's/Double/Triple/g; s/6/9/' double_test.go > triple_test.go",
        right_files: &["sample.go", "triple_test.go"],
        wrong: "sed -i s/2/5/ sample.go",
        complaint: "FAIL: TestDouble",
    };
    let mut project = Project::new("go test ./...", changes, &["go/conda/bin"]);
    // Without `-modcacherw`, the sandbox could not be removed.
    for (name, value) in
        [("GOPATH", "$SANDBOX/go"), ("GOPROXY", "file://$SANDBOX/proxy"), ("GOFLAGS", "-modcacherw")]
    {
        let value = project.sandbox.expand(value);
        project.sandbox.set_env(name, &value);
    }
    let library = "package times\nfunc Times(a, b int) int { return a * b }\n";
    project.sandbox.write("module/times.go", library);
    project.sandbox.write("proxy/example.com/times/@v/v1.0.0.mod", "module example.com/times\n");
    let code = "package sample\nimport \"example.com/times\"\n\
                func Double(number int) int { return times.Times(2, number) }\n";
    let test = "package sample\nimport \"testing\"\n\
                func TestDouble(t *testing.T) { if Double(3) != 6 { t.Fail() } }\n";
    project.write(&[
        ("go.mod", "module example.com/sample\n\ngo 1.21\n\nrequire example.com/times v1.0.0\n"),
        ("sample.go", code),
        ("double_test.go", test),
    ]);
    let install = "git -C $SANDBOX/module init --quiet
        git -C $SANDBOX/module add .
        git -C $SANDBOX/module archive --prefix=example.com/times@v1.0.0/ \
            --output=$SANDBOX/proxy/example.com/times/@v/v1.0.0.zip $(git -C $SANDBOX/module write-tree)
        GOSUMDB=off go mod tidy";
    project.shell(install).exits(0);
    project
}
