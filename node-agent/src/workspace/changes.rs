//! What a turn changed: listed for the report, with existing tests called out, and held to `protect`.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use remuda_common::failure::Failure;
use remuda_common::git::Patterns;
use remuda_common::limits::LISTED_CHANGES;
use remuda_common::note::NoteKind;
use remuda_common::shell;
use remuda_proto::v1 as pb;
use remuda_system::paths::to_git;

use super::checkout::Checkout;
use super::files;
use super::git::{self, Entry};
use crate::notes::Notes;

/// Tests, what they compare with, and the files that decide which of them run.
static TESTS: LazyLock<Patterns> = LazyLock::new(|| {
    let patterns = "test/ tests/ Tests/ __tests__/ spec/ e2e/ testdata/ __snapshots__/ \
        test_*.* *_test.* *_tests.* *_spec.* *.test.* *.spec.* *Test.* *Tests.* test.* tests.* *.snap *.bats \
        conftest.py pytest.ini tox.ini noxfile.py .coveragerc jest.config.* vitest.config.* .mocharc* \
        karma.conf.* playwright.config.* cypress.config.* phpunit.xml* .rspec nextest.toml \
        .github/workflows/ .gitlab-ci.yml .pre-commit-config.yaml .remuda.toml";
    Patterns::new(&patterns.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
});
/// Files that hold tests or their settings among other things, so that only their lines can tell.
static MIXED: LazyLock<Patterns> = LazyLock::new(|| {
    Patterns::new(
        &["*.rs", "package.json", "pyproject.toml", "setup.cfg", "Makefile", "justfile"].map(str::to_owned),
    )
});
/// In a removed line of Rust, and in an added one.
const RUST_TEST_MARKS: [&str; 3] = ["test]", "assert", "#[cfg(test)"];
const RUST_SKIP_MARKS: [&str; 2] = ["#[ignore", "#[should_panic"];
/// In a removed or an added line of settings.
const SETTING_MARKS: [&str; 8] = [
    "\"test\"",
    "test:",
    "addopts",
    "testpaths",
    "norecursedirs",
    "filterwarnings",
    "testPathIgnore",
    "testMatch",
];
/// Each costs a git call.
const MIXED_FILES_READ: usize = 40;

/// One line of git's raw difference.
pub(super) struct Change {
    old_mode: String,
    old_id: String,
    pub(super) new_mode: String,
    pub(super) new_id: String,
    /// `A`, `D`, `M`, or `T` for a file that became a link or the reverse.
    pub(super) status: char,
    pub(super) path: PathBuf,
}

impl Change {
    /// Reads pairs of `:MODE MODE ID ID STATUS` and a path.
    pub(super) fn parse_all(printed: &[u8]) -> Vec<Self> {
        let fields: Vec<_> = git::fields(printed).collect();
        let parse = |[about, path]: &[&[u8]; 2]| {
            let mut words =
                str::from_utf8(about).ok()?.trim_start_matches(['\n', ':']).split(' ').map(str::to_owned);
            let [old_mode, new_mode, old_id, new_id, status] =
                std::array::from_fn(|_| words.next().unwrap_or_default());
            Some(Self {
                old_mode,
                old_id,
                new_mode,
                new_id,
                status: status.chars().next()?,
                path: git::path_of(path),
            })
        };
        fields.as_chunks().0.iter().filter_map(parse).collect()
    }

    fn is_of_existing_file(&self) -> bool {
        self.status != 'A'
    }

    fn matches(&self, patterns: &Patterns) -> bool {
        patterns.matches(&to_git(&self.path))
    }
}

impl Checkout {
    pub(super) async fn changes(&self, from: &str, to: &str) -> Result<Vec<Change>, Failure> {
        Ok(Change::parse_all(&self.git.call(&["diff-tree", "-r", "-z", "--raw", from, to]).run().await?))
    }

    /// Puts protected files back in the index, and says whether `changes` had touched any.
    pub(super) async fn undo_protected(
        &self,
        changes: &[Change],
        protect: &[String],
        exempt: &[PathBuf],
        notes: &mut Notes,
    ) -> Result<bool, Failure> {
        let patterns = Patterns::new(protect);
        let is_forbidden = |change: &&Change| {
            change.is_of_existing_file() && change.matches(&patterns) && !exempt.contains(&change.path)
        };
        let mut restored = Vec::new();
        for Change { old_mode, old_id, path, .. } in changes.iter().filter(is_forbidden) {
            notes.add(NoteKind::Protected, path);
            restored.extend(Entry { mode: old_mode, id: old_id, path }.index_info());
        }
        if restored.is_empty() {
            return Ok(false);
        }
        self.git
            .call(&["update-index", "--replace", "-z", "--index-info"])
            .stdin(restored)
            .run()
            .await
            .map(|_| true)
    }

    /// The changes as the report lists them. `commands` are the checks, whose own scripts count as tests.
    pub(super) async fn list(
        &self,
        changes: &[Change],
        commands: &[&str],
    ) -> Result<Vec<pb::FileChange>, Failure> {
        let named = commands
            .iter()
            .flat_map(|command| shell::programs(command).into_iter().chain(script_run_by(command)));
        let scripts: Vec<_> = named
            .filter_map(|word| files::plain_relative(&word))
            .map(|path| self.spec.dir.join(path))
            .collect();
        let mut listed = Vec::new();
        let mut mixed_files_read = 0;
        for change in changes {
            let mut is_test = change.matches(&TESTS) || scripts.contains(&change.path);
            if !is_test
                && change.is_of_existing_file()
                && change.matches(&MIXED)
                && mixed_files_read < MIXED_FILES_READ
            {
                mixed_files_read += 1;
                is_test = self.has_test_lines(change).await?;
            }
            let kind = match change.status {
                'A' => pb::FileChangeKind::Added,
                'D' => pb::FileChangeKind::Deleted,
                _ => pb::FileChangeKind::Modified,
            };
            let path = change.path.to_string_lossy().into_owned();
            listed.push(pb::FileChange {
                path,
                kind: kind.into(),
                existing_test: is_test && change.is_of_existing_file(),
            });
        }
        listed.sort_by_key(|change| !change.existing_test);
        listed.truncate(LISTED_CHANGES);
        Ok(listed)
    }

    async fn has_test_lines(&self, change: &Change) -> Result<bool, Failure> {
        let is_rust = change.path.extension().is_some_and(|extension| extension == "rs");
        let has = |line: &str, marks: &[&str]| marks.iter().any(|mark| line.contains(mark));
        if change.status == 'D' {
            let text = self.git.call(&["cat-file", "blob", &change.old_id]).output().await?.stdout;
            return Ok(has(
                &String::from_utf8_lossy(&text),
                if is_rust { &["test]"] } else { &SETTING_MARKS },
            ));
        }
        // One line of context shows the target that a changed line of a recipe belongs to.
        let context = if change.path.extension().is_some() { "-U0" } else { "-U1" };
        let diff = self.git.call(&[
            "diff",
            "--no-ext-diff",
            "--no-textconv",
            context,
            &change.old_id,
            &change.new_id,
        ]);
        let diff = diff.output().await?.stdout;
        Ok(String::from_utf8_lossy(&diff).lines().any(|line| match line.chars().next() {
            Some('-') if is_rust => has(line, &RUST_TEST_MARKS),
            Some('+') if is_rust => has(line, &RUST_SKIP_MARKS),
            Some('-' | '+' | ' ') => has(line, &SETTING_MARKS),
            _ => false,
        }))
    }
}

/// The file in `sh FILE` or `python FILE`.
fn script_run_by(command: &str) -> Option<String> {
    let words = shell::words(command);
    let is_interpreter = |word: &str| {
        let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
        ["sh", "bash", "python", "python3", "node", "ruby", "perl"].contains(&&*name)
    };
    words.windows(2).find(|pair| is_interpreter(&pair[0])).map(|pair| pair[1].clone())
}
